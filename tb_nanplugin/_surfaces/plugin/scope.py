"""One split of one attempt of a run: its writers' histories, put together."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._records.history.detail import (
    RecordSource,
    StreamDetail,
    place_of,
    read_details,
    read_findings,
    split_of,
)
from tb_nanplugin._records.history.sheet import Sheet, Windows, common_columns
from tb_nanplugin._records.model import Finding, Measurement, Phase, Split, Tensor
from tb_nanplugin._records.read.logs import StreamLog
from tb_nanplugin._records.series import findings_range
from tb_nanplugin._surfaces.plugin.coverage import ColumnCoverage, missed_by
from tb_nanplugin._surfaces.plugin.harmless import HARMLESS, Harm
from tb_nanplugin._surfaces.plugin.library import Library

__all__ = ["HARMLESS", "Copy", "Scope", "Table", "natural_order", "row_key", "workers_of"]

_PHASES = (*get_args(Phase), None)
_BYTES_PER_FINDING = 1000


def row_key(tensor: Tensor) -> str:
    """Names a row in requests and in the page's URL."""
    return f"{tensor.name}@{tensor.role}" + (f".{tensor.occurrence}" if tensor.occurrence else "")


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key by which GPU:2 comes before GPU:10."""
    return [(len(part) * (index % 2), part) for index, part in enumerate(re.split("([0-9]+)", text))]


def workers_of(streams: Sequence[StreamLog]) -> list[str]:
    """What stands before the names of their devices, in the order of the ranks."""
    by_rank = {-1 if stream.rank is None else stream.rank: stream for stream in streams}
    return [by_rank[rank].device_label("") for rank in sorted(by_rank)]


@dataclass(frozen=True)
class Table:
    """The heat map: one row for each place, in execution order."""

    tensors: list[Tensor]
    sheet: Sheet
    inner: np.ndarray
    """For each row, whether it was read only in the steps that were read in full."""
    on_device: list[bool]
    """For each row, whether the device that was asked for has it. The others are the worst over `worker`."""
    worker: str
    """What the names of the devices that were read begin with. Empty for all devices."""
    coverage: ColumnCoverage
    damage: list[str]

    @property
    def nbytes(self) -> int:
        return self.sheet.nbytes + 8 * len(self.tensors)


@dataclass(frozen=True)
class Copy:
    """One row of one writer's history."""

    stream: StreamLog
    detail: StreamDetail
    row: int

    @property
    def tensor(self) -> Tensor:
        return self.detail.tensors[self.row]

    @property
    def device(self) -> str:
        return self.stream.device_label(self.tensor.device)


@dataclass(frozen=True)
class _Findings:
    """One bulk record's findings, as the cache holds them."""

    findings: list[Finding]

    @property
    def nbytes(self) -> int:
        masks = (finding.measurement.mask for finding in self.findings)
        return _BYTES_PER_FINDING * (1 + len(self.findings)) + sum(len(mask.cells) for mask in masks if mask)


@dataclass(frozen=True)
class Scope:
    """The streams of one attempt, and what they hold of one split."""

    library: Library
    source: RecordSource
    run: Run
    attempt: int
    split: Split
    streams: list[StreamLog]

    def table(self, device: str) -> Table:
        """The worst over all devices if `device` is empty. Otherwise that device's values and, for the tensors that
        it does not have, those of the rest of its worker."""
        streams = self._streams_of(device)
        key = "table", self.split, device, bool(self.run.damage), *map(_version, self.streams)
        return self.library.cached(key, lambda: self._merge(streams, device))

    def copies(self, key: str, device: str = "") -> Iterator[Copy]:
        """A row on each device, or on one."""
        for stream, detail in self._details(self._streams_of(device)):
            for row, tensor in enumerate(detail.tensors if self.split in detail.splits else ()):
                copy = Copy(stream, detail, row) if key.startswith(tensor.name) and row_key(tensor) == key else None
                if copy and device in ("", copy.device):
                    yield copy

    def devices_beside(self, device: str) -> set[str]:
        """Those of the worker that `table` reads for this device."""
        details = self._details(self._streams_of(device))
        return {stream.device_label(tensor.device) for stream, detail in details for tensor in detail.tensors}

    def unrounded(self, device: str) -> np.ndarray:
        """The first column of `table` as it was read, or NaN where the records have it only rounded."""
        table = self.table(device)
        rows = {place_of(tensor): row for row, tensor in enumerate(table.tensors)}
        own, others = np.full(len(rows), np.nan), np.full(len(rows), np.nan)
        for stream, detail in self._details(self._streams_of(device)) if rows else ():
            for tensor, magnitude in detail.unrounded_at(int(table.sheet.windows.first[0])):
                if (row := rows.get(place_of(tensor))) is not None:
                    column = own if stream.device_label(tensor.device) == device else others
                    column[row] = np.fmax(column[row], magnitude)
        return np.where(np.isnan(own), others, own)

    def history_of(self, copy: Copy) -> Sheet:
        sheet = copy.detail.splits[self.split].row(copy.row)
        progress = copy.stream.progress
        if progress and progress.missed:
            written, sheet = sheet, Sheet.empty(1, self._columns([sheet.windows], [copy.stream]))
            sheet.absorb(np.array([0]), written)
        self._harm.mark_harmless([copy.tensor], sheet)
        if progress and (progress.missed or copy.row in copy.detail.inner):
            coverage = ColumnCoverage.of([copy.stream], self.split, sheet.windows)
            coverage.clear_unread(sheet, np.array([copy.row in copy.detail.inner]))
        return sheet

    def measurements_of(self, copy: Copy) -> dict[int, Measurement]:
        """By step."""
        stream, tensor_id = copy.stream, copy.detail.ids[copy.row]
        measurements = {
            spell.step: spell.measurement
            for spell in stream.spells.values()
            if spell.measurement
            and split_of(stream, spell.split) == self.split
            and (place_of(spell.tensor), spell.tensor.device) == (place_of(copy.tensor), copy.tensor.device)
        }
        for blob in next(self.source.bulk([stream], lambda label: tensor_id in (findings_range(label) or ()))):
            for finding in self._findings(blob):
                sampled = finding.tensor_id == tensor_id and split_of(stream, finding.split) == self.split
                if sampled and (finding.measurement.mask or finding.step not in measurements):
                    measurements[finding.step] = finding.measurement
        return measurements

    def _findings(self, blob: bytes) -> list[Finding]:
        return self.library.cached(("findings", hash(blob)), lambda: _Findings(read_findings([blob]))).findings

    @functools.cached_property
    def _harm(self) -> Harm:
        return Harm(self.streams, is_damaged=bool(self.run.damage))

    @functools.cached_property
    def _focus(self) -> set[int]:
        return {incident.origin.step for incident in self.run.incidents}

    def _details(self, streams: list[StreamLog]) -> Iterator[tuple[StreamLog, StreamDetail]]:
        """One at a time, and those that the cache holds first, since the others may push them out of it."""
        unread = []
        for stream in streams:
            if detail := self.library.find(("detail", _version(stream))):
                yield stream, detail
            else:
                unread.append(stream)
        for stream, detail in zip(unread, read_details(self.source, unread), strict=True):
            yield stream, self.library.keep(("detail", _version(stream)), detail)

    def _streams_of(self, device: str) -> list[StreamLog]:
        if not device or not (workers := workers_of(self.streams)):
            return self.streams
        worker = max(filter(device.startswith, workers), key=len, default=workers[0])
        return [stream for stream in self.streams if stream.device_label("") == worker]

    def _columns(self, windows: list[Windows], streams: list[StreamLog]) -> Windows:
        """With columns for the steps that were missed."""
        return common_columns([*windows, *[missed_by(streams).windows] * (self.split == "train")], self._focus)

    def _merge(self, streams: list[StreamLog], device: str) -> Table:
        # Two passes, since the columns depend on every writer and all of them may not fit in memory.
        gaps = np.array(self.run.attempts[self.attempt - 1].gaps if self.split == "train" else [], np.int64)
        windows, damage = [Windows(*gaps.reshape(-1, 2).T)], {}
        recorded: dict[int, list[Tensor]] = {}
        inner: set[tuple[str, str, int]] = set()
        for stream, detail in self._details(streams):
            damage[id(stream)] = detail.damage
            if layers := detail.splits.get(self.split):
                recorded[id(stream)] = [detail.tensors[row] for row in layers.recorded_rows()]
                inner.update(place_of(detail.tensors[row]) for row in detail.inner)
                windows.append(layers.columns)

        places: dict[tuple[str, str, int], Tensor] = {}
        on_device = set()
        for stream in streams:
            for tensor in recorded.get(id(stream), ()):
                places.setdefault(place_of(tensor), tensor)
                if device and stream.device_label(tensor.device) == device:
                    on_device.add(place_of(tensor))
        tensors = sorted(places.values(), key=lambda tensor: (_PHASES.index(tensor.phase), tensor.order))
        targets = {place_of(tensor): row for row, tensor in enumerate(tensors)}
        sheet = Sheet.empty(len(tensors), self._columns(windows, streams))
        for stream, detail in self._details([stream for stream in streams if id(stream) in recorded]):
            own = detail.splits[self.split].sheet()
            pairs: dict[str, list[tuple[int, int]]] = defaultdict(list)
            for row in np.flatnonzero(own.recorded.any(axis=1)).tolist():
                tensor, place = detail.tensors[row], place_of(detail.tensors[row])
                if place in targets and (place not in on_device or stream.device_label(tensor.device) == device):
                    pairs[tensor.device].append((targets[place], row))
            for target_rows, rows in (np.array(some).T for some in pairs.values()):
                sheet.absorb(target_rows, own.take(rows))

        self._harm.mark_harmless(tensors, sheet)
        coverage = ColumnCoverage.of(streams, self.split, sheet.windows)
        is_inner = np.array([place_of(tensor) in inner for tensor in tensors], bool)
        coverage.clear_unread(sheet, is_inner)
        if self.split == "train":
            coverage.count_single_steps(sheet, is_inner)
        faults = dict.fromkeys(fault for stream in streams for fault in damage[id(stream)])
        worker = streams[0].device_label("") if device and streams else ""
        is_own = [place_of(tensor) in on_device for tensor in tensors]
        return Table(tensors, sheet, is_inner, is_own, worker, coverage, list(faults))


def _version(stream: StreamLog) -> tuple[object, ...]:
    """Changes whenever the stream has grown, since every commit carries its progress."""
    return stream.directory, stream.id, stream.progress, len(stream.spells)
