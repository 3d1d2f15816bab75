"""Stands before and after each optimizer's `step`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Inventory, updated_by
from tb_nanplugin._adapters.torch.observe.hooks import Hooks
from tb_nanplugin._adapters.torch.observe.loop import Loop
from tb_nanplugin._adapters.torch.steps import StepReporter


class UpdateHooks:
    """An update is kept out by hiding the gradients from it: optimizers pass over a weight that has none."""

    def __init__(self, inventory: Inventory, judge: StepReporter, loop: Loop, tap: Hooks) -> None:
        self._inventory, self._judge, self._loop, self._tap = inventory, judge, loop, tap
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._handles = []
        # These must run even where the optimizer is compiled. Its `step` breaks the graph by itself.
        before, after = torch.compiler.disable(self._before), torch.compiler.disable(self._after)
        for optimizer in inventory.optimizers:
            self._handles += [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]

    def remove(self) -> None:
        self._reveal()
        while self._handles:
            self._handles.pop().remove()

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.is_nested_step():
            return None
        if closure := kwargs.get("closure"):
            return args, kwargs | {"closure": self._checked(optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._checked(optimizer, args[1]), *args[2:]), kwargs
        self._check(optimizer)
        return None

    def _checked(self, optimizer: Any, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure the gradients are computed inside `step`."""

        def checked() -> Any:
            self._reveal()
            self._tap.resume()
            loss = closure()
            self._check(optimizer)
            return loss

        return checked

    def _check(self, optimizer: Any) -> None:
        self._tap.pause()
        self._tap.drain()
        self._tap.safely(self._loop.end_validation)
        self._tap.safely(self._judge.start, None)
        if self._tap.inside_module:
            self._loop.train.tape.flaw = "the optimizer steps inside a module, so running that again would train it"
        if self._tap.safely(self._judge.allows_update, self._loop.train, optimizer) is False:
            self._hidden += [(weight, weight.grad) for weight in updated_by(optimizer) if weight.grad is not None]
            for weight, _ in self._hidden:
                weight.grad = None

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if internals.is_nested_step():
            return
        self._tap.pause()
        try:
            self._reveal()
            self._tap.safely(self._judge.read_update, self._loop.train, optimizer)
            if optimizer is self._inventory.optimizers[-1] and self._loop.infers_steps:
                self._tap.safely(self._loop.end_step)
        finally:
            self._tap.resume()

    def _reveal(self) -> None:
        while self._hidden:
            weight, gradient = self._hidden.pop()
            weight.grad = gradient
