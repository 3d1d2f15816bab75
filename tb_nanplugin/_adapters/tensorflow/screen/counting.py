"""The exact look at tensors whose screen tripped, in ops that compile under XLA: there is no host callback."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.screen.slabs import EndToEnd, Listed, Slabs
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tb_nanplugin._records.masks import AXIS_CAPS, MASK_CELLS, WHOLE_ROWS, choose_pool, pack_mask, pooled_shape
from tb_nanplugin._records.model import Counts, Measurement

MASKS_PER_GROUP = 3
COUNTED = 8
"""A bit beside the kinds: this step's counts are in the details."""

# The columns of a tensor's details. Its shape follows them.
_COUNTS, _FIRST_INDEX, _MASK_SLOT, SHAPE = slice(0, 3), 3, 4, 5
_KINDS = (NAN, POSINF, NEGINF)
_USUAL_RANK = 4
_NO_KINDS = np.int64(0)
_LARGE = 2.0**80
"""In this unit the squares of all float32 values can be summed."""


def inspect(values: Sequence[tf.Tensor], due: tf.Tensor, has_nan: tf.Tensor, known: tf.Tensor) -> list[tf.Tensor]:
    """Looks at the `due` ones of `values`, and counts those whose kinds differ from `known`.

    Returns for each tensor its kinds as `known` takes them, its kinds in full, its magnitude and its details.
    The masks of the first few come last.
    """
    highest, for_xla = max(1, *map(rank_of, values)), internals.tracing_for_xla()
    # Each rank takes a trace of its own, so most groups get the same. XLA compiles each group anew anyway.
    rank = highest if for_xla else max(highest, _USUAL_RANK)
    shapes = tf.stack([_padded_shape(tensor, rank) for tensor in values])
    dtypes, stores, places = (EndToEnd if for_xla else Listed).store(values)
    *readings, details, masks = _inspector(rank, dtypes, for_xla)(stores, places, shapes, due, has_nan, known)
    return [*readings, details[:, : SHAPE + highest], masks]


def rank_of(tensor: tf.Tensor) -> int:
    """One of unknown rank is taken as flat."""
    return 1 if tensor.shape.rank is None else tensor.shape.rank


def _padded_shape(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    if tensor.shape.is_fully_defined():
        return tf.constant([*tensor.shape, *[1] * (rank - rank_of(tensor))])
    shape = [tf.size(tensor)] if tensor.shape.rank is None else tf.shape(tensor)
    return tf.concat([shape, tf.ones([rank - rank_of(tensor)], tf.int32)], 0)


@functools.cache
def _inspector(rank: int, dtypes: tuple[tf.DType, ...], for_xla: bool) -> Any:
    """`_inspect` as a function that is traced once. Inlined, its idle ops would cost every healthy step time."""
    vector, source = functools.partial(tf.TensorSpec, [None]), EndToEnd if for_xla else Listed
    signature = [
        [source.SPEC] * len(dtypes),
        tf.TensorSpec([None, 2], tf.int32),
        tf.TensorSpec([None, rank], tf.int32),
        vector(tf.bool),
        vector(tf.bool),
        vector(tf.int64),
    ]

    def inspect_stored(stores: Sequence[tf.Tensor], places: tf.Tensor, shapes: tf.Tensor, *rest: tf.Tensor) -> Any:
        return _inspect(source(dtypes, stores, places, tf.reduce_prod(shapes, 1)), shapes, *rest)

    attributes = {} if for_xla else internals.NOT_INLINED
    return tf.function(inspect_stored, input_signature=signature, autograph=False, experimental_attributes=attributes)


def _inspect(slabs: Slabs, shapes: tf.Tensor, due: tf.Tensor, has_nan: tf.Tensor, known: tf.Tensor) -> list[tf.Tensor]:
    count = tf.shape(shapes)[0]
    indices = tf.range(count)

    def look_at_next(due: tf.Tensor, used: tf.Tensor, *results: tf.Tensor) -> list[tf.Tensor]:
        index = tf.reduce_min(tf.where(due, indices, count))
        shape, with_nan = tf.gather(shapes, index), tf.gather(has_nan, index)
        size = tf.reduce_prod(shape)
        infinite, large_squares = slabs.fold(index, tf.where(with_nan, 0, size), _survey, [_NO_KINDS, 0.0])
        rough = tf.where(with_nan, np.int64(NAN), infinite)
        is_new = (rough != 0) & (rough != tf.gather(known, index))
        nothing = [tf.zeros([3], tf.int64), size, tf.zeros([2]), tf.zeros([MASK_CELLS, 3])]
        tally = functools.partial(_tally, _cell_finder(shape))
        counts, first, squares, found = slabs.fold(index, tf.where(is_new, size, 0), tally, nothing)
        exact = tf.reduce_sum(tf.minimum(counts, 1) * _KINDS) + COUNTED
        squares = tf.where(is_new, squares, [np.inf, tf.where(rough == 0, large_squares, np.nan)])
        rms = _rms(squares, tf.cast(size, tf.int64) - tf.reduce_sum(counts))
        details = tf.concat([counts, tf.cast(tf.concat([[first, used], shape], 0), tf.int64)], 0)
        cells = tf.reduce_sum(tf.minimum(found, 1.0) * _KINDS, 1)
        here, slot = indices == index, (tf.range(MASKS_PER_GROUP) == used) & is_new
        places = [here, here, here, tf.expand_dims(here, 1), tf.expand_dims(slot, 1)]
        updated = map(tf.where, places, [rough, tf.where(is_new, exact, rough), rms, details, cells], results)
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


def _survey(values: tf.Tensor, start: tf.Tensor, kinds: tf.Tensor, large_squares: tf.Tensor) -> list[tf.Tensor]:
    """The cheap look, which a mask gets at every step. XLA's maximum may drop a NaN, so there must be none."""
    infinite = _bit(tf.reduce_max(values) == np.inf, POSINF) + _bit(tf.reduce_min(values) == -np.inf, NEGINF)
    return [tf.bitwise.bitwise_or(kinds, infinite), large_squares + _large_squares(values)]


def _tally(
    cell_of: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor, start: tf.Tensor, *so_far: tf.Tensor
) -> list[tf.Tensor]:
    """Adds a slab to the counts, the first bad index, the finite elements' squares, and the mask's hits by kind."""
    counts, first, squares, found = so_far
    bad, positions = ~tf.math.is_finite(values), start + tf.range(tf.size(values))
    kind = tf.where(values > 0, 1, tf.where(values < 0, 2, 0))
    segment = tf.where(bad, 3 * cell_of(positions) + kind, -1)
    hits = tf.reshape(tf.math.unsorted_segment_sum(tf.ones_like(values), segment, 3 * MASK_CELLS), [MASK_CELLS, 3])
    finite = tf.where(bad, 0.0, values)
    return [
        counts + tf.cast(tf.reduce_sum(hits, 0), tf.int64),
        tf.reduce_min(tf.where(bad, tf.minimum(positions, first), first)),
        squares + tf.stack([tf.nn.l2_loss(finite), _large_squares(finite)]),
        found + hits,
    ]


def _bit(condition: tf.Tensor, kind: int) -> tf.Tensor:
    return tf.cast(condition, tf.int64) * kind


def _large_squares(values: tf.Tensor) -> tf.Tensor:
    # The minimum changes no finite value. It keeps XLA from squaring first and scaling afterwards.
    return tf.nn.l2_loss(tf.minimum(values * (1 / _LARGE), _LARGE))


def _rms(squares: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """`squares`: half their sum, plainly and in units of `_LARGE`."""
    plain, large = tf.unstack(tf.sqrt(squares) / tf.sqrt(tf.cast(count, tf.float32) / 2), 2)
    return tf.where(plain < np.inf, plain, large * _LARGE)


def _cell_finder(shape: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """From flat indices to the cells of `masks.mask_of`, for a shape that is known only when the step runs."""
    rank = shape.shape[0]
    caps = np.repeat(np.array(AXIS_CAPS, np.int32)[:, None], rank, axis=1)
    caps[:, 0] = np.maximum(caps[:, 0], WHOLE_ROWS)
    pools = tf.maximum((shape + caps - 1) // caps, 1)
    lengths = (shape + pools - 1) // pools
    choice = tf.reduce_min(tf.where(tf.reduce_prod(lengths, 1) <= MASK_CELLS, tf.range(len(caps)), len(caps) - 1))
    axes = list(zip(*(tf.unstack(each, rank) for each in (shape, pools[choice], lengths[choice])), strict=True))

    def cell_of(rest: tf.Tensor) -> tf.Tensor:
        cell, stride = 0, 1
        for size, pool, length in reversed(axes):
            cell += rest % size // pool * stride
            rest, stride = rest // size, stride * length
        return cell

    return cell_of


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
