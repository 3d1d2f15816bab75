"""Watching changes no result, costs two transfers, and leaves nothing behind."""

import copy
import io
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tb_nanplugin
from tb_nanplugin._adapters.torch.screen.reduction import Screen
from tests.on_torch.helpers import (
    DEVICE,
    NAN,
    Net,
    adam,
    assert_same,
    batches,
    leftovers,
    run_in,
    state_of,
    train,
    watched,
)
from tests.on_torch.test_loops import gan_loop


class Restless(nn.Module):
    """Keeps state in every way that a replay could disturb."""

    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(4, 4)
        self.body = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.calls, self.history, self.generator = 0, [], torch.Generator(DEVICE).manual_seed(3)

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        noise = random.random() + np.random.rand() + torch.rand(1, generator=self.generator)
        return self.body(self.memory(x)[0]) * noise, torch.tensor(self.calls - 3.0).abs().log()


def test_a_run_with_a_replay_in_it_is_bit_identical(tmp_path):
    def finish(watching):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = Restless()
        optimizer = adam(model)
        with tb_nanplugin.watch(tmp_path, model, optimizer) if watching else torch.enable_grad():
            losses = train(model, optimizer, batches(), lambda out, y: F.dropout(out[0] - y).square().mean() + out[1])
        gradients = [weight.grad for weight in model.parameters()]
        return state_of(model, optimizer), losses, gradients, torch.rand(1), torch.tensor(model.history)

    assert_same(finish(True), finish(False))
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.op) == (2, "aten.log")


def test_the_fast_paths_stay_on_in_watched_and_other_models(tmp_path):
    model, other = (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval() for _ in range(2))
    x = torch.randn(3, 5, 16)

    def evaluate():
        with torch.no_grad(), torch.profiler.profile() as profile:
            outputs = model(x), other(x)
        return outputs, sum(event.name == "aten::_transformer_encoder_layer_fwd" for event in profile.events())

    plain = evaluate()
    with tb_nanplugin.watch(tmp_path, model, adam(model)):
        assert_same(evaluate(), plain)
    assert plain[1] == 2


class Transfers(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.count = 0
        for name in ("numpy", "tolist", "cpu"):
            monkeypatch.setattr(torch.Tensor, name, self.counted(getattr(torch.Tensor, name)))

    def counted(self, method):
        def counting(*args, **kwargs):
            self.count += 1
            return method(*args, **kwargs)

        return counting

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._local_scalar_dense.default
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_two_transfers_a_step(tmp_path, monkeypatch, on_nan):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan=on_nan):
        train(model, optimizer, batches(1))
        with Transfers(monkeypatch) as transfers:
            train(model, optimizer, batches(5))
    assert transfers.count == 2 * 5


def test_two_transfers_for_each_of_two_optimizers(tmp_path, monkeypatch):
    models = [Net(), nn.Linear(4, 4)]
    optimizers = [torch.optim.SGD(model.parameters(), 1e-4) for model in models]
    data = [(x, x.abs() + 1) for x, _ in batches(5)]
    with tb_nanplugin.watch(tmp_path, models, optimizers):
        gan_loop(models[1], models[0], optimizers, data[:1])
        with Transfers(monkeypatch) as transfers:
            gan_loop(models[1], models[0], optimizers, data)
    assert transfers.count == 4 * 5


def test_no_activation_is_kept_alive(tmp_path):
    model, seen = Net(), []
    model.first.register_forward_hook(lambda module, args, out: seen.append(weakref.ref(out.untyped_storage())))
    with tb_nanplugin.watch(tmp_path, model, adam(model)):
        loss = model(batches()[0][0]).sum()
        assert loss.requires_grad and seen[0]() is None


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward", "step"])
@pytest.mark.parametrize("goes_on", [False, True])
def test_an_exception_leaves_nothing_behind_and_need_not_end_the_watching(tmp_path, error, where, goes_on):
    def fail(*arguments):
        handle.remove()
        raise error

    model = Net()
    optimizer = adam(model)
    with pytest.raises(error), tb_nanplugin.watch(tmp_path, model, optimizer):
        hook = {
            "forward": model.head.register_forward_hook,
            "backward": model.head.bias.register_hook,
            "step": optimizer.register_step_pre_hook,
        }
        handle = hook[where](fail)
        try:
            train(model, optimizer, batches())
        finally:
            if goes_on:
                train(model, optimizer, batches(mine_at=3))
    assert not leftovers(model, optimizer)
    if goes_on:
        assert ((origin := run_in(tmp_path).origin).step, origin.op) == (3, "aten.log")


def test_copies_made_while_watching_hold_nothing_of_ours(tmp_path):
    model, saved = Net(), io.BytesIO()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, batches(2))
        twin = copy.deepcopy(model)
        torch.save([model, optimizer], saved)
        twin(torch.full((8, 4), NAN))
        torch.jit.trace(model.eval(), torch.ones(8, 4))
        torch.func.vmap(model.head)(torch.ones(3, 8))
    assert not leftovers(twin)
    assert b"tb_nanplugin" not in saved.getvalue()
    assert run_in(tmp_path).status == "finite"


def test_other_threads_and_loader_workers_are_not_the_loop(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer), torch.device(DEVICE):
        thread = threading.Thread(target=model, args=[torch.full((1, 4), NAN)])
        thread.start(), thread.join()
        train(model, optimizer, torch.utils.data.DataLoader(batches(), batch_size=None, num_workers=1))
    assert ((run := run_in(tmp_path)).status, run.attempts[0].last_step) == ("finite", 5)


def test_two_watchers_at_once(tmp_path):
    models = [Net(), Net()]
    optimizers = [adam(model) for model in models]
    with (
        tb_nanplugin.watch(tmp_path / "a", models[0], optimizers[0]),
        tb_nanplugin.watch(tmp_path / "b", models[1], optimizers[1]),
    ):
        for bad, good in zip(batches(mine_at=3), batches(), strict=True):
            train(models[0], optimizers[0], [bad])
            train(models[1], optimizers[1], [good])
    assert ((origin := run_in(tmp_path / "a").origin).step, origin.op) == (3, "aten.log")
    assert run_in(tmp_path / "b").status == "finite"


def test_a_fault_of_ours_is_one_warning(tmp_path, monkeypatch, said, caplog):
    monkeypatch.setattr(Screen, "read", lambda *arguments, **options: 1 / 0)
    model = Net()
    plain = copy.deepcopy(model)
    watched(tmp_path, model, batches())
    train(plain, adam(plain), batches())
    assert_same(state_of(model), state_of(plain))
    assert len(said("training goes on")) == 1
    caplog.clear()
