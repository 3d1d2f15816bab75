"""The op, the line and the advice; and that the advised remedy works."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_nanplugin
from tb_nanplugin._watch.replay import policy
from tests.on_torch.helpers import (
    DEVICE,
    INF,
    NAN,
    Net,
    adam,
    assert_same,
    batches,
    causes,
    place,
    run_in,
    state_of,
    train,
    watched,
)


class Formula(nn.Module):
    """Applies a function to the batch, which reaches it through a weight and yet unchanged."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * (self.gain / self.gain.detach()))


def attend(x, fill):
    return x.masked_fill(x > 5, fill).softmax(-1)


FAULTS = {
    "log_or_division_at_zero": (0.0, "forward", "aten.log", lambda x: x.log(), lambda x: x.clamp(min=1e-7).log()),
    "outside_domain": (-1.0, "forward", "aten.sqrt", lambda x: x.sqrt(), lambda x: x.clamp(min=1e-7).sqrt()),
    "exp_overflow": (99.0, "forward", "aten.exp", lambda x: x.exp(), F.softplus),
    "float16_range": (300.0, "forward", "aten.pow", lambda x: x.half() ** 2, lambda x: x.bfloat16() ** 2),
    "masked_row": (9.0, "forward", "aten._softmax", lambda x: attend(x, -INF), lambda x: attend(x, -1e9)),
    "infinite_derivative": (1.0, "backward", "AcosBackward0", lambda x: x.acos(), lambda x: x.clamp(max=0.999).acos()),
    "where_trap": (
        -1.0,
        "backward",
        "SqrtBackward0",
        lambda x: torch.where(x > 0, x.sqrt(), 0.0),
        lambda x: torch.where(x > 0, torch.where(x > 0, x, 1.0).sqrt(), 0.0),
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_cause_is_explained_and_its_remedy_works(tmp_path, cause):
    planted, phase, op, faulty, mended = FAULTS[cause]
    data = [(torch.full((4, 3), 0.5), None) for _ in range(4)]
    data[1][0][0, 0] = 9.0 if cause == "masked_row" else 0.5
    data[2][0][1] = planted

    def run(function):
        model = nn.Sequential(Formula(function))
        return watched(tmp_path / str(id(function)), model, data, loss_of=lambda out, _: out.float().mean())

    failed = run(faulty)
    assert (failed.origin.step, failed.origin.tensor, causes(failed)) == (2, "0", [cause])
    if cause != "where_trap":  # There the NaN is as much the forward sqrt's as its derivative's.
        assert (failed.origin.phase, failed.origin.op) == (phase, op)
    assert failed.origin.source.file == __file__
    assert run(mended).origin is None


def test_an_epsilon_that_float16_loses(tmp_path):
    def run(eps):
        model = nn.Embedding(4, 1).half()
        data = [(torch.tensor([0]), torch.full((1, 1), 9.0).half())] * 3
        return watched(tmp_path / str(eps), model, data, torch.optim.Adam(model.parameters(), eps=eps))

    assert (causes(run(1e-8)), run(1e-3).status) == (["float16_epsilon"], "finite")


def test_a_diverging_learning_rate(tmp_path):
    def run(rate):
        model = nn.Linear(4, 1)
        return watched(tmp_path / str(rate), model, batches(40), torch.optim.SGD(model.parameters(), rate))

    assert (causes(run(30.0)), run(0.03).status) == (["diverging_learning_rate"], "finite")


def test_a_mean_over_no_labels(tmp_path):
    data = [(x, torch.full((8,), -100 if index == 3 else 1)) for index, (x, _) in enumerate(batches())]
    run = watched(tmp_path, nn.Linear(4, 3), data, loss_of=F.cross_entropy)
    assert (place(run.origin), run.status) == ((3, "loss", "loss", "aten.nll_loss_forward"), "recovered")


@pytest.mark.parametrize("accelerator", [False, True])
def test_an_earlier_mask_is_not_blamed_for_a_padded_row(tmp_path, request, accelerator):
    if accelerator:
        request.getfixturevalue("as_on_cuda")

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.attn = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, x):
            return self.attn(x, x, x, key_padding_mask=x[..., 0] == 0)[0]

    data = [(torch.rand(3, 5, 4) * (torch.arange(5) < 3)[:, None], torch.zeros(3, 5, 4)) for _ in range(4)]
    data[2][0][1] = 0
    origin = watched(tmp_path, Attention(), data).origin
    assert (place(origin), origin.rows) == ((2, "forward", "attn", "aten._softmax"), [1])


def test_the_random_state_is_that_of_the_failing_step(tmp_path):
    model = nn.Sequential(nn.Dropout(0.002), Formula(torch.log))
    data = [(torch.ones(8, 8), None)] * 60
    torch.manual_seed(4)
    dropped = next((step, mask) for step in range(60) if (mask := F.dropout(data[0][0], 0.002) == 0).any())
    torch.manual_seed(4)
    origin = watched(tmp_path, model, data, loss_of=lambda out, _: out.mean()).origin
    assert (origin.step, origin.first_index, origin.op) == (dropped[0], dropped[1].nonzero()[0].tolist(), "aten.log")


def test_an_input_buffer_that_the_loop_refills(tmp_path):
    model, buffer = Net(), torch.empty(8, 4)
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for x, y in batches(3, mine_at=1):
            F.mse_loss(model(buffer.copy_(x)), y).backward()
        optimizer.step()
    assert place(run_in(tmp_path).origin) == (0, "forward", "mine", "aten.log")


def test_a_fault_that_does_not_come_again_differs(tmp_path):
    glitches = iter([0.0, 0.0, INF])
    run = watched(tmp_path, nn.Sequential(nn.Linear(4, 1), Formula(lambda x: x + next(glitches, 0.0))), batches())
    assert (place(run.origin), run.origin.replay) == ((2, "forward", "1", None), "differs")
    assert causes(run) == ["compiler_or_device"]


def test_a_metric_object_does_not_count_the_batch_twice(tmp_path):
    seen = []
    metric = Formula(lambda out: seen.append(out) or out.mean())
    run = watched(tmp_path, Net(), batches(mine_at=3), loss_of=lambda out, y: (metric(out), F.mse_loss(out, y))[1])
    assert (run.origin.op, len(seen)) == ("aten.log", 6)


def test_only_a_capsule_needs_a_copy_of_the_weights_and_so_a_budget(tmp_path, monkeypatch, said):
    monkeypatch.setattr(policy, "BUDGET_BYTES", 300)
    assert watched(tmp_path / "in place", Net(), batches(mine_at=3)).origin.op == "aten.log"
    origin = watched(tmp_path / "auto", Net(), batches(mine_at=3), capsule=True, every=1).origin
    assert (origin.tensor, origin.replay, len(said("there will be no replay"))) == ("mine", "unavailable", 1)
    assert (
        watched(tmp_path / "forced", Net(), batches(mine_at=3), capsule=True, every=1, replay=True).origin.op
        == "aten.log"
    )


def test_the_capsule_reproduces_the_failure(tmp_path):
    model, data = Net(), batches(mine_at=3)
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer, capsule=True):
        train(model, optimizer, data[:3])
        before = state_of(model)
        train(model, optimizer, data[3:])

    capsule = {
        name: torch.as_tensor(a, device=DEVICE)
        for name, a in np.load(tmp_path / run_in(tmp_path).origin.capsule).items()
    }
    model = Net()
    model.load_state_dict({name.removeprefix("weights/"): a for name, a in capsule.items()}, strict=False)
    assert_same(state_of(model), before)
    assert_same(capsule["batch/x"], data[3][0])
    assert F.mse_loss(model(capsule["batch/x"]), capsule["batch/target"]).isnan()


def test_what_a_replay_cannot_repeat_is_not_laid_on_the_device(tmp_path):
    hooked = Net()
    hooked.head.bias.register_hook(lambda gradient: gradient / 0)
    origin = watched(tmp_path / "hooked", hooked, batches()).origin
    assert (origin.tensor, origin.phase, origin.replay) == ("head.bias", "backward", "unavailable")
    data = batches()
    data[3][0][0, 0] = INF
    origin = watched(tmp_path / "scripted", torch.jit.script(nn.Linear(4, 1)), data).origin
    assert (origin.step, origin.phase, origin.replay) == (3, "input", "unavailable")


def test_statistics_that_were_poisoned_earlier_are_not_blamed_for_a_later_fault(tmp_path):
    data = batches(mine_at=4)
    data[1][0][0, 1] = -1e25
    run = watched(tmp_path, Net(), data)
    assert [incident.origin.tensor for incident in run.incidents] == ["norm.running_var", "mine"]


def test_a_nan_that_is_written_down_is_laid_on_the_op_that_uses_it(tmp_path):
    model = nn.Sequential(nn.Linear(4, 1), Formula(lambda h: h * torch.tensor(torch.nan)))
    assert place(watched(tmp_path, model, batches()).origin) == (0, "forward", "1", "aten.mul")


@torch.library.custom_op("tests::faulty_kernel", mutates_args=())
def faulty_kernel(h: torch.Tensor) -> torch.Tensor:
    return h.clone() if h.is_cpu and h.storage_offset() == 0 else h * NAN


def test_an_op_that_fails_on_the_accelerator_alone_makes_the_device_suspect(tmp_path, as_on_cuda):
    # Without a GPU, a kernel that misreads a view plays the faulty one: the copy for the CPU is no view.
    faulty = Formula(lambda h: h + faulty_kernel(h.detach()[1:]).sum())
    run = watched(tmp_path / "faulty", nn.Sequential(nn.Linear(4, 1), faulty), batches())
    assert (*place(run.origin), run.origin.replay) == (0, "forward", "1", "tests.faulty_kernel", "differs")
    assert "not on the CPU" in run.origin.replay_reason
    assert watched(tmp_path / "model", Net(), batches(mine_at=3)).origin.replay == "reproduced"
