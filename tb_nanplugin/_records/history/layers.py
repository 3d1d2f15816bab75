"""One split of a stream's history as it was written. One row of it can be had without the cost of all the others."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tb_nanplugin._records.history.sheet import Part, Sheet, Windows, common_columns, joined, overlay_on

_ONE_ROW = np.zeros(1, np.int64)


@dataclass(frozen=True)
class Layers:
    """The records of a split, which overlap where the steps before a failure were written once more."""

    rows: int
    histories: list[Part]
    """A row that one of these lacks was not read in its windows."""
    cells: list[Part]
    """Each is of one row, and says nothing of the others."""
    focus: frozenset[int]
    """The steps near which no columns are joined."""

    @functools.cached_property
    def columns(self) -> Windows:
        windows = joined([self._written, *(part.windows for _, part in self.cells)])
        return _columns_of(windows.first.tobytes(), windows.last.tobytes(), self.focus)

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes + part.nbytes + 32 * len(part.windows) for rows, part in self.histories + self.cells)

    def recorded_rows(self) -> list[int]:
        recorded = np.zeros(self.rows, bool)
        for rows, part in self.histories + self.cells:
            recorded[rows] |= part.codes.any(axis=1) | part.kinds.any(axis=1)
        return np.flatnonzero(recorded).tolist()

    def sheet(self) -> Sheet:
        return overlay_on(self.columns, self.rows, self.histories + self.cells, self._written)

    def row(self, row: int) -> Sheet:
        """The same as that row of `sheet`."""
        parts = [*self._pieces_of(row), *self._cells_by_row.get(row, ())]
        windows = joined([part.windows for part in parts])
        codes = np.concatenate([np.empty((1, 0), np.uint16), *(part.codes for part in parts)], axis=1)
        kinds = np.concatenate([np.empty((1, 0), np.uint8), *(part.kinds for part in parts)], axis=1)
        return overlay_on(self.columns, 1, [(_ONE_ROW, Sheet(windows, codes, kinds))], self._written)

    def _pieces_of(self, row: int) -> list[Sheet]:
        return [part.take(slice(i, i + 1)) for rows, part in self.histories for i in (rows == row).nonzero()[0]]

    @functools.cached_property
    def _written(self) -> Windows:
        return joined([part.windows for _, part in self.histories])

    @functools.cached_property
    def _cells_by_row(self) -> dict[int, list[Sheet]]:
        by_row = defaultdict(list)
        for (row,), part in self.cells:
            by_row[int(row)].append(part)
        return by_row


@functools.lru_cache(16)
def _columns_of(first: bytes, last: bytes, focus: frozenset[int]) -> Windows:
    """The ranks of a job mostly have the same windows."""
    return common_columns([Windows(np.frombuffer(first, np.int64), np.frombuffer(last, np.int64))], focus)
