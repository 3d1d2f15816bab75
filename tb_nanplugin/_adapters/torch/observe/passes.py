"""Reads a forward pass: the inputs of the module that the loop calls, and the output of each module inside it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import MAX_OUTPUTS, Inventory, place, unwrap
from tb_nanplugin._adapters.torch.observe.compiled import UNSEEN_IN_COMPILED, Traced
from tb_nanplugin._adapters.torch.observe.forward_writes import ForwardWrites
from tb_nanplugin._adapters.torch.observe.gradients import GradientHooks
from tb_nanplugin._adapters.torch.observe.loop import Loop, Recalled
from tb_nanplugin._adapters.torch.observe.micro_batches import MicroBatch
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Depth
from tb_nanplugin._adapters.torch.replay.attributes import AttributeKeeper, SavedAttributes
from tb_nanplugin._adapters.torch.replay.objects import ObjectKeeper
from tb_nanplugin._adapters.torch.replay.tape import COPIED_BYTES, Given, TapedCall
from tb_nanplugin._adapters.torch.replay.trail import TrailCall
from tb_nanplugin._adapters.torch.screen.reduction import PROBE, Clamp, Place, Screening
from tb_nanplugin._adapters.torch.tensors import REDUCIBLE, map_leaves, results_in, stored_bytes, tensors_in
from tb_nanplugin._watch.protocol import LAST_LAYER_STANDS_IN, Core, is_plain_object

_UNSAVED = "what `forward` changes in the model could not be saved for a replay"
_MAX_PASSES_READ = 16
"""Of one validation batch. A sampling loop that has gone bad would add tensors without end."""
_CLAMPS = frozenset((nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.Flatten))
"""Their output need not be read if their input just was."""


class Prologue(NamedTuple):
    """What must be taken before a pass, so that the reader can hear of it afterwards."""

    arguments: Any
    """(args, kwargs), with copies of the containers and objects in them."""
    copies: dict[int, torch.Tensor]
    """Of the inputs, by id."""
    attributes: SavedAttributes
    state: Mapping[str, torch.Tensor] | None
    call_number: int | None


class PassReader:
    """The reader listens to the hooks around the modules."""

    def __init__(self, core: Core, inventory: Inventory, loop: Loop, gradients: GradientHooks) -> None:
        self._core, self._inventory, self._loop, self._gradients = core, inventory, loop, gradients
        self._attributes, self._forward_writes = AttributeKeeper(), ForwardWrites(inventory)
        self._objects = ObjectKeeper()
        self._prologue: Prologue | None = None
        """Of the call that is being recalled."""
        self._round: Round | None = None
        self._call: TapedCall | None = None
        self._trailed: TrailCall | None = None
        self._glimpse: tuple[MicroBatch, list[Screening], int] | None = None
        """Where the readings of a pass begin that is only a tripwire."""
        self._strangers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._holders: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        """For each module around or beside the watched ones, such as DDP, whether it holds any."""
        self._compiled_unheard = False
        self._enters_readings = True
        self._clamped: tuple[nn.Module, Screening] | None = None
        self._latest: list[Screening] = []
        self._last_layer: list[Screening] = []
        self._last: tuple[weakref.ref[torch.Tensor], int, Screening] | None = None

    def prepare(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        state: Mapping[str, torch.Tensor] | None,
        call_number: int | None,
    ) -> Prologue:
        """For a module that it has heard of before."""
        copies: dict[int, torch.Tensor] = {}

        def hold(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                if leaf.grad_fn is None and not self._inventory.is_weight(leaf) and stored_bytes(leaf) <= COPIED_BYTES:
                    copies[id(leaf)] = (leaf.detach() if leaf.requires_grad else leaf).clone()
            elif is_plain_object(leaf):
                return self._objects.hold(leaf, False, self._loop.judges_at_once(module))
            return leaf

        arguments = (map_leaves(args, hold), map_leaves(kwargs, hold) if kwargs else {})
        return Prologue(arguments, copies, self._attributes.before_pass(module, False), state, call_number)

    def recall(self, module: nn.Module, prologue: Prologue, caller: FrameType, output: Any) -> None:
        """A call that has begun with no hook inside. `output` is None if it has not returned."""
        args, kwargs = prologue.arguments
        self._prologue = prologue
        try:
            self.begin_call(module, args, kwargs, caller)
            self.enter(module, args)
            if output is not None:
                self.leave(module, output)
                self.end_call(output)
        finally:
            self._prologue = None

    def begin_call(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> bool:
        self._round = self._call = self._last = self._glimpse = self._trailed = None
        self._latest, self._last_layer = [], []
        tensors = tensors_in((args, kwargs))
        if internals.is_transforming() and not self._prologue:
            self._read_transformed(module, args, kwargs)
        elif self._holds_watched(module):
            self._begin_pass(module, args, kwargs, caller, tensors)
        elif round_ := self._loop.round_of(tensors) or self._round_of_weights(tensors):
            # A criterion, say. It is taped like an op.
            self._round, self._call = round_, round_.tape.begin(module, args, kwargs, caller, random=True)
            self._save_attributes(self._call, module, learns=round_.in_full)
        else:
            self._begin_unwatched(module, args, kwargs, caller, tensors)
        if self._round and self._round.depth is not Depth.UNDECIDED:
            return not self._round.in_full
        return not self._core.schedule.is_due("train", self._core.steps.current)

    def _begin_pass(
        self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType, tensors: list[torch.Tensor]
    ) -> None:
        past = self._prologue
        recalled = Recalled(past.state, past.call_number) if past else None
        round_ = self._round = self._loop.begin_pass(module, tensors, torch.is_grad_enabled(), recalled)
        at_once = self._loop.judges_at_once(module)

        def hold(given: Any) -> Any:
            return given if past else self._objects.hold(given, round_.in_full, at_once)

        self._call = round_.tape.begin(module, args, kwargs, caller, random=True, kind="pass", hold_object=hold)
        part = round_.micro_batches[-1]
        part.calls.append(self._call)
        if round_ is self._loop.aside and round_.may_train and not self._loop.only_infers:
            # A teacher that returns a loss of its own is taken for validation, and the step's tape will lack it.
            self._trailed = self._loop.trail.begin(module, "", args, kwargs, tensors, caller)
        for name, tensor in self._inventory.inputs(module, args, kwargs):
            given = None if self._inventory.is_weight(tensor) else round_.tape.source_of(tensor)
            if isinstance(given, Given):
                given.name = name
                if past and id(tensor) in past.copies:
                    given.go_back_to(past.copies[id(tensor)])
                # One that has a history was computed in this step, by something that is not watched.
                where = place(name, "output", "forward") if given.hides_graph else place(name, "input", "input")
                round_.read_given(where, given, stays=given.is_copy)
                part.add_input(() if tensor.is_nested else tensor.shape)
        self._enters_readings = round_ is self._loop.train or len(part.modules) <= _MAX_PASSES_READ
        if self._enters_readings and not round_.in_full:
            self._glimpse = (part, round_.ledger.stretches[-1], len(round_.ledger.stretches[-1]))
        self._save_attributes(self._call, module, learns=round_.in_full)

    def _begin_unwatched(
        self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType, tensors: list[torch.Tensor]
    ) -> None:
        self._trailed = self._loop.trail.begin(module, "", args, kwargs, tensors, caller)
        if not (module.training and torch.is_grad_enabled()) and next(module.parameters(), None) is not None:
            self._core.narrow(
                f"the loop evaluates a {type(unwrap(module)).__name__} that was not given to watch, so a NaN in it is "
                "seen only if it reaches the watched model or its loss. To watch it, list it among the models: "
                "watch(logdir, [model, other], optimizer)"
            )

    def _save_attributes(self, call: TapedCall, module: nn.Module, learns: bool) -> None:
        if self._prologue:
            call.attributes = self._prologue.attributes
            return
        with self._core.contained(_UNSAVED):
            call.attributes = self._attributes.before_pass(module, learns)
            if call.is_pass and self._attributes.is_learning:
                self._forward_writes.before_pass()

    def _learn_from_pass(self, round_: Round, call: TapedCall) -> None:
        if self._attributes.is_learning:
            with self._core.contained(_UNSAVED):
                self._attributes.after_pass()
                if found := self._forward_writes.after_pass():
                    round_.keep_state(found)
                if call.attributes and call.attributes.streams:
                    self._core.schedule.read_everything()

    def _read_transformed(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Under `torch.func` only the inputs can be had. The gradients are read when the optimizer gets them."""
        if self._holds_watched(module):
            round_ = self._loop.train
            with internals.outside_transforms():
                for name, wrapped in self._inventory.inputs(module, args, kwargs):
                    tensor = internals.untransformed(wrapped)
                    round_.ledger.add(round_.screen.read(place(name, "input", "input"), tensor))
                    if tensor.shape[1:] == wrapped.shape or tensor.shape == wrapped.shape:
                        round_.micro_batches[-1].add_input(tensor.shape)

    def _round_of_weights(self, tensors: list[torch.Tensor]) -> Round | None:
        """As in style transfer, where the watched tensor is the input of a module that is not."""
        is_watched = torch.is_grad_enabled() and any(map(self._inventory.is_watched, tensors))
        return self._loop.begin_op_on_weights() if is_watched else None

    def enter(self, module: nn.Module, args: Any) -> None:
        if self._call is None or self._round is None:
            return
        if type(module) in _CLAMPS and args and not internals.has_hooks(module):
            known = self._last_reading_of(args[0])
            self._clamped = (module, known) if known and known.dtype in REDUCIBLE else None
        if module in self._inventory.time_major:
            self._round.micro_batches[-1].meet_time_major(args)
        if self._call.is_pass and internals.is_compiled(module):
            self._round.micro_batches[-1].is_compiled = True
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
        if self._glimpse and self._call and module is self._call.target:  # The model inside DDP has no hook now.
            module = module if module in self._inventory.outputs else unwrap(module)
        if (
            self._round is not None
            and (output_place := self._inventory.outputs.get(module))
            and (self._prologue or not internals.is_transforming())
        ):
            if self._clamped and self._clamped[0] is module and isinstance(output, torch.Tensor):
                self._latest = [self._infer(self._round, output_place, *self._clamped, output)]
            else:
                readings = [self._read(self._round, output_place, t) for t in results_in(output)[:MAX_OUTPUTS]]
                self._latest = [reading for reading in readings if reading]
            self._clamped, self._last_layer = None, self._latest or self._last_layer

    def end_call(self, output: Any) -> None:
        round_, call = self._round, self._call
        self._round = self._call = self._last = None
        if self._trailed:
            self._loop.trail.end(self._trailed, output)
            self._trailed = None
        if self._compiled_unheard:
            self._core.narrow(
                "the modules inside this model cannot be seen, since it was compiled before watching began. A replay "
                "still finds them; to watch each, enter `watch` before the model's first call",
                UNSEEN_IN_COMPILED,
            )
        if round_ is not None and call is not None:
            round_.tape.end(call, output)
            self._learn_from_pass(round_, call)
            self._objects.after_call()
            if self._glimpse:
                part, stretch, start = self._glimpse
                part.glimpses[call], self._glimpse = stretch[start:], None
            if call.is_pass:
                round_.end_pass(call, self._latest or self._stand_in_for_result(round_))
                self._loop.note_result(round_)
            for tensor in results_in(output):
                if not tensor.ndim:
                    round_.note_scalar(call, "", tensor)
                    self._loop.note_result(round_, tensor)
            if call.is_pass:
                self._loop.end_pass(round_)

    def _stand_in_for_result(self, round_: Round) -> list[Screening]:
        """Classes or a NumPy array would hide a NaN from the tripwire."""
        if not (round_.call_number and self._loop.only_infers and self._last_layer):
            return []
        self._core.schedule.read_everything()
        self._core.narrow(LAST_LAYER_STANDS_IN)
        return self._last_layer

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
                places += [place("input", "input", "input")] * MAX_OUTPUTS
            elif not entry.opens_pass and entry.place in self._inventory.outputs:
                places = [self._inventory.outputs[entry.place]] * MAX_OUTPUTS
            else:
                continue
            round_ = round_ or self._loop.train
            round_.micro_batches[-1].is_compiled = True
            readings = [round_.screen.read_extremes(*pair) for pair in zip(places, entry.extremes, strict=False)]
            self._latest = [reading for reading in readings if reading]
            round_.end_pass(None, self._latest)
            round_.ledger.extend(self._latest)

    def _read(self, round_: Round, output_place: Place, tensor: torch.Tensor) -> Screening | None:
        """A container returns what its last module did, and that need not be read twice."""
        if known := self._last_reading_of(tensor):
            reading: Screening | None = round_.screen.repeat(output_place, known)
        elif reading := round_.screen.read(output_place, tensor):
            self._last = (weakref.ref(tensor), internals.version(tensor), reading)
        if self._enters_readings:
            round_.ledger.add(reading)
        return reading

    def _infer(
        self, round_: Round, where: Place, module: nn.Module, given: Screening, output: torch.Tensor
    ) -> Screening:
        low = 0.0 if isinstance(module, nn.ReLU) else getattr(module, "min_val", -math.inf)
        reading = round_.screen.repeat(where, given, Clamp(low, getattr(module, "max_val", math.inf), output.shape))
        self._last = (weakref.ref(output), internals.version(output), reading)
        if self._enters_readings:
            round_.ledger.add(reading)
        return reading

    def _last_reading_of(self, tensor: Any) -> Screening | None:
        last = self._last
        return last[2] if last and last[0]() is tensor and last[1] == internals.version(tensor) >= 0 else None

    def _holds_watched(self, module: nn.Module) -> bool:
        watched = self._inventory.outputs
        if module not in watched and (module not in self._holders or self._loop.train.depth is Depth.FULL):
            self._holders[module] = any(inner in watched for inner in module.modules())
        return module in watched or self._holders[module]

    def _meet(self, module: nn.Module) -> None:
        """A module that was added after watching began has weights that nobody knows of yet."""
        if module not in self._strangers:
            self._strangers.add(module)
            if unwrap(module) is module and (internals.own_parameters(module) or internals.own_buffers(module)):
                self._inventory.refresh()
