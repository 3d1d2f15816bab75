"""Runs a pass again with every module's output and every gradient read, as a step that is read in full has them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from types import FrameType
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import LOSS, MAX_OUTPUTS, Inventory, place
from tb_nanplugin._adapters.torch.observe.compiled import Traced
from tb_nanplugin._adapters.torch.observe.hooks import Hooks
from tb_nanplugin._adapters.torch.observe.micro_batches import MicroBatch
from tb_nanplugin._adapters.torch.observe.round_parts import Objective
from tb_nanplugin._adapters.torch.replay.playback import Playback
from tb_nanplugin._adapters.torch.replay.sandbox import fenced
from tb_nanplugin._adapters.torch.replay.tape import TapedCall
from tb_nanplugin._adapters.torch.screen.reduction import PROBE, Place, Screen, Screening
from tb_nanplugin._adapters.torch.tensors import results_in
from tb_nanplugin._records.model import Role
from tb_nanplugin._watch.protocol import Core


class Rereading:
    """A rereading is the onlooker of one playback, and the listener of hooks of its own."""

    def __init__(self, core: Core, inventory: Inventory, screen: Screen, parts: dict[TapedCall, MicroBatch]) -> None:
        self.outputs: dict[TapedCall, list[Screening]] = defaultdict(list)
        self.losses: list[Screening] = []
        self.gradients: list[Screening] | None = None
        """None if no backward pass was run."""
        self._core, self._inventory, self._screen, self._parts = core, inventory, screen, parts
        self._weights = inventory.weights()  # During the playback the modules hold stand-ins.
        self._call: TapedCall | None = None

    def read(self, playback: Playback, objective: Objective | None) -> None:
        """What it has read before an exception is kept."""
        with self._core.replays.time_limit(), playback.staged(self), fenced():
            hooks = Hooks(self._core, self)
            try:
                playback.run_forward(objective, self._begin)
            finally:
                self._call = None
                hooks.remove()
            for source, _ in objective.losses if objective else ():
                self._add(self.losses, LOSS, playback.value_of(source))
            if objective and objective.backward:
                self._read_backward(playback, objective.backward)

    def _begin(self, call: TapedCall) -> None:
        self._call = call

    def _read_backward(self, playback: Playback, backward: TapedCall) -> None:
        names = {id(playback.value_of(weight)): name for name, weight in self._weights}
        gradients = self.gradients = []

        def receive(weight: torch.Tensor, gradient: torch.Tensor) -> None:
            if id(weight) in names:
                self._add(gradients, place(names[id(weight)], "gradient", "backward"), gradient)

        playback.run_backward(backward, receive)

    def _add(self, readings: list[Screening], where: Place, tensor: torch.Tensor) -> None:
        if reading := self._screen.read(where, tensor):
            readings.append(reading)

    def looking(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def give(self, tensor: torch.Tensor, name: str, role: Role) -> None:
        """The step's own readings of its inputs stand."""

    def begin_call(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> bool:
        return False

    def enter(self, module: nn.Module, args: Any) -> None:
        if self._call in self._parts and module in self._inventory.time_major:
            self._parts[self._call].meet_time_major(args)

    def between_own_hooks(self, module: nn.Module) -> None:
        """Only sharded weights need that moment."""

    def leave(self, module: nn.Module, output: Any) -> None:
        if self._call and (where := self._inventory.outputs.get(module)) and not internals.is_transforming():
            for tensor in results_in(output)[:MAX_OUTPUTS]:
                self._add(self.outputs[self._call], where, tensor)

    def end_call(self, output: Any) -> None:
        """`read` knows where the calls end."""

    def take_traced(self, traced: list[Traced]) -> None:
        """Nothing runs compiled in a playback."""

    def take_probe(self, name: str, value: torch.Tensor, expected: int) -> None:
        if self._call:
            self._add(self.outputs[self._call], place(name, "output", "forward", PROBE, expected), value)
