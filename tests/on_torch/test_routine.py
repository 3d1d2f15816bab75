"""A step or a call that was only journalled gets the verdict of one that is read in full."""

import contextlib
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_nanplugin
from tb_nanplugin._adapters.torch.replay.ambient import RandomState
from tb_nanplugin._adapters.torch.routine.journal import Journal
from tests.on_torch.helpers import (
    DEVICE,
    INF,
    NAN,
    TRIGGER,
    Net,
    adam,
    assert_same,
    batches,
    causes,
    run_in,
    state_of,
    train,
    watched,
)
from tests.on_torch.test_replay import Formula
from tests.on_torch.test_tripwire import NEVER, Steep, Unnormed, summary, surprise

LATE = 12


@pytest.fixture
def catch_ups(monkeypatch):
    """For each, how many entries the journal had."""
    lengths, play = [], Journal.play
    monkeypatch.setattr(Journal, "play", lambda journal: (lengths.append(len(journal.entries)), play(journal)))
    return lengths


class Moody(Net):
    """Its fault depends on all that a pass begins with: its input, a buffer, an attribute and the random states."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen += 1
        x += 1
        draw = torch.rand(()).item() + random.random() + np.random.randn() + x.sum().item()
        fatal = self.calls == self.seen == LATE + 1 and DRAWS.setdefault("fatal", draw) == draw
        return self.head(self.mine(self.first(x), torch.full((len(x),), fatal)))


DRAWS = {}


def step(model, optimizer, x, y, loss_of=F.mse_loss, then=lambda: None):
    optimizer.zero_grad()
    loss_of(model(x), y).backward()
    then()
    optimizer.step()


def marking(column, value):
    def mark(model, optimizer, x, y, is_late):
        (x, y)[column][2, 0] = value if is_late else 1.0
        step(model, optimizer, x, y)

    return mark


def with_loss(loss_of):
    def run(model, optimizer, x, y, is_late):
        y[2, 0] = 0.0 if is_late else 1.0
        step(model, optimizer, x, y, loss_of)

    return run


def of_a_list(out, y):
    parts = [out / y, F.dropout(out, 0.5)]
    joined = torch.cat(parts)
    parts.clear()
    return joined.mean()


def in_place_when_late(out, y):
    return out.div_(y).mean() if (y == 0).any() else out.mean()


def always_in_place(out, y):
    (errors := out - 1).div_(y)
    errors[0] = 0.0
    return errors.mean().mul_(2)


def overwriting_the_target(out, y):
    loss = (out / y.clone()).mean() if y.all() else (out * y.reciprocal()).mean()
    if not y.all():
        y.fill_(1.0)
    return loss


def giving_up(model, optimizer, x, y, is_late):
    y[2, 0] = 0.0 if is_late else 1.0
    optimizer.zero_grad()
    if (loss := (model(x) / y).mean()).isfinite():
        loss.backward()
        optimizer.step()


def crashing(model, optimizer, x, y, is_late):
    x[2, 0] = TRIGGER * is_late
    step(model, optimizer, x, y, surprise)


def inflating(model, optimizer, x, y, is_late):
    step(model, optimizer, x, y, then=lambda: is_late and model.head.bias.grad.mul_(INF))


def poisoning_a_slot(model, optimizer, x, y, is_late):
    if is_late:
        optimizer.state[model.head.bias]["exp_avg"].fill_(NAN)
    step(model, optimizer, x, y)


def poisoning_a_frozen_weight(model, optimizer, x, y, is_late):
    model.norm.requires_grad_(False) if not optimizer.state else None
    if is_late:
        model.norm.bias[0] = NAN
    step(model, optimizer, x, y)


def probing(model, optimizer, x, y, is_late):
    step(model, optimizer, x, y, lambda out, y: (tb_nanplugin.probe("odd", out / 0) if is_late else out).mean())


def autocasting(model, optimizer, x, y, is_late):
    x[2, 0] = TRIGGER * is_late
    step(torch.autocast(DEVICE, torch.bfloat16)(model), optimizer, x, y, lambda out, y: out.float().mean())


CRITERION = nn.MSELoss()
PROGRAMS = {
    "input": (Net, marking(0, NAN), "x"),
    "target": (Net, marking(1, INF), "target"),
    "forward": (lambda: Net(dropout=0.3), marking(0, TRIGGER), "mine"),
    "backward": (Steep, marking(0, 0.0), "Steep"),
    "state": (Net, marking(0, -1e25), "norm.running_var"),
    "all that a pass begins with": (Moody, marking(1, 1.0), "mine"),
    "a list that changes": (Net, with_loss(of_a_list), "loss"),
    "a criterion": (Net, with_loss(lambda out, y: CRITERION(out / y, y)), "loss"),
    "an op in place": (Net, with_loss(in_place_when_late), "loss"),
    "ops in place on their own results": (Net, with_loss(always_in_place), "loss"),
    "a target that is overwritten": (Net, with_loss(overwriting_the_target), ""),
    "given up": (Net, giving_up, "loss"),
    "crash": (Net, crashing, "mine"),
    "gradient": (Net, inflating, "head.bias"),
    "slot": (Net, poisoning_a_slot, "head.bias"),
    "frozen": (Unnormed, poisoning_a_frozen_weight, "norm.bias"),
    "probe": (Net, probing, "loss"),
    "autocast": (Net, autocasting, "mine"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_step_that_leaves_its_routine(tmp_path, catch_ups, name):
    def run(every):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        optimizer = adam(model := make())
        watching = tb_nanplugin.watch(tmp_path / str(every), model, optimizer, every=every, on_nan=on_nan)
        with pytest.raises(ValueError) if name == "crash" else contextlib.nullcontext(), watching as watcher:
            for number, (x, y) in enumerate(batches(LATE + 3)):
                watcher.note(batch=number)
                catch_ups.clear() if number == LATE - 1 else None
                assert number != LATE or not catch_ups
                program(model, optimizer, x, y, number == LATE)
        run = run_in(tmp_path / str(every))
        return (state_of(model, optimizer), torch.rand(())), summary(run), run.origin

    (make, program, tensor), on_nan = PROGRAMS[name], "skip" if name in ("forward", "state", "gradient") else "continue"
    (full_state, full, expected), (thin_state, thin, origin) = run(1), run(NEVER)
    assert (thin, origin.source, origin.notes) == (full, expected.source, {"batch": LATE})
    assert (origin.step, origin.tensor.startswith(tensor), origin.replay != "differs") == (LATE, True, True)
    assert catch_ups or name == "frozen"
    assert_same(thin_state, full_state)


@pytest.mark.parametrize("device_paths", [False, True])
def test_weights_that_run_away_are_recorded(tmp_path, request, device_paths):
    if device_paths:
        request.getfixturevalue("as_on_cuda")
    optimizer = torch.optim.SGD((model := nn.Sequential(nn.Linear(4, 1))).parameters(), 0.01)
    with tb_nanplugin.watch(tmp_path, model, optimizer, every=NEVER):
        train(model, optimizer, batches(LATE))
        optimizer.param_groups[0]["lr"] = 9.0
        train(model, optimizer, batches(25))
    assert "diverging_learning_rate" in causes(run_in(tmp_path))


def test_a_harmless_input_is_still_seen(tmp_path):
    data = batches(LATE + 2)
    data[LATE][0][0, 0] = INF
    assert watched(tmp_path, Net(), data, every=NEVER).status == "benign"


@pytest.mark.parametrize("fault", ["loss", "fed back", "result"])
def test_a_call_that_leaves_its_routine(tmp_path, catch_ups, fault):
    def run(every):
        torch.manual_seed(0)
        optimizer = adam(model := nn.Sequential(nn.Linear(4, 4), Formula(lambda h: h / scale[0])))
        with tb_nanplugin.watch(tmp_path / str(every), model, optimizer, every=every) as watcher:
            train(model, optimizer, [(x := torch.ones(2, 4), x)] * 3)
            with torch.no_grad():
                for call in range(1, LATE + 1):
                    watcher.note(call=call)
                    scale[0] = float(fault != "result" or call != LATE)
                    x = model.eval()(x) / float(fault == "result" or call != LATE - (fault == "fed back"))
                    x.mean() if fault == "loss" else None
        scale[0] = 1.0
        run = run_in(tmp_path / str(every))
        return summary(run), run.origin.source

    scale = [1.0]
    assert run(1) == run(NEVER)
    assert (run_in(tmp_path / str(NEVER)).origin.op, len(catch_ups)) == ("aten.div", 1)


def test_a_routine_makes_few_python_calls(tmp_path):
    def calls(action):
        files = []
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
        action()
        sys.setprofile(None)
        return sum(tb_nanplugin.__path__[0] in file for file in files)

    optimizer = adam(model := Net())
    with tb_nanplugin.watch(tmp_path, model, optimizer, every=NEVER):
        assert min(calls(lambda batch=batch: train(model, optimizer, [batch])) for batch in batches(LATE)) < 320
        with torch.no_grad():
            assert min(calls(lambda x=x: model.eval()(x)) for x, _ in batches()) < 100


@pytest.mark.parametrize("draw", [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn])
def test_a_random_state_is_not_taken_for_the_last(draw):
    for _ in range(700):  # Past the twister's 624 words.
        state, first = RandomState([]), draw()
        state.restore()
        assert draw() == first
