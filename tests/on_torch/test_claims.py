"""A verdict names only what it can identify, and says what it has not seen."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_nanplugin
from tb_nanplugin._adapters.torch.screen.counting import measure_tensor
from tb_nanplugin._records import slabs
from tb_nanplugin._records.measure import measure
from tests.on_torch.helpers import INF, NAN, Net, adam, batches, place, run_in, train, watched


def test_a_batch_that_the_loop_gives_up_keeps_its_own_notes(tmp_path):
    optimizer = adam(model := nn.Linear(4, 1))
    data = batches()
    data[2][0][1, 0] = data[3][1][5, 0] = NAN
    with tb_nanplugin.watch(tmp_path, model, optimizer) as watcher:
        for index, (x, y) in enumerate(data):
            watcher.note(ids=torch.arange(8) + 100 * index)
            if (loss := F.mse_loss(model(x), y)).isfinite():
                loss.backward()
                optimizer.step()
    assert "noted: ids=201 (at fault)" in run_in(tmp_path).facts


def test_a_stray_nan_in_an_earlier_micro_batch_is_not_blamed(tmp_path):
    class Imputing(Net):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    optimizer, data = adam(model := Imputing()), batches(3, mine_at=2)
    data[0][0][5, 1] = NAN
    with tb_nanplugin.watch(tmp_path, model, optimizer, replay=False):
        for x, y in data:
            F.mse_loss(model(x), y).backward()
        optimizer.step()
    origin = run_in(tmp_path).origin
    assert (origin.tensor, origin.micro_batch, origin.rows, origin.batch_rows) == ("mine", 3, [2], [18])


@pytest.mark.parametrize(("batch_first", "rows"), [(True, [2]), (False, None)])
def test_time_is_not_taken_for_the_rows(tmp_path, batch_first, rows):
    data = [(torch.ones(5, 3, 4), None) for _ in range(2)]
    data[1][0][2, 1, 0] = NAN
    model = nn.GRU(4, 4, batch_first=batch_first)
    assert watched(tmp_path, model, data, loss_of=lambda out, _: out[0].sum()).origin.rows == rows


def test_what_the_loss_s_own_arithmetic_makes_is_no_input(tmp_path):
    data = batches(3) + batches(1, rows=1)
    origin = watched(tmp_path, nn.Linear(4, 1), data, loss_of=lambda out, y: (out * (y / y.std())).mean()).origin
    assert place(origin) == (3, "loss", "loss", "aten.std")


@pytest.mark.parametrize("mode", [True, False])
@pytest.mark.parametrize(("born_in", "expected"), [("input", ("input", None)), ("loop", ("loss", "aten.log"))])
def test_a_rollout_that_a_nan_ends_has_failed(tmp_path, mode, born_in, expected):
    optimizer = adam(model := nn.Linear(4, 1))
    with pytest.raises(ValueError, match="invalid values"), tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, batches(2))
        model.train(mode)
        for turn in range(4):
            with torch.no_grad():
                mean = model(torch.full((1, 4), NAN if (turn, born_in) == (2, "input") else 1.0))
                torch.distributions.Normal((mean.square() * (1.5 - turn)).log(), 1.0, validate_args=True).sample()
    run = run_in(tmp_path)
    assert (run.status, run.origin.step, run.origin.tensor, run.origin.op) == ("failed", 2, *expected)


@pytest.mark.parametrize("reads_loss", [True, False])
def test_a_bad_validation_batch_is_on_disk_before_the_model_s_next_call(tmp_path, reads_loss):
    optimizer = adam(model := nn.Linear(4, 1))
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, batches(2))
        with torch.no_grad():
            loss = F.mse_loss(model.eval()(torch.ones(2, 4)), torch.full((2, 1), NAN))
            loss = loss.item() if reads_loss else loss
        assert run_in(tmp_path).status == ("failed" if reads_loss else "unknown")


def test_validation_on_a_model_that_is_not_listed_narrows_the_claim(tmp_path):
    optimizer = adam(model := Net())
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, batches(2))
        copy.deepcopy(model).eval()(torch.full((2, 4), NAN))
    assert ["Net that was not given to watch" in limit for limit in run_in(tmp_path).limits] == [True]


def test_packed_weights_are_not_read_as_floats(tmp_path):
    class Packed(Net):
        def forward(self, x):
            return super().forward(x) * self.packed.quant_state * (self.packed.view(torch.uint8) > 0).any()

    model = Packed()
    model.packed = nn.Parameter(torch.full((4,), NAN, dtype=torch.bfloat16), requires_grad=False)
    model.packed.quant_state = 0.5
    assert watched(tmp_path / "sound", model, batches()).status == "finite"
    assert watched(tmp_path / "mined", model, batches(mine_at=3)).origin.op == "aten.log"


def test_a_sparse_input_is_counted_without_being_made_dense(tmp_path):
    class Graph(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Parameter(torch.ones(500_000, 1))

        def forward(self, adjacency):
            return torch.sparse.mm(adjacency, self.features)

    edges = [[1, 400_000], [2, 7]]
    data = [
        (torch.sparse_coo_tensor(edges, [1.0, weight], (500_000,) * 2, check_invariants=True), None)
        for weight in (1.0, NAN)
    ]
    origin = watched(tmp_path, Graph(), data, loss_of=lambda out, _: out.sum()).origin
    assert (origin.step, origin.tensor, origin.counts.nan, origin.replay) == (1, "adjacency", 1, "reproduced")
    assert (origin.shape, origin.first_index) == ([500_000] * 2, [400_000, 7])


def test_without_memory_for_any_copy_the_verdict_stands(tmp_path, monkeypatch, caplog):
    def fail(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    optimizer, data = adam(model := Net()), batches(mine_at=3)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, data[:3])
        monkeypatch.setattr(torch.Tensor, "clone", fail)
        train(model, optimizer, data[3:])
    run = run_in(tmp_path)
    assert (run.status, run.origin.step, run.origin.tensor, run.origin.counts) == ("failed", 3, "mine", None)
    assert "out of memory" in run.origin.replay_reason
    caplog.clear()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e5m2, torch.complex64])
def test_counting_slab_by_slab_gives_what_numpy_does(monkeypatch, dtype):
    tensor = torch.randn(7, 5, 3).transpose(0, 2)
    tensor[1, 4, 2], tensor[2, 0, 0], tensor[2, 3, 6] = INF, NAN, -INF
    tensor = tensor.to(dtype)
    expected = measure(tensor.to(torch.complex64 if dtype.is_complex else torch.float32).numpy(force=True))
    monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 16)
    found = measure_tensor(tensor)
    assert (found.counts, found.first_index, found.mask) == (expected.counts, (1, 4, 2), expected.mask)
    assert found.magnitude == pytest.approx(expected.magnitude)


def test_a_large_bad_output_is_counted_and_not_copied(tmp_path, monkeypatch):
    copied, clone = [0], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: copied.append(tensor.numel()) or clone(tensor))
    model, data = nn.Sequential(nn.Linear(4, 50_000)), batches(3)
    model[0].weight.data[:3], data[0][0][5] = 1e30, 1e30
    origin = watched(tmp_path, model, data, loss_of=lambda out, _: out.sum(), replay=False).origin
    assert (origin.tensor, max(copied) <= 32) == ("0", True)
    assert origin.counts is None if model[0].weight.is_cuda else origin.counts.posinf == 3


@pytest.mark.parametrize("fails_at", [None, 30])
def test_a_sampling_loop_adds_no_tensors(tmp_path, fails_at):
    def tensors_after(turns):
        optimizer = adam(model := nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
        with tb_nanplugin.watch(tmp_path / str(turns), model, optimizer):
            train(model, optimizer, [(torch.ones(2, 4), torch.ones(2, 4))])
            with torch.no_grad():
                x = torch.randn(2, 4)
                for turn in range(turns):
                    x = x - 0.01 * model.eval()(x) + 0.01 * torch.randn(2, 4)
                    x = x + (x * 0).log() * 0 if turn == fails_at else x
        return run_in(tmp_path / str(turns))

    short, long = tensors_after(2 if fails_at is None else 50), tensors_after(80)
    assert long.attempts[0].tensors == short.attempts[0].tensors
    assert (long.origin and long.origin.op) == (None if fails_at is None else "aten.log")
