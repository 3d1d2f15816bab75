"""Finds the rows of a failing batch in the arrays that the user gave to `fit` or `evaluate`.

They are found by their content. Each backend and release shuffles in its own way, TensorFlow inside `tf.data`, where
the order cannot be observed without changing it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tb_nanplugin._adapters.keras.internals import LoopCall
from tb_nanplugin._records.model import BatchPart, Split
from tb_nanplugin._watch.protocol import Array

_DEFAULT_BATCH_SIZE = 32
_HASHED_ELEMENTS = 1 << 26
"""Of larger data only some columns are hashed, so that a search takes about a second."""
_SLAB_ELEMENTS = 1 << 20


class UserData:
    """The data of one split of one call, as the user gave it."""

    def __init__(self, call: LoopCall, split: Split) -> None:
        prefix = "val_" if split == "validation" and call.is_fit else ""
        x, y, weights = (_leaves(call.local(prefix + name)) for name in ("x", "y", "sample_weight"))
        is_in_arrays = bool(x) and all(hasattr(leaf, "shape") for leaf in x)
        # Keras shuffles a `PyDataset` too, by whole batches.
        can_be_shuffled = is_in_arrays or any(hasattr(leaf, "on_epoch_end") for leaf in x)
        self.is_shuffled = split == "train" and bool(call.local("shuffle")) and can_be_shuffled
        self._arrays, self._weights = ([*x, *y], weights) if is_in_arrays else ([], [])
        self._batch_size = (prefix and call.local("validation_batch_size")) or call.local("batch_size")
        is_split_off = prefix and is_in_arrays and not call.was_given("validation_data")
        self._offset = int(_leaves(call.local("x"))[0].shape[0]) if is_split_off else 0
        self._hashes: dict[tuple[tuple[int, np.dtype], ...], np.ndarray] = {}

    def examples(self, part: BatchPart, number: int | None, batch: Any) -> tuple[int | None, ...] | None:
        """For each row of the part its index, or None if several examples are like it. `number` is the batch's."""
        given = _leaves(batch)
        # Keras may repeat the sample weights for each output, or make them from `class_weight`.
        arrays = self._arrays + self._weights * (len(given) == len(self._arrays) + len(self._weights))
        pairs = {
            index: (array, rows)
            for index, (array, leaf) in enumerate(zip(arrays, given, strict=False))
            if _is_dense(array) and _is_dense(leaf) and (rows := _own_rows(leaf, part)) is not None
            if rows.shape[1] == math.prod(array.shape[1:])
        }
        if not pairs:
            return None
        found = self._in_order(list(pairs.values()), part, number) or self._search(pairs)
        return tuple(None if index is None else self._offset + index for index in found)

    def _in_order(
        self, pairs: Sequence[tuple[Array, np.ndarray]], part: BatchPart, number: int | None
    ) -> Sequence[int | None]:
        """Empty unless the rows are just where the batch's number puts them."""
        if self.is_shuffled or number is None or part.first_row is None:
            return ()
        start = (number - 1) * (self._batch_size or _DEFAULT_BATCH_SIZE) + part.first_row
        is_there = all(_holds(array, start, rows) for array, rows in pairs)
        return range(start, start + len(pairs[0][1])) if is_there else ()

    def _search(self, pairs: Mapping[int, tuple[Array, np.ndarray]]) -> Sequence[int | None]:
        arrays, parts = zip(*pairs.values(), strict=True)
        length, width = int(arrays[0].shape[0]), sum(rows.shape[1] for rows in parts)
        stride = math.ceil(length * width / _HASHED_ELEMENTS) or 1
        if (key := tuple((index, rows.dtype) for index, (_, rows) in pairs.items())) not in self._hashes:
            slab = max(1, _SLAB_ELEMENTS // max(1, width))
            slabs = (
                _hash([_rows(array, start, slab, rows.dtype, stride) for array, rows in pairs.values()])
                for start in range(0, length, slab)
            )
            self._hashes[key] = np.concatenate(list(slabs))
        known, wanted = self._hashes[key], _hash([rows[:, ::stride] for rows in parts])
        hits = np.flatnonzero(np.isin(known, wanted))
        values, firsts, counts = np.unique(known[hits], return_index=True, return_counts=True)
        unique = dict(zip(values[counts == 1].tolist(), hits[firsts[counts == 1]].tolist(), strict=True))
        found = [unique.get(value) for value in wanted.tolist()]
        return [
            index if index is not None and all(_holds(a, index, r[row : row + 1]) for a, r in pairs.values()) else None
            for row, index in enumerate(found)
        ]


def _leaves(nest: Any) -> list[Array]:
    """In the order in which Keras and JAX flatten."""
    if isinstance(nest, Mapping):
        return _leaves([nest[key] for key in sorted(nest, key=str)])
    if isinstance(nest, list | tuple):
        return [leaf for item in nest for leaf in _leaves(item)]
    return [] if nest is None else [nest]


def _is_dense(array: Array) -> bool:
    """Whether it has rows of numbers. Others are passed over, since the rest may still tell the examples apart."""
    layout = array.layout if hasattr(array, "detach") else ""
    spelling = f"{type(array).__module__} {layout}"
    if "sparse" in spelling or "ragged" in spelling or not len(getattr(array, "shape", ())):
        return False
    return _rows(array, 0, 1).dtype.kind not in "cOSUmM"


def _own_rows(leaf: Array, part: BatchPart) -> np.ndarray | None:
    if part.rows and leaf.shape[0] == part.rows:
        return _rows(leaf, 0, part.rows)
    if part.rows and leaf.shape[0] == part.whole_rows and part.first_row is not None:
        return _rows(leaf, part.first_row, part.rows)
    return None


def _rows(array: Array, start: int, count: int, dtype: np.dtype | None = None, stride: int = 1) -> np.ndarray:
    """As a matrix on the host. `dtype` is the batch's, to which Keras has cast the user's numbers."""
    rows = (array.iloc if hasattr(array, "iloc") else array)[start : start + count]
    if hasattr(rows, "detach"):
        rows = (rows.float() if "bfloat16" in str(rows.dtype) else rows).detach().cpu().numpy()
    matrix = np.asarray(rows).reshape(rows.shape[0], math.prod(rows.shape[1:]))[:, ::stride]
    with np.errstate(over="ignore", invalid="ignore"):
        return matrix if dtype is None else matrix.astype(dtype, copy=False)


def _holds(array: Array, start: int, rows: np.ndarray) -> bool:
    return np.array_equal(_bits(_rows(array, start, len(rows), rows.dtype)), _bits(rows))


def _bits(matrix: np.ndarray) -> np.ndarray:
    """Alike for all NaNs."""
    with np.errstate(invalid="ignore"):
        wide = matrix.astype(np.float64)
    wide[np.isnan(wide)] = np.nan
    return wide.view(np.uint64)


def _hash(matrices: Sequence[np.ndarray]) -> np.ndarray:
    bits = np.concatenate([_bits(matrix) for matrix in matrices], axis=1)
    bits ^= bits >> np.uint64(32)  # A small number has no low bits.
    bits *= np.random.default_rng(0).integers(0, 2**64, bits.shape[1], np.uint64) | np.uint64(1)
    bits ^= bits >> np.uint64(29)
    return bits.sum(axis=1, dtype=np.uint64)
