"""Reads a forward pass: the inputs of the module that the loop calls, and the output of each module inside it."""

from __future__ import annotations

import math
import weakref
from types import FrameType
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Inventory, place, unwrap
from tb_nanplugin._adapters.torch.observe.compiled import UNSEEN_IN_COMPILED, Traced
from tb_nanplugin._adapters.torch.observe.gradients import GradientHooks
from tb_nanplugin._adapters.torch.observe.loop import Loop
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.replay.tape import Given, TapedCall
from tb_nanplugin._adapters.torch.screen.reduction import PROBE, Clamp, Place, Screening
from tb_nanplugin._adapters.torch.tensors import REDUCIBLE, tensors_in
from tb_nanplugin._watch.session import Session

_MAX_OUTPUTS = 16
"""Of one call: a model may return every layer's cache."""
_CLAMPS = frozenset((nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.Flatten))
"""Their output need not be read if their input just was."""


class PassReader:
    """The tap's listener."""

    def __init__(self, session: Session, inventory: Inventory, loop: Loop, gradients: GradientHooks) -> None:
        self._session = session
        self._inventory, self._loop, self._gradients = inventory, loop, gradients
        self._round: Round | None = None
        self._call: TapedCall | None = None
        self._strangers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._compiled_unheard = False
        self._clamped: tuple[nn.Module, Screening] | None = None
        self._latest: list[Screening] = []
        self._last: tuple[weakref.ref[torch.Tensor], int, Screening] | None = None

    def begin_call(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> None:
        self._round = self._call = self._last = None
        tensors = tensors_in((args, kwargs))
        if not self._holds_watched(module):  # A criterion, say. It is taped like an op.
            if round_ := self._loop.round_of(tensors):
                self._round, self._call = round_, round_.tape.begin(module, args, kwargs, caller, random=True)
            return
        round_ = self._round = self._loop.begin_pass(module, tensors, torch.is_grad_enabled())
        self._call = round_.tape.begin(module, args, kwargs, caller, random=True)
        self._call.is_pass = True
        for name, tensor in self._inventory.inputs(module, args, kwargs):
            if not isinstance(tensor, nn.Parameter) and isinstance(given := round_.tape.source_of(tensor), Given):
                given.name = name
                round_.ledger.add(round_.screen.read(place(name, "input", "input"), given.tensor, round_.tape.copies))
                if round_.batch_size is None and tensor.ndim and not tensor.is_nested:
                    round_.batch_size = len(tensor)

    def enter(self, module: nn.Module, args: Any) -> None:
        if self._call is None or self._round is None:
            return
        if type(module) in _CLAMPS and args and not internals.has_hooks(module):
            known = self._last_reading_of(args[0])
            self._clamped = (module, known) if known and known.dtype in REDUCIBLE else None
        if self._round.tape.copies and module not in self._call.attributes:
            self._call.attributes[module] = vars(module).copy()
        if self._call.is_pass and internals.is_compiled(module):
            self._round.compiled = True
            self._compiled_unheard |= any(True for _ in unwrap(module).children())
        if module not in self._inventory.outputs:
            self._meet(module)
        elif self._inventory.sharded:
            self.between_own_hooks(module)

    def between_own_hooks(self, module: nn.Module) -> None:
        """FSDP's hooks gather the weights, and only the gathered ones get this rank's own gradient."""
        if self._inventory.sharded and module in self._inventory.outputs and torch.is_grad_enabled():
            self._gradients.cover(self._inventory.weights_in_use(module))

    def leave(self, module: nn.Module, output: Any) -> None:
        if self._round is not None and (output_place := self._inventory.outputs.get(module)):
            if self._clamped and self._clamped[0] is module and isinstance(output, torch.Tensor):
                self._latest = [self._infer(self._round, output_place, *self._clamped, output)]
            else:
                readings = [self._read(self._round, output_place, t) for t in tensors_in(output)[:_MAX_OUTPUTS]]
                self._latest = [reading for reading in readings if reading]
            self._clamped = None

    def end_call(self, output: Any) -> None:
        round_, call = self._round, self._call
        self._round = self._call = self._last = None
        if self._compiled_unheard:
            self._session.warn_once(
                "the modules inside this model cannot be seen, since it was compiled before watching began. A replay "
                "still finds them; to watch each, enter `watch` before the model's first call",
                UNSEEN_IN_COMPILED,
            )
        if round_ is not None and call is not None:
            round_.tape.end(call, output)
            if call.is_pass:
                round_.predictions = self._latest
            for tensor in tensors_in(output):
                if not tensor.ndim:
                    round_.note_scalar(call, "", tensor)

    def take_probe(self, name: str, value: torch.Tensor, expected: int) -> None:
        round_ = self._round or self._loop.round_of([value]) or self._loop.train
        phase = "forward" if self._round else "loss"
        round_.ledger.add(round_.screen.read(place(name, "output", phase, PROBE, expected), value))

    def take_traced(self, traced: list[Traced]) -> None:
        round_, self._compiled_unheard = self._round, False
        for entry in traced:
            if isinstance(entry.place, tuple):
                places = [place(entry.place[0], "output", "forward", PROBE, entry.place[1])]
            elif entry.opens_pass and self._holds_watched(entry.place):
                round_ = self._loop.begin_compiled_pass(entry.place, entry.grad_enabled)
                places = [place(name, "input", "input") for name in self._inventory.argument_names(entry.place)]
                places += [place("input", "input", "input")] * _MAX_OUTPUTS
            elif not entry.opens_pass and entry.place in self._inventory.outputs:
                places = [self._inventory.outputs[entry.place]] * _MAX_OUTPUTS
            else:
                continue
            round_ = round_ or self._loop.train
            round_.compiled = True
            readings = [round_.screen.read_extremes(*pair) for pair in zip(places, entry.extremes, strict=False)]
            round_.predictions = self._latest = [reading for reading in readings if reading]
            round_.ledger.stretches[-1] += self._latest

    def _read(self, round_: Round, output_place: Place, tensor: torch.Tensor) -> Screening | None:
        """A container returns what its last module did, and that need not be read twice."""
        if known := self._last_reading_of(tensor):
            reading: Screening | None = round_.screen.repeat(output_place, known)
        elif reading := round_.screen.read(output_place, tensor):
            self._last = (weakref.ref(tensor), internals.version(tensor), reading)
        round_.ledger.add(reading)
        return reading

    def _infer(
        self, round_: Round, where: Place, module: nn.Module, given: Screening, output: torch.Tensor
    ) -> Screening:
        low = 0.0 if isinstance(module, nn.ReLU) else getattr(module, "min_val", -math.inf)
        reading = round_.screen.repeat(where, given, Clamp(low, getattr(module, "max_val", math.inf), output.shape))
        self._last = (weakref.ref(output), internals.version(output), reading)
        round_.ledger.add(reading)
        return reading

    def _last_reading_of(self, tensor: Any) -> Screening | None:
        last = self._last
        return last[2] if last and last[0]() is tensor and last[1] == internals.version(tensor) >= 0 else None

    def _holds_watched(self, module: nn.Module) -> bool:
        watched = self._inventory.outputs
        return module in watched or any(inner in watched for inner in module.modules())

    def _meet(self, module: nn.Module) -> None:
        """A module that was added after watching began has weights that nobody knows of yet."""
        if module not in self._strangers:
            self._strangers.add(module)
            if unwrap(module) is module and (internals.own_parameters(module) or internals.own_buffers(module)):
                self._inventory.refresh()
