"""Screening and measuring on the host, with NumPy."""

from __future__ import annotations

import math
import sys
from dataclasses import astuple
from typing import Any

import numpy as np

from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tb_nanplugin._records.masks import choose_pool, mask_of, pooled_piece
from tb_nanplugin._records.model import Counts, Measurement
from tb_nanplugin._records.slabs import (
    SLAB_ELEMENTS,
    Elements,
    as_elements,
    index_in,
    real_parts,
    slabs_of,
)

_NARROW_LIMITS = {"bfloat16": 3.3895313892515355e38, "float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


def as_numeric(data: Any, subject: str) -> tuple[np.ndarray, str]:
    """`data` as an array that NumPy can compute with, and the name of its own dtype.

    Raises a TypeError that names `subject` if it holds no numbers.
    """
    wanted = "expected an array of numbers, or something that converts to one"
    dtype = None
    try:
        if hasattr(data, "detach") and hasattr(data, "cpu"):  # NumPy takes no tensor that is on a tape or a GPU
            dtype = str(data.dtype).rpartition(".")[2]
            data = data.detach().cpu()
            data = data.float() if dtype.startswith(("bfloat", "float8")) else data
        array = data.filled(0) if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{subject} got a {type(data).__name__} that is not an array ({error}); {wanted}") from error
    dtype = dtype or array.dtype.name
    if array.dtype.type.__module__ == "ml_dtypes":
        array = array.astype(np.float32)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{subject} got a {type(data).__name__} of dtype {array.dtype}; {wanted}")
    return array, dtype


def dtype_limit(dtype: str) -> float | None:
    """The largest finite value of a floating-point dtype, and None for any other."""
    if dtype in ("float16", "float32", "float64", "complex64", "complex128"):
        return float(np.finfo(dtype).max)
    return _NARROW_LIMITS.get(dtype)


def count_kinds(kinds: np.ndarray) -> Counts:
    return Counts(*(int(np.count_nonzero(kinds == kind)) for kind in (NAN, POSINF, NEGINF)))


def measure(array: np.ndarray | Elements) -> Measurement:
    """Counts, first bad index, magnitude and mask, in bounded memory. A healthy float array costs one pass."""
    shape, size = tuple(array.shape), math.prod(array.shape)
    if size == 0:
        return Measurement(Counts(), shape, magnitude=0.0)
    if isinstance(array, np.ndarray) and (rms := _screen(array)) is not None:
        return Measurement(Counts(), shape, magnitude=rms)
    elements, pool = as_elements(array), choose_pool(shape)
    counts, first_index, pieces, spreads = np.zeros(3, np.int64), None, [], []
    for slab in slabs_of(shape):
        spreads.append(elements.spread(slab))
        if (kinds := elements.kinds(slab)) is not None:
            counts += astuple(count_kinds(kinds))
            first_index = index_in(slab, kinds != 0) if first_index is None else first_index
            pieces.append(pooled_piece(slab, kinds, pool))
    largest, finite = max(unit for unit, _ in spreads), size - int(counts.sum())
    squares = sum(squares * (unit / largest) ** 2 for unit, squares in spreads if unit)
    magnitude = min(largest * math.sqrt(squares / finite), sys.float_info.max) if finite else None
    return Measurement(
        Counts(*counts.tolist()), shape, first_index, magnitude, mask_of(shape, pieces) if pieces else None
    )


def largest_finite(array: np.ndarray | Elements) -> float | None:
    """The largest absolute value among the finite elements' real and imaginary parts. None if there are none."""
    elements = as_elements(array)
    if largest := max(elements.spread(slab)[0] for slab in slabs_of(elements.shape)):
        return largest
    has_finite = any((kinds := elements.kinds(slab)) is None or not kinds.all() for slab in slabs_of(elements.shape))
    return 0.0 if has_finite and 0 not in elements.shape else None


def _screen(array: np.ndarray) -> float | None:
    """The RMS, or None where the sum of squares is not to be trusted, or a large array would have to be copied."""
    is_read_in_place = array.dtype in (np.float32, np.float64, np.complex64, np.complex128) and array.flags.forc
    if array.size > SLAB_ELEMENTS and not is_read_in_place:
        sums = [_squares(array[slab]) for slab in slabs_of(array.shape)]
    else:
        sums = [_squares(array)]
    return math.sqrt(sum(sums) / array.size) if 1e-30 < sum(sums) < math.inf else None


def _squares(array: np.ndarray) -> float:
    parts = real_parts(array)
    with np.errstate(all="ignore"):
        return float(np.dot(parts, parts))
