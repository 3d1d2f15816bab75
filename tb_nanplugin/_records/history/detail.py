"""A stream's bulk records, decoded: what the dashboard shows beyond the verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tb_nanplugin._records import model
from tb_nanplugin._records.codec import DamagedRecordError, decode
from tb_nanplugin._records.history.layers import Layers
from tb_nanplugin._records.history.sheet import ANY_KIND, Part, Sheet, Windows
from tb_nanplugin._records.history.unread import inner_rows
from tb_nanplugin._records.history.windows import to_codes, unpack
from tb_nanplugin._records.read.logs import RunLog, StreamLog
from tb_nanplugin._records.series import findings_range
from tb_nanplugin._records.stock.tracks import StockLog

_BYTES_PER_TENSOR = 500
_CATALOGUES_SHARED = 64


class RecordSource(Protocol):
    """Where the dashboard's records come from: TensorBoard, or the files."""

    @property
    def settled(self) -> bool:
        """False while files are still being checked for damage."""

    def runs(self) -> list[RunLog]: ...

    def location(self, run: str) -> str | None:
        """A run's directory, if it is in reach."""

    def stock(self, watched: Collection[str]) -> tuple[list[StockLog], bool]:
        """The stock series of all runs but the `watched`, and whether their files have been read to the end."""

    def bulk(self, streams: Sequence[StreamLog], wanted: Callable[[bytes], bool]) -> Iterator[Sequence[bytes]]:
        """For each stream in turn, its bulk records whose label is wanted."""

    def readings(self, streams: Sequence[StreamLog]) -> Iterator[Sequence[Sequence[bytes]]]:
        """For each stream in turn and each of its tensors, the readings that were kept, in the order of writing."""


@dataclass(frozen=True)
class StreamDetail:
    """A stream's tensors and their history."""

    tensors: list[model.Tensor]
    ids: list[int | None]
    """Each tensor's id in the bulk records. None if only a spell names it."""
    splits: dict[model.Split, Layers]
    """With one row for each tensor."""
    inner: frozenset[int]
    """The rows that were read only in the steps that were read in full."""
    damage: list[str]
    beginnings: list[tuple[int, bytes, bytes]]
    """The first training step, with its `History.tensor_ids` and `History.unrounded`."""

    def unrounded_at(self, step: int) -> Iterator[tuple[model.Tensor, float]]:
        by_id = dict(zip(self.ids, self.tensors, strict=True))
        for first_step, ids, magnitudes in self.beginnings:
            if first_step == step and len(ids) == len(magnitudes):
                pairs = zip(np.frombuffer(ids, "<u4").tolist(), np.frombuffer(magnitudes, "<f4").tolist(), strict=True)
                yield from ((by_id[tensor_id], magnitude) for tensor_id, magnitude in pairs if tensor_id in by_id)

    @property
    def nbytes(self) -> int:
        return sum(layers.nbytes for layers in self.splits.values()) + _BYTES_PER_TENSOR * len(self.tensors)


def split_of(stream: StreamLog, split: model.Split) -> model.Split:
    return "validation" if stream.is_validation else split


def place_of(tensor: model.Tensor) -> tuple[str, str, int]:
    """What a tensor's copies on several devices have in common."""
    return tensor.name, tensor.role, tensor.occurrence


def read_details(source: RecordSource, streams: Sequence[StreamLog]) -> Iterator[StreamDetail]:
    """For each stream in turn, since all of them may not fit in memory."""
    catalogues: dict[bytes, model.Record] = {}  # The ranks of a job have few different ones.
    all_blobs = source.bulk(streams, lambda label: findings_range(label) is None)
    for stream, blobs, readings in zip(streams, all_blobs, source.readings(streams), strict=True):
        damage: list[str] = []
        records = []
        for blob in blobs:
            for record in [catalogues[blob]] if blob in catalogues else _decoded([blob], damage):
                records.append(record)
                if isinstance(record, model.Catalogue) and len(catalogues) < _CATALOGUES_SHARED:
                    catalogues[blob] = record
        yield _detail(stream, records, readings, damage)


def _detail(
    stream: StreamLog, records: list[model.Record], readings: Sequence[Sequence[bytes]], damage: list[str]
) -> StreamDetail:
    catalogue = {
        tensor_id: tensor
        for record in records
        if isinstance(record, model.Catalogue)
        for tensor_id, tensor in enumerate(record.tensors, record.first_id)
    }
    ids = sorted(catalogue)
    tensors = [catalogue[tensor_id] for tensor_id in ids]

    known_ids = np.array(ids, np.int64)
    histories: dict[model.Split, list[Part]] = defaultdict(list)
    beginnings = []
    for history in (record for record in records if isinstance(record, model.History)):
        try:
            histories[split_of(stream, history.split)].append(_history_part(history, known_ids, damage))
        except DamagedRecordError as error:
            damage.append(str(error))
        else:
            if history.unrounded and history.split == "train":
                beginnings += [(step, history.tensor_ids, history.unrounded) for step in history.first_steps[:1]]
    cells: dict[model.Split, list[Part]] = defaultdict(list)
    if readings:
        logged, rows = split_of(stream, "train"), {tensor_id: row for row, tensor_id in enumerate(ids)}
        cells[logged] += _tail(readings, rows, histories[logged], damage)
    for split, part in _first_sights(stream, tensors) if stream.spells else ():
        cells[split].append(part)

    focus = frozenset(spell.step for spell in stream.spells.values())
    splits = {
        split: Layers(len(tensors), histories[split], cells[split], focus)
        for split in {*histories, *cells}
        if histories[split] or cells[split]
    }
    inner = inner_rows(stream.progress, tensors, histories["train"])
    return StreamDetail(
        tensors, [*ids, *[None] * (len(tensors) - len(ids))], splits, inner, list(dict.fromkeys(damage)), beginnings
    )


def read_findings(blobs: Iterable[bytes]) -> list[model.Finding]:
    """Those that are intact. Each is only a closer look at a cell that the history already shows as bad."""
    return [f for record in _decoded(blobs, []) if isinstance(record, model.Findings) for f in record.findings]


def _decoded(blobs: Iterable[bytes], damage: list[str]) -> Iterator[model.Record]:
    for blob in blobs:
        try:
            yield decode(blob)
        except DamagedRecordError as error:
            damage.append(str(error))


def _history_part(history: model.History, ids: np.ndarray, damage: list[str]) -> Part:
    grid = unpack(history)
    if (grid.first_steps > grid.last_steps).any():
        raise DamagedRecordError("a history record holds a window that ends before it begins")
    found = ids.searchsorted(grid.tensor_ids)
    named = found < ids.searchsorted(grid.tensor_ids, side="right")
    sheet = Sheet(Windows(grid.first_steps, grid.last_steps), grid.codes, grid.kinds & ANY_KIND)
    if not named.all():
        damage.append("the names of some tensors are lost, so their history is left out")
        return found[named], sheet.take(named)
    return found, sheet


def _tail(
    all_points: Iterable[Sequence[bytes]], rows: dict[int, int], history: list[Part], damage: list[str]
) -> Iterator[Part]:
    """The readings that came after each tensor's last window."""
    covered = np.full(len(rows), -1, np.int64)
    for part_rows, part in history:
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


def _first_sights(stream: StreamLog, tensors: list[model.Tensor]) -> Iterator[tuple[model.Split, Part]]:
    """The cell of each spell, which outlives the history. Adds the tensors that are not in `tensors`."""
    names = {spell.tensor.name for spell in stream.spells.values()}
    rows = {(place_of(tensor), tensor.device): row for row, tensor in enumerate(tensors) if tensor.name in names}
    cells: dict[tuple[model.Split, int], list[tuple[int, float | None, int]]] = defaultdict(list)
    for spell in stream.spells.values():
        key = place_of(spell.tensor), spell.tensor.device
        if key not in rows:
            rows[key] = len(tensors)
            tensors.append(spell.tensor)
        cells[split_of(stream, spell.split), rows[key]].append((spell.step, None, spell.kinds))
    return ((split, _cells(row, some)) for (split, row), some in cells.items())


def _cells(row: int, cells: Sequence[tuple[int, float | None, int]]) -> Part:
    steps, magnitudes = np.array([step for step, _, _ in cells], np.int64), [magnitude for _, magnitude, _ in cells]
    codes = (
        to_codes(np.array([magnitudes], np.float64))
        if any(m is not None for m in magnitudes)
        else np.zeros((1, len(cells)), np.uint16)
    )
    kinds = np.array([[kinds & ANY_KIND for _, _, kinds in cells]], np.uint8)
    return np.array([row]), Sheet(Windows(steps, steps), codes, kinds)
