"""The code outside the model: the loss, the backward pass, writes to the weights, and signs of a skipped step."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Listing
from tb_nanplugin._adapters.torch.observe.attention import Attention
from tb_nanplugin._adapters.torch.observe.device_asserts import raise_before_op
from tb_nanplugin._adapters.torch.observe.gradients import GradientHooks, GradientStamps
from tb_nanplugin._adapters.torch.observe.hand_writes import WeightFinder, is_in_place
from tb_nanplugin._adapters.torch.observe.loop import Loop
from tb_nanplugin._adapters.torch.observe.ops import OpKind, kind_of
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Objective
from tb_nanplugin._adapters.torch.observe.skips import SkipFinder
from tb_nanplugin._adapters.torch.observe.updates import Updates
from tb_nanplugin._adapters.torch.replay.ambient import is_random
from tb_nanplugin._adapters.torch.replay.tape import TapedCall, ancestors, in_torch
from tb_nanplugin._adapters.torch.replay.trail import TrailCall
from tb_nanplugin._adapters.torch.screen.reduction import Place
from tb_nanplugin._adapters.torch.tensors import is_inexact, is_same_memory, leaves_behind, tensors_in

_DATA = torch.Tensor.data


class OutsideReader:
    """The reader runs each op of the loop's. A fault in our own part neither repeats it nor keeps it from running."""

    def __init__(self, loop: Loop, updates: Updates, skips: SkipFinder, attention: Attention) -> None:
        self.gradients = GradientHooks(self._take_gradient)
        self._inventory, self._loop, self._updates, self._skips = updates.inventory, loop, updates, skips
        self._attention, self._safely = attention, attention.safely
        self._finder = WeightFinder(self._inventory)
        self._variables = updates.variables
        self._objective: Objective | None = None
        self._stamps: GradientStamps | None = None

    def run_op(
        self, func: Any, args: Any, kwargs: Any, caller: FrameType, done: Callable[..., Any] | None = None
    ) -> Any:
        """`done`: for an op that has run already, what gives its result."""
        name, kind, perform = getattr(func, "__name__", ""), kind_of(func), done or func
        if kind is OpKind.ASSIGNMENT:
            return self._set(func, args, caller)
        if kind in (OpKind.TEST, OpKind.CONVERSION, OpKind.SIGN):
            result = perform(*args, **kwargs)
            self._safely(self._read_sign, name, kind, args, result)
            return result
        if kind in (OpKind.BACKWARD, OpKind.GRAD):
            return self._differentiate(func, args, kwargs, caller)
        begun = self._safely(self._begin, func, name, args, kwargs, caller)
        if begun:
            raise_before_op(name, args)
        is_trained = begun and begun[0] is self._loop.train
        trailed = None if is_trained else self._safely(self._begin_trail, func, name, args, kwargs, caller)
        target = args[0] if args and is_in_place(name) else kwargs.get("out")
        if target is not None or kwargs.get("inplace"):
            self._safely(self._note_write, args[:1] if target is None else target)
        if target is not None and self._safely(self._allows_write, target, caller) is False:
            return target
        result = perform(*args, **kwargs)
        if begun:
            self._safely(self._end, *begun, name, args[0] if name in ("__setitem__", "register_hook") else result)
        if trailed:
            self._safely(self._loop.trail.end, trailed, args[0] if trailed.returns_argument else result)
        return result

    def recall_backward(self, loss: torch.Tensor, caller: FrameType, has_ended: bool) -> None:
        """One that has run already. All gradients count as its own."""
        objective = self._begin_backward((loss,), {}, caller, is_grad=False)
        if self._stamps:
            self._stamps.forget()
        if objective and has_ended:
            self._end_backward(objective)

    def _set(self, func: Any, args: Any, caller: FrameType) -> None:
        if func.__self__ in (torch.Tensor.grad, _DATA):  # The update may get another gradient than was read.
            self._loop.train.note_gradients(altered=True, written=True)
        is_weight = func.__self__ is _DATA and self._inventory.is_watched(args[0])
        if not is_weight or self._safely(self._allows_write, args[0], caller) is not False:
            func(*args)
        if is_weight:
            self._safely(self._finder.note_moved, args[0])

    def _note_write(self, target: Any) -> None:
        """A scalar is most likely a running total."""
        if (train := self._loop.train).gradients and not train.gradients.written:
            tensors = tensors_in(target)
            if any(tensor.ndim for tensor in tensors) or self._finder.are_gradients(tensors):
                train.note_gradients(written=True)

    def _allows_write(self, target: Any, caller: FrameType) -> bool:
        if not (weights := self._finder.written_by(target)):
            return True
        if internals.is_loading_state(caller):
            self._updates.note_loaded(weights)
            return True
        return self._updates.allows_write(weights)

    def _begin(self, func: Any, name: str, args: Any, kwargs: Any, caller: FrameType) -> tuple[Round, TapedCall] | None:
        tensors = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        round_ = self._loop.round_of(tensors)
        train = self._loop.train
        if train.gradients and not train.gradients.used and self._finder.are_gradients(tensors):
            train.note_gradients(used=True)
        if round_ is None and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            if name in ("detach", "requires_grad_", "register_hook") or getattr(func, "__self__", 0) is _DATA:
                return None
            on_weights = any(map(self._inventory.is_watched, tensors))
            round_ = self._loop.begin_op_on_weights() if on_weights else self._loop.train
        elif round_ is None:
            if train.gradients and not in_torch(caller.f_code) and any(tensor.ndim for tensor in tensors):
                train.note_gradients(altered=True)
            return None
        elif round_.gradients and round_.gradients.witness is None:  # They are results of `autograd.grad`.
            round_.note_gradients(used=True)
        if name in ("mul", "__mul__") and internals.is_scaling_loss(caller):
            round_.scale_loss(args[0])
        call = round_.tape.begin(func, args, kwargs, caller, is_random(name))
        call.in_place = is_in_place(name) and bool(call.sources) and not self._inventory.is_weight(tensors[0])
        return round_, call

    def _begin_trail(self, func: Any, name: str, args: Any, kwargs: Any, caller: FrameType) -> TrailCall | None:
        tensors = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        if self._loop.train.gradients and self._finder.are_gradients(tensors):  # It would keep them alive.
            return None
        return self._loop.trail.begin(func, name, args, kwargs, tensors, caller)

    def _end(self, round_: Round, call: TapedCall, name: str, result: Any) -> None:
        call.returns_argument = name in ("__setitem__", "register_hook")
        if any(map(is_inexact, tensors_in(result))):
            round_.tape.end(call, result)
            is_scalar = isinstance(result, torch.Tensor) and not result.ndim
            if is_scalar and round_.scaling.loss is None:
                round_.note_scalar(call, name, result)
                self._loop.note_result(round_, result)

    def _read_sign(self, name: str, kind: OpKind, args: Any, result: Any) -> None:
        train = self._loop.train
        if kind is not OpKind.SIGN:
            scalar = args[0] if args and isinstance(args[0], torch.Tensor) and not args[0].ndim else None
            is_bad_number = isinstance(result, float) and not math.isfinite(result)
            if kind is OpKind.TEST or is_bad_number:
                self._loop.note_test(scalar)
            if is_bad_number and scalar is not None:
                self._loop.note_bad_number(scalar)
        elif name == internals.UPDATE_SCALE_OP:
            self._skips.after_scale_update()
        elif name == internals.UNSCALE_OP:
            self._skips.after_unscale(gradients=args[0], found_inf=args[1])
        elif train.gradients and (witness := train.gradients.witness) is not None and witness.grad is not None:
            zeroed = any(is_same_memory(tensor, witness.grad) for tensor in tensors_in(args))
            if zeroed:
                train.note_gradients(zeroed=True)

    def _differentiate(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """`autograd.grad` by the inputs, as for a gradient penalty, is one more op on the way to the loss."""
        is_grad = func is torch.autograd.grad
        if not is_grad or any(map(self._inventory.is_weight, tensors_in((args[1:], kwargs)))):
            self._objective = self._safely(self._begin_backward, args, kwargs, caller, is_grad)
        begun = self._safely(self._begin, func, "grad", args, kwargs, caller) if is_grad else None
        try:
            with self._attention.deafened():
                result = func(*args, **kwargs)
        finally:
            objective, self._objective = self._objective, None
        if objective:
            self._safely(self._end_backward, None if is_grad else objective)
        if begun:
            self._safely(self._end, *begun, "grad", result)
        return result

    def _begin_backward(self, args: Any, kwargs: Any, caller: FrameType, is_grad: bool) -> Objective | None:
        roots = tensors_in(args[0])
        self._inventory.weights()
        if not self._trains_watched_model(roots):
            self._loop.train.withdraw_scaled_loss()
            return None
        seeds = next(
            (kwargs[key] for key in ("gradient", "grad_tensors", "grad_outputs") if kwargs.get(key) is not None), None
        )
        round_ = self._loop.before_backward(roots)
        if not (round_.in_full or is_grad):
            self.gradients.remove()
            self._stamps = GradientStamps(self._variables.trained())
        elif not self._inventory.sharded:
            self.gradients.cover(self._inventory.weights())
        call = round_.tape.begin(torch.autograd.backward, (roots, seeds), {}, caller, random=False)
        return round_.begin_backward(roots, call)

    def _end_backward(self, accumulated: Objective | None) -> None:
        witness, stamps, self._stamps = None, self._stamps, None
        if accumulated:  # The last gradient is of the first layer, which in a GAN is that of the model being trained.
            names = [reading.place.name for reading in accumulated.gradients[-1:]]
            names = self._sweep_gradients(accumulated, stamps.written()) if stamps else names
            witness = next(map(self._inventory.weight_named, names), None)
            if witness is None or witness.grad is None:
                witness = next((w for _, w in self._inventory.known_weights if w.is_leaf and w.grad is not None), None)
        self._finder.forget_gradients()
        self._loop.after_backward(witness)
        self._updates.after_backward()

    def _sweep_gradients(self, objective: Objective, written: Listing) -> list[str]:
        """Returns the names of the weights, with those of the loss's first pass in front."""
        objective.gradients += self._variables.sweep(written, "gradient", "backward")
        self._loop.train.ledger.extend(objective.gradients)
        names = list(reversed(written.names))
        if len(self._inventory.optimizers) < 2 or objective.backward is None:
            return names
        behind = set(ancestors([objective.backward]))
        passes = (call.target for call in self._loop.train.tape.calls if call.is_pass and call in behind)
        owned = (self._inventory.names_within(module).__contains__ for module in passes)
        return next(filter(None, (list(filter(is_owned, names)) for is_owned in owned)), names)

    def _trains_watched_model(self, roots: list[torch.Tensor]) -> bool:
        """The loop may train another model beside it."""
        if round_ := self._loop.round_of(roots):
            results = filter(None, map(round_.tape.result_of, roots))
            if any(call.is_pass for call in ancestors(result.call for result in results)):
                return True
        return any(self._inventory.is_watched(leaf) or self.gradients.covers(leaf) for leaf in leaves_behind(roots))

    def _take_gradient(self, place: Place, gradient: torch.Tensor) -> None:
        train = self._loop.train
        if self._objective and (reading := self._safely(train.screen.read, place, gradient)):
            train.ledger.add(reading)
            self._objective.gradients.append(reading)
