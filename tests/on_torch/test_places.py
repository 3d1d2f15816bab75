"""A value planted at each kind of place is found there, and harmless ones are not blamed."""

import dataclasses
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_nanplugin
from tests.on_torch.helpers import DEVICE, DEVICE_NAME, INF, NAN, Net, adam, batches, place, run_in, train, watched


def test_a_healthy_run_is_finite_and_records_its_setting(tmp_path, said):
    run = watched(tmp_path, Net(), batches(), hparams={"width": 8})
    assert (run.status, run.attempts[0].last_step, run.hparams) == ("finite", 5, {"width": 8})
    expected = {"framework": "torch", "optimizer": "Adam", "learning_rate": 0.01, "batch_size": 8, "compiled": False}
    device_kind = "CPU" if DEVICE == "cpu" else torch.cuda.get_device_name()
    assert run.setting.items() >= (expected | {"dtype_policy": "float32", "device_kind": device_kind}).items()
    assert not said("")


def test_a_module_is_named_with_its_op_line_and_row(tmp_path):
    origin = watched(tmp_path, Net(), batches(mine_at=3)).origin
    assert place(origin) == (3, "forward", "mine", "aten.log")
    assert (origin.device, origin.kind, origin.rows, origin.operands) == (DEVICE_NAME, "-inf", [2], ["0.0"])
    assert "torch.log(1.0 - marked" in origin.source.code


@pytest.mark.skipif(DEVICE != "cpu", reason="an accelerator counts an output from its second bad step on")
def test_without_a_replay_the_output_is_counted_before_an_in_place_op_changes_it(tmp_path):
    model = nn.Sequential(OrderedDict(wide=nn.Linear(4, 3), act=nn.ReLU(inplace=True), head=nn.Linear(3, 1)))
    model.wide.weight.data = torch.tensor([[1e30, 0, 0, 0], [-1e30, 0, 0, 0], [0, 0, 0, 0]])
    data = [(torch.zeros(8, 4), torch.zeros(8, 1))]
    data[0][0][5, 0] = 1e30
    origin = watched(tmp_path, model, data, replay=False).origin
    assert place(origin) == (0, "forward", "wide", None)
    assert (origin.counts.posinf, origin.counts.neginf, origin.first_index) == (1, 1, [5, 0])


def test_the_verdict_is_the_same_where_the_device_cannot_be_asked_at_once(tmp_path, as_on_cuda):
    origin = watched(tmp_path, Net(), batches(mine_at=3)).origin
    assert (place(origin), origin.counts.neginf) == ((3, "forward", "mine", "aten.log"), 1)


@pytest.mark.parametrize(("column", "name"), [(0, "x"), (1, "target")])
def test_bad_data(tmp_path, column, name):
    data = batches()
    data[4][column][6, 0] = NAN
    origin = watched(tmp_path, Net(), data).origin
    assert (place(origin), origin.rows) == ((4, "input", name, None), [6])


def test_an_input_in_a_dict_that_is_passed_by_keyword(tmp_path):
    class Reader(nn.Linear):
        def forward(self, *, batch):
            return super().forward(batch["features"])

    model, data = Reader(4, 1), batches()
    data[2][0][1, 1] = INF
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(lambda x: model(batch={"features": x, "id": "a"}), optimizer, data)
    assert place(run_in(tmp_path).origin) == (2, "input", "batch.features", None)


@dataclasses.dataclass(frozen=True)
class Pair:
    fine: torch.Tensor
    spoiled: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda a, b: (a, [None, b]), lambda out: out[1][1]),
        (lambda a, b: {"fine": a, "spoiled": b}, lambda out: out["spoiled"]),
        (Pair, lambda out: out.spoiled),
    ],
    ids=["tuple", "dict", "dataclass"],
)
@pytest.mark.parametrize("replay", [True, False])
def test_structured_outputs(tmp_path, pack, unpack, replay):
    class Split(nn.Module):
        def forward(self, h):
            return pack(h, h.sqrt())

    model = nn.Sequential(OrderedDict(body=nn.Linear(4, 1), split=Split()))
    run = watched(tmp_path, model, batches(), loss_of=lambda out, y: F.mse_loss(unpack(out), y), replay=replay)
    assert place(run.origin) == (0, "forward", "split", "aten.sqrt" if replay else None)


def test_code_outside_the_model_is_the_loss(tmp_path):
    def relative_error(out, y):
        errors = torch.zeros(2, 8, 1)
        errors[1] = (out - y).abs() / y.abs()
        return errors.mean()

    data = batches()
    data[3][1][5] = 0.0
    origin = watched(tmp_path, Net(), data, loss_of=relative_error).origin
    assert place(origin) == (3, "loss", "loss", "aten.div")
    assert (origin.source.function, origin.rows) == ("relative_error", [5])


def test_a_criterion_module_and_a_penalty_on_the_weights(tmp_path):
    model, criterion = Net(), nn.MSELoss()
    run = watched(tmp_path, model, batches(), loss_of=lambda out, y: criterion(out, y) + model.norm.bias.sqrt().sum())
    assert place(run.origin) == (0, "backward", "loss", "SqrtBackward0")


def test_a_write_through_a_view_is_followed(tmp_path):
    class Patch(nn.Module):
        def forward(self, h):
            h = h.clone()
            h[:, 0].mul_(0).log_()
            return h.softmax(0)

    origin = watched(tmp_path, nn.Sequential(nn.Linear(4, 1), Patch()), batches()).origin
    assert place(origin) == (0, "forward", "1", "aten.log_")


def test_what_a_forward_hook_returns_counts_as_its_module_s_output(tmp_path):
    for replay in (True, False):
        model = Net()
        model.first.register_forward_hook(lambda module, args, out: out / 0)
        assert watched(tmp_path / str(replay), model, batches(), replay=replay).origin.tensor == "first"


def test_a_gradient_is_read_before_clipping_spreads_it(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer, replay=False):
        (model(batches()[0][0]).mean() + model.norm.bias.sqrt().sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert (place(origin := run_in(tmp_path).origin), origin.kind) == ((0, "backward", "norm.bias", None), "+inf")


def test_a_slot_that_overflows_under_finite_weights(tmp_path):
    model, data = nn.Linear(4, 1, bias=False), batches()
    data[2][0][0, 3] = 1e24
    run = watched(tmp_path, model, data, loss_of=F.l1_loss)
    assert (place(run.origin), run.status) == ((2, "update", "weight.exp_avg_sq", "aten.addcmul_"), "failed")
    assert model.weight.isfinite().all()


def test_a_buffer_that_overflows_under_a_finite_loss(tmp_path):
    model, data = nn.Sequential(OrderedDict(norm=nn.BatchNorm1d(4), head=nn.Linear(4, 1))), batches()
    data[3][0][0, 1] = 1e25
    run = watched(tmp_path, model, data)
    assert (run.status, place(run.origin)) == ("failed", (3, "state", "norm.running_var", "aten.native_batch_norm"))


def test_a_frozen_weight_that_is_overwritten_and_a_tied_one(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[1].weight = model[0].weight
    model[0].weight.requires_grad_(False)
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, batches(3))
        model[0].weight.data[1, 2] = NAN
        train(model, optimizer, batches(2))
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.tensor, origin.first_index) == (3, "0.weight", [1, 2])


def test_weights_that_were_bad_from_the_start(tmp_path):
    model = Net()
    model.head.bias.data[0] = NAN
    run = watched(tmp_path, model, batches())
    assert (run.origin.tensor, run.advice[0].cause) == ("head.bias", "bad_start")


def test_sparse_gradients(tmp_path):
    model = nn.Embedding(10, 1, sparse=True)
    model.weight.data.abs_()[7] = 0.0
    data = [(torch.tensor([1, 2]), None), (torch.tensor([3, 7]), None)]
    optimizer = torch.optim.SparseAdam(model.parameters())
    run = watched(tmp_path, model, data, optimizer, loss_of=lambda out, _: out.sqrt().sum())
    assert place(run.origin) == (1, "backward", "loss", "SqrtBackward0")


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float8_e5m2, "+inf"), (torch.float8_e4m3fnuz, "nan")])
def test_float8(tmp_path, dtype, kind):
    class Cast(nn.Module):
        def __init__(self, dtype):
            super().__init__()
            self.dtype = dtype
            self.register_buffer("table", torch.ones(2).to(torch.float8_e4m3fn))

        def forward(self, x):
            return x.to(self.dtype)

    model, data = nn.Sequential(Cast(dtype), Cast(torch.float32), nn.Linear(4, 1)), batches()
    data[2][0][1, 1] = 1e6
    origin = watched(tmp_path, model, data).origin
    assert (origin.step, origin.tensor, origin.kind, f"torch.{origin.dtype}") == (2, "0", kind, str(dtype))


def test_complex_and_channels_last(tmp_path):
    class Spectrum(nn.Module):
        def forward(self, image):
            return 1 / torch.fft.fft2(image)

    model = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), Spectrum()).to(memory_format=torch.channels_last)
    data = [(image, None) for image in (torch.rand(3, 2, 4, 4), torch.zeros(3, 2, 4, 4))]
    origin = watched(tmp_path, model, data, loss_of=lambda out, _: out.abs().mean()).origin
    assert (origin.step, origin.tensor, origin.dtype) == (1, "1", "complex64")


def test_a_lazy_model_and_a_module_that_is_added_later(tmp_path):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    optimizer = adam(model)
    data = [(x, x.clone()) for x, _ in batches(2)]
    with tb_nanplugin.watch(tmp_path, model, optimizer, replay=False):
        train(model, optimizer, data)
        model.add_module("late", nn.Linear(4, 4))
        model.late.weight.data.fill_(3e38)
        train(model, optimizer, data)
    assert place(run_in(tmp_path).origin) == (2, "forward", "late", None)


def test_a_probe_gives_its_name_and_may_expect_a_kind(tmp_path):
    class Scored(nn.Linear):
        def forward(self, x):
            padded = tb_nanplugin.probe("padded", F.pad(x, (0, 1), value=-INF), expected="-inf")
            scores = tb_nanplugin.probe("scores", padded.softmax(-1)[:, :4] * x.exp())
            return super().forward(scores)

    data = batches()
    data[4][0][0, 0] = 200.0
    run = watched(tmp_path, Scored(4, 1), data, loss_of=lambda out, y: tb_nanplugin.probe("gap", out - y).abs().mean())
    assert place(run.origin) == (4, "forward", "scores", "aten.exp")
    assert [(value.tensor, value.reason) for value in run.harmless] == [("padded", "expected")]


def test_masked_labels_and_a_buffer_that_starts_infinite_are_benign(tmp_path):
    model, data = Net(), batches()
    model.register_buffer("best", torch.tensor(INF))
    for _, y in data:
        y[::3] = NAN
    run = watched(tmp_path, model, data, loss_of=lambda out, y: (out - y)[~y.isnan()].square().mean())
    assert (run.status, {value.tensor for value in run.harmless}) == ("benign", {"best", "target"})


def test_a_value_that_never_reaches_harm_is_passed_over(tmp_path):
    class WithSideBranch(Net):
        def __init__(self):
            super().__init__()
            self.side = nn.Threshold(70.0, 0.0)

        def forward(self, x):
            self.unused = self.side(x.exp().exp())
            return super().forward(x)

    assert watched(tmp_path, WithSideBranch(), batches(mine_at=3)).origin.tensor == "mine"


def test_bad_arguments(tmp_path):
    model = Net()
    with pytest.raises(TypeError, match="got a str as its optimizer"):
        tb_nanplugin.watch(tmp_path, model, "adam")
    with pytest.raises(TypeError, match="got a dict among its models"):
        tb_nanplugin.watch(tmp_path, [model, {}], adam(model))
    with pytest.raises(ValueError, match="needs the optimizer"):
        tb_nanplugin.watch(tmp_path, model, on_nan="skip")
