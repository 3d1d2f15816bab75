"""Births in an optimizer's update, and learning rates that are no numbers."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import tb_nanplugin
from tests.on_torch.helpers import DEVICE, NAN, assert_same, batches, causes, place, run_in, state_of, train, watched


class Normalised(torch.optim.Optimizer):
    """Each weight moves by the same distance."""

    def __init__(self, weights, eps=0.0):
        super().__init__(weights, {"lr": 0.01, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= group["lr"] * self.direction(weight, group["eps"])

    def direction(self, weight, eps):
        return weight.grad / (weight.grad.norm() + eps)  # born


class NormalisedInPlace(Normalised):
    def direction(self, weight, eps):
        return weight.grad.data.div_(weight.grad.norm() + eps)  # born


class NormalisedMomentum(Normalised):
    def direction(self, weight, eps):
        unit = weight.grad / (weight.grad.norm() + eps)  # born
        return self.state[weight].setdefault("average", torch.zeros_like(weight)).lerp_(unit, 0.1)


class WithListsOfItsOwn(Normalised):
    def __init__(self, weights, eps=0.0):
        super().__init__(weights := list(weights), eps)
        self.averages, self.steps = [torch.zeros_like(weight) for weight in weights], 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for weight, average in zip(self.param_groups[0]["params"], self.averages, strict=True):
            if weight.grad is not None:
                unit = weight.grad / (weight.grad.norm() + self.defaults["eps"])  # born
                weight -= 0.01 * average.lerp_(unit, 0.1)


def ignoring_step(number):
    """A loss that is flat in one step, so that every gradient is zero."""
    steps = iter(range(100))
    return lambda prediction, y: (prediction - y).square().mean() * (next(steps) != number)


@pytest.mark.parametrize("kind", [Normalised, NormalisedInPlace, NormalisedMomentum, WithListsOfItsOwn])
def test_the_line_in_an_optimizer_of_the_users(tmp_path, kind):
    def run_with(logdir, eps):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        optimizer = kind(model.parameters(), eps)
        return watched(logdir, model, batches(5), optimizer, ignoring_step(3)), optimizer

    run, optimizer = run_with(tmp_path / "bad", 0.0)
    assert place(run.origin)[:3] == (3, "update", "weight")
    assert run.origin.op.startswith("aten.div")
    assert run.origin.source.code.endswith("# born")
    assert causes(run) == ["zero_gradient"]
    assert any("reconstruct" in fact for fact in run.facts)
    assert any("weight.average" in fact for fact in run.facts) == (kind is NormalisedMomentum)
    assert getattr(optimizer, "steps", 5) == 5
    assert run_with(tmp_path / "mended", 1e-8)[0].status == "finite"


@pytest.mark.parametrize("options", [{"on_nan": "skip"}, {"capsule": True, "every": 1}])
def test_with_a_copy_at_hand_it_is_no_reconstruction(tmp_path, options):
    model = nn.Linear(4, 1)
    run = watched(tmp_path, model, batches(5), NormalisedMomentum(model.parameters()), ignoring_step(3), **options)
    assert place(run.origin) == (3, "update", "weight", "aten.div")
    assert not any("reconstruct" in fact for fact in run.facts)


@pytest.mark.parametrize("kernel", [{}, {"foreach": True}, {"fused": True}])
def test_the_op_in_a_built_in_optimizer_and_no_trace_of_the_search(tmp_path, kernel):
    def build():
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        return model, torch.optim.Adam(model.parameters(), eps=0.0, **kernel)

    data = [(x * torch.tensor([1, 1, 0, 1]), y) for x, y in batches(1)]
    model, optimizer = build()
    run = watched(tmp_path, model, data, optimizer)
    assert place(run.origin) == (0, "update", "weight", "aten.addcdiv_")
    assert (run.origin.source.code, run.origin.first_index) == ("optimizer.step()", [0, 2])
    assert run.origin.stack[-1].file.endswith("adam.py")
    assert causes(run) == ["zero_gradient"]
    twin, twins_optimizer = build()
    train(twin, twins_optimizer, data)
    assert_same(state_of(model, optimizer), state_of(twin, twins_optimizer))


def test_a_slot_that_leaves_its_range_and_stays_finite(tmp_path):
    class Tracking(Normalised):
        def direction(self, weight, eps):
            variance = self.state[weight].setdefault("variance", torch.ones_like(weight))
            variance -= (variance - weight.grad**2).sign() * 3 * weight.grad**2
            return weight.grad / variance.sqrt()  # born

    model, data = nn.Linear(2, 1, bias=False), [(torch.tensor([[0.1, size]]), None) for size in (0.1, 0.1, 0.9)]
    origin = watched(tmp_path, model, data, Tracking(model.parameters()), lambda out, _: out.sum()).origin
    assert (place(origin), origin.first_index) == ((2, "update", "weight", "aten.sqrt"), [0, 1])


def test_a_weight_that_overflows(tmp_path):
    model = nn.Linear(1, 1, bias=False).half()
    nn.init.constant_(model.weight, 40_000)
    data = [(torch.full((1, 1), -0.5).half(), None)] * 4
    run = watched(tmp_path, model, data, torch.optim.SGD(model.parameters(), 2e4), lambda out, _: out.sum())
    assert place(run.origin) == (2, "update", "weight", "aten.add_")


def test_the_gradient_is_kept_from_the_next_optimizers_backward_pass(tmp_path):
    critic, generator, loss_of = nn.Linear(4, 1), nn.Sequential(nn.Linear(4, 4)), ignoring_step(2)
    optimizers = [Normalised(critic.parameters()), torch.optim.SGD(generator.parameters(), 0.01)]
    with tb_nanplugin.watch(tmp_path, [critic, generator], optimizers):
        for x, y in batches(3):
            train(critic, optimizers[0], [(x, y)], loss_of)
            optimizers[1].zero_grad()
            critic(generator(x)).mean().backward()
            optimizers[1].step()
    assert place(run_in(tmp_path).origin) == (2, "update", "Linear.weight", "aten.div")


@pytest.mark.parametrize("kind", [torch.optim.Adam, Normalised])
def test_an_optimizer_is_not_blamed_for_a_gradient_that_came_bad(tmp_path, kind):
    model = nn.Linear(4, 1)
    optimizer = kind(model.parameters())
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        model(torch.ones(2, 4)).sum().backward()
        model.weight.grad.mul_(NAN)
        optimizer.step()
    origin = run_in(tmp_path).origin
    assert origin.op is None
    assert "between the backward pass and the update" in origin.replay_reason


def decay(step, last=3):
    left = np.sqrt(1 - step / last)  # born
    return 0.01 * left


class Decay(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [math.inf if self.last_epoch > 3 else 0.01]  # born


class Warmup:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = 0.01 if self.steps < 4 else NAN  # born


SCHEDULERS = {"lambda": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, decay), "class": Decay}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("on_nan", ["continue", "stop"])
@pytest.mark.parametrize("how", ["lambda", "class", "tensor", "plain object"])
def test_a_bad_learning_rate_is_the_origin_with_its_schedules_line(tmp_path, how, on_nan):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.1) if how == "tensor" else 0.1)
    scheduler = Warmup(optimizer) if how == "plain object" else SCHEDULERS.get(how, SCHEDULERS["lambda"])(optimizer)
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan=on_nan, every=1000):
        for batch in batches(6):
            train(model, optimizer, [batch])
            scheduler.step()
    run = run_in(tmp_path)
    assert place(run.origin) == (4, "update", "learning_rate", None)
    assert run.origin.source.code.endswith("# born")
    assert causes(run) == ["bad_learning_rate"]
    assert model.weight.isfinite().all() == (on_nan == "stop")


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("is_mended", [False, True])
def test_a_rate_that_the_loop_sets_by_hand(tmp_path, is_mended):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), fused=DEVICE != "cpu")
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for step, batch in enumerate(batches(6)):
            at = min(step, 3) if is_mended else step
            rate = decay(at)
            for group in optimizer.param_groups:
                group["lr"] = rate
            train(model, optimizer, [batch])
    run = run_in(tmp_path)
    lines = run.origin and [frame.code for frame in run.origin.stack[-2:]]
    assert lines == (None if is_mended else ["rate = decay(at)", "left = np.sqrt(1 - step / last)  # born"])
