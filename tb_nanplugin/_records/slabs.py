"""A tensor's elements, a slab at a time, so that looking at a large one takes no memory to speak of."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF

SLAB_ELEMENTS = 1 << 18

Slab = tuple[slice, ...]
"""A slice of each axis, with its start and stop."""


def slabs_of(shape: Sequence[int]) -> Iterator[Slab]:
    """In row-major order, each going on where the last one ended."""
    if math.prod(shape) <= SLAB_ELEMENTS:
        yield tuple(slice(0, length) for length in shape)
        return
    cut = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= SLAB_ELEMENTS)
    stride, whole = SLAB_ELEMENTS // math.prod(shape[cut + 1 :]), [slice(0, length) for length in shape[cut + 1 :]]
    for outer in itertools.product(*map(range, shape[:cut])):
        for start in range(0, shape[cut], stride):
            yield *(slice(index, index + 1) for index in outer), slice(start, min(start + stride, shape[cut])), *whole


def index_in(slab: Slab, hits: np.ndarray) -> tuple[int, ...]:
    """The index in the whole tensor of the first element of the slab that is true."""
    return tuple(
        int(i) + part.start for i, part in zip(np.unravel_index(np.argmax(hits), hits.shape), slab, strict=True)
    )


class Elements:
    """These are the elements of an array on the host. An adapter overrides the methods to do the work on its device."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape: tuple[int, ...] = array.shape
        self._array = array

    def values(self, slab: Slab) -> np.ndarray:
        """In a dtype that NumPy can compute with."""
        part = np.asarray(self._array[slab])
        return part.astype(np.float32) if part.dtype.type.__module__ == "ml_dtypes" else part

    def kinds(self, slab: Slab) -> np.ndarray | None:
        """As `element_kinds` gives them. None if all are finite."""
        part = self.values(slab)
        return None if np.isfinite(part).all() else element_kinds(part)

    def spread(self, slab: Slab) -> tuple[float, float]:
        """Of the finite elements: the largest absolute real or imaginary part, and the sum of squares in that unit."""
        values = self.values(slab)
        parts = real_parts(values[np.isfinite(values)])
        largest = min(float(np.abs(parts).max(initial=0)), sys.float_info.max)
        with np.errstate(all="ignore"):
            return (largest, float(np.dot(scaled := parts / largest, scaled))) if largest else (0.0, 0.0)


def as_elements(array: np.ndarray | Elements) -> Elements:
    return array if isinstance(array, Elements) else Elements(array)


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


def real_parts(array: np.ndarray) -> np.ndarray:
    """Flat, in any order, and with at least float32's range."""
    flat = array.ravel(order="K")
    if flat.dtype.kind == "c":
        return flat.view(flat.real.dtype)
    return flat if flat.dtype.kind == "f" and flat.itemsize >= 4 else flat.astype(np.float32)
