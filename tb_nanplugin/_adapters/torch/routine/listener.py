"""Stands between the hooks and `observe`, and keeps from it what belongs to a routine."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.observe.attention import Attention
from tb_nanplugin._adapters.torch.observe.compiled import Traced
from tb_nanplugin._adapters.torch.observe.device_asserts import raise_before_op
from tb_nanplugin._adapters.torch.observe.ops import OpKind, kind_of
from tb_nanplugin._adapters.torch.observe.outside import OutsideReader
from tb_nanplugin._adapters.torch.observe.passes import PassReader
from tb_nanplugin._adapters.torch.observe.updates import Updates
from tb_nanplugin._adapters.torch.optimizers import Optimizer
from tb_nanplugin._adapters.torch.replay.ambient import Ambient
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.routine.calls import CallRoutine
from tb_nanplugin._adapters.torch.routine.journal import Journal
from tb_nanplugin._adapters.torch.routine.steps import StepRoutine

_EXACT = frozenset((torch.bool, torch.int64, torch.int32))
"""Masks and indices are simply given to the ops that take them. Nor is an op needed that returns its argument."""


class RoutineListener:
    """The listener hears of modules, ops and updates. While a routine is under way, the journal is not empty."""

    def __init__(
        self,
        passes: PassReader,
        outside: OutsideReader,
        updates: Updates,
        journal: Journal,
        steps: StepRoutine,
        calls: CallRoutine,
        keeper: ReplayKeeper,
        attention: Attention,
    ) -> None:
        self._passes, self._outside, self._updates, self._journal = passes, outside, updates, journal
        self._steps, self._calls, self._accelerators = steps, calls, keeper.accelerators
        self._attention = attention
        self._routine: StepRoutine | CallRoutine | None = None

    def catch_up(self) -> None:
        if routine := self._routine:
            self._routine = None
            routine.backoff.note_failure()
            self._journal.play()

    def begin_call(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> bool:
        if self._holds(self._take_call, module, args, kwargs, caller):
            return True
        return self._passes.begin_call(module, args, kwargs, caller)

    def enter(self, module: nn.Module, args: Any) -> None:
        if not self._routine:
            self._passes.enter(module, args)

    def between_own_hooks(self, module: nn.Module) -> None:
        if not self._routine:
            self._passes.between_own_hooks(module)

    def leave(self, module: nn.Module, output: Any) -> None:
        if not self._routine:
            self._passes.leave(module, output)

    def end_call(self, output: Any) -> None:
        if not (routine := self._routine):
            self._passes.end_call(output)
        else:
            self._holds(routine.takes_outputs, self._journal.end_pass(output))

    def take_traced(self, traced: list[Traced]) -> None:
        self.catch_up()
        self._passes.take_traced(traced)

    def take_probe(self, name: str, value: torch.Tensor, expected: int) -> None:
        self.catch_up()
        self._passes.take_probe(name, value, expected)

    def run_op(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        if not (routine := self._routine):
            return self._outside.run_op(func, args, kwargs, caller)
        kind = kind_of(func)
        if kind > OpKind.CONVERSION or (kwargs and (kwargs.get("out") is not None or kwargs.get("inplace"))):
            if kind is OpKind.BACKWARD and routine is self._steps and self._steps.takes_backward(args, kwargs):
                return self._differentiate(func, args, kwargs, caller)
            if not (kind is OpKind.WRITE and args and self._journal.may_write_to(args[0])):
                self.catch_up()
                return self._outside.run_op(func, args, kwargs, caller)
        ambient = Ambient.now(self._accelerators, True) if kind is OpKind.RANDOM else None
        if kind is OpKind.ASSERTING:
            raise_before_op(func.__name__, args)
        result = func(*args, **kwargs)
        if kind < OpKind.TEST:
            is_needed = type(result) is not torch.Tensor or not (result.dtype in _EXACT or (args and result is args[0]))
        elif kind is OpKind.CONVERSION:
            is_needed = type(result) is float and not math.isfinite(result)
        else:
            is_needed = kind is OpKind.WRITE or routine is self._steps
        if not is_needed:
            return result
        try:
            ambient = ambient or Ambient.now(self._accelerators, False)
            self._journal.add_op(func, args, kwargs, None if kind is OpKind.TEST else result, caller, ambient)
            if kind is OpKind.TEST:
                self._steps.note_test()
                return result
            if kind is not OpKind.CONVERSION and routine.takes_result(result):
                return result
        except RuntimeError:  # A kind of tensor that only `observe` knows.
            pass
        self.catch_up()
        return result

    def takes_update(self, optimizer: Optimizer, is_plain: bool) -> bool:
        """As `step` is entered. If not, `Updates` must hear of it."""
        if not self._routine:
            return False
        return self._holds(lambda: is_plain and self._routine is self._steps and self._steps.takes_update(optimizer))

    def end_update(self, optimizer: Optimizer) -> None:
        if self._routine is self._steps:
            self._routine = None
            self._steps.end_update(optimizer)
        elif (seat := self._updates.begin(optimizer)) is not None:  # Something inside `step` has made us catch up.
            self._updates.end(optimizer, seat)

    def _take_call(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> bool:
        steps, calls = self._steps, self._calls
        if self._journal.is_inside_pass or internals.is_transforming():  # The first is so after Ctrl-C.
            return False
        if self._routine is steps:
            if not steps.may_go_on(module):
                return False
        elif self._routine is calls:
            if not calls.may_follow(module, args, kwargs):
                return False
            if calls.must_be_heard:
                self._routine = None
        elif steps.may_begin(module):
            self._routine = steps
        elif calls.may_begin(module, args, kwargs):
            self._routine = calls
        with contextlib.suppress(RuntimeError, MemoryError):  # `observe` knows what to do without a copy.
            if self._routine:
                self._routine.begin_pass(module, args, kwargs, caller)
                return True
        return False

    def _differentiate(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> None:
        self._outside.gradients.remove()
        has_ended = False
        try:
            with self._attention.deafened():
                func(*args, **kwargs)
            has_ended = True
        finally:
            self._journal.add_backward(args[0], caller, has_ended)
            self._holds(
                lambda: has_ended and not self._updates.stepped_in_backward and self._steps.takes_gradients(args[0])
            )

    def _holds(self, check: Callable[..., bool], *arguments: Any) -> bool:
        """Catches up unless the check passes."""
        holds = False
        try:
            holds = bool(self._attention.safely(check, *arguments))
        finally:
            if not holds:
                self.catch_up()
        return holds
