"""The code outside the model: the loss, the backward pass, and the signs that a step is being skipped."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Inventory, updated_by
from tb_nanplugin._adapters.torch.observe.device_asserts import raise_before_op
from tb_nanplugin._adapters.torch.observe.gradients import DIFFERENTIATIONS, GradientHooks
from tb_nanplugin._adapters.torch.observe.loop import Loop
from tb_nanplugin._adapters.torch.observe.round import Objective, Round
from tb_nanplugin._adapters.torch.replay.tape import TapedCall, ancestors, in_torch
from tb_nanplugin._adapters.torch.screen.reduction import Place
from tb_nanplugin._adapters.torch.tensors import is_inexact, leaves_behind, tensors_in

_DATA = torch.Tensor.data
_VIEW_PROPERTIES = frozenset(("T", "mT", "H", "mH", "real", "imag", "data"))
_QUERIES = frozenset(("__set__", "size", "dim", "numel", "__len__", "is_floating_point", "__bool__", "__hash__"))
_TESTS = frozenset(("isnan", "isinf", "isfinite", "ne", "__ne__", "numpy", "__array__"))
_CONVERSIONS = frozenset(("item", "__float__", "tolist"))
_SIGNS = _TESTS | _CONVERSIONS | {"zero_", "_foreach_zero_", internals.UNSCALE_OP, internals.UPDATE_SCALE_OP}
_RANDOM = re.compile("rand|dropout|^normal_?$|bernoulli|uniform|gumbel|poisson|exponential|rrelu|gamma|dirichlet")
_IN_PLACE = re.compile("[^_]_$|^__i(add|sub|mul|truediv|div|pow)__$|^__setitem__$")


class Outside:
    safely: Callable[..., Any]
    deafened: Callable[[], AbstractContextManager[None]]
    """Both are the tap's, which is made after this."""

    def __init__(self, inventory: Inventory, loop: Loop) -> None:
        self.gradients = GradientHooks(self._take_gradient)
        self._inventory, self._loop = inventory, loop
        self._objective: Objective | None = None

    def run_op(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """A fault in our own part neither repeats the op nor keeps it from running."""
        name = getattr(func, "__name__", "")
        if name in _QUERIES or (name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEW_PROPERTIES):
            return func(*args, **kwargs)
        if name.startswith("_record_function"):  # The profiler's marks around `zero_grad` and `step`.
            return func(*args, **kwargs)
        if name in _SIGNS:
            result = func(*args, **kwargs)
            self.safely(self._read_sign, name, args, result)
            return result
        if func in DIFFERENTIATIONS:
            return self._differentiate(func, args, kwargs, caller)
        begun = self.safely(self._begin, func, name, args, kwargs, caller)
        if begun:
            raise_before_op(name, args)
        result = func(*args, **kwargs)
        if begun:
            self.safely(self._end, *begun, name, args[0] if name in ("__setitem__", "register_hook") else result)
        return result

    def _begin(self, func: Any, name: str, args: Any, kwargs: Any, caller: FrameType) -> tuple[Round, TapedCall] | None:
        tensors = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        round_ = self._loop.round_of(tensors)
        if round_ is None:  # A penalty on the weights, say, or their mere initialisation.
            if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
                train = self._loop.train
                if train.awaits_update and not train.gradients_handled and not in_torch(caller.f_code):
                    train.gradients_handled = any(tensor.ndim for tensor in tensors)
                return None
            if name in ("detach", "requires_grad_", "register_hook") or getattr(func, "__self__", 0) is _DATA:
                return None
            round_ = self._loop.train
        if name in ("mul", "__mul__") and internals.is_scaling_loss(caller):
            round_.scaled = True
            round_.scaled_loss = round_.read_losses({round_.tape.source_of(args[0]): args[0]})
        call = round_.tape.begin(func, args, kwargs, caller, random=bool(_RANDOM.search(name)))
        call.in_place = bool(_IN_PLACE.search(name) and call.sources) and not isinstance(tensors[0], nn.Parameter)
        return round_, call

    def _end(self, round_: Round, call: TapedCall, name: str, result: Any) -> None:
        call.returns_argument = name in ("__setitem__", "register_hook")
        if any(map(is_inexact, tensors_in(result))):
            round_.tape.end(call, result)
            if isinstance(result, torch.Tensor) and not result.ndim and round_.scaled_loss is None:
                round_.note_scalar(call, name, result)

    def _read_sign(self, name: str, args: Any, result: Any) -> None:
        train = self._loop.train
        if name in _CONVERSIONS or name in _TESTS:
            if name in _TESTS or (isinstance(result, float) and not math.isfinite(result)):
                train.doubted = True
                made = isinstance(args[0], torch.Tensor) and not args[0].ndim and train.tape.result_of(args[0])
                if made and not train.scalars and train.awaits_backward:
                    train.scalars[made] = args[0].detach()
        elif name == internals.UPDATE_SCALE_OP:
            if train.unscaled and self._loop.infers_steps:
                train.scaler_skipped = not train.updates
                self._loop.end_step()
        elif name == internals.UNSCALE_OP:
            train.unscaled |= self._belongs_to_last_optimizer(args[0])
        elif train.witness is not None:
            train.zeroed |= any(tensor is train.witness.grad for tensor in tensors_in(args))

    def _belongs_to_last_optimizer(self, gradients: list[torch.Tensor]) -> bool:
        if len(self._inventory.optimizers) < 2:
            return bool(self._inventory.optimizers)
        own = {id(weight.grad) for weight in updated_by(self._inventory.optimizers[-1])}
        return any(id(gradient) in own for gradient in gradients)

    def _differentiate(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """`autograd.grad` by the inputs, as for a gradient penalty, is one more op on the way to the loss."""
        begun = None
        if func is torch.autograd.grad and not any(isinstance(t, nn.Parameter) for t in tensors_in((args[1:], kwargs))):
            begun = self.safely(self._begin, func, "grad", args, kwargs, caller)
        else:
            self._objective = self.safely(self._begin_backward, args, kwargs, caller)
            if func is torch.autograd.grad:
                begun = self.safely(self._begin, func, "grad", args, kwargs, caller)
        try:
            with self.deafened():
                result = func(*args, **kwargs)
        finally:
            objective, self._objective = self._objective, None
        if objective:
            self.safely(self._loop.after_backward)
        if begun:
            self.safely(self._end, *begun, "grad", result)
        return result

    def _begin_backward(self, args: Any, kwargs: Any, caller: FrameType) -> Objective | None:
        roots = tensors_in(args[0])
        if not self._inventory.sharded:
            self.gradients.cover(self._inventory.weights())
        if not self._trains_watched_model(roots):
            self._loop.train.withdraw_scaled_loss()
            return None
        seeds = next(
            (kwargs[key] for key in ("gradient", "grad_tensors", "grad_outputs") if kwargs.get(key) is not None), None
        )
        round_ = self._loop.before_backward(roots)
        objective, round_.scaled_loss = round_.scaled_loss, None
        if objective is None:
            objective = round_.read_losses({round_.tape.source_of(root): root for root in roots if root.numel() == 1})
        objective.backward = round_.tape.begin(torch.autograd.backward, (roots, seeds), {}, caller, random=False)
        return objective

    def _trains_watched_model(self, roots: list[torch.Tensor]) -> bool:
        """The loop may train another model beside it."""
        if round_ := self._loop.round_of(roots):
            results = filter(None, map(round_.tape.result_of, roots))
            if any(call.is_pass for call in ancestors(result.call for result in results)):
                return True
        return any(map(self.gradients.covers, leaves_behind(roots)))

    def _take_gradient(self, place: Place, gradient: torch.Tensor) -> None:
        train = self._loop.train
        if self._objective and (reading := self.safely(train.screen.read, place, gradient)):
            train.ledger.add(reading)
            self._objective.gradients.append(reading)
