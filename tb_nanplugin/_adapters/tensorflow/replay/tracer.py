"""Reruns a step eagerly and reports each op to a `Lineage`, until the harm shows again."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.names import PHASE_OF_VARIABLE
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import bound_arguments, is_float_data, named_leaves
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.carried import UNREPEATABLE_OPS
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.replay.sandbox import Interruption, Sandbox
from tb_nanplugin._adapters.tensorflow.screen.reduction import screen, stored_values
from tb_nanplugin._records.measure import as_numeric
from tb_nanplugin._records.model import Replay, Spell
from tb_nanplugin._watch.replay.lineage import Lineage, Site, Value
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
    def __init__(
        self, subject: Variables, replica: Replica, before: Mapping[int, tf.Tensor], device: str, spell: Spell
    ) -> None:
        super().__init__(replica, before, device)
        self.repeatable = True
        """No op drew from a random stream, or used a variable whose value from before the step is lost."""
        self._subject = subject
        self._spell = spell
        self._lineage = Lineage(_PLUMBING)
        self._found: Replay | None = None
        self._layers: list[str] = []
        self._watched_was_bad: bool | None = None
        self._bad: dict[int, tf.Tensor] = {}  # Held, so that no other tensor gets the same `id`.
        self._forward_sites: dict[int, tuple[Any, Site]] = {}
        self._backward_site: Site | None = None
        self._variables: dict[int, tuple[tf.Variable, tf.Variable]] = {}
        self._outermost: FrameType | None = None
        self._entered: set[object] = set()
        self._muted = False

    def run(self, step: Callable[[], Any], inputs: Mapping[str, Any]) -> Replay | None:
        """The birth of the harm, or None if the harm does not come again."""
        self._outermost = sys._getframe()
        try:
            self._enter(inputs)
            with self.isolated(), internals.watching_ops(self._on_op):
                result = step()
            self._harmed(result, "metric", "loss")
        except Interruption as interruption:
            if type(interruption) is not Interruption:
                raise
        if self._found is None or self._watched_was_bad is False:
            return None
        if self._spell.tensor.phase == "metric":
            return replace(self._found, name=None, phase=None)  # Metrics lie outside every layer, like the loss.
        return self._found

    def on_replica_start(self, fn: Any, args: Any, kwargs: Any) -> None:
        self._enter(bound_arguments(getattr(fn, "python_function", fn), args, kwargs))

    def on_layer(self, proceed: Proceed, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := self._subject.inventory.name_of(layer)) is None:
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
            self._harmed(gradients, "gradient", "weight", "slot")
        return gradients

    def on_apply(self, proceed: Proceed, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._harmed(hooks.OptimizerCall(proceed, optimizer, args, kwargs).gradients, "gradient", "weight", "slot")
        return super().on_apply(proceed, optimizer)

    def on_merge(self, values: list[Any]) -> None:
        self._harmed(values, "state", "metric")

    def on_variable(self, variable: tf.Variable) -> tf.Variable:
        with self._muting():
            return super().on_variable(variable)

    def on_stand_in(self, variable: tf.Variable, stand_in: tf.Variable) -> None:
        self._variables[id(stand_in.handle)] = (variable, stand_in)

    def _on_op(
        self, op_type: str | bytes, inputs: Sequence[Any], attrs: Any, outputs: Sequence[Any], *_: Any, **__: Any
    ) -> None:
        if self._muted or not tf.executing_eagerly():
            return
        op = op_type.decode() if isinstance(op_type, bytes) else op_type
        self._lineage.check_time()
        self.repeatable &= op not in UNREPEATABLE_OPS
        with self._muting():
            variable, stand_in = self._variables.get(id(inputs[0]), (None, None)) if inputs else (None, None)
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
            if any(value.bad for value in (*operands, *results)):
                self._lineage.follow(site, operands, results)
                if op in _ASSIGNMENTS:
                    self._blame(results, ("state", "metric"))

    def _site(self, op: str, attrs: Any) -> Site:
        kind: Any = "select" if op in _SELECTS else "pointwise" if op in _POINTWISE else "other"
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
        return replace(self._backward_site, op=op, kind=kind)

    def _recognise_reads(self, inputs: Sequence[Any]) -> None:
        """A variable that is handed straight to an op is read with no callback, so it is known only by its value."""
        for tensor in filter(is_float_data, inputs):
            if id(tensor) not in self._bad and self._values(tensor, screens=True)[0].bad:
                for variable, stand_in in self._variables.values():
                    if stand_in.shape == tensor.shape and stand_in.numpy().tobytes() == tensor.numpy().tobytes():
                        self._read(variable, tensor)
                        break

    def _read(self, variable: tf.Variable, value: tf.Tensor) -> None:
        named = self._subject.named(variable)
        site = (
            Site(named.name, PHASE_OF_VARIABLE[named.role]) if named else Site(variable.name.partition(":")[0], "state")
        )
        for read in self._values(value, screens=True):
            # An infinity in a buffer is a mask, or a minimum that has not begun.
            self._lineage.enter(read, site, deliberate=named is None or named.role != "weight")

    def _enter(self, inputs: Mapping[str, Any]) -> None:
        for name, value in named_leaves("", inputs):
            for given in self._values(value, screens=True):
                if given.key not in self._entered:
                    self._entered.add(given.key)
                    self._lineage.enter(given, Site(name, "input"))

    def _compare_with_watched(self, name: str, outputs: Any) -> None:
        """A replay that fails somewhere else has found another fault, not this one."""
        if (name, "output") == (self._spell.tensor.name, self._spell.tensor.role):
            self._watched_was_bad = self._watched_was_bad or any(
                value.bad for value in self._values(outputs, screens=True)
            )

    def _harmed(self, nest: Any, *roles: str) -> None:
        self._blame(self._values(nest), roles)

    def _blame(self, values: Sequence[Value], roles: Sequence[str]) -> None:
        if any(role in self._spell.reached for role in roles) and (found := self._lineage.blame(values)):
            self._found = found
            raise Interruption

    def _values(self, nest: Any, screens: bool = False) -> list[Value]:
        """The floating-point tensors in `nest`. Without `screens`, only those seen to be bad before count as bad."""
        values = []
        with self._muting():
            for tensor in map(stored_values, filter(is_float_data, tf.nest.flatten(nest))):
                if screens and not np.isfinite(screen(tensor).numpy()):
                    self._bad[id(tensor)] = tensor
                values.append(Value(id(tensor), tensor.dtype.name, id(tensor) in self._bad, _fetcher(tensor)))
        return values

    @contextlib.contextmanager
    def _muting(self) -> Iterator[None]:
        was_muted, self._muted = self._muted, True
        try:
            with hooks.unheard(), internals.stop_recording():
                yield
        finally:
            self._muted = was_muted


def _fetcher(tensor: tf.Tensor) -> Callable[[], np.ndarray]:
    return lambda: as_numeric(tensor.numpy(), "the replay")[0]
