"""Counts one stored tensor, a chunk at a time."""

from __future__ import annotations

import math
import operator
from dataclasses import astuple, dataclass

import numpy as np

from tb_nanplugin._checkpoints.stored import BFLOAT16_BITS
from tb_nanplugin._records.measure import count_kinds, largest_finite
from tb_nanplugin._records.model import Counts
from tb_nanplugin._records.slabs import element_kinds

_NONE = Counts()
_SIGN_AND_MAGNITUDE = ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class Tally:
    """Of some elements in row-major order. Adding gives that of one run of elements followed by another."""

    size: int = 0
    largest: float | None = None
    """The largest finite absolute value."""
    counts: Counts = _NONE
    first_bad: int | None = None

    @classmethod
    def of(cls, chunk: np.ndarray) -> Tally:
        if not chunk.size:
            return cls()
        if math.isfinite(largest := _screen(chunk)):
            return cls(chunk.size, largest)
        with np.errstate(all="ignore"):
            chunk = _computable(chunk)
            kinds = element_kinds(chunk)
            first_bad = int(np.argmax(kinds != 0)) if kinds.any() else None
            return cls(chunk.size, largest_finite(chunk), count_kinds(kinds), first_bad)

    def __add__(self, later: Tally) -> Tally:
        largest = max((value for value in (self.largest, later.largest) if value is not None), default=None)
        counts, first_bad = self.counts, self.first_bad
        if later.first_bad is not None:
            counts = Counts(*map(operator.add, astuple(counts), astuple(later.counts)))
            first_bad = self.size + later.first_bad if first_bad is None else first_bad
        return Tally(self.size + later.size, largest, counts, first_bad)


def _screen(chunk: np.ndarray) -> float:
    """The largest absolute value, or NaN or Inf if the chunk needs counting.

    A float's bits below its sign order it as an integer, with NaN on top. Two integer maxima need no temporary and no
    conversion, which for 16-bit floats would take far longer than reading them.
    """
    dtype = chunk.dtype
    if not (dtype == BFLOAT16_BITS or (dtype.type.__name__ in _SIGN_AND_MAGNITUDE and dtype.isnative)):
        return math.nan
    unsigned, signed = chunk.view(f"u{dtype.itemsize}"), chunk.view(f"i{dtype.itemsize}")
    below_sign = (1 << (8 * dtype.itemsize - 1)) - 1
    bits = max(int(unsigned.max()) & below_sign, int(signed.max()))
    return float(_computable(np.array([bits], unsigned.dtype).view(dtype))[0])


def _computable(chunk: np.ndarray) -> np.ndarray:
    if chunk.dtype == BFLOAT16_BITS:  # It is the upper half of a float32.
        return (chunk.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return chunk if chunk.dtype.type.__module__ == "numpy" else chunk.astype(np.float32)
