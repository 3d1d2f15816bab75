"""Screening and measuring on the host, with NumPy."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tb_nanplugin._records.masks import mask_of
from tb_nanplugin._records.model import Counts, Measurement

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
        raise TypeError(f"{subject} got a {type(data).__name__} that is no array ({error}); {wanted}") from error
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


def element_kinds(array: np.ndarray) -> np.ndarray:
    """Each element's kind, or 0. A complex element has the first of NaN, +Inf and -Inf that either part has."""
    kinds = np.zeros(array.shape, np.uint8)
    if array.dtype.kind in "fc":
        parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
        for infinity, kind in ((-np.inf, NEGINF), (np.inf, POSINF)):
            for part in parts:
                kinds[part == infinity] = kind
        kinds[np.isnan(array)] = NAN
    return kinds


def count_kinds(kinds: np.ndarray) -> Counts:
    return Counts(*(int(np.count_nonzero(kinds == kind)) for kind in (NAN, POSINF, NEGINF)))


def measure(array: np.ndarray) -> Measurement:
    """Counts, first bad index, magnitude and mask. A healthy float32 or float64 array costs one pass."""
    if array.size == 0:
        return Measurement(Counts(), array.shape, magnitude=0.0)
    rms = _screen(array)
    if rms is not None:
        return Measurement(Counts(), array.shape, magnitude=rms)
    kinds = element_kinds(array)
    counts = count_kinds(kinds)
    if not counts.total:
        return Measurement(counts, array.shape, magnitude=_scaled_rms(array))
    bad = kinds != 0
    first_index = tuple(int(index) for index in np.unravel_index(np.argmax(bad), array.shape))
    return Measurement(counts, array.shape, first_index, _scaled_rms(array[~bad]), mask_of(kinds))


def largest_finite(array: np.ndarray) -> float | None:
    """The largest absolute value among the finite real and imaginary parts."""
    parts = _real_parts(array)
    finite = parts[np.isfinite(parts)]
    return min(float(np.abs(finite).max()), sys.float_info.max) if finite.size else None


def _real_parts(array: np.ndarray) -> np.ndarray:
    flat = array.ravel(order="K")
    if flat.dtype.kind == "c":
        return flat.view(flat.real.dtype)
    return flat if flat.dtype.kind == "f" and flat.itemsize >= 4 else flat.astype(np.float32)


def _screen(array: np.ndarray) -> float | None:
    """The RMS, or None where the sum of squares is not to be trusted: that proves nothing yet."""
    parts = _real_parts(array)
    with np.errstate(all="ignore"):
        squares = float(np.dot(parts, parts))
    return math.sqrt(squares / array.size) if 1e-30 < squares < math.inf else None


def _scaled_rms(finite: np.ndarray) -> float | None:
    largest = largest_finite(finite)
    if not largest:
        return largest
    with np.errstate(all="ignore"):
        scaled = _real_parts(finite) / largest
        return min(largest * math.sqrt(float(np.dot(scaled, scaled)) / finite.size), sys.float_info.max)
