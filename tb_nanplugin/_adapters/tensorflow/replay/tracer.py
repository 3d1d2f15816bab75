"""Reruns a step eagerly and reports each op to a `Lineage`, until the harm shows again."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import bound_arguments, is_float_data, named_leaves
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.observe.updates import OptimizerCall
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.observe.watched import UNREPEATABLE_OPS
from tb_nanplugin._adapters.tensorflow.replay.sandbox import CannotRerun, Interruption, Sandbox, StepCall
from tb_nanplugin._adapters.tensorflow.screen.host import TensorElements
from tb_nanplugin._adapters.tensorflow.screen.reduction import is_suspicious, stored_values
from tb_nanplugin._records.model import BatchPart, Replay, Role
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, role_of_argument
from tb_nanplugin._watch.replay.lineage import OpKind, Site, Value
from tb_nanplugin._watch.replay.source import stack_between

_PLUMBING = ("/tensorflow/", "/keras/src/backend/", "/keras/src/ops/", "/keras/src/utils/", "/keras/src/tree/")
_POINTWISE = {
    "Abs", "Acos", "Acosh", "Add", "AddN", "AddV2", "Asin", "Asinh", "Atan", "Atan2", "Atanh", "BiasAdd", "Cast",
    "ClipByValue", "Cos", "Cosh", "Div", "DivNoNan", "Elu", "Erf", "Erfc", "Erfinv", "Exp", "Expm1", "Identity", "Inv",
    "LeakyRelu", "Lgamma", "Log", "Log1p", "Maximum", "Minimum", "Mul", "MulNoNan", "Neg", "Pow", "RealDiv",
    "Reciprocal", "ReciprocalGrad", "Relu", "Relu6", "Rsqrt", "RsqrtGrad", "Selu", "Sigmoid", "SigmoidGrad", "Sin",
    "Sinh", "Softplus", "Sqrt", "SqrtGrad", "Square", "SquaredDifference", "StopGradient", "Sub", "Tan", "Tanh",
    "TanhGrad", "Xdivy", "Xlog1py", "Xlogy",
}  # fmt: skip
_SELECTS = ("Select", "SelectV2")
_ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


class OpTracer(Sandbox):
    """The tracer runs one replica's step once, on one device."""

    def __init__(
        self, variables: Variables, replica: Replica, before: Mapping[int, tf.Tensor], device: str, inquiry: Inquiry
    ) -> None:
        super().__init__(replica, before, device)
        self.repeatable = True
        """No op drew from a random stream, or used a variable whose value from before the step is lost."""
        self._variables = variables
        self._inquiry, self._spell = inquiry, inquiry.spell
        self._lineage = inquiry.lineage(_PLUMBING)
        self._of_metrics = {id(replica.own_copy(named.variable)): named for named in variables.of_metrics()}
        self._found: Replay | None = None
        self._layers: list[str] = []
        self._watched_was_bad: bool | None = None
        self._bad: set[int] = set()
        self._last_bad: list[Value] = []
        self._forward_sites: dict[int, tuple[Any, Site]] = {}
        self._backward_site: Site | None = None
        self._by_handle: dict[int, tuple[tf.Variable, tf.Variable]] = {}
        self._outermost: FrameType | None = None
        self._written: dict[int, list[Value]] = {}
        self._entered: set[object] = set()

    def run(self, call: StepCall) -> Replay | None:
        """The birth of the harm, or None if the harm does not come again."""
        self._outermost = sys._getframe()
        try:
            self._enter(call.inputs())
            with self.isolated(), internals.watching_ops(self._on_op):
                result = call.function(*call.args, **call.kwargs)
            self._harmed(result, "metric", "loss")
        except CannotRerun as obstacle:
            raise CannotReplayError(str(obstacle)) from None
        except Interruption:
            pass
        except Exception:
            if not self._spell.raised:
                raise
            self._lineage.check_time()
            return self._lineage.blame(self._last_bad)
        return None if self._watched_was_bad is False else self._found

    def on_replica_start(self, fn: Any, args: Any, kwargs: Any) -> None:
        self._enter(bound_arguments(getattr(fn, "python_function", fn), args, kwargs))

    def on_layer(self, proceed: Proceed, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := self._variables.inventory.name_of(layer)) is None:
            return proceed(*args, **kwargs)
        self._layers.append(name)
        try:
            outputs = proceed(*args, **kwargs)
        finally:
            self._layers.pop()
        self._compare_with_watched(name, outputs)
        return outputs

    def on_probe(self, name: str, value: Any, expected: int) -> None:
        self._compare_with_watched(name, value)
        for probed in self._values(value):
            self._lineage.excuse(probed, expected)
            self._lineage.name_after_probe(probed, name, self._layers[-1] if self._layers else "loss")

    def add_loss(self, loss: Any) -> None:
        self._harmed(loss, "loss")

    def on_gradient(self, proceed: Proceed, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        target, sources = hooks.gradient_call(*args, **kwargs)
        trains = all(hasattr(source, "assign") for source in sources)
        if trains:
            self.add_loss(target)
        self._backward_site = Site("", "backward")
        try:
            gradients = proceed(*args, **kwargs)
        finally:
            self._backward_site = None
        if trains and self._spell.tensor.occurrence == 0:
            self._harmed(gradients, "gradient")
        return gradients

    def on_apply(self, proceed: Proceed, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._harmed(OptimizerCall(proceed, optimizer, args, kwargs).gradients, "gradient")
        return super().on_apply(proceed, optimizer)

    def on_merge(self, values: list[Any]) -> None:
        self._harmed(values, "state", "metric")

    def on_stand_in(self, variable: tf.Variable, stand_in: tf.Variable) -> None:
        self._by_handle[id(stand_in.handle)] = (variable, stand_in)

    def _on_op(
        self, op_type: str | bytes, inputs: Sequence[Any], attrs: Any, outputs: Sequence[Any], *_: Any, **__: Any
    ) -> None:
        if self.is_muted or not tf.executing_eagerly():
            return
        op = op_type.decode() if isinstance(op_type, bytes) else op_type
        self._lineage.check_time()
        self.repeatable &= op not in UNREPEATABLE_OPS
        with self.muted():
            variable, stand_in = self._by_handle.get(id(inputs[0]), (None, None)) if inputs else (None, None)
            if variable is not None and op in (*_ASSIGNMENTS, "RngReadAndSkip"):
                self.repeatable &= id(variable) in self._before
            if variable is not None and op == "ReadVariableOp":
                self._read(variable, outputs[0])
                return
            results = self._values(
                stand_in.value() if stand_in is not None and op in _ASSIGNMENTS else outputs, screens=True
            )
            if not results:
                return
            site = self._site(op, attrs)
            if any(result.bad for result in results):
                self._recognise_reads(inputs)
            operands = self._values(inputs)
            if site.phase == "backward" or any(value.bad for value in (*operands, *results)):
                self._lineage.follow(site, operands, results)
            self._last_bad = [result for result in results if result.bad] or self._last_bad
            if variable is not None and op in _ASSIGNMENTS:
                self._assigned(variable, results)

    def _site(self, op: str, attrs: Any) -> Site:
        kind: OpKind = "select" if op in _SELECTS else "pointwise" if op in _POINTWISE else "other"
        frames = stack_between(sys._getframe(), self._outermost)
        if self._backward_site is None:
            site = Site(self._layers[-1], "forward") if self._layers else Site("loss", "loss")
            site = replace(site, op=op, frames=frames, kind=kind)
            self._forward_sites[id(attrs)] = (attrs, site)
            return site
        forward_attrs = internals.differentiated_attrs(sys._getframe())
        if forward := self._forward_sites.get(id(forward_attrs), (None, None))[1]:
            self._backward_site = Site(forward.name, "backward", frames=forward.frames, forward_op=forward.op)
        elif op != "AddN":  # That sums the gradients just computed. Any other belongs to a custom gradient.
            self._backward_site = Site("", "backward", frames=frames)
        return replace(self._backward_site, op=op, kind=kind, forward_kind=forward.kind if forward else None)

    def _recognise_reads(self, inputs: Sequence[Any]) -> None:
        """A variable that is handed straight to an op is read with no callback, so it is known only by its value."""
        for tensor in filter(is_float_data, inputs):
            if internals.tensor_id(tensor) not in self._bad and self._values(tensor, screens=True)[0].bad:
                for variable, stand_in in self._by_handle.values():
                    if stand_in.shape == tensor.shape and stand_in.numpy().tobytes() == tensor.numpy().tobytes():
                        self._read(variable, tensor)
                        break

    def _name_of(self, variable: tf.Variable) -> tuple[str, Role]:
        named = self._variables.named(variable) or self._of_metrics.get(id(variable))
        return (named.name, named.role) if named else (variable.name.partition(":")[0], "state")

    def _read(self, variable: tf.Variable, value: tf.Tensor) -> None:
        for read in self._values(value, screens=True):
            if written := self._written.get(id(variable)):
                self._lineage.follow(Site("", None, kind="pointwise"), written, [read])
            else:
                self._lineage.give(read, *self._name_of(variable))

    def _assigned(self, variable: tf.Variable, values: list[Value]) -> None:
        self._written[id(variable)] = values
        name, role = self._name_of(variable)
        # Where a variable was the first to go bad, another that is written before it has been bad all along.
        if role != "weight" and (self._spell.tensor.role != role or self._spell.tensor.name == name):
            self._blame(values, (role,))

    def _enter(self, inputs: Mapping[str, Any]) -> None:
        for name, value in named_leaves("", inputs):
            part = None if isinstance(value, np.ndarray | tf.Tensor) else BatchPart()  # Stored values have no rows.
            for given in self._values(value, screens=True):
                if given.key not in self._entered:
                    self._entered.add(given.key)
                    self._lineage.give(given, name, role_of_argument(name), _on_any_device(part))

    def _compare_with_watched(self, name: str, outputs: Any) -> None:
        """A replay that fails somewhere else has found another fault, not this one."""
        if (name, "output") == (self._spell.tensor.name, self._spell.tensor.role):
            self._watched_was_bad = self._watched_was_bad or any(
                value.bad for value in self._values(outputs, screens=True)
            )

    def _harmed(self, nest: Any, *roles: Role) -> None:
        self._blame(self._values(nest), roles)

    def _blame(self, values: Sequence[Value], roles: Sequence[Role]) -> None:
        if any(map(self._inquiry.traces, roles)) and (found := self._lineage.blame(values)):
            self._found = found
            raise Interruption

    def _values(self, nest: Any, screens: bool = False) -> list[Value]:
        """The floating-point tensors in `nest`. Without `screens`, only those seen to be bad before count as bad."""
        values = []
        with self.muted():
            for tensor in map(stored_values, filter(is_float_data, tf.nest.flatten(nest))):
                key = internals.tensor_id(tensor)
                if screens and is_suspicious(tensor):
                    self._bad.add(key)
                values.append(
                    Value(key, tensor.dtype.name, key in self._bad, functools.partial(TensorElements, tensor))
                )
        return values


def _on_any_device(part: BatchPart | None) -> Callable[[str | None], BatchPart | None]:
    """A replica's replay runs on one device."""
    return lambda device: part
