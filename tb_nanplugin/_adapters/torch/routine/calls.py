"""The routine of a model that is called again and again with no update: inference, evaluation, a rollout."""

from __future__ import annotations

import math
import time
from types import FrameType
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch.observe.loop import Loop
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.routine.backoff import Backoff
from tb_nanplugin._adapters.torch.routine.journal import Journal
from tb_nanplugin._adapters.torch.screen.gauge import are_finite
from tb_nanplugin._adapters.torch.tensors import tensors_in
from tb_nanplugin._watch.protocol import Core

_HELD_ELEMENTS = 1 << 21
"""Enough for what `generate` computes from one row of logits."""
_UNRECORDED_SECONDS = 1.0
"""Then a call is handed to the core, so that the records show how far the run has come."""


class CallRoutine:
    """A call stays in the journal until the next one begins, since a loss may follow it. False means: catch up."""

    def __init__(self, core: Core, variables: Variables, loop: Loop, journal: Journal) -> None:
        self.backoff = Backoff()
        self._steps, self._schedule = core.steps, core.schedule
        self._inventory, self._loop, self._journal = variables.inventory, loop, journal
        self._called: tuple[nn.Module, bool, bool] | None = None
        self._recorded_at = -math.inf

    def may_begin(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """With nothing in the journal. Ends the batch before, if that was a call like this."""
        called = (module, module.training, torch.is_grad_enabled())
        if not (self._loop.has_only_called(*called) and self.backoff.allows_try()):
            return False
        if (module.training and self._inventory.listed_state().names) or not _are_sound(args, kwargs):
            self.backoff.note_failure()
            return False
        self._called, self._recorded_at = called, time.monotonic()
        return self._loop.end_validation() and not self._schedule.is_due("validation", self._steps.current)

    def may_follow(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """The call in the journal. If so that is dropped, and the next may still have to be heard."""
        if (module, module.training, torch.is_grad_enabled()) != self._called or not _are_sound(args, kwargs):
            return False
        self._journal.drop()
        self._schedule.pass_over_validation()
        self.backoff.note_success()
        return True

    @property
    def must_be_heard(self) -> bool:
        is_overdue = time.monotonic() > self._recorded_at + _UNRECORDED_SECONDS
        return is_overdue or self._schedule.is_due("validation", self._steps.current)

    def begin_pass(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> None:
        self._journal.begin_pass(module, args, kwargs, caller, None, self._steps.count_call())

    def takes_outputs(self, outputs: list[torch.Tensor]) -> bool:
        return bool(outputs) and self._journal.elements <= _HELD_ELEMENTS and are_finite(outputs)

    def takes_result(self, result: Any) -> bool:
        """Of an op. A scalar may be a loss, and on an accelerator a look at it would cost a wait."""
        if self._journal.elements > _HELD_ELEMENTS:
            return False
        if type(result) is not torch.Tensor:
            return not isinstance(result, torch.Tensor)
        if result.requires_grad and not (self._called and self._called[2]):  # A training step begins.
            return False
        return bool(result.ndim) or (result.is_cpu and are_finite([result]))


def _are_sound(args: Any, kwargs: Any) -> bool:
    inputs = tensors_in((*args, *kwargs.values()))
    return not [tensor for tensor in inputs if tensor.requires_grad] and are_finite(inputs)
