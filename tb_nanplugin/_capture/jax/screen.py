"""The reductions that run on the device: each value's RMS, and the kinds of non-finite value that it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF

MAGNITUDE, KINDS = 0, 1

# Small enough that no sum of squares of finite values overflows.
_SHRINK = {"float32": 2.0**-84, "float64": 2.0**-540}


def screen(values: Sequence[Any], may_branch: bool) -> Any:
    """A row of `MAGNITUDE` and `KINDS` for each value. The magnitude of a bad one is NaN.

    With `may_branch`, healthy values cost one sum each. Without, the three reductions share one read of the value
    on an accelerator, where a branch would make the host wait.
    """
    if not values:
        return jnp.zeros((0, 2), float)
    magnitudes = _stack([_rms(value) for value in values])

    def look_closely() -> Any:
        kinds = _stack([_kinds(value) for value in values])
        large = _stack([_large_rms(value) for value in values])
        return jnp.stack([jnp.where(kinds > 0, np.nan, jnp.where(magnitudes < np.inf, magnitudes, large)), kinds], -1)

    if not may_branch:
        return look_closely()
    healthy = jnp.stack([magnitudes, jnp.zeros_like(magnitudes)], -1)
    return lax.cond((magnitudes < np.inf).all(), lambda: healthy, look_closely)


def worst(first: Any, second: Any) -> Any:
    """Joins two readings of one place, as from two turns of a loop."""
    kinds = first[..., KINDS].astype(np.uint8) | second[..., KINDS].astype(np.uint8)
    return jnp.stack([jnp.maximum(first[..., MAGNITUDE], second[..., MAGNITUDE]), kinds.astype(first.dtype)], -1)


def _stack(numbers: Sequence[Any]) -> Any:
    return jnp.stack([number.astype(float) for number in numbers])


def _real(value: Any) -> Any:
    if jnp.iscomplexobj(value):
        return jnp.stack([value.real, value.imag])
    return value if value.dtype.itemsize >= 4 else value.astype(np.float32)


def _root_mean_square(parts: Any, size: int) -> Any:
    return jnp.sqrt(jnp.vdot(parts, parts, precision="highest")) / math.sqrt(size)


@jax.jit
def _rms(value: Any) -> Any:
    return _root_mean_square(_real(value), value.size)


@jax.jit
def _large_rms(value: Any) -> Any:
    parts = _real(value)
    # As a plain constant, XLA would move the factor behind the square that it is there to keep finite.
    shrink = lax.optimization_barrier(jnp.asarray(_SHRINK[parts.dtype.name], parts.dtype))
    return _root_mean_square(parts * shrink, value.size) / shrink


@jax.jit
def _kinds(value: Any) -> Any:
    parts = _real(value)
    bits = jnp.where(jnp.isnan(parts), NAN, jnp.where(parts == np.inf, POSINF, jnp.where(parts == -np.inf, NEGINF, 0)))
    return jnp.bitwise_or.reduce(bits.astype(np.int32), axis=None)
