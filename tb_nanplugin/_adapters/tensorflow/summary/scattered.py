"""Measures sparse, ragged and sliced tensors in their own coordinates, without ever making them dense.

Counts and magnitude are those of the stored values.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tb_nanplugin._records.masks import choose_pool, pack_mask, pooled_shape
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Measurement
from tb_nanplugin._records.slabs import element_kinds


def measure_sparse(values: np.ndarray, indices: np.ndarray, dense_shape: np.ndarray) -> Measurement:
    return _measure_at(values, indices, dense_shape.tolist())


def measure_slices(values: np.ndarray, indices: np.ndarray, dense_shape: np.ndarray | None = None) -> Measurement:
    rows = int(indices.max()) + 1 if dense_shape is None else int(dense_shape[0])
    return _measure_at(values, indices.reshape(-1, 1), [rows])


def measure_ragged(values: np.ndarray, *nested_row_splits: np.ndarray) -> Measurement:
    """The shape is the bounding one."""
    items, axes = np.arange(len(values)), []
    for splits in reversed(nested_row_splits):
        rows = np.searchsorted(splits, items, side="right") - 1
        axes.append(items - splits[rows])
        items = rows
    lengths = [len(nested_row_splits[0]) - 1, *(int(np.diff(splits).max()) for splits in nested_row_splits)]
    return _measure_at(values, np.stack([items, *reversed(axes)], axis=1), lengths)


def _measure_at(values: np.ndarray, places: np.ndarray, lengths: Sequence[int]) -> Measurement:
    """`values[i]` lies at `places[i]` on the leading axes, which have the given lengths."""
    stored = measure(values)
    if not places.size or (places < 0).any() or (places >= lengths).any():
        return stored  # TensorFlow does not validate indices; the values' own coordinates are still true.
    shape = (*lengths, *values.shape[1:])
    if not stored.counts.total:
        return replace(stored, shape=shape)
    kinds = element_kinds(values)
    item, *within = np.nonzero(kinds)
    bad = np.stack([*places[item].T, *within])
    pool = choose_pool(shape)
    cells = np.zeros(pooled_shape(shape, pool), np.uint8)
    np.bitwise_or.at(cells, tuple(bad // np.array(pool)[:, None]), kinds[kinds != 0])
    for axis in range(len(shape)):  # Indices come in any order, and the first is the least in row-major order.
        bad = bad[:, bad[axis] == bad[axis].min()]
    return replace(stored, shape=shape, first_index=tuple(bad[:, 0].tolist()), mask=pack_mask(cells, pool))
