"""Runs one call op by op, and blames its result, its gradients or the state that it writes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.explain.arguments import Arguments
from tb_nanplugin._adapters.torch.explain.tracer import CallTracer
from tb_nanplugin._adapters.torch.explain.undo import CallUndo
from tb_nanplugin._adapters.torch.names import Inventory, unwrap
from tb_nanplugin._adapters.torch.observe.attention import all_deafened
from tb_nanplugin._adapters.torch.observe.micro_batches import MicroBatch, part_of
from tb_nanplugin._adapters.torch.observe.sequences import positions_in
from tb_nanplugin._adapters.torch.replay.ambient import Ambient, RandomState
from tb_nanplugin._adapters.torch.replay.owners import Owners
from tb_nanplugin._adapters.torch.screen.counting import measure_tensor
from tb_nanplugin._adapters.torch.setting import accelerators_among
from tb_nanplugin._adapters.torch.tensors import (
    device_name,
    is_inexact,
    leaves_behind,
    named_tensors,
    results_in,
)
from tb_nanplugin._records.model import Replay, Role
from tb_nanplugin._watch.protocol import Inquiry, Rerun, TracedCall, describe_error, nearest_first, role_of_argument
from tb_nanplugin._watch.replay.source import stack_between

_REFUSES_VALUES = (AssertionError, ValueError, ArithmeticError, torch.linalg.LinAlgError)
_SPEAKS_OF_VALUES = re.compile(r"\b(nans?|infs?|infinit\w+|(non-?)?finite)\b|between 0 and 1|overflow", re.IGNORECASE)


def trace_call(inquiry: Inquiry, function: Callable[..., Any], args: Any, kwargs: Any) -> TracedCall:
    with all_deafened():
        return Call(inquiry, function, args, kwargs).trace()


class Call:
    """A call, with the models and optimizers that its function and its arguments lead to."""

    def __init__(self, inquiry: Inquiry, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._inquiry, self._function, self._args, self._kwargs = inquiry, function, args, kwargs
        self._nearby = list(nearest_first((function, *args, *kwargs.values())))
        self._inventory = Inventory(_models_among(self._nearby), self._near(torch.optim.Optimizer))
        weights = [weight for _, weight in self._inventory.weights()]
        self._accelerators = accelerators_among([*weights, *self._near(torch.Tensor)])
        self._ambient = Ambient.now(self._accelerators, with_random_state=False)
        is_double = not weights or any(weight.dtype is torch.float64 for weight in weights)
        self._array_dtype: torch.dtype | None = torch.float64 if is_double else torch.get_default_dtype()
        self._undo = CallUndo()
        self._has_constant_scalar = False

    def trace(self) -> TracedCall:
        try:
            traced = self._trace_once(all_vary=False)
        except (TypeError, AttributeError):
            if not self._near(np.ndarray):
                raise
            self._array_dtype = None  # The function makes its own tensors of them.
            traced = self._trace_once(all_vary=False)
        if traced.rerun.birth is None and self._has_constant_scalar:
            with contextlib.suppress(RuntimeError):  # It does what no tensor with a gradient can, such as `numpy()`.
                traced = self._trace_once(all_vary=True)
        if traced.rerun.birth is None and any(map(internals.runs_compiled, [*self._nearby, *self._undo.modules])):
            return replace(traced, rerun=Rerun(compiled=True), compiled_kinds=self._compiled_kinds())
        return traced

    def new_tracer(self, batch: MicroBatch) -> CallTracer:
        return CallTracer(self._inquiry, Owners(self._inventory), self._undo, batch)

    def _trace_once(self, all_vary: bool) -> TracedCall:
        """`all_vary`: nothing takes a gradient of its own accord, so the arguments do."""
        function = unwrap(self._function) if isinstance(self._function, nn.Module) else self._function
        batch, raised, result = MicroBatch(), None, None
        reached: Role
        tracer = self.new_tracer(batch)
        if inspect.isbuiltin(function) or getattr(function, "__module__", None) == F.__name__:
            tracer.outer = replace(tracer.outer, frames=stack_between(sys._getframe(), None))  # It has no line to show.
        with self._undone(), torch.compiler.set_stance("force_eager"):
            arguments = Arguments(function, self._args, self._kwargs, self._array_dtype, all_vary)
            self._undo.hold_leaves(arguments.leaves)
            is_one_pass = isinstance(function, nn.Module)  # A function may make sequences of any other length.
            length, first = (
                positions_in(dict(arguments.named), arguments.args, arguments.kwargs) if is_one_pass else (None, 0)
            )
            with tracer.tracing():
                tracer.base = sys._getframe()
                self._give(tracer, arguments, batch)
                try:
                    with self._ambient.restored():
                        result = function(*arguments.args, **arguments.kwargs)
                except Exception as error:
                    birth = tracer.blame(tracer.latest_bad, spare_masks=True) if _may_refuse_value(error) else None
                    if birth is None:
                        raise
                    raised, reached, has_gradients = describe_error(error), "output", False
                else:
                    birth, reached, has_gradients = self._blame(tracer, result)
        if birth and birth.name == tracer.outer.name and birth.op and _loss_in(result) is not None:
            birth = replace(birth, name="loss", phase="backward" if birth.phase == "backward" else "loss")
        results = results_in(result)
        devices = (tensor.device for tensor in results)
        device = device_name(next(devices, None) or next(iter(self._accelerators), torch.device("cpu")))
        part = replace(part_of([batch], 0, True), positions=length, first_position=first)
        has_numbers = tracer.has_prediction or any(map(is_inexact, results)) or bool(_numbers_in(result))
        return TracedCall(
            Rerun(birth), device, reached, part, raised, has_gradients=has_gradients, has_numbers=has_numbers
        )

    def _give(self, tracer: CallTracer, arguments: Arguments, batch: MicroBatch) -> None:
        for name, tensor in arguments.named:
            tracer.give(tensor, name, role_of_argument(name))
            batch.add_input(() if tensor.is_nested else tensor.shape)
        for role, name, tensor in self.variables():
            if not torch.nn.parameter.is_lazy(tensor):
                tracer.give(tensor, name, role)

    def _blame(self, tracer: CallTracer, result: Any) -> tuple[Replay | None, Role, bool]:
        """With what the birth has harmed, and whether there were gradients."""
        birth = tracer.blame_result(results := results_in(result))
        if birth is None and not all(np.isfinite(each).all() for each in _numbers_in(result)):  # As from `loss.item()`.
            birth = tracer.blame(tracer.latest_bad)
        elif birth is None and not any(map(is_inexact, results)):  # Tokens or classes hide a NaN.
            birth = tracer.in_prediction
        if birth:
            return birth, "output", False
        gradients = self._new_gradients() or self._differentiate(_loss_in(result))
        if birth := tracer.blame(gradients):
            return birth, "gradient", True
        for role, _, tensor in self.variables():
            if self._undo.is_written(tensor) and (birth := tracer.blame_result([tensor])):
                return birth, role, bool(gradients)
        return None, "output", bool(gradients)

    def _new_gradients(self) -> list[torch.Tensor]:
        return [leaf.grad for leaf in self._undo.leaves if leaf.grad is not None and self._undo.has_new_gradient(leaf)]

    def _differentiate(self, loss: torch.Tensor | None) -> list[torch.Tensor]:
        """Through `grad`, since a reentrant checkpoint allows nothing else."""
        self._has_constant_scalar = loss is not None and not loss.requires_grad and self._ambient.grad_enabled
        if loss is None or not loss.requires_grad:
            return []
        self._undo.hold_leaves(leaves_behind([loss]))
        for leaf in self._undo.leaves:
            leaf.grad = None
        with Ambient(True, dict.fromkeys(self._ambient.autocast), None).restored():
            loss.backward(retain_graph=True)  # A part of the graph may be the caller's.
        return self._new_gradients()

    def _compiled_kinds(self) -> int:
        with self._undone(), self._ambient.restored():
            arguments = Arguments(self._function, self._args, self._kwargs, self._array_dtype, all_vary=False)
            results = filter(is_inexact, results_in(self._function(*arguments.args, **arguments.kwargs)))
            return functools.reduce(operator.or_, (measure_tensor(tensor).counts.kinds for tensor in results), 0)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        undo, random_state = self._undo, RandomState(self._accelerators)
        for module in self._near(nn.Module):
            undo.hold_module(module)
        for optimizer in self._inventory.optimizers:
            undo.hold_optimizer(optimizer)
        for helper in self._near(torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler):
            undo.hold_table(vars(helper))
        undo.hold_leaves(self._near(torch.Tensor))
        try:
            # Outside that mode ops are taken apart as in a replay, but its own tensors cannot be written.
            is_bound = any(tensor.is_inference() for tensor in undo.leaves)
            with torch.inference_mode(is_bound and torch.is_inference_mode_enabled()):
                yield
        finally:
            undo.put_back()
            random_state.restore()

    def variables(self) -> Iterator[tuple[Role, str, torch.Tensor]]:
        inventory = self._inventory
        yield from (("weight", *named) for named in inventory.weights())
        yield from (("slot", *named) for optimizer in inventory.optimizers for named in inventory.slots(optimizer))
        yield from (("state", *named) for named in inventory.state())

    def _near(self, kind: Any) -> list[Any]:
        return [thing for thing in self._nearby if issubclass(type(thing), kind)]


def _models_among(nearby: Sequence[Any]) -> list[nn.Module]:
    """A module that is called by itself is the model. Otherwise those with variables are, but for their own parts."""
    modules = list(dict.fromkeys(unwrap(thing) for thing in nearby if issubclass(type(thing), nn.Module)))
    if isinstance(nearby[0], nn.Module):
        return modules[:1]
    parts = {inner for module in modules for inner in module.modules() if inner is not module}
    return [module for module in modules if module not in parts and [*module.parameters(), *module.buffers()]]


def _loss_in(result: Any) -> torch.Tensor | None:
    """The scalar that is called so, or else the first."""
    scalars = [named for named in named_tensors(result) if not named[1].ndim and named[1].is_floating_point()]
    scalars.sort(key=lambda named: (named[0] != ".loss", not named[1].requires_grad))
    return scalars[0][1] if scalars else None


def _numbers_in(result: Any) -> list[Any]:
    """The floating-point values that are no tensors."""
    if isinstance(result, Mapping | list | tuple):
        parts = result.values() if isinstance(result, Mapping) else result
        return [each for part in parts for each in _numbers_in(part)]
    is_numeric = isinstance(result, np.ndarray | numbers.Number)
    return [result] if is_numeric and np.asarray(result).dtype.kind in "fc" else []


def _may_refuse_value(error: Exception) -> bool:
    return isinstance(error, _REFUSES_VALUES) or bool(_SPEAKS_OF_VALUES.search(str(error)))
