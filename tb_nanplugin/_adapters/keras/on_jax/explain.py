"""`explain` for Keras on JAX: the variables of the layers in a call become arguments of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from tb_nanplugin._adapters.jax import internals
from tb_nanplugin._adapters.jax.explain import Named, flat_call, follow_call
from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.keras.names import Inventory, outermost_layers
from tb_nanplugin._adapters.keras.on_jax.marking import marking
from tb_nanplugin._watch.protocol import Inquiry, TracedCall, nearest_first


def trace_call(
    inquiry: Inquiry, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> TracedCall:
    models = outermost_layers(nearest_first((function, *args, *kwargs.values())))
    # A `jit` would keep a trace that holds our tracers, or answer with one that holds the weights as constants.
    is_jit = internals.static_arguments(function) is not None
    call = flat_call(function.__wrapped__ if is_jit else function, args, kwargs)  # type: ignore[attr-defined]
    named, arity = Inventory(models).variables(), len(call.leaves)

    def run(leaves: Sequence[Array]) -> tuple[Any, Named]:
        given = list(zip((each.variable for each in named), leaves[arity:], strict=True))
        with keras.StatelessScope(given, initialize_variables=False) as scope, marking(models, None, leaves):
            before = [scope.get_current_value(variable) for variable, _ in given]
            result = call.run(leaves[:arity])[0]
            after = [scope.get_current_value(variable) for variable, _ in given]
        return result, {each.name: new for each, old, new in zip(named, before, after, strict=True) if new is not old}

    with_variables = replace(
        call,
        run=run,
        leaves=[*call.leaves, *(each.variable.value for each in named)],
        names=[*call.names, *(each.name for each in named)],
        is_compiled=is_jit or call.is_compiled,
        roles={arity + index: "state" if each.frozen else each.role for index, each in enumerate(named)},
        has_layers=True,
    )
    with keras.StatelessScope(), internals.past_cached_traces():  # A layer that the call builds gets real weights here.
        return follow_call(inquiry, with_variables)
