"""Counts one stored tensor, a chunk at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from tb_nanplugin._records.measure import count_kinds, element_kinds, largest_finite
from tb_nanplugin._records.model import Counts

_SIGN_AND_MAGNITUDE = ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64")


@dataclass
class Tally:
    counts: Counts = field(default_factory=Counts)
    first_bad: int | None = None
    """In row-major order."""
    largest: float | None = None
    """The largest finite absolute value."""
    size: int = 0

    def add(self, chunk: np.ndarray) -> None:
        largest = _screen(chunk) if chunk.size else None
        if largest is not None and not math.isfinite(largest):
            largest = self._count(chunk if chunk.dtype.type.__module__ == "numpy" else chunk.astype(np.float32))
        if largest is not None:
            self.largest = max(largest, self.largest or 0.0)
        self.size += chunk.size

    def _count(self, chunk: np.ndarray) -> float | None:
        with np.errstate(all="ignore"):
            kinds = element_kinds(chunk)
            largest = largest_finite(chunk)
        new, old = count_kinds(kinds), self.counts
        self.counts = Counts(old.nan + new.nan, old.posinf + new.posinf, old.neginf + new.neginf)
        if new.total and self.first_bad is None:
            self.first_bad = self.size + int(np.argmax(kinds != 0))
        return largest


def _screen(chunk: np.ndarray) -> float:
    """The largest absolute value, or NaN or Inf if the chunk needs counting.

    A float's bits below its sign order it as an integer, with NaN on top. Two integer maxima need no temporary and no
    conversion, which for 16-bit floats would take far longer than reading them.
    """
    dtype = chunk.dtype
    if dtype.type.__name__ not in _SIGN_AND_MAGNITUDE or not dtype.isnative:
        return math.nan
    unsigned, signed = chunk.view(f"u{dtype.itemsize}"), chunk.view(f"i{dtype.itemsize}")
    below_sign = (1 << (8 * dtype.itemsize - 1)) - 1
    bits = max(int(unsigned.max()) & below_sign, int(signed.max()))
    return float(np.array(bits, unsigned.dtype).view(dtype))
