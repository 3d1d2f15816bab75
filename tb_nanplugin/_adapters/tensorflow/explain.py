"""`explain` for TensorFlow and for Keras on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.names import Inventory, NamedVariable, without_loss_scaler
from tb_nanplugin._adapters.tensorflow import capsules, internals
from tb_nanplugin._adapters.tensorflow.names import batch_part, bound_arguments, is_data, is_float_data, named_leaves
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.replicas import device_label
from tb_nanplugin._adapters.tensorflow.replay.inquest import comes_from_a_check
from tb_nanplugin._adapters.tensorflow.replay.rates import blame_rate
from tb_nanplugin._adapters.tensorflow.replay.sandbox import Interruption, Sandbox, Scene
from tb_nanplugin._adapters.tensorflow.replay.tracer import OpTracer
from tb_nanplugin._adapters.tensorflow.screen.host import read_tensor
from tb_nanplugin._adapters.tensorflow.screen.reduction import stored_values
from tb_nanplugin._records.model import Replay, Role
from tb_nanplugin._watch.protocol import Inquiry, Rerun, TracedCall, arrays_held_by, describe_error, role_of_argument
from tb_nanplugin._watch.replay.lineage import Site, Value


def trace_call(inquiry: Inquiry, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TracedCall:
    try:
        return _trace(inquiry, function, *internals.tensors_for_arrays((args, kwargs)))
    except (TypeError, ValueError, AttributeError, tf.errors.InvalidArgumentError):
        if not any(isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten((args, kwargs))):
            raise
    # Only a tensor has a gradient, but only an array takes on the dtype that an op wants.
    return _trace(inquiry, function, args, kwargs)


def _trace(inquiry: Inquiry, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TracedCall:
    body = getattr(function, "python_function", function)
    inputs = bound_arguments(getattr(body, "call", body), args, kwargs)
    owner = getattr(body, "__self__", body)
    inventory = Inventory([owner] if hasattr(owner, "trainable_variables") else [])
    scene = Scene(tf.zeros([]).device, draws=capsules.restored_draws)
    tracer = _CallTracer(scene, inquiry, inventory, Site(inquiry.spell.tensor.name, "forward"), compiled=False)
    raised = tracer.run(lambda: function(*args, **kwargs), inputs)
    is_compiled = isinstance(function, internals.Function) and internals.is_compiled(function)
    return TracedCall(
        Rerun(tracer.found, compiled=is_compiled, error=tracer.error),
        device_label(scene.device),
        tracer.reached,
        batch_part(inputs),
        raised,
        _compiled_kinds(scene, function, args, kwargs) if is_compiled and not tracer.found else 0,
        tracer.has_gradients,
        tracer.has_numbers,
    )


class _CallTracer(OpTracer):
    """This tracer looks at a call's results, then at its gradients, then at the variables that it has written."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reached: Role = "output"
        self.has_gradients = self.has_numbers = False
        self._gradients: list[Value] = []
        self._spoiled: list[tuple[NamedVariable, list[Value]]] = []
        self._bad_rate: Replay | None = None

    def run(self, call: Callable[[], Any], inputs: Mapping[str, Any]) -> str | None:
        """Returns the exception that a bad value has led to, if any."""
        leaves = [value for name, value in named_leaves("", inputs) if role_of_argument(name) != "target"]
        watched = [value for value in leaves if isinstance(value, tf.Tensor) and is_float_data(value)]
        try:
            with self.tracing(inputs):
                with tf.GradientTape() as tape:
                    tape.watch(watched)
                    result = tf.nest.map_structure(_opened, call())
                self.has_numbers = any(tf.is_tensor(each) and is_float_data(each) for each in tf.nest.flatten(result))
                self._stop_at("output", self.lineage.blame_result(self.values(result)))
                self._differentiate(tape, result, watched)
                self._stop_at("gradient", self.lineage.blame(self._gradients))
                self._stop_at("learning_rate", self._bad_rate)
                for named, values in self._spoiled:
                    self._stop_at(named.role, _named_after(named, self.lineage.blame(values, spare_masks=True)))
        except Exception as error:
            self.found = self.lineage.blame(self.last_bad) if comes_from_a_check(error) else None
            if self.found is None:
                raise
            return describe_error(error)
        return None

    def on_gradient(self, proceed: Proceed, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        gradients = super().on_gradient(proceed, tape, *args, **kwargs)
        if all(hasattr(source, "assign") for source in hooks.gradient_call(*args, **kwargs)[1]):
            self.has_gradients = True
            self._gradients += [value for value in self.values(gradients) if value.bad]
        return gradients

    def on_apply(self, proceed: Proceed, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # One that is not built would make its slots, and one under a strategy would ask the other replicas.
        if not getattr(without_loss_scaler(optimizer), "built", False) or tf.distribute.has_strategy():
            return super().on_apply(proceed, optimizer)
        self._bad_rate = self._bad_rate or blame_rate(self, optimizer)
        with self.sites.inside(Site("", "update")):
            return proceed(*args, **kwargs)

    def on_spoiled(self, named: NamedVariable, values: list[Value]) -> None:
        self._spoiled.append((named, values))

    def _differentiate(self, tape: tf.GradientTape, result: Any, watched: list[tf.Tensor]) -> None:
        """Unless the call has done so itself."""
        leaves = [(name, value) for name, value in named_leaves("", result) if isinstance(value, tf.Tensor)]
        scalars = [(name, value) for name, value in leaves if value.shape == () and value.dtype.is_floating]
        if self.has_gradients or not scalars:
            return
        loss = next((value for name, value in scalars if "loss" in name), scalars[0][1])
        with contextlib.suppress(LookupError):  # An op on the way has no derivative.
            gradients = tape.gradient(loss, [*tape.watched_variables(), *watched])
            self.has_gradients = any(gradient is not None for gradient in gradients)
            self._gradients = self.values(gradients)

    def _stop_at(self, reached: Role, found: Replay | None) -> None:
        if found:
            self.reached = reached
            self.stop(found)


def _opened(leaf: Any) -> Any:
    return leaf if is_data(leaf) else arrays_held_by(leaf, tf.is_tensor)


def _named_after(named: NamedVariable, found: Replay | None) -> Replay | None:
    return replace(found, name=named.name) if found and found.name is None else found


def _compiled_kinds(scene: Scene, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    def isolated(body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with Sandbox(scene).isolated(), contextlib.suppress(Interruption):
            return body(*args, **kwargs)

    kinds = 0
    for value in filter(is_float_data, tf.nest.flatten(internals.twin_of(function, isolated)(*args, **kwargs))):
        kinds |= read_tensor(stored_values(value))[1]
    return kinds
