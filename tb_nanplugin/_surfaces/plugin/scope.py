"""One split of one attempt of a run: its writers' histories, put together."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import get_args

import numpy as np

from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._records.history.detail import (
    RecordSource,
    StreamDetail,
    place_of,
    read_detail,
    read_findings,
    split_of,
)
from tb_nanplugin._records.history.sheet import ANY_KIND, Sheet, Windows, common_columns
from tb_nanplugin._records.model import Finding, Measurement, Phase, Split, Tensor
from tb_nanplugin._records.read.logs import StreamLog
from tb_nanplugin._records.series import findings_range
from tb_nanplugin._surfaces.plugin.library import Library

HARMLESS = 16
"""Beside a cell's kinds and `BLURRED`."""

_PHASES = (*get_args(Phase), None)
_BYTES_PER_FINDING = 1000
_WRITERS_AT_ONCE = 8


def row_key(tensor: Tensor) -> str:
    """Names a row in requests and in the page's URL."""
    return f"{tensor.name}@{tensor.role}" + (f".{tensor.occurrence}" if tensor.occurrence else "")


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key by which GPU:2 comes before GPU:10."""
    return [(len(part) * (index % 2), part) for index, part in enumerate(re.split("([0-9]+)", text))]


@dataclass(frozen=True)
class Table:
    """The heat map: one row for each place, in execution order."""

    tensors: list[Tensor]
    sheet: Sheet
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
    findings: list[Finding]

    @property
    def nbytes(self) -> int:
        masks = (finding.measurement.mask for finding in self.findings)
        return _BYTES_PER_FINDING * (1 + len(self.findings)) + sum(len(mask.cells) for mask in masks if mask)


@dataclass(frozen=True)
class Scope:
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
            for row, tensor in enumerate(detail.tensors if self.split in detail.sheets else ()):
                copy = Copy(stream, detail, row) if key.startswith(tensor.name) and row_key(tensor) == key else None
                if copy and device in ("", copy.device):
                    yield copy

    def history_of(self, copy: Copy) -> Sheet:
        sheet = copy.detail.sheets[self.split].take([copy.row])
        self._mark_harmless([copy.tensor], sheet)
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
        for blob in self.source.bulk(stream, lambda label: tensor_id in (findings_range(label) or ())):
            for finding in self._findings(blob):
                sampled = finding.tensor_id == tensor_id and split_of(stream, finding.split) == self.split
                if sampled and (finding.measurement.mask or finding.step not in measurements):
                    measurements[finding.step] = finding.measurement
        return measurements

    def _findings(self, blob: bytes) -> list[Finding]:
        return self.library.cached(("findings", hash(blob)), lambda: _Findings(read_findings([blob]))).findings

    def _details(self, streams: list[StreamLog]) -> Iterator[tuple[StreamLog, StreamDetail]]:
        """A few at a time: together, since reading is mostly waiting, but not all, which may not fit in memory."""
        with ThreadPoolExecutor(_WRITERS_AT_ONCE) as pool:
            for start in range(0, len(streams), _WRITERS_AT_ONCE):
                some = streams[start : start + _WRITERS_AT_ONCE]
                yield from zip(some, pool.map(self._detail, some), strict=True)

    def _detail(self, stream: StreamLog) -> StreamDetail:
        return self.library.cached(("detail", _version(stream)), lambda: read_detail(self.source, stream))

    def _streams_of(self, device: str) -> list[StreamLog]:
        if not device:
            return self.streams
        workers = {stream.device_label("") for stream in self.streams}
        worker = max(filter(device.startswith, workers), key=len, default=min(workers, key=natural_order, default=""))
        return [stream for stream in self.streams if stream.device_label("") == worker]

    def _merge(self, streams: list[StreamLog], device: str) -> Table:
        # Two passes, since the columns depend on every writer and all of them may not fit in memory.
        places: dict[tuple[str, str, int], Tensor] = {}
        on_device = set()
        gaps = np.array(self.run.attempts[self.attempt - 1].gaps if self.split == "train" else [], np.int64)
        windows, damage = [Windows(*gaps.reshape(-1, 2).T)], []
        for stream, detail in self._details(streams):
            damage += detail.damage
            for row in self._recorded_rows(detail):
                tensor = detail.tensors[row]
                places.setdefault(place_of(tensor), tensor)
                if stream.device_label(tensor.device) == device:
                    on_device.add(place_of(tensor))
            windows += [sheet.windows for split, sheet in detail.sheets.items() if split == self.split]

        tensors = sorted(places.values(), key=lambda tensor: (_PHASES.index(tensor.phase), tensor.order))
        targets = {place_of(tensor): row for row, tensor in enumerate(tensors)}
        focus = [incident.origin.step for incident in self.run.incidents]
        sheet = Sheet.empty(len(tensors), common_columns(windows, focus))
        for stream, detail in self._details(streams):
            pairs: dict[str, list[tuple[int, int]]] = defaultdict(list)
            for row in self._recorded_rows(detail):
                tensor, place = detail.tensors[row], place_of(detail.tensors[row])
                if place in targets and (place not in on_device or stream.device_label(tensor.device) == device):
                    pairs[tensor.device].append((targets[place], row))
            for target_rows, rows in (np.array(some).T for some in pairs.values()):
                sheet.absorb(target_rows, detail.sheets[self.split].take(rows))
        self._mark_harmless(tensors, sheet)
        return Table(tensors, sheet, list(dict.fromkeys(damage)))

    def _recorded_rows(self, detail: StreamDetail) -> list[int]:
        sheet = detail.sheets.get(self.split)
        return np.flatnonzero(sheet.codes.any(axis=1) | sheet.kinds.any(axis=1)).tolist() if sheet else []

    def _mark_harmless(self, tensors: list[Tensor], sheet: Sheet) -> None:
        """Marks what was declared expected, what lies outside every spell, and what a spell found already there."""
        kinds = sheet.kinds & ANY_KIND
        if not kinds.any():
            return
        excused = np.repeat(np.array([[tensor.expected & ANY_KIND] for tensor in tensors], np.uint8), kinds.shape[1], 1)
        if not self.run.damage:  # Otherwise the record of a spell may be what is lost.
            harmful = self._harmful_columns(sheet.windows)
            # For each column, the latest one that no spell covers.
            calm = np.maximum.accumulate(np.where(harmful, -1, np.arange(len(harmful))))
            standing = np.where(calm >= 0, kinds[:, calm] & kinds[:, np.maximum(calm - 1, 0)], np.uint8(0))
            blamed = {place_of(spell.tensor) for stream in self.streams for spell in stream.spells.values()}
            standing[[place_of(tensor) in blamed for tensor in tensors]] = 0
            excused |= np.where(harmful, standing, np.uint8(ANY_KIND))
        sheet.kinds[(kinds > 0) & (kinds & ~excused == 0)] |= HARMLESS

    def _harmful_columns(self, columns: Windows) -> np.ndarray:
        """Also those that have arrived since the diagnosis, which nothing has called harmless yet."""
        harmful = np.zeros(len(columns), bool)
        judged = 0
        for stream in self.streams:
            if progress := stream.progress:
                judged = max(judged, progress.last_step or 0, progress.last_validation_step or 0)
            for spell in stream.spells.values():
                course = stream.courses.get(spell.id)
                # Bad weights spoil the other split too, so the spells of both count.
                reached = columns.last >= spell.step
                if course and course.healthy_at is not None:
                    reached &= columns.first <= max(course.last_step, course.healthy_at - 1)
                harmful |= reached
        return harmful | (columns.last > judged)


def _version(stream: StreamLog) -> tuple[object, ...]:
    """Changes whenever the stream has grown, since every commit carries its progress."""
    return stream.directory, stream.id, stream.progress, len(stream.spells)
