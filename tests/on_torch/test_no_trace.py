"""A replay changes no later result, whatever a module keeps between its calls."""

import collections
import contextlib
import itertools
import os
import queue
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_nanplugin
from tests.on_torch.helpers import (
    DEVICE,
    NAN,
    Net,
    adam,
    assert_same,
    batches,
    leftovers,
    place,
    run_in,
    train,
    watched,
)


def grown(container, add):
    add(container)
    return len(container)


def counted(owner, key):
    owner[key] += 1
    return float(owner[key])


KINDS = {
    "int": (lambda: 0, lambda module: counted(vars(module), "kept")),
    "deque": (collections.deque, lambda module: grown(module.kept, lambda bank: bank.append(torch.ones(1)))),
    "dict of lists": (lambda: {0: []}, lambda module: grown(module.kept[0], lambda items: items.append(1))),
    "Counter": (collections.Counter, lambda module: counted(module.kept, "a")),
    "NumPy's generator": (lambda: np.random.default_rng(0), lambda module: module.kept.random()),
    "Python's generator": (lambda: random.Random(0), lambda module: module.kept.random()),
    "array": (lambda: np.zeros(1), lambda module: counted(module.kept, 0)),
    "object": (lambda: types.SimpleNamespace(n=0), lambda module: counted(vars(module.kept), "n")),
    "tensor in a list": (lambda: [torch.zeros(())], lambda module: counted(module.kept, 0)),
    "frozen Parameter": (lambda: nn.Parameter(torch.zeros(1), False), lambda module: counted(module.kept.data, 0)),
    "iterator": (itertools.count, lambda module: next(module.kept)),
}


class Keeper(nn.Linear):
    """Its result depends on what it keeps. It takes the log of 0 when that is `fatal`."""

    def __init__(self, kind, fatal=None, idle_calls=0):
        super().__init__(4, 1)
        make, self.advance = KINDS[kind]
        self.kept, self.unused, self.fatal, self.idle_calls, self.seen = make(), iter([1]), fatal, idle_calls, ()

    def forward(self, x):
        self.idle_calls -= 1
        value = self.advance(self) if self.idle_calls < 0 else 0.0
        self.seen += (value,)
        return super().forward(x) * (1 + 0.1 * value) + torch.tensor(float(value != self.fatal)).log()


def skipping(logdir, **options):
    torch.manual_seed(0)
    optimizer = adam(model := Keeper(**options))
    with tb_nanplugin.watch(logdir, model, optimizer) if logdir else contextlib.nullcontext():
        for x, y in batches(8):
            if (loss := F.mse_loss(model(x), y)).isfinite():
                loss.backward()
                optimizer.step()
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_the_replay_begins_where_the_pass_did_and_leaves_no_trace(tmp_path, kind):
    fatal = skipping(None, kind=kind).seen[5]
    plain, model = (skipping(logdir, kind=kind, fatal=fatal) for logdir in (None, tmp_path))
    assert model.seen == plain.seen
    assert_same(model.weight, plain.weight)
    origin = run_in(tmp_path).origin
    expected = ("unavailable", None) if kind == "iterator" else ("reproduced", "aten.log")
    assert (origin.step, origin.replay, origin.op) == (5, *expected)


def test_state_that_was_not_saved_is_put_back_and_the_device_is_not_blamed(tmp_path):
    plain, model = (skipping(logdir, kind="deque", fatal=1, idle_calls=5) for logdir in (None, tmp_path))
    origin = run_in(tmp_path).origin
    assert (model.seen, origin.step, origin.replay) == (plain.seen, 5, "unavailable")
    assert "not saved" in origin.replay_reason


def test_an_iterator_does_not_rule_out_the_replay_of_the_last_step(tmp_path):
    data = batches()
    data[3][1][0] = NAN
    assert watched(tmp_path, Keeper("iterator"), data, on_nan="stop").origin.replay == "reproduced"


def test_a_queue_that_forward_reaches_outside_its_module_is_left_alone(tmp_path):
    class Taker(Net):
        def forward(self, x):
            return super().forward(x) * gains.get_nowait()

    gains = queue.Queue()
    for _ in range(7):
        gains.put(1.0)
    origin = watched(tmp_path, Taker(), batches(mine_at=3)).origin
    assert (origin.tensor, origin.replay, gains.qsize()) == ("mine", "unavailable", 1)


def test_a_cache_that_is_passed_to_the_model_is_replayed_as_it_was(tmp_path):
    class Decoder(nn.Linear):
        def forward(self, x, cache):
            cache.layers[0].keys.append(super().forward(x))
            return torch.cat(cache.layers[0].keys).mean(0) / (len(cache.layers[0].keys) - 4)

    model, cache = Decoder(2, 2).eval(), types.SimpleNamespace(layers=[types.SimpleNamespace(keys=[])])
    with tb_nanplugin.watch(tmp_path, model), torch.no_grad():
        for _ in range(6):
            model(torch.ones(1, 2), cache).sum().item()
    origin = run_in(tmp_path).origin
    assert (origin.op, origin.replay, len(cache.layers[0].keys)) == ("aten.div", "reproduced", 6)


@pytest.mark.parametrize("kept_in", ["attribute", "deque"])
def test_a_dropped_step_leaves_no_nan_in_a_plain_attribute(tmp_path, kept_in):
    class Recurrent(nn.Linear):
        def forward(self, x):
            out = super().forward(x) + 0.1 * (self.hidden + sum(self.bank))
            if kept_in == "deque":
                self.bank.append(out.detach())
            else:
                self.hidden = out.detach()
            return out

    model, data = Recurrent(4, 1), batches()
    model.hidden, model.bank = 0.0, collections.deque(maxlen=4)
    data[3][0][0, 0] = NAN
    run = watched(tmp_path, model, data, on_nan="skip")
    assert (run.status, run.origin.step, run.incidents[0].last_step) == ("recovered", 3, 3)


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA does not survive a fork")
def test_a_forked_worker_runs_as_if_unwatched(tmp_path):
    optimizer = adam(model := Net())
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        if (child := os.fork()) == 0:
            os._exit(len(leftovers()))
        assert os.waitpid(child, 0)[1] == 0 and leftovers()
        train(model, optimizer, batches(mine_at=3))
    assert place(run_in(tmp_path).origin) == (3, "forward", "mine", "aten.log")


def test_nothing_is_read_while_a_cuda_graph_is_captured(tmp_path, monkeypatch, said):
    optimizer = torch.optim.SGD((model := Net()).parameters(), 0.01)
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan="raise"):
        train(model, optimizer, batches(2))
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            patch.setattr(torch, "aminmax", None)
            patch.setattr(torch.Tensor, "tolist", None)
            train(model, optimizer, batches(3))
    run = run_in(tmp_path)
    assert (run.attempts[0].last_step, len(said("CUDA graph")), len(run.limits)) == (1, 1, 1)
