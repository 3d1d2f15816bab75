"""Every use of a private API of Keras's JAX trainer. tests/on_jax/test_keras.py fails when one of them moves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras

from tb_nanplugin._watch.patching import patched


def uses_nnx() -> bool:
    return getattr(keras.config, "is_nnx_enabled", bool)()


def bare_step(model: Any, make_plain: Callable[[], Any]) -> tuple[Callable[..., Any], Any]:
    """The step that Keras was about to compile, and the shardings of its results, which only it knows."""
    found = []
    with patched(model, "_make_function", lambda step, out_shardings=None, **_: found.append((step, out_shardings))):
        make_plain()
    return found[0]


def step_over_iterator(model: Any, step: Callable[..., Any], concatenates: bool) -> Callable[..., Any]:
    """Keras's own way to draw `steps_per_execution` batches, with a call of `step` for each and no `jit` around."""
    with patched(model, "_jit_compile", False):
        return model._make_function(step, concatenate_outputs=concatenates)


def give_back(model: Any, variables: Sequence[Any], values: Sequence[Any]) -> None:
    """Puts the state into the variables when a step raises: Keras would restore an older one, which was donated."""
    if not any(getattr(value, "is_deleted", bool)() for value in values):
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
        model._jax_state, model._jax_state_synced = None, True
