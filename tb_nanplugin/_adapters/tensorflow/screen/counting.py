"""The exact look at tensors whose screen tripped, in ops that compile under XLA: there is no host callback."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.screen.reduction import stored_values
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tb_nanplugin._records.masks import AXIS_CAPS, MASK_CELLS, WHOLE_ROWS, choose_pool, pack_mask, pooled_shape
from tb_nanplugin._records.model import Counts, Measurement

MASKS_PER_GROUP = 3
COUNTED = 8
"""A bit beside the kinds: this step's counts are in the details."""

# The columns of a tensor's details. Its shape follows them.
_COUNTS, _FIRST_INDEX, _MASK_SLOT, SHAPE = slice(0, 3), 3, 4, 5


def flatten(value: Any) -> tf.Tensor:
    """The elements as float32, each of the kind that it was."""
    values = tf.reshape(stored_values(value), [-1])
    if values.dtype.is_complex:
        real, imaginary = tf.math.real(values), tf.math.imag(values)
        decisive = tf.math.is_nan(imaginary) | (tf.math.is_inf(imaginary) & ~tf.math.is_nan(real) & ~(real == np.inf))
        values = tf.where(decisive, imaginary, real)
    if values.dtype == tf.float64:
        values = tf.where(tf.math.is_finite(values), tf.clip_by_value(values, tf.float32.min, tf.float32.max), values)
    return tf.cast(values, tf.float32)


@functools.cache
def inspector(rank: int, for_xla: bool) -> Any:
    """`_inspect` as a function that is traced once. Inlined, its idle ops would cost every healthy step time."""
    vector = functools.partial(tf.TensorSpec, [None])
    signature = [
        vector(tf.float32),
        tf.TensorSpec([None, rank], tf.int32),
        vector(tf.bool),
        vector(tf.bool),
        vector(tf.int64),
    ]
    return tf.function(
        functools.partial(_inspect, for_xla),
        input_signature=signature,
        autograph=False,
        experimental_attributes={} if for_xla else internals.NOT_INLINED,
    )


def _inspect(
    for_xla: bool, elements: tf.Tensor, shapes: tf.Tensor, due: tf.Tensor, has_nan: tf.Tensor, known: tf.Tensor
) -> list[tf.Tensor]:
    """Looks at the `due` ones of some tensors that lie end to end, and counts those that differ from `known`.

    Returns for each tensor its kinds as `known` takes them, its kinds in full, its magnitude and its details.
    The masks of the first few come last.
    """
    count, sizes = tf.shape(shapes)[0], tf.reduce_prod(shapes, 1)
    indices = tf.range(count)
    starts = tf.reduce_sum(tf.where(indices[None, :] < indices[:, None], sizes[None, :], 0), 1)
    longest = tf.reduce_max(sizes)
    if for_xla:  # It takes slices of one length only.
        elements = tf.pad(elements, [[0, longest]])

    def look_at_next(due: tf.Tensor, used: tf.Tensor, *results: tf.Tensor) -> list[tf.Tensor]:
        index = tf.reduce_min(tf.where(due, indices, count))
        size, shape, with_nan = sizes[index], shapes[index], has_nan[index]
        values = tf.slice(elements, [starts[index]], [longest if for_xla else size])
        values = tf.where(tf.range(longest) < size, values, 0.0) if for_xla else values
        # XLA's maximum may drop a NaN, so it is trusted only where the screen says that there is none.
        highest, lowest = tf.reduce_max(values), tf.reduce_min(values)
        infinite = _bit(highest == np.inf, POSINF) + _bit(lowest == -np.inf, NEGINF)
        rough = tf.where(with_nan, tf.constant(NAN, tf.int64), infinite)
        is_new = (rough != 0) & (rough != known[index])

        def count_exactly() -> list[tf.Tensor]:
            hits = [tf.math.is_nan(values), values == np.inf, values == -np.inf]
            counts = tf.stack([tf.reduce_sum(tf.cast(hit, tf.int64)) for hit in hits])
            bad = ~tf.math.is_finite(values)
            first = tf.reduce_min(tf.where(bad, tf.range(tf.size(values)), size))
            finite = tf.where(bad, 0.0, values)
            rms = _rms(finite, tf.reduce_max(tf.abs(finite)), tf.cast(size, tf.int64) - tf.reduce_sum(counts))
            cells = tf.cond(used < MASKS_PER_GROUP, lambda: _mask_cells(hits, shape), lambda: tf.zeros([MASK_CELLS]))
            kinds = tf.reduce_sum(tf.minimum(counts, 1) * [NAN, POSINF, NEGINF]) + COUNTED
            return [kinds, rms, tf.concat([counts, tf.cast(tf.concat([[first, used], shape], 0), tf.int64)], 0), cells]

        def pass_over() -> list[tf.Tensor]:
            rms = tf.cond(rough == 0, lambda: _rms(values, tf.maximum(highest, -lowest), size), lambda: np.nan)
            return [rough, rms, tf.zeros([SHAPE + shapes.shape[1]], tf.int64), tf.zeros([MASK_CELLS])]

        kinds, rms, details, cells = tf.cond(is_new, count_exactly, pass_over)
        here, slot = indices == index, (tf.range(MASKS_PER_GROUP) == used) & is_new
        places = [here, here, here, here[:, None], slot[:, None]]
        updated = map(tf.where, places, [rough, kinds, rms, details, cells], results)
        return [due & ~here, used + tf.cast(is_new, tf.int32), *map(tf.ensure_shape, updated, invariants[2:])]

    nan = _bit(has_nan, NAN)
    details = tf.zeros([count, SHAPE + shapes.shape[1]], tf.int64)
    initial = [
        due,
        tf.constant(0),
        nan,
        nan,
        tf.fill([count], np.nan),
        details,
        tf.zeros([MASKS_PER_GROUP, MASK_CELLS]),
    ]
    invariants = [value.shape for value in initial]
    return tf.while_loop(lambda due, *_: tf.reduce_any(due), look_at_next, initial, parallel_iterations=1)[2:]


def _bit(condition: tf.Tensor, kind: int) -> tf.Tensor:
    return tf.cast(condition, tf.int64) * kind


def _rms(finite: tf.Tensor, largest: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    # Dividing in two steps, since the reciprocal of a value near the limit is flushed to zero.
    root = tf.sqrt(largest)
    scaled = tf.math.divide_no_nan(tf.math.divide_no_nan(finite, root), root)
    return largest * tf.sqrt(2 * tf.nn.l2_loss(scaled) / tf.cast(count, tf.float32))


def _mask_cells(hits: list[tf.Tensor], shape: tf.Tensor) -> tf.Tensor:
    """What `masks.mask_of` gives, flat, for a shape that is known only when the step runs."""
    rank = shape.shape[0]
    caps = np.repeat(np.array(AXIS_CAPS, np.int32)[:, None], rank, axis=1)
    caps[:, 0] = np.maximum(caps[:, 0], WHOLE_ROWS)
    pools = tf.maximum((shape + caps - 1) // caps, 1)
    lengths = (shape + pools - 1) // pools
    choice = tf.reduce_min(tf.where(tf.reduce_prod(lengths, 1) <= MASK_CELLS, tf.range(len(caps)), len(caps) - 1))
    pool, length = pools[choice], lengths[choice]
    rest, cell, stride = tf.range(tf.size(hits[0])), 0, 1
    for axis in reversed(range(rank)):
        cell += rest % shape[axis] // pool[axis] * stride
        rest, stride = rest // shape[axis], stride * length[axis]
    segment = tf.where(hits[0], 3 * cell, tf.where(hits[1], 3 * cell + 1, tf.where(hits[2], 3 * cell + 2, -1)))
    found = tf.math.unsorted_segment_sum(tf.ones_like(segment, tf.float32), segment, 3 * MASK_CELLS)
    return tf.reduce_sum(tf.minimum(tf.reshape(found, [MASK_CELLS, 3]), 1.0) * [NAN, POSINF, NEGINF], 1)


def read_measurement(details: np.ndarray, rank: int, masks: Sequence[np.ndarray], magnitude: float) -> Measurement:
    """One tensor's row of details, on the host."""
    shape = tuple(details[SHAPE : SHAPE + rank].tolist())
    mask = None
    if details[_MASK_SLOT] < MASKS_PER_GROUP:
        pool = choose_pool(shape)
        cells = pooled_shape(shape, pool)
        mask = pack_mask(masks[details[_MASK_SLOT]][: int(np.prod(cells))].reshape(cells), pool)
    first_index = tuple(int(index) for index in np.unravel_index(details[_FIRST_INDEX], shape))
    finite_magnitude = float(magnitude) if np.isfinite(magnitude) else None
    return Measurement(Counts(*details[_COUNTS].tolist()), shape, first_index, finite_magnitude, mask)
