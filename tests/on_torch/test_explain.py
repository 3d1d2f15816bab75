"""What `explain` must do in PyTorch beyond tests/conformance/test_explain.py."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tb_nanplugin
from tb_nanplugin import explain
from tests.on_torch.helpers import NAN, Net, adam, assert_same, batches, causes, run_in, state_of, train

(X, Y), (MINED_X, _) = batches(2, mine_at=1)


def birth(found):
    return found.origin.phase, found.origin.tensor, found.origin.op


def take_log(x):
    return torch.log(x)


def test_a_plain_function_bears_its_own_name_and_takes_arrays():
    for argument in (torch.tensor([1.0, 0.0]), np.array([1.0, 0.0])):
        assert birth(explain(take_log, argument)) == ("forward", "take_log", "aten.log")
    assert explain(lambda array: torch.from_numpy(array).log(), np.zeros(2)).origin.op == "aten.log"
    assert explain(Net(), MINED_X.cpu().double().numpy()).origin.rows == [2]


def test_a_bad_argument_is_named_with_its_key():
    found = explain(lambda batch: batch["age"] + batch["size"], batch={"size": X, "age": X.where(X < 1.5, NAN)})
    assert birth(found) == ("input", "batch.age", None)


def test_the_gradients_are_those_that_training_would_take():
    x, weight = torch.zeros(3), torch.ones(3, requires_grad=True)
    assert birth(explain(lambda x: x.sqrt().sum(), x)) == ("backward", "loss", "SqrtBackward0")
    assert explain(lambda x: (weight * x.sqrt()).sum(), x).status == "finite"
    assert explain(lambda x: {"size": x.mean(), "loss": (weight * x).sqrt().sum()}, x).origin.op == "SqrtBackward0"
    assert explain(lambda x: torch.tensor(x.cpu().numpy().sum()), x).status == "finite"
    assert weight.grad is None


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_through_a_checkpoint(use_reentrant):
    def loss(x):
        return checkpoint(torch.sqrt, x, use_reentrant=use_reentrant).sum()

    assert explain(loss, torch.zeros(3, requires_grad=True)).origin.op == "SqrtBackward0"


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_whole_training_step_leaves_no_trace(is_resumed):
    model, table = Net(dropout=0.5), torch.zeros(8, 4)
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, batches(2 * is_resumed))

    def step(x, y):
        table.add_(x.mul_(1.0))
        (loss,) = train(model, optimizer, [(x, y)])
        scheduler.step()
        model.head.bias.data = torch.ones(1)
        model.eval()
        x.zero_()
        return loss.item()

    def everything():
        gradients = [None if weight.grad is None else weight.grad.clone() for weight in model.parameters()]
        counts = [optimizer.param_groups[0]["lr"], scheduler.last_epoch, model.training]
        return state_of(model, optimizer), gradients, counts, table.clone(), X.clone(), torch.get_rng_state()

    before = everything()
    assert explain(step, X, Y).status == "finite"
    assert birth(explain(step, MINED_X, Y)) == ("forward", "mine", "aten.log")
    assert_same(everything(), before)


def test_a_birth_in_the_update_or_in_a_buffer():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), eps=0.0)
    assert birth(explain(lambda x: train(model, optimizer, [(x, Y)]), 0 * X)) == ("update", "Adam", "aten.addcdiv_")

    class Counter(nn.BatchNorm1d):
        def forward(self, x):
            self.running_var = self.running_var / x.min().relu()
            return x

    assert explain(counter := Counter(4), X).origin.op == "aten.div"
    assert counter.running_var.isfinite().all()


def test_only_an_exception_that_a_bad_value_has_caused_is_a_finding():
    found = explain(lambda x: torch.distributions.Normal(x.sqrt(), 1.0, validate_args=True).mean, X)
    assert found.origin.op == "aten.sqrt" and any("ValueError" in fact for fact in found.facts)
    with pytest.raises(RuntimeError, match="shapes"):
        explain(lambda x: x.sqrt() @ x, X)


def test_the_position_in_a_sequence():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 3))
    model[0].weight.data[3] = 3e38
    nn.init.ones_(model[1].weight)
    origin = explain(model, torch.tensor([[0, 1, 2, 0, 1], [0, 1, 2, 3, 1]])).origin
    assert (origin.rows, origin.position) == ([1], 3)


def test_a_class_that_was_chosen_from_nan_is_no_finite_result():
    model = Net()
    assert explain(lambda x: model(x).topk(1).indices, MINED_X).origin.tensor == "mine"
    assert explain(lambda x: x.log().argmax(), X).origin.op == "aten.log"
    assert explain(lambda x: x.log() > 0, X).status == "unknown"


def test_compiled():
    def faulty_compiler(graph, inputs):
        return lambda *given: [result * NAN for result in graph(*given)]

    assert birth(explain(torch.compile(Net(), backend="eager"), MINED_X)) == ("forward", "mine", "aten.log")
    assert explain(torch.compile(take_log, backend="eager"), X.abs()).status == "finite"
    found = explain(torch.compile(lambda x: x.exp(), backend=faulty_compiler), X)
    assert (found.origin.replay, causes(found)) == ("differs", ["compiler_or_device"])


def test_inside_a_watch_block_it_is_no_part_of_the_run(tmp_path):
    optimizer = adam(model := Net())
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for batch in batches(3):
            train(model, optimizer, [batch])
            assert explain(lambda x: F.mse_loss(model(x), Y), MINED_X).origin.tensor == "mine"
    assert ((run := run_in(tmp_path)).status, run.attempts[0].last_step) == ("finite", 2)


EYE, IGNORED = torch.eye(3), torch.full((8,), -100)
REMEDIES = {
    "too_few_elements": (lambda: X[:1].std(0), lambda: X[:1].std(0) if len(X[:1]) > 1 else X.new_zeros(4)),
    "mean of nothing": (lambda: X[X > 99].mean(), lambda: X[X > 99].mean() if (X > 99).any() else X.new_zeros(())),
    "loss of nothing": (lambda: F.mse_loss(X[:0], X[:0]), None),
    "log_or_division_at_zero": (
        lambda: F.cross_entropy(X, IGNORED),
        lambda: F.cross_entropy(X, IGNORED, reduction="sum") / (IGNORED >= 0).sum().clamp(min=1),
    ),
    "equal_eigenvalues": (
        lambda a=0: torch.linalg.eigh(EYE.clone().requires_grad_() + a)[1].sin().mul(X[:3, :3]).sum(),
        lambda: REMEDIES["equal_eigenvalues"][0](torch.diag(1e-4 * torch.arange(3))),
    ),
}


@pytest.mark.parametrize("fault", REMEDIES)
def test_advice(fault):
    fails, mended = REMEDIES[fault]
    assert causes(explain(fails)) == [fault if "_" in fault else "too_few_elements"]
    assert mended is None or explain(mended).status == "finite"
