"""The reduction that runs on the device: a value's RMS, and the kinds of non-finite value that it holds."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tb_nanplugin._records.measure import measure

MAGNITUDE, KINDS, TURN = 0, 1, 2
"""The columns of a reading. `TURN` is that of the training scans in which the value first was bad."""

# A CPU adds one element after another, and a float32 sum stops growing when it gets too long.
_LONGEST_SUM = 1 << 22
_SMALL = 1 << 12
"""Values of one size up to this share a kernel, which takes longer to compile and to launch than to run."""


def screen(values: Sequence[Array]) -> Array:
    """A reading of each value, from one pass over it.

    The magnitude is NaN for a bad value, and the largest element where the sum of squares overflows. The three
    results of one reduction cost what a plain sum does, so there is no branch for the host to wait on.
    """
    if not values:
        return jnp.zeros((0, 3), float)
    groups: dict[object, list[int]] = {}
    for index, value in enumerate(values):
        groups.setdefault((value.size, value.dtype) if value.size <= _SMALL else index, []).append(index)
    order = np.concatenate(list(groups.values()))
    reduced = [_reduce(*(values[index] for index in group)) for group in groups.values()]
    sizes = np.array([values[index].size for index in order], float)
    return _readings(reduced, tuple(np.sqrt(sizes).tolist()), tuple(np.argsort(order).tolist()))


def screen_on_host(value: Array) -> tuple[float, int, int]:
    """The like of one row of `screen`."""
    seen = measure(np.asarray(value))
    return np.nan if seen.magnitude is None else seen.magnitude, seen.counts.kinds, 0


def worst(earlier: Array, later: Array, stands: Array) -> Array:
    """Joins the readings of one place from two turns of a loop. It takes the earlier's turn where that `stands`."""
    kinds = earlier[..., KINDS].astype(np.uint8) | later[..., KINDS].astype(np.uint8)
    turn = jnp.where(stands, earlier[..., TURN], later[..., TURN])
    magnitude = jnp.maximum(earlier[..., MAGNITUDE], later[..., MAGNITUDE])
    return jnp.stack([magnitude, kinds.astype(earlier.dtype), turn], -1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _readings(reduced: Sequence[Sequence[Array]], roots_of_sizes: Sequence[float], rows: Sequence[int]) -> Array:
    def joined(column: Sequence[Array]) -> Array:
        is_alike = len({cells.dtype for cells in column}) == 1  # Then one cast serves them all.
        return jnp.concatenate(column if is_alike else [cells.astype(float) for cells in column]).astype(float)

    kinds, squares, largest = map(joined, zip(*reduced, strict=True))
    rms = jnp.sqrt(squares) / np.array(roots_of_sizes)
    readings = jnp.stack([jnp.where(kinds > 0, np.nan, jnp.where(rms < np.inf, rms, largest)), kinds, 0 * kinds], -1)
    return readings if list(rows) == sorted(rows) else readings[np.array(rows)]


def _real(value: Array) -> Array:
    if jnp.iscomplexobj(value):
        return jnp.stack([value.real, value.imag], -1)
    return value if value.dtype.itemsize >= 4 else value.astype(np.float32)


@jax.jit
def _reduce(*values: Array) -> tuple[Array, Array, Array]:
    """Each result has an entry for each value."""
    parts = _real(jnp.stack([value.ravel() for value in values]) if values[1:] else values[0])
    bits = jnp.where(jnp.isnan(parts), NAN, jnp.where(parts == np.inf, POSINF, jnp.where(parts == -np.inf, NEGINF, 0)))
    # Absolute values order as their bits do. With a second floating-point result, XLA's CPU loop is 6 times slower.
    ordered = lax.bitcast_convert_type(jnp.abs(parts), f"int{8 * parts.dtype.itemsize}")
    terms = (bits.astype(np.int32), jnp.square(parts), ordered)
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    if parts.size > _LONGEST_SUM and not values[1:]:
        kept = next(axis for axis, length in enumerate(parts.shape) if length > 1)
        terms = lax.reduce(terms, zeros, _join, [axis for axis in range(parts.ndim) if axis != kept])
    kinds, squares, largest = lax.reduce(terms, zeros, _join, range(len(values) > 1, terms[0].ndim))
    return kinds.ravel(), squares.ravel(), lax.bitcast_convert_type(largest, parts.dtype).ravel()


def _join(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, Array, Array]:
    return first[0] | second[0], first[1] + second[1], lax.max(first[2], second[2])
