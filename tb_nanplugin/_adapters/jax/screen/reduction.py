"""The reduction that runs on the device: a value's RMS, and the kinds of non-finite value that it holds."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF

MAGNITUDE, KINDS, TURN = 0, 1, 2
"""The columns of a reading. `TURN` is that of the training scans in which the value first was bad."""

# A CPU adds one element after another, and a float32 sum stops growing when it gets too long.
_LONGEST_SUM = 1 << 22


def screen(values: Sequence[Array]) -> Array:
    """A reading of each value, from one pass over it.

    The magnitude is NaN for a bad value, and the largest element where the sum of squares overflows. The three
    results of one reduction cost what a plain sum does, so there is no branch for the host to wait on.
    """
    if not values:
        return jnp.zeros((0, 3), float)
    columns = zip(*map(_reduce, values), strict=True)
    kinds, squares, largest = (jnp.stack([cell.astype(float) for cell in column]) for column in columns)
    rms = jnp.sqrt(squares) / np.sqrt([float(value.size) for value in values])
    return jnp.stack([jnp.where(kinds > 0, np.nan, jnp.where(rms < np.inf, rms, largest)), kinds, 0 * kinds], -1)


def worst(earlier: Array, later: Array, stands: Array) -> Array:
    """Joins the readings of one place from two turns of a loop. It takes the earlier's turn where that `stands`."""
    kinds = earlier[..., KINDS].astype(np.uint8) | later[..., KINDS].astype(np.uint8)
    turn = jnp.where(stands, earlier[..., TURN], later[..., TURN])
    magnitude = jnp.maximum(earlier[..., MAGNITUDE], later[..., MAGNITUDE])
    return jnp.stack([magnitude, kinds.astype(earlier.dtype), turn], -1)


def _real(value: Array) -> Array:
    if jnp.iscomplexobj(value):
        return jnp.stack([value.real, value.imag])
    return value if value.dtype.itemsize >= 4 else value.astype(np.float32)


@jax.jit
def _reduce(value: Array) -> tuple[Array, Array, Array]:
    parts = _real(value)
    bits = jnp.where(jnp.isnan(parts), NAN, jnp.where(parts == np.inf, POSINF, jnp.where(parts == -np.inf, NEGINF, 0)))
    # Absolute values order as their bits do. With a second floating-point result, XLA's CPU loop is 6 times slower.
    ordered = lax.bitcast_convert_type(jnp.abs(parts), f"int{8 * parts.dtype.itemsize}")
    terms = (bits.astype(np.int32), jnp.square(parts), ordered)
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    if parts.size > _LONGEST_SUM:
        kept = next(axis for axis, length in enumerate(parts.shape) if length > 1)
        terms = lax.reduce(terms, zeros, _join, [axis for axis in range(parts.ndim) if axis != kept])
    kinds, squares, largest = lax.reduce(terms, zeros, _join, range(terms[0].ndim))
    return kinds, squares, lax.bitcast_convert_type(largest, parts.dtype)


def _join(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, Array, Array]:
    return first[0] | second[0], first[1] + second[1], lax.max(first[2], second[2])
