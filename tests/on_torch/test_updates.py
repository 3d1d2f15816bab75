"""Whatever really changes the weights is followed: its steps are counted, and `on_nan` keeps a bad one out."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F

import tb_nanplugin
from tests.on_torch.helpers import NAN, Net, adam, assert_same, batches, leftovers, place, run_in, state_of, train

MINE = ("forward", "mine", "aten.log")


def backward(model, x, y):
    model.zero_grad()
    (loss := F.mse_loss(model(x), y)).backward()
    return loss


def halves(model):
    weights = list(model.parameters())
    return [torch.optim.Adam(part, 0.01) for part in (weights[:2], weights[2:])]


class Sam(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.base = torch.optim.SGD(self.param_groups, 0.01, momentum=0.5)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["old"] = weight.data.clone()
            weight.add_(0.01 * weight.grad)

    @torch.no_grad()
    def second_step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = self.state[weight]["old"]
        self.base.step()


class Lookahead:
    """It is no torch optimizer."""

    def __init__(self, inner):
        self.inner, self.slow = inner, [weight.detach().clone() for weight in inner.param_groups[0]["params"]]

    def step(self):
        self.inner.step()
        for weight, slow in zip(self.inner.param_groups[0]["params"], self.slow, strict=True):
            weight.data.copy_(slow.lerp_(weight.data, 0.5))


def stepping(*optimizers):
    return lambda model, x, y, index: [backward(model, x, y), *(optimizer.step() for optimizer in optimizers)]


def in_another_order(model):
    first, second = halves(model)
    return [second, first], stepping(first, second)


def one_never_steps(model):
    first, second = halves(model)
    return [first, second], stepping(first)


def one_is_not_listed(model):
    first, second = halves(model)
    return [first], stepping(first, second)


def one_steps_now_and_then(model):
    first, second = halves(model)

    def step(model, x, y, index):
        stepping(first)(model, x, y, index)
        if index % 3 == 1:
            stepping(second)(model, x, y, index)

    return [first, second], step


def one_takes_over(model):
    both = halves(model)
    return both, lambda model, x, y, index: stepping(both[index >= 2])(model, x, y, index)


def adam_then_lbfgs(model):
    both = [adam(model), torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)]
    return both, lambda model, x, y, index: both[index >= 2].step(lambda: backward(model, x, y))


def rebuilt_at_every_step(model):
    return [adam(model)], lambda model, x, y, index: stepping(adam(model))(model, x, y, index)


def sharpness_aware(model):
    def step(model, x, y, index):
        backward(model, x, y)
        sam.first_step()
        backward(model, x, y)
        sam.second_step()

    sam = Sam(model.parameters())
    return [sam], step


def lookahead(model):
    return [wrapper := Lookahead(adam(model))], stepping(wrapper)


def by_hand(model):
    def step(model, x, y, index):
        backward(model, x, y)
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad.data

    return [adam(model)], step


def by_hand_from_autograd_grad(model):
    def step(model, x, y, index):
        weights = list(model.parameters())
        gradients = torch.autograd.grad(F.mse_loss(model(x), y), weights)
        with torch.no_grad():
            torch._foreach_add_(weights, gradients, alpha=-0.01)

    return [adam(model)], step


def partly_by_hand(model):
    def step(model, x, y, index):
        stepping(first)(model, x, y, index)
        with torch.no_grad():
            model.head.bias -= 0.01 * model.head.bias.grad

    first = halves(model)[0]
    return [first], step


def clamped_after_each_micro_batch(model):
    def step(model, x, y, index):
        model.zero_grad()
        for last, rows in enumerate((slice(4), slice(4, None))):
            F.mse_loss(model(x[rows]), y[rows]).backward()
            if last:
                optimizer.step()
            model.head.bias.data.clamp_(-9, 9)

    optimizer = adam(model)
    return [optimizer], step


LOOPS = [
    in_another_order,
    one_never_steps,
    one_is_not_listed,
    one_steps_now_and_then,
    one_takes_over,
    adam_then_lbfgs,
    rebuilt_at_every_step,
    sharpness_aware,
    lookahead,
    by_hand,
    by_hand_from_autograd_grad,
    partly_by_hand,
    clamped_after_each_micro_batch,
]


def run_loop(loop, logdir, data, leave_out=None, listed=True, **options):
    torch.manual_seed(0)
    optimizers, step = loop(model := Net())
    given = optimizers if listed else None
    with tb_nanplugin.watch(logdir, model, given, **options) if logdir else contextlib.nullcontext() as watcher:
        for index, (x, y) in enumerate(data):
            if watcher:
                watcher.note(ids=[100 * index + row for row in range(8)])
            if index != leave_out:
                step(model, x, y, index)
    assert not leftovers(model)
    return model


@pytest.mark.parametrize("loop", LOOPS)
def test_the_steps_are_counted_and_nothing_is_changed(tmp_path, loop):
    data = batches(8, mine_at=4)
    assert_same(state_of(run_loop(loop, tmp_path, data)), state_of(run_loop(loop, None, data)))
    run = run_in(tmp_path)
    assert (run.status, place(run.origin), run.attempts[0].last_step) == ("failed", (4, *MINE), 7)
    assert "noted: ids=402 (at fault)" in run.facts


@pytest.mark.parametrize("loop", [in_another_order, sharpness_aware, by_hand, clamped_after_each_micro_batch])
def test_no_optimizer_need_be_listed(tmp_path, loop):
    run_loop(loop, tmp_path, batches(8, mine_at=4), listed=False)
    assert (place((run := run_in(tmp_path)).origin), run.attempts[0].last_step) == ((4, *MINE), 7)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("bad", [0, 4])
def test_skip_is_as_if_the_batch_had_not_come(tmp_path, loop, bad):
    data = batches(8, mine_at=bad)
    model = run_loop(loop, tmp_path, data, on_nan="skip")
    assert_same(state_of(model), state_of(run_loop(loop, None, data, leave_out=bad)))
    run = run_in(tmp_path)
    assert (run.status, place(run.origin), run.attempts[0].last_step) == ("recovered", (bad, *MINE), 7)
    assert any("did not reach the weights" in fact for fact in run.facts)


@pytest.mark.parametrize("loop", LOOPS)
def test_stop_leaves_the_weights_of_the_step_before(tmp_path, loop):
    data = batches(8, mine_at=4)
    model = run_loop(loop, tmp_path, data, on_nan="stop")
    assert_same(state_of(model), state_of(run_loop(loop, None, data[:4])))
    assert run_in(tmp_path).attempts[0].last_step == 4


@pytest.mark.parametrize("fault", ["pass", "update"])
def test_an_earlier_optimizer_s_update_is_undone_with_its_step(tmp_path, fault):
    model, data = Net(), batches(4)
    first, second = halves(model)
    with (
        pytest.raises(tb_nanplugin.NonFiniteError),
        tb_nanplugin.watch(tmp_path, model, [first, second], on_nan="raise"),
    ):
        for index, (x, y) in enumerate(data):
            before = state_of(model, first), state_of(model, second)
            stepping(first)(model, x, y, index)
            second.param_groups[0]["lr"] = math.inf if (index, fault) == (2, "update") else 0.01
            stepping(second)(model, x, y * (NAN if (index, fault) == (2, "pass") else 1), index)
    assert run_in(tmp_path).origin.step == 2
    assert_same((state_of(model, first), state_of(model, second)), before)


@pytest.mark.parametrize("replay", [True, False])
def test_a_value_born_in_one_update_is_not_laid_on_the_next_optimizer_s_pass(tmp_path, replay):
    first, second = halves(model := Net())
    with tb_nanplugin.watch(tmp_path, model, [first, second], replay=replay):
        for index, (x, y) in enumerate(batches(4)):
            first.param_groups[0]["eps"] = math.nan if index == 2 else 1e-8
            stepping(first)(model, x, y, index)
            stepping(second)(model, x, y, index)
    assert place(run_in(tmp_path).origin) == (2, "update", "first.weight", "aten.add_" if replay else None)


def test_a_closure_that_tests_for_nan_gives_no_step_up(tmp_path):
    optimizer = torch.optim.LBFGS((model := Net()).parameters(), 0.1, max_iter=3)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for x, y in batches(4, mine_at=1):
            optimizer.step(lambda x=x, y=y: (loss := backward(model, x, y), loss.isnan())[0])
    assert ((run := run_in(tmp_path)).origin.step, run.attempts[0].last_step) == (1, 3)


def test_a_tame_update_of_adam_is_not_copied(tmp_path, monkeypatch):
    copied, clone = [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: copied.append(tensor.shape) or clone(tensor))
    optimizer = adam(model := Net())
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan="skip"):
        train(model, optimizer, batches(3, rows=5))
        assert model.first.weight.shape not in copied
        optimizer.param_groups[0]["eps"] = 0.0
        train(model, optimizer, batches(3, rows=5))
    assert copied.count(model.first.weight.shape) == 3  # The weight and its two slots, once for all steps.


@pytest.mark.parametrize("how", ["data", "new Parameter"])
def test_a_parameter_that_forward_writes_is_state(tmp_path, how):
    class Quantizer(nn.Linear):
        def forward(self, x):
            mean = 0.9 * self.codebook + 0.1 * x.square().mean()
            if how == "data":
                self.codebook.data.copy_(mean)
            else:
                self.codebook = nn.Parameter(mean, requires_grad=False)
            return super().forward(x.clamp(max=5))

    model, data = Quantizer(4, 1), batches()
    model.codebook, data[3][0][0, 0] = nn.Parameter(torch.zeros(1), requires_grad=False), 1e30
    with tb_nanplugin.watch(tmp_path, model, optimizer := adam(model), on_nan="skip"):
        train(model, optimizer, data)
    run = run_in(tmp_path)
    assert (run.status, place(run.origin)) == ("recovered", (3, "state", "codebook", "aten.pow"))
    assert model.codebook.isfinite().all()


def test_plain_tensors_are_watched_through_their_optimizer(tmp_path):
    sigma = torch.tensor(0.3, requires_grad=True)
    optimizer = torch.optim.SGD([sigma], 0.02)
    with tb_nanplugin.watch(tmp_path, optimizer=optimizer):
        losses = [
            (optimizer.zero_grad(), (loss := sigma.log()).backward(), optimizer.step(), loss)[-1] for _ in range(6)
        ]
    first = next(step for step, loss in enumerate(losses) if loss.isnan())
    assert place(run_in(tmp_path).origin) == (first, "loss", "loss", "aten.log")


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_gradients_from_torch_func(tmp_path, on_nan):
    optimizer = adam(model := nn.Linear(4, 1))
    per_sample = vmap(grad(lambda weights, x: functional_call(model, weights, (x,)).square().sum()), (None, 0))
    data = batches()
    data[2][0][3, 1] = NAN
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan=on_nan):
        for x, _ in data:
            for name, gradient in per_sample({k: v.detach() for k, v in model.named_parameters()}, x).items():
                model.get_parameter(name).grad = gradient.mean(0)
            optimizer.step()
    run = run_in(tmp_path)
    assert (place(run.origin), run.origin.rows, len(run.limits)) == ((2, "input", "input", None), [3], 1)
    assert model.weight.isfinite().all() == (on_nan == "skip")


def test_an_optimizer_that_steps_in_the_backward_pass_is_not_claimed_to_be_held_back(tmp_path):
    model = Net()
    optimizers = {weight: torch.optim.SGD([weight], 0.01) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda w: optimizers[w].step() or optimizers[w].zero_grad())
    with tb_nanplugin.watch(tmp_path, model, list(optimizers.values()), on_nan="stop"):
        for x, y in batches(mine_at=3):
            F.mse_loss(model(x), y).backward()
    run = run_in(tmp_path)
    assert (run.status, run.origin.step, run.origin.tensor) == ("failed", 3, "mine")
    assert "weight" in run.incidents[0].reached and "during the backward pass" in run.limits[0]


def test_with_no_update_at_all_each_backward_pass_is_a_step(tmp_path):
    with tb_nanplugin.watch(tmp_path, model := Net()):
        for x, y in batches(mine_at=3):
            F.mse_loss(model(x), y).backward()
    assert (place((run := run_in(tmp_path)).origin), run.attempts[0].last_step) == ((3, *MINE), 5)


def test_a_write_after_the_last_step_is_seen(tmp_path):
    optimizer = adam(model := Net())
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, batches(3))
        model.head.bias.data.div_(0)
    assert ((run := run_in(tmp_path)).status, run.origin.tensor) == ("failed", "head.bias")
