"""A stream's bulk records, decoded: what the dashboard shows beyond the verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tb_nanplugin._records import model
from tb_nanplugin._records.codec import DamagedRecordError, decode
from tb_nanplugin._records.history.sheet import ANY_KIND, Sheet, Windows, overlay
from tb_nanplugin._records.history.windows import to_codes, unpack
from tb_nanplugin._records.read.logs import RunLog, StreamLog
from tb_nanplugin._records.series import findings_range

_BYTES_PER_TENSOR = 500

_Part = tuple[np.ndarray, Sheet]


class RecordSource(Protocol):
    """Where the dashboard's records come from: TensorBoard, or the files."""

    @property
    def settled(self) -> bool:
        """False while files are still being checked for damage."""

    def runs(self) -> list[RunLog]: ...

    def bulk(self, stream: StreamLog, wanted: Callable[[bytes], bool]) -> Iterable[bytes]:
        """The stream's bulk records whose label is wanted."""

    def readings(self, stream: StreamLog) -> Iterable[Sequence[bytes]]:
        """For each tensor, those of its readings that were kept, in the order in which they were written."""


@dataclass(frozen=True)
class StreamDetail:
    tensors: list[model.Tensor]
    ids: list[int | None]
    """Each tensor's id in the bulk records. None if only a spell names it."""
    sheets: dict[model.Split, Sheet]
    """With one row for each tensor."""
    damage: list[str]

    @property
    def nbytes(self) -> int:
        return sum(sheet.nbytes for sheet in self.sheets.values()) + _BYTES_PER_TENSOR * len(self.tensors)


def split_of(stream: StreamLog, split: model.Split) -> model.Split:
    return "validation" if stream.is_validation else split


def place_of(tensor: model.Tensor) -> tuple[str, str, int]:
    """What a tensor's copies on several devices have in common."""
    return tensor.name, tensor.role, tensor.occurrence


def read_detail(source: RecordSource, stream: StreamLog) -> StreamDetail:
    damage: list[str] = []
    records = list(_decoded(source.bulk(stream, lambda label: findings_range(label) is None), damage))
    catalogue = {
        tensor_id: tensor
        for record in records
        if isinstance(record, model.Catalogue)
        for tensor_id, tensor in enumerate(record.tensors, record.first_id)
    }
    ids = sorted(catalogue)
    tensors = [catalogue[tensor_id] for tensor_id in ids]
    rows = {tensor_id: row for row, tensor_id in enumerate(ids)}

    parts: dict[model.Split, list[_Part]] = defaultdict(list)
    for history in (record for record in records if isinstance(record, model.History)):
        try:
            parts[split_of(stream, history.split)].append(_history_part(history, np.array(ids, np.int64), damage))
        except DamagedRecordError as error:
            damage.append(str(error))
    logged = parts[split_of(stream, "train")]
    logged += _tail(source.readings(stream), rows, logged, damage)
    for split, part in _first_sights(stream, tensors):
        parts[split].append(part)

    focus = [spell.step for spell in stream.spells.values()]
    sheets = {split: overlay(len(tensors), some, focus) for split, some in parts.items() if some}
    return StreamDetail(tensors, [*ids, *[None] * (len(tensors) - len(ids))], sheets, list(dict.fromkeys(damage)))


def read_findings(blobs: Iterable[bytes]) -> list[model.Finding]:
    """Those that are intact. Each is only a closer look at a cell that the history already shows as bad."""
    return [f for record in _decoded(blobs, []) if isinstance(record, model.Findings) for f in record.findings]


def _decoded(blobs: Iterable[bytes], damage: list[str]) -> Iterator[model.Record]:
    for blob in blobs:
        try:
            yield decode(blob)
        except DamagedRecordError as error:
            damage.append(str(error))


def _history_part(history: model.History, ids: np.ndarray, damage: list[str]) -> _Part:
    grid = unpack(history)
    if (grid.first_steps > grid.last_steps).any():
        raise DamagedRecordError("a history record holds a window that ends before it begins")
    found, named = np.searchsorted(ids, grid.tensor_ids), np.isin(grid.tensor_ids, ids)
    sheet = Sheet(Windows(grid.first_steps, grid.last_steps), grid.codes, grid.kinds & ANY_KIND)
    if not named.all():
        damage.append("the names of some tensors are lost, so their history is left out")
        return found[named], sheet.take(named)
    return found, sheet


def _tail(
    all_points: Iterable[Sequence[bytes]], rows: dict[int, int], history: list[_Part], damage: list[str]
) -> Iterator[_Part]:
    """The readings that came after each tensor's last window."""
    covered = np.full(len(rows), -1, np.int64)
    all_points = list(all_points)
    for part_rows, part in history if all_points else ():
        ends = np.where(part.recorded, part.windows.last, -1).max(axis=1, initial=-1)
        covered[part_rows] = np.maximum(covered[part_rows], ends)
    for points in all_points:
        readings: list[model.Reading] = []
        for reading in _decoded(reversed(points), damage):
            if not isinstance(reading, model.Reading) or reading.tensor_id not in rows:
                break
            if reading.step <= covered[rows[reading.tensor_id]]:
                break
            readings.append(reading)
        if readings:
            cells = [(reading.step, reading.magnitude, reading.kinds) for reading in reversed(readings)]
            yield _cells(rows[readings[0].tensor_id], cells)


def _first_sights(stream: StreamLog, tensors: list[model.Tensor]) -> Iterator[tuple[model.Split, _Part]]:
    """The cell of each spell, which outlives the history. Adds the tensors that are not in `tensors`."""
    rows = {(place_of(tensor), tensor.device): row for row, tensor in enumerate(tensors)}
    cells: dict[tuple[model.Split, int], list[tuple[int, float | None, int]]] = defaultdict(list)
    for spell in stream.spells.values():
        key = place_of(spell.tensor), spell.tensor.device
        if key not in rows:
            rows[key] = len(tensors)
            tensors.append(spell.tensor)
        cells[split_of(stream, spell.split), rows[key]].append((spell.step, None, spell.kinds))
    return ((split, _cells(row, some)) for (split, row), some in cells.items())


def _cells(row: int, cells: Sequence[tuple[int, float | None, int]]) -> _Part:
    steps = np.array([step for step, _, _ in cells], np.int64)
    codes = to_codes(np.array([[magnitude for _, magnitude, _ in cells]], np.float64))
    kinds = np.array([[kinds & ANY_KIND for _, _, kinds in cells]], np.uint8)
    return np.array([row]), Sheet(Windows(steps, steps), codes, kinds)
