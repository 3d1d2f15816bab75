"""Names the layer whose derivative fails only when compiled, by a compiled rerun with more probes."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.names import Inventory
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import is_float_data
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.replay.sandbox import Interruption, Sandbox, Scene, StepCall
from tb_nanplugin._adapters.tensorflow.screen.reduction import holds_nonfinite


@dataclass(eq=False)
class _LayerCall:
    """One call of a layer, with the tensors at its boundaries."""

    name: str
    parent: _LayerCall | None
    inputs: list[tf.Tensor] = field(default_factory=list)
    outputs: list[tf.Tensor] = field(default_factory=list)


class Bisection(Sandbox):
    """The bisection takes the gradient at the boundaries of every layer, in one compiled rerun."""

    def __init__(self, inventory: Inventory, scene: Scene) -> None:
        super().__init__(scene)
        self._inventory = inventory
        self._graph: tf.Graph | None = None
        self._open: _LayerCall | None = None
        self._undifferentiated: list[_LayerCall] = []
        self._calls: list[_LayerCall] = []
        self._flags: list[tuple[tf.Tensor, tf.Tensor]] = []

    def run(self, step: StepCall, compiled: bool) -> str | None:
        """The innermost layer that was handed finite gradients and passed on bad ones."""
        leaves = tf.nest.flatten(arguments := (step.args, step.kwargs))

        def traced(tensors: dict[int, tf.Tensor]) -> Any:
            # The batch goes in as arguments: as a constant, the compiler would fold the fault away.
            args, kwargs = tf.nest.pack_sequence_as(arguments, [tensors.get(i, leaf) for i, leaf in enumerate(leaves)])
            self._graph = internals.current_graph()
            with self.isolated(), contextlib.suppress(Interruption):
                internals.with_autograph(step.function)(*args, **kwargs)
            return self._flags

        tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)}
        flags = tf.function(internals.unconverted(traced), jit_compile=compiled)(tensors)
        handed_bad = [call for call, (_, bad) in zip(self._calls, flags, strict=True) if bad]
        for call, (passes_bad, _) in reversed(list(zip(self._calls, flags, strict=True))):
            if call not in handed_bad and (passes_bad or any(inner.parent is call for inner in handed_bad)):
                return call.name
        return "loss" if handed_bad else None

    def on_layer(self, proceed: Proceed, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := self._inventory.name_of(layer)) is None or internals.current_graph() is not self._graph:
            return proceed(*args, **kwargs)
        call = self._open = _LayerCall(name, self._open)
        self._undifferentiated.append(call)

        def own_copy(value: Any) -> Any:
            """So that its gradient is this layer's share alone."""
            if not (isinstance(value, tf.Tensor) and is_float_data(value)):
                return value
            call.inputs.append(copy := tf.identity(value))
            internals.copy_keras_mask(value, copy)
            return copy

        args, kwargs = tf.nest.map_structure(own_copy, (args, kwargs))
        try:
            outputs = proceed(*args, **kwargs)
        finally:
            self._open = call.parent
        call.outputs = [
            value for value in tf.nest.flatten(outputs) if isinstance(value, tf.Tensor) and is_float_data(value)
        ]
        return outputs

    def on_gradient(self, proceed: Proceed, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        target, sources = hooks.gradient_call(*args, **kwargs)
        if not all(hasattr(source, "assign") for source in sources):
            return proceed(*args, **kwargs)
        calls, self._undifferentiated = self._undifferentiated, []
        gradients, boundaries = proceed(target, (sources, [(call.inputs, call.outputs) for call in calls]))
        self._calls += calls
        self._flags += [(holds_nonfinite(inputs), holds_nonfinite(outputs)) for inputs, outputs in boundaries]
        return gradients
