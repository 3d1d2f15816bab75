"""The routine of a training step that has one backward pass and an update that cannot fail."""

from __future__ import annotations

import enum
import functools
import math
from itertools import compress
from operator import attrgetter
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from tb_nanplugin._adapters.torch.names import LOSS, are_given
from tb_nanplugin._adapters.torch.observe.loop import Loop
from tb_nanplugin._adapters.torch.observe.slots import TAME, SlotSchedule
from tb_nanplugin._adapters.torch.observe.turns import Turns
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.optimizers import Optimizer
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.routine.backoff import Backoff
from tb_nanplugin._adapters.torch.routine.journal import Journal
from tb_nanplugin._adapters.torch.screen.gauge import Total
from tb_nanplugin._adapters.torch.screen.ledger import layout_of
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._watch.protocol import Core

_HELD_ELEMENTS = 1 << 18
_REST_AFTER_GROWTH = 4
_GRAD = attrgetter("grad")


class _Stage(enum.Enum):
    """How far the step in the journal has come."""

    FORWARD = enum.auto()
    TESTED = enum.auto()
    DIFFERENTIATED = enum.auto()
    UPDATING = enum.auto()


class _Ceiling:
    """A routine step records no magnitude but the loss's. Growth must show in the records, so it ends the routine."""

    def __init__(self, floor: float, factor: float) -> None:
        self._square, self._factor = floor**2, factor**2

    def admits(self, total: Total) -> bool:
        if total.value <= self._square:
            return True
        if total.value < math.inf:
            self._square = min(total.value * self._factor, TAME**2)
        return False


class StepRoutine:
    """A step stays in the journal until its update has run. False means: catch up."""

    def __init__(
        self,
        core: Core,
        variables: Variables,
        loop: Loop,
        turns: Turns,
        slots: SlotSchedule,
        keeper: ReplayKeeper,
        journal: Journal,
    ) -> None:
        self.backoff = Backoff()
        self._core, self._variables, self._inventory, self._screen = (
            core,
            variables,
            variables.inventory,
            variables.screen,
        )
        self._loop, self._turns, self._slots, self._keeper, self._journal = loop, turns, slots, keeper, journal
        self._stage, self._passes = _Stage.FORWARD, 0
        self._state: Any = None
        self._trained: list[torch.Tensor] = []
        self._loss: tuple[Layout, float] | None = None
        self._values, self._weights = _Ceiling(256, 2), _Ceiling(1, 1.4)
        self._has_grown = False

    def may_begin(self, module: nn.Module) -> bool:
        """With nothing in the journal."""
        self._stage, self._passes = _Stage.FORWARD, 0
        if not (self.may_go_on(module) and self._loop.aside is None and self._loop.is_between_steps):
            return False
        schedule, inventory = self._core.schedule, self._inventory
        if schedule.is_due("train", self._core.steps.current) or schedule.is_harm_open_in("train"):
            return False
        return self.backoff.allows_try() and len(inventory.optimizers) == 1 and not inventory.is_rebuilt

    def may_go_on(self, module: nn.Module) -> bool:
        expected = self._turns.plain_step[self._passes : self._passes + 1]
        return self._stage is _Stage.FORWARD and expected == [(module, module.training, torch.is_grad_enabled())]

    def begin_pass(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> None:
        if not self._passes:
            self._state = self._variables.state_copier.copy()
        self._journal.begin_pass(module, args, kwargs, caller, self._state)
        self._passes += 1

    def takes_outputs(self, outputs: list[torch.Tensor]) -> bool:
        return bool(outputs) and self._journal.elements <= _HELD_ELEMENTS

    def takes_result(self, result: Any) -> bool:
        return self._journal.elements <= _HELD_ELEMENTS

    def note_test(self) -> None:
        """The loop may give the batch up now, and note the next one."""
        if self._stage is _Stage.FORWARD:
            self._stage = _Stage.TESTED
            self._loop.end_micro_batch_ahead()

    def takes_backward(self, args: Any, kwargs: Any) -> bool:
        """One from a scalar into all weights, when the passes have run."""
        if self._stage not in (_Stage.FORWARD, _Stage.TESTED) or self._passes != len(self._turns.plain_step):
            return False
        is_scalar = len(args) == 1 and type(args[0]) is torch.Tensor and args[0].numel() == 1
        return is_scalar and all(value is None or value is False for value in kwargs.values())

    def takes_gradients(self, loss: torch.Tensor) -> bool:
        """After the backward pass. This is the step's one wait for the device."""
        variables, screen = self._variables, self._screen
        self.note_test()
        self._stage, self._state = _Stage.DIFFERENTIATED, None
        self._inventory.weights()
        self._trained = variables.trained().tensors
        held = list(map(_GRAD, self._trained))
        with torch.no_grad():
            gradients = screen.total(list(compress(held, are_given(held))))
            values = screen.total([*self._inventory.listed_state().tensors, *self._journal.ends()])
            value = screen.value_of(loss.detach())
        screen.fetch()
        self._loss = (layout_of(LOSS, loss.dtype, loss.device), abs(value.value))
        values.value += value.value * value.value
        has_grown, self._has_grown = self._has_grown, False
        if has_grown or not self._values.admits(values):
            self.backoff.rest(_REST_AFTER_GROWTH)
            return False
        return gradients.value < TAME**2 and variables.are_frozen_unchanged()

    def takes_update(self, optimizer: Optimizer) -> bool:
        if self._stage is not _Stage.DIFFERENTIATED or optimizer is not self._inventory.optimizers[0]:
            return False
        self._slots.before_update(optimizer)
        if self._core.schedule.is_harm_open_in("train") or hasattr(optimizer, "found_inf"):
            return False
        self._stage = _Stage.UPDATING
        return self._slots.cannot_fail(optimizer, (), self._variables.largest_weight)

    def end_update(self, optimizer: Optimizer) -> None:
        """What it has left comes to the host with the next step's readings."""
        assert self._loss is not None
        self._journal.drop()
        number, trained, self._trained = self._core.steps.take("train"), self._trained, []
        slots = [] if self._slots.can_wait(optimizer, True, True, number) else self._slots.of(optimizer)
        with torch.no_grad():
            left = self._screen.total(trained), self._screen.total(slots) if slots else None
        self._screen.after_next_fetch(functools.partial(self._hand_over, number, *self._loss, *left))
        self._loop.forget_micro_batch()
        self._keeper.trail.end_step()
        self.backoff.note_success()

    def _hand_over(self, number: int, layout: Layout, loss: float, weights: Total, slots: Total | None) -> None:
        if self._weights.admits(weights) and (slots is None or slots.value < math.inf):
            if self._core.observe(Step(number, layout, np.array([loss]), in_full=False)):
                self._core.leave_loop()
        else:
            self._has_grown = bool(self._journal.entries)
            self._turns.report_variables(number, self._slots.clean_at if slots else None)
