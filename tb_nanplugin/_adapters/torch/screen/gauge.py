"""One number for many tensors. It tells only that they are finite and how large, and costs half of what extremes do."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, eq, le, not_

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.tensors import PLAIN_TYPES, REDUCIBLE, peaks_of, reducible

_JOINED_ELEMENTS = 1 << 14
"""Up to here, copying a tensor next to others costs the CPU less than a call of its own."""
_FEW = 24
_LISTED_ELEMENTS = 64
"""So few are summed faster by Python."""
_WIDE = frozenset((torch.float32, torch.float64))
_PLAIN, _REDUCIBLE = frozenset(PLAIN_TYPES), frozenset(REDUCIBLE)
_DTYPE, _NDIM, _DEVICE = attrgetter("dtype"), attrgetter("ndim"), attrgetter("device")


class Total:
    """A total is no less than the square of any element of its tensors, and NaN until it has been fetched."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = math.nan


class Gauge:
    """The gauge takes totals without waiting for a device. Tensors that it cannot read leave theirs NaN."""

    def __init__(self) -> None:
        self.pending: list[tuple[Total, torch.Tensor]] = []

    def take(self, tensors: Sequence[torch.Tensor], on_host: bool) -> Total:
        total, dtypes = Total(), list(map(_DTYPE, tensors))
        if not _REDUCIBLE.issuperset(dtypes):
            if any(dtype.is_floating_point or dtype.is_complex for dtype in set(dtypes) - _REDUCIBLE):
                return total
            tensors = list(compress(tensors, map(_REDUCIBLE.__contains__, dtypes)))
        if _PLAIN.issuperset(map(type, tensors)):
            try:
                squares = [] if not tensors else _on_host(tensors) if on_host else _on_devices(tensors)
            except RuntimeError:  # A sparse one, say.
                return total
            total.value = 0.0
            self.pending += zip(repeat(total), squares)
        return total

    def take_scalar(self, scalar: torch.Tensor) -> Total:
        """Its total is the value itself."""
        total = Total()
        total.value = 0.0
        self.pending.append((total, scalar.reshape(()) if scalar.ndim else scalar))
        return total

    def fetch(self) -> None:
        """With one transfer for each device."""
        pending, self.pending = self.pending, []
        by_device: dict[torch.device, list[tuple[Total, torch.Tensor]]] = defaultdict(list)
        for entry in pending:
            by_device[entry[1].device].append(entry)
        for entries in by_device.values():
            totals, squares = zip(*entries, strict=True)
            for total, square in zip(totals, torch.stack(squares).tolist(), strict=True):
                total.value += square


def are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """For a few tensors, with a wait. False also if that cannot be told at once."""
    sums, total = [], 0.0
    try:
        for tensor in tensors:
            if (dtype := tensor.dtype).is_floating_point or dtype.is_complex:
                if type(tensor) not in _PLAIN or dtype not in _REDUCIBLE:
                    return False
                if tensor.is_cpu and tensor.ndim < 3 and tensor.numel() <= _LISTED_ELEMENTS:
                    values = tensor.tolist()
                    total += sum(map(sum, values)) if tensor.ndim == 2 else sum(values) if tensor.ndim else values
                else:
                    sums.append(tensor.sum() if dtype in _WIDE else tensor.sum(dtype=torch.float32))
        return math.isfinite(total + sum(torch.stack(sums).tolist()) if sums else total)
    except RuntimeError:
        return False


def _on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A product of two vectors runs as fast as the memory, and `aminmax` does not."""
    small = tensors
    flats: list[torch.Tensor] = []
    if not all(are_small := list(map(le, map(torch.Tensor.numel, tensors), repeat(_JOINED_ELEMENTS)))):
        small = list(compress(tensors, are_small))
        large = list(compress(tensors, map(not_, are_small)))
        flats += map(torch.flatten, large if all(map(torch.Tensor.is_contiguous, large)) else map(reducible, large))
        if not _WIDE.issuperset(map(_DTYPE, flats)):
            flats = [flat if flat.dtype in _WIDE else torch.stack(torch.aminmax(flat)).float() for flat in flats]
    if len(small) > _FEW:
        are_vectors = list(map(eq, map(_NDIM, small), repeat(1)))  # Flattening costs a view, which these do not need.
        vectors, others = list(compress(small, are_vectors)), list(compress(small, map(not_, are_vectors)))
        small = [torch.cat([*vectors, internals.flatten_together(others)] if others else vectors)]
    if small:
        joined = internals.flatten_together(list(small))
        flats.append(joined if joined.dtype in _WIDE else joined.float())
    return list(map(torch.dot, flats, flats))


def _on_devices(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    keys = list(zip(map(_DEVICE, tensors), map(_DTYPE, tensors), strict=True))
    groups = (list(compress(tensors, map(key.__eq__, keys))) for key in dict.fromkeys(keys))
    return [peaks_of(group).float().square().sum() for group in groups]
