"""One `aminmax` per tensor, written into a sheet on its device. A sheet comes to the host in one transfer.

The two extremes show NaN, +Inf and -Inf for certain and cannot overflow, so the tensor itself need not be kept.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from tb_nanplugin._capture.torch import internals
from tb_nanplugin._capture.torch.tensors import PLAIN_TYPES, is_inexact, local_part, reducible
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tb_nanplugin._records.model import Phase, Role

PROBE = "probe"
"""The layer type of a probe."""
KEPT_BYTES = 256 << 20
"""Copies of bad tensors that are held for their counts and masks, between two transfers."""

_BLOCK_ROWS = 256
_INTEGERS: dict[int, Literal["h", "i", "q"]] = {2: "h", 4: "i", 8: "q"}


@dataclass(frozen=True, eq=False)
class Place:
    """Where a tensor is read. Made once and compared by identity, which keeps a step's bookkeeping cheap."""

    name: str
    role: Role
    phase: Phase
    layer_type: str | None = None
    expected: int = 0


class Reading:
    """`magnitude` and `kinds` are known after the next `Screen.fetch`."""

    __slots__ = ("device", "dtype", "kinds", "magnitude", "place", "surely_finite", "tensor")

    def __init__(self, place: Place, dtype: torch.dtype, device: torch.device) -> None:
        self.place, self.dtype, self.device = place, dtype, device
        self.magnitude = math.nan
        self.kinds = 0
        self.surely_finite = False
        """Known at once, where that takes no transfer."""
        self.tensor: torch.Tensor | None = None


class _Sheet:
    """Rows of (lowest, highest), for one dtype on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.readings: list[Reading] = []
        self._dtype, self._device = dtype, device
        self._blocks: list[torch.Tensor] = []
        self._cells: list[tuple[torch.Tensor, ...]] = []
        self._bits: list[memoryview] = []
        self._exponent = self._as_integers(torch.tensor([math.inf], dtype=dtype, device="cpu"))[0]

    def add(self, values: torch.Tensor, reading: Reading) -> None:
        if len(self.readings) == len(self._cells):
            self._grow()
        torch.aminmax(values, out=self._cells[len(self.readings)])
        self.readings.append(reading)

    def last_is_bad(self) -> bool | None:
        """Known at once for a sheet in the host's own memory. None for any other."""
        if not self._bits:
            return None
        block, row = divmod(len(self.readings) - 1, _BLOCK_ROWS)
        bits, exponent = self._bits[block], self._exponent
        return bits[2 * row] & exponent == exponent or bits[2 * row + 1] & exponent == exponent

    def rows(self) -> torch.Tensor:
        return (self._blocks[0] if len(self._blocks) == 1 else torch.cat(self._blocks))[: len(self.readings)]

    def _grow(self) -> None:
        with torch.inference_mode(False):  # Training could not write to a block that was made during validation.
            block = torch.zeros(_BLOCK_ROWS, 2, dtype=self._dtype, device=self._device)
            self._cells += zip(block[:, 0].unbind(), block[:, 1].unbind(), strict=True)
        self._blocks.append(block)
        if in_host_memory(block):
            self._bits.append(self._as_integers(block.view(-1)))

    def _as_integers(self, flat: torch.Tensor) -> memoryview:
        return flat.view(torch.uint8).numpy().data.cast(_INTEGERS[self._dtype.itemsize])


def in_host_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = tensor.layout is torch.strided and not tensor.is_nested and not internals.is_transformed(tensor)
    return plain and tensor.is_contiguous()


class Screen:
    def __init__(self) -> None:
        self._sheets: dict[tuple[torch.dtype, torch.device], _Sheet] = {}
        self._repeats: list[tuple[Reading, Reading]] = []
        self._bad_before: set[Place] = set()
        self._kept_bytes = 0

    def read(self, place: Place, tensor: torch.Tensor, stays: bool = False) -> Reading | None:
        """None if the tensor cannot hold a NaN. `stays`: it will be unchanged when the step is judged."""
        dtype, device = tensor.dtype, tensor.device
        sheet = self._sheets.get((dtype, device))
        if sheet and type(tensor) in PLAIN_TYPES and _is_dense(tensor):  # Nearly all are, and this runs for each.
            values = local = tensor.detach()
        elif is_inexact(tensor) and (part := local_part(tensor)) is not None:
            values, local = reducible(part), part
            if (sheet := self._sheets.get((values.dtype, device))) is None:
                sheet = self._sheets[values.dtype, device] = _Sheet(values.dtype, device)
        else:
            return None
        if not values.numel():
            return None
        reading = Reading(place, dtype, device)
        sheet.add(values, reading)
        bad = sheet.last_is_bad()
        reading.surely_finite = bad is False
        if stays:
            reading.tensor = local
        elif bad or (bad is None and place in self._bad_before):
            # Asking an accelerator would stall it, so there a place is kept from its second bad step on.
            self._kept_bytes += local.numel() * dtype.itemsize
            reading.tensor = local.clone() if self._kept_bytes <= KEPT_BYTES else None
        return reading

    def repeat(self, place: Place, reading: Reading) -> Reading:
        """For the same tensor at another place."""
        self._repeats.append((Reading(place, reading.dtype, reading.device), reading))
        return self._repeats[-1][0]

    def read_extremes(self, place: Place, extremes: torch.Tensor) -> Reading | None:
        """For a tensor of which compiled code has left only the lowest and the highest element."""
        reading = self.read(place, extremes, stays=True)
        if reading:
            reading.tensor = None
        return reading

    def fetch(self) -> None:
        """Completes all readings, with one transfer for each device."""
        by_device: dict[torch.device, list[_Sheet]] = {}
        for (_, device), sheet in self._sheets.items():
            if sheet.readings:
                by_device.setdefault(device, []).append(sheet)
        for sheets in by_device.values():
            rows = torch.cat([sheet.rows() for sheet in sheets]) if len(sheets) > 1 else sheets[0].rows()
            extremes = (rows.float() if rows.dtype is torch.bfloat16 else rows).numpy(force=True)
            self._complete([reading for sheet in sheets for reading in sheet.readings], extremes)
            for sheet in sheets:
                sheet.readings = []
        for repeat, original in self._repeats:
            repeat.magnitude, repeat.kinds, repeat.tensor = original.magnitude, original.kinds, original.tensor
        self._repeats, self._kept_bytes = [], 0

    def _complete(self, readings: list[Reading], extremes: np.ndarray) -> None:
        magnitudes = np.maximum(-extremes[:, 0], extremes[:, 1])
        bad_rows = []
        for row, (reading, magnitude) in enumerate(zip(readings, magnitudes.tolist(), strict=True)):
            if magnitude < math.inf:
                reading.magnitude, reading.tensor = magnitude, None
            else:
                bad_rows.append(row)
        if self._bad_before:
            self._bad_before -= {reading.place for reading in readings}
        for row in bad_rows:
            low, high = extremes[row].tolist()
            readings[row].kinds = POSINF * (high == math.inf) | NEGINF * (low == -math.inf) or NAN
            self._bad_before.add(readings[row].place)
