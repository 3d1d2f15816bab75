"""Makes a jaxpr of a function that cannot be traced, since its Python looks at its values: it runs, and is recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from tb_nanplugin._adapters.jax import internals
from tb_nanplugin._adapters.jax.internals import Array, Jaxpr
from tb_nanplugin._adapters.jax.observe.placement import copy_of


def record_jaxpr(function: Callable[..., Sequence[Array]], leaves: Sequence[Array]) -> Jaxpr:
    """It holds for these arguments alone. What the function computes outside JAX is a constant in it."""
    copies = [jax.device_put(copy_of(leaf)) for leaf in leaves]  # A `jit` inside may consume them.

    def recorded(*tracers: Array) -> list[Array]:
        with core.take_current_trace() as staging:
            recorder = _Recorder(staging)
            recorder.pair(copies, tracers)
            with core.set_current_trace(recorder):
                return [*map(recorder.twin_of, function(*copies))]

    recorded.__name__ = function.__name__
    return jax.make_jaxpr(recorded)(*leaves)


class _Recorder(internals.Trace):
    """The recorder runs each op on real arrays, which are all that the function sees, and stages it too."""

    def __init__(self, staging: Any) -> None:
        super().__init__()
        self._staging = staging
        self._twins: dict[int, tuple[Array, Array]] = {}

    def pair(self, arrays: Sequence[Array], tracers: Sequence[Array]) -> None:
        self._twins |= {id(array): (array, tracer) for array, tracer in zip(arrays, tracers, strict=True)}

    def twin_of(self, array: Array) -> Array:
        return self._twins[id(array)][1] if id(array) in self._twins else array

    def stage_value(self, value: Array) -> Array:
        return value if isinstance(value, jax.Array) else internals.eval_trace.stage_value(value)

    def process_primitive(self, primitive: Any, operands: Sequence[Array], params: dict[str, Any]) -> Any:
        with core.set_current_trace(self._staging):
            staged = primitive.bind(*map(self.twin_of, operands), **params)
        with core.set_current_trace(internals.eval_trace):
            real = primitive.bind(*operands, **params)
        self.pair(jax.tree.leaves(real), jax.tree.leaves(staged))
        return real

    def process_call(self, primitive: Any, function: Any, operands: Sequence[Array], params: Any) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*operands)

    def process_custom_jvp_call(self, primitive: Any, function: Any, rule: Any, operands: Any, **_: Any) -> Any:
        return self.process_call(primitive, function, operands, {})

    def process_custom_vjp_call(
        self, primitive: Any, function: Any, forward: Any, backward: Any, operands: Any, **_: Any
    ) -> Any:
        return self.process_call(primitive, function, operands, {})
