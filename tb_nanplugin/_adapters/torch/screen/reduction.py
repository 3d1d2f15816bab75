"""One `aminmax` per tensor, written into a sheet on its device. A sheet comes to the host in one transfer.

The two extremes show NaN, +Inf and -Inf for certain and cannot overflow, so the tensor itself need not be kept.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

import torch

from tb_nanplugin._adapters.torch.screen.counting import measure_tensor
from tb_nanplugin._adapters.torch.screen.gauge import Gauge, Total
from tb_nanplugin._adapters.torch.screen.sweep import Sweeper
from tb_nanplugin._adapters.torch.tensors import (
    DROPPING_NAN,
    REDUCIBLE,
    is_inexact,
    is_ordinary,
    is_packed,
    local_part,
    peaks_of,
    reducible,
    stored_bytes,
)
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tb_nanplugin._records.model import Measurement, Phase, Role

PROBE = "probe"
"""The layer type of a probe."""

_SMALL_BYTES = 1 << 20
_KEPT_BYTES = 16 << 20
"""Copies of bad tensors that are held for their counts and masks, between two transfers."""
_MAX_COUNTS = 4
"""Large tensors that are counted between two transfers. The first to go bad is the one that matters."""
_BLOCK_ROWS = 256
_MAX_COMPANIES = 64
_READINGS = attrgetter("readings")
_INTEGERS: dict[int, Literal["h", "i", "q"]] = {2: "h", 4: "i", 8: "q"}


@dataclass(frozen=True, eq=False)
class Place:
    """A place is where a tensor is read. It is made once and compared by identity, which is cheap."""

    name: str
    role: Role
    phase: Phase | None
    layer_type: str | None = None
    expected: int = 0
    members: tuple[tuple[Place, torch.dtype, torch.device], ...] = ()
    """Of the place of a `Sweep`, which stands for many."""


class Screening:
    """A screening is one reading of one tensor. Its `magnitude` and `kinds` are known after the next `Screen.fetch`."""

    __slots__ = ("device", "dtype", "extremes", "kinds", "magnitude", "measurement", "place", "tensor")

    def __init__(self, place: Place, dtype: torch.dtype, device: torch.device) -> None:
        self.place, self.dtype, self.device = place, dtype, device
        self.magnitude = math.nan
        self.kinds = 0
        self.extremes: Sequence[float] = (math.nan, math.nan)
        self.tensor: torch.Tensor | None = None
        self.measurement: Measurement | None = None
        """Of a bad tensor that was too large to keep."""

    def complete(self, extremes: Sequence[float]) -> None:
        low, high = self.extremes = extremes
        if low > -math.inf and high < math.inf:
            self.magnitude, self.tensor = max(abs(low), abs(high)), None
        else:
            self.kinds = POSINF * (high == math.inf) | NEGINF * (low == -math.inf) or NAN


class Sweep(Screening):
    """A sweep is one reading of many tensors of one role. Its `magnitude` and `kinds` are those of them all."""

    __slots__ = ("magnitudes", "opened", "order", "tensors")

    def __init__(self, place: Place, dtype: torch.dtype, tensors: list[torch.Tensor], order: list[int]) -> None:
        super().__init__(place, dtype, place.members[0][2])
        self.tensors, self.order = tensors, order
        self.magnitudes: list[float] = []
        self.opened: list[Screening] = []
        """If any of them is bad, a reading of each."""

    def take(self, peaks: list[float]) -> None:
        self.magnitudes = list(map(peaks.__getitem__, self.order))
        if math.isfinite(sum(peaks)) or all(map(math.isfinite, peaks)):
            self.magnitude = max(peaks)
        else:
            for member, tensor, peak in zip(self.place.members, self.tensors, self.magnitudes, strict=True):
                self.opened.append(reading := Screening(*member))
                reading.tensor = tensor
                reading.complete((-peak, peak))
                self.kinds |= reading.kinds
        self.tensors = []


class _Company(NamedTuple):
    """A company is a list of places whose tensors are swept together."""

    sweeper: Sweeper
    place: Place
    narrowest: torch.dtype


class Clamp(NamedTuple):
    """A clamp stands for a module that only clips its input, or gives it another shape."""

    low: float
    high: float
    shape: Sequence[int]


def _company_of(places: Sequence[Place], tensors: Sequence[torch.Tensor]) -> _Company:
    sweeper = Sweeper(tensors, in_host_memory)
    members = tuple((places[i], tensors[i].dtype, tensors[i].device) for i in sweeper.indices)
    narrowest = torch.float16 if any(dtype is torch.float16 for _, dtype, _ in members) else torch.float32
    return _Company(sweeper, Place("", places[0].role, places[0].phase, members=members), narrowest)


class _Rows:
    """A sheet holds rows of (lowest, highest), for one dtype on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.readings: list[Screening] = []
        self._dtype, self._device = dtype, device
        self._drops_nan = device.type in DROPPING_NAN
        self._blocks: list[torch.Tensor] = []
        self._cells: list[tuple[torch.Tensor, ...]] = []
        self._bits: list[memoryview] = []
        self._exponent = self._as_integers(torch.tensor([math.inf], dtype=dtype, device="cpu"))[0]

    def add(self, values: torch.Tensor, reading: Screening) -> None:
        if len(self.readings) == len(self._cells):
            self._grow()
        torch.aminmax(values, out=self._cells[len(self.readings)])
        if self._drops_nan:
            block, row = divmod(len(self.readings), _BLOCK_ROWS)
            self._blocks[block][row].masked_fill_(values.isnan().any(), math.nan)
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


def _clamped(tensor: torch.Tensor, clamp: Clamp) -> torch.Tensor | None:
    try:
        return tensor.clamp(clamp.low, clamp.high).reshape(clamp.shape)
    except (RuntimeError, MemoryError):
        return None


class Screen:
    """The screen starts a reading without waiting for the device, and completes all of them in `fetch`."""

    def __init__(self) -> None:
        self._sheets: dict[tuple[torch.dtype, torch.device], _Rows] = {}
        self._batches: list[tuple[list[Screening], torch.Tensor]] = []
        self._sweeps: list[tuple[Sweep, list[torch.Tensor]]] = []
        self._companies: dict[tuple[Place, ...], _Company] = {}
        self._repeats: list[tuple[Screening, Screening, Clamp | None]] = []
        self._bad_before: set[Place] = set()
        self._counted: set[Place] = set()
        self._kept_bytes = self._counts = 0
        self._may_hold_bad = False
        self._awaiting: Callable[[], None] | None = None
        self._gauge = Gauge()

    def read(self, place: Place, tensor: torch.Tensor, stays: bool = False) -> Screening | None:
        """None if the tensor cannot hold a NaN. `stays`: it will be unchanged when the step is judged."""
        dtype, device = tensor.dtype, tensor.device
        sheet = self._sheets.get((dtype, device))
        if sheet and is_ordinary(tensor) and tensor.is_contiguous():  # Nearly all are, and this runs for each.
            values = local = tensor.detach()
        elif is_inexact(tensor) and (part := local_part(tensor)) is not None:
            values, local = reducible(part), part
            sheet = self._sheet_for(values)
        else:
            return None
        if not values.numel():
            return None
        reading = Screening(place, dtype, device)
        sheet.add(values, reading)
        if stays:
            reading.tensor = local
            return reading
        bad = sheet.last_is_bad()
        self._may_hold_bad |= bad is not False
        if bad or (bad is None and place in self._bad_before):
            # Asking an accelerator would stall it, so there a place is kept from its second bad step on.
            self._preserve(reading, local)
        return reading

    @property
    def may_hold_bad(self) -> bool:
        """Whether an output that has not been fetched is bad, or lies where only a wait could tell."""
        return self._may_hold_bad

    def keep(self, readings: Iterable[Screening]) -> None:
        """For bad variables that are about to be put back, so that they can still be counted."""
        for reading in readings:
            if reading.tensor is not None:
                self._preserve(reading, reading.tensor.detach())

    def read_variables(self, variables: Iterable[tuple[Place, torch.Tensor]]) -> list[Screening]:
        """For tensors that stay. An accelerator reads them together, since a launch costs more than most of them."""
        readings: list[Screening | None] = []
        groups: dict[tuple[torch.dtype, torch.device], list[Screening]] = defaultdict(list)
        for place, tensor in variables:
            if place.role == "weight" and not tensor.requires_grad and is_packed(tensor):
                continue
            together = not in_host_memory(tensor) and tensor.dtype in REDUCIBLE and place not in self._bad_before
            if together and is_ordinary(tensor) and tensor.numel() and not tensor.is_meta:
                readings.append(reading := Screening(place, tensor.dtype, tensor.device))
                reading.tensor = tensor
                groups[reading.dtype, reading.device].append(reading)
            else:
                readings.append(self.read(place, tensor, stays=True))
        for group in groups.values():
            peaks = peaks_of([reading.tensor for reading in group])
            self._batches.append((group, torch.stack([-peaks, peaks], 1)))
        return [reading for reading in readings if reading]

    def sweep(self, places: tuple[Place, ...], tensors: Sequence[torch.Tensor]) -> list[Screening]:
        """Like `read_variables`, but for a ledger only: where it can, it gives one `Sweep` for them all."""
        if not places:
            return []
        company = self._companies.get(places)
        if company is None or not company.sweeper.serves(tensors):
            if len(self._companies) >= _MAX_COMPANIES:
                self._companies.clear()
            company = self._companies[places] = _company_of(places, tensors)
        sweeper = company.sweeper
        if not (sweeper.is_able and sweeper.indices and self._bad_before.isdisjoint(places)):
            return self.read_variables(zip(places, tensors, strict=True))
        sweep = Sweep(company.place, company.narrowest, list(map(tensors.__getitem__, sweeper.indices)), sweeper.order)
        self._sweeps.append((sweep, sweeper.peaks(tensors)))
        return [sweep]

    def total(self, tensors: Sequence[torch.Tensor]) -> Total:
        """Call it with gradients off."""
        return self._gauge.take(tensors, bool(tensors) and in_host_memory(tensors[0]))

    def value_of(self, scalar: torch.Tensor) -> Total:
        return self._gauge.take_scalar(scalar)

    def repeat(self, place: Place, reading: Screening, clamp: Clamp | None = None) -> Screening:
        """For the same tensor at another place, or a clamp of it, whose extremes follow from the tensor's."""
        self._repeats.append((Screening(place, reading.dtype, reading.device), reading, clamp))
        return self._repeats[-1][0]

    def read_extremes(self, place: Place, extremes: torch.Tensor) -> Screening | None:
        """For a tensor of which compiled code has left only the lowest and the highest element."""
        reading = self.read(place, extremes, stays=True)
        if reading:
            reading.tensor = None
        return reading

    def fetch(self) -> None:
        """Completes all readings, with one transfer for each device."""
        if self._gauge.pending:
            self._gauge.fetch()
        if self._batches or self._sweeps or self._repeats or any(map(_READINGS, self._sheets.values())):
            self._complete()
        self._kept_bytes, self._counts, self._may_hold_bad = 0, 0, False
        if awaiting := self._awaiting:
            self._awaiting = None
            awaiting()

    def after_next_fetch(self, action: Callable[[], None]) -> None:
        """For readings that are not worth a wait of their own."""
        self.fetch_if_awaited()
        self._awaiting = action

    def fetch_if_awaited(self) -> None:
        if self._awaiting:
            self.fetch()

    def _complete(self) -> None:
        batched = [reading for readings, _ in self._batches for reading in readings]
        sweeps = [sweep for sweep, _ in self._sweeps]
        self._transfer()
        for reading in itertools.chain(batched, *(sweep.opened for sweep in sweeps)):
            if reading.kinds and reading.tensor is not None:
                reading.tensor = reading.tensor.detach()
                if reading.kinds != NAN:  # A largest magnitude has no sign.
                    self._sheet_for(reading.tensor).add(reducible(reading.tensor), reading)
        self._transfer()
        for sweep in sweeps:
            self._bad_before.update(reading.place for reading in sweep.opened if reading.kinds)
        for repeat, original, clamp in self._repeats:
            extremes, repeat.tensor = original.extremes, original.tensor
            repeat.measurement = None if clamp else original.measurement
            if clamp:
                extremes = [min(max(extreme, clamp.low), clamp.high) for extreme in extremes]  # A NaN stays.
                if repeat.tensor is not None and stored_bytes(repeat.tensor) > _SMALL_BYTES:
                    repeat.tensor = None
                elif repeat.tensor is not None:
                    repeat.tensor = _clamped(repeat.tensor, clamp)
            repeat.complete(extremes)
        self._repeats = []
        self._counted &= self._bad_before

    def _preserve(self, reading: Screening, local: torch.Tensor) -> None:
        """A small tensor is copied. A large one is counted now, once for as long as its place stays bad.

        If that fails the counts are missing, and nothing else.
        """
        reading.tensor, size = None, stored_bytes(local)
        with contextlib.suppress(Exception):
            if size <= _SMALL_BYTES and self._kept_bytes + size <= _KEPT_BYTES:
                self._kept_bytes += size
                reading.tensor = local.clone()
            elif reading.place not in self._counted:
                self._counted.add(reading.place)
                if (counts := self._counts + 1) <= _MAX_COUNTS:
                    self._counts, reading.measurement = counts, measure_tensor(local)

    def _sheet_for(self, values: torch.Tensor) -> _Rows:
        if (key := (values.dtype, values.device)) not in self._sheets:
            self._sheets[key] = _Rows(*key)
        return self._sheets[key]

    def _transfer(self) -> None:
        parts, self._batches = self._batches, []
        for sheet in self._sheets.values():
            if sheet.readings:
                parts.append((sheet.readings, sheet.rows()))
                sheet.readings = []
        sweeps, self._sweeps = self._sweeps, []
        if not (parts or sweeps):
            return
        values = iter(_to_host([*(rows for _, rows in parts), *(each for _, peaks in sweeps for each in peaks)]))
        readings = [reading for readings, _ in parts for reading in readings]
        for reading in readings:
            reading.complete((next(values), next(values)))
        for sweep, _ in sweeps:
            sweep.take(list(itertools.islice(values, len(sweep.order))))
        if self._bad_before:
            self._bad_before -= {reading.place for reading in readings}
        self._bad_before |= {reading.place for reading in readings if reading.kinds}


def _to_host(pieces: list[torch.Tensor]) -> list[float]:
    """All their elements in order, with one transfer for each device."""
    by_device: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for piece in pieces:
        by_device[piece.device].append(piece.reshape(-1))
    fetched = {device: torch.cat(flats).tolist() for device, flats in by_device.items()}
    if len(fetched) == 1:
        return fetched.popitem()[1]
    streams = {device: iter(values) for device, values in fetched.items()}
    return [value for piece in pieces for value in itertools.islice(streams[piece.device], piece.numel())]
