"""Puts the parts together, and takes them out again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch.guard import UpdateHooks
from tb_nanplugin._adapters.torch.names import Inventory
from tb_nanplugin._adapters.torch.observe.hooks import Hooks
from tb_nanplugin._adapters.torch.observe.loop import Loop
from tb_nanplugin._adapters.torch.observe.outside import Outside
from tb_nanplugin._adapters.torch.observe.passes import PassReader
from tb_nanplugin._adapters.torch.steps import StepReporter
from tb_nanplugin._watch.session import Session


class TorchAdapter:
    def __init__(
        self, session: Session, models: Sequence[Any], optimizers: Sequence[Any], stop: Callable[[], None] | None = None
    ) -> None:
        """A trainer that knows where its steps end gives its way to `stop`, and calls `end_step`."""
        for model in models:
            if not isinstance(model, nn.Module):
                raise TypeError(f"watch got a {type(model).__name__} among its models; give only torch.nn.Modules")
        if session.options.on_nan == "skip" and not optimizers:
            raise ValueError('on_nan="skip" drops updates, so it needs the optimizer: watch(logdir, model, optimizer)')
        inventory = Inventory(models, [_innermost(optimizer) for optimizer in optimizers])
        self.judge = StepReporter(session, inventory, stop or session.leave_loop, counts_steps=stop is None)
        self._loop = Loop(inventory, self.judge, infers_steps=stop is None)
        self._outside = Outside(inventory, self._loop)
        passes = PassReader(session, inventory, self._loop, self._outside.gradients)
        self.tap = tap = Hooks(session, passes, self._outside.run_op)
        self._outside.safely = tap.safely
        self._outside.deafened = self.judge.deafened = tap.attention.deafened
        self._updates = UpdateHooks(inventory, self.judge, self._loop, tap)
        self._closed = False

    def wrap(self, step: Callable[..., Any], state: tuple[int, int] | None) -> Callable[..., Any]:
        """The loop is watched as it is, so there is nothing to build in."""
        return step

    def end_step(self) -> None:
        self._loop.train.scaler_skipped |= self._loop.train.unscaled and not self._loop.train.updates
        self._paused(self._loop.end_step)

    def end_validation(self) -> None:
        self._paused(self._loop.end_validation)

    def close(self, error: BaseException | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        self._updates.remove()
        self._outside.gradients.remove()
        self.tap.remove()
        try:
            self.tap.drain()
            self.tap.safely(self._loop.close)
        finally:
            self.judge.ranks.leave()

    def _paused(self, action: Callable[[], None]) -> None:
        self.tap.pause()
        try:
            self.tap.drain()
            self.tap.safely(action)
        finally:
            self.tap.resume()


def _innermost(optimizer: Any) -> torch.optim.Optimizer:
    """Accelerate and Lightning wrap the optimizer, and only the real one runs hooks."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"watch got a {type(optimizer).__name__} as its optimizer; give a torch.optim.Optimizer")
    return optimizer
