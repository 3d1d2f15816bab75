"""Traces a function so that each op bears the line that made it, in the backward function of a `custom_vjp` too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from tb_nanplugin._adapters.jax import internals
from tb_nanplugin._adapters.jax.internals import Jaxpr, jaxprs_in_params
from tb_nanplugin._watch.patching import patched

Traced = TypeVar("Traced")


def trace_with_lines(trace: Callable[[], Traced], jaxpr_of: Callable[[Traced], Jaxpr] = lambda jaxpr: jaxpr) -> Traced:
    """Calls `trace`, and once more if JAX has answered with an earlier trace that lacks such lines."""
    call = jax.custom_vjp.__call__

    def call_with_lines(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function.bwd is not None:
            own, function = vars(function), object.__new__(type(function))
            vars(function).update(own, bwd=_with_own_lines(own["bwd"]))
        return call(function, *args, **kwargs)

    with patched(jax.custom_vjp, "__call__", call_with_lines):
        traced = trace()
        if not _lacks_lines(jaxpr_of(traced).jaxpr):
            return traced
        with internals.past_cached_traces():
            return trace()


def _lacks_lines(jaxpr: Any, is_backward: bool = False) -> bool:
    for eqn in jaxpr.eqns:
        transposed = is_backward or "transpose" in internals.scopes_and_transforms(eqn)[1]
        if transposed and internals.bears_line_of_custom_call(eqn):
            return True
        if any(_lacks_lines(inner, transposed) for inner in jaxprs_in_params(eqn.params)):
            return True
    return False


def _with_own_lines(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def with_own_lines(*args: Any) -> Any:
        with internals.under_own_lines():
            return backward(*args)

    return with_own_lines
