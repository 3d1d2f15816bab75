"""Tensors × windows of steps, and how such tables are laid over one another without losing a bad value."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tb_nanplugin._records.history.windows import LEAD_UP_STEPS
from tb_nanplugin._records.kinds import INFINITE, NAN

ANY_KIND = NAN | INFINITE
BLURRED = 8
"""Beside the kinds: the value is from a wider window, so it may belong to a neighbouring column."""
MAX_COLUMNS = 4096


@dataclass(frozen=True)
class Windows:
    """Ranges of steps, both ends included."""

    first: np.ndarray
    last: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    def overlapping(self, others: Windows) -> tuple[np.ndarray, np.ndarray]:
        """For each of `others`, the start and stop of the slice of these that it touches. These must be in order."""
        return np.searchsorted(self.last, others.first), np.searchsorted(self.first, others.last, side="right")


@dataclass(frozen=True)
class Sheet:
    """Magnitudes as `windows.py` codes them, and kinds. A cell that is 0 in both was not recorded."""

    windows: Windows
    codes: np.ndarray
    kinds: np.ndarray

    @classmethod
    def empty(cls, rows: int, windows: Windows) -> Sheet:
        shape = (rows, len(windows))
        return cls(windows, np.zeros(shape, np.uint16), np.zeros(shape, np.uint8))

    @property
    def recorded(self) -> np.ndarray:
        return (self.codes > 0) | (self.kinds > 0)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.kinds.nbytes

    def take(self, rows: Sequence[int] | np.ndarray) -> Sheet:
        return Sheet(self.windows, self.codes[rows], self.kinds[rows])

    def absorb(self, rows: np.ndarray, other: Sheet) -> None:
        """Keeps the worse of each cell here and in `other`, whose rows are these distinct `rows`."""
        starts, stops = self.windows.overlapping(other.windows)
        spans = stops - starts
        kinds = other.kinds
        if (spans > 1).any():
            kinds = kinds | ((kinds > 0) & (spans > 1)) * np.uint8(BLURRED)
        sources = np.repeat(np.arange(len(spans)), spans)
        targets = np.arange(len(sources)) + np.repeat(starts - np.cumsum(spans) + spans, spans)
        # An indexed assignment keeps only one of several values for a cell, so no target may repeat in one.
        while len(targets):
            unique, taken = np.unique(targets, return_index=True)
            cells, given = _block(rows, unique), _as_slice(sources[taken])
            self.codes[cells] = np.maximum(self.codes[cells], other.codes[:, given])
            self.kinds[cells] |= kinds[:, given]
            targets, sources = np.delete(targets, taken), np.delete(sources, taken)


def common_columns(all_windows: Sequence[Windows], focus: Collection[int] = ()) -> Windows:
    """The finest columns that cover all the windows. Past `MAX_COLUMNS`, those far from `focus` are joined."""
    first = np.concatenate([np.empty(0, np.int64), *(windows.first for windows in all_windows)])
    last = np.concatenate([np.empty(0, np.int64), *(windows.last for windows in all_windows)])
    cuts, votes = np.unique(np.concatenate([first, last + 1]), return_counts=True)
    covered = np.searchsorted(np.sort(first), cuts[:-1], side="right") > np.searchsorted(np.sort(last), cuts[:-1])
    first, last, votes = cuts[:-1][covered], cuts[1:][covered] - 1, votes[:-1][covered]
    if len(first) <= MAX_COLUMNS:
        return Windows(first, last)
    near = np.zeros(len(first), bool)
    for step in focus:
        near |= np.abs(first - step) <= LEAD_UP_STEPS
    near[0] = True
    # Cuts that many windows share lose least; among equals, the golden ratio spreads the survivors evenly.
    kept = np.sort(np.lexsort((np.arange(len(first)) * 0.618034 % 1, -votes, ~near))[:MAX_COLUMNS])
    return Windows(first[kept], last[np.append(kept[1:], len(last)) - 1])


def overlay(rows: int, parts: Sequence[tuple[np.ndarray, Sheet]], focus: Collection[int] = ()) -> Sheet:
    """One stream's sheets, each with its rows, as one. A step that was also kept on its own is shown as it was."""
    columns = common_columns([part.windows for _, part in parts], focus)
    coarse, fine = Sheet.empty(rows, columns), Sheet.empty(rows, columns)
    split_windows = []
    for part_rows, part in parts:
        starts, stops = columns.overlapping(part.windows)
        single = (part.windows.first == part.windows.last) & (columns.first == columns.last)[starts]
        split = stops - starts > 1
        fine.absorb(part_rows, _columns(part, single))
        coarse.absorb(part_rows, _columns(part, ~single & ~split))
        split_windows += [(part_rows, part, i, slice(starts[i], stops[i])) for i in np.flatnonzero(split)]
    for part_rows, part, index, span in split_windows:
        inside = Sheet(columns, fine.codes[part_rows, span], fine.kinds[part_rows, span])
        codes, kinds = _remainder(part.codes[:, index], part.kinds[:, index], inside)
        coarse.codes[part_rows, span] = np.maximum(coarse.codes[part_rows, span], codes)
        coarse.kinds[part_rows, span] |= kinds
    return Sheet(columns, np.maximum(coarse.codes, fine.codes), coarse.kinds | fine.kinds)


def _remainder(codes: np.ndarray, kinds: np.ndarray, inside: Sheet) -> tuple[np.ndarray, np.ndarray]:
    """What a window says of its steps that are not `inside` one by one.

    The window that ends with a failure must not smear it over the steps before its lead-up. So what the single steps
    account for is left out of the rest, unless the first of them shows it too.
    """
    known, rows = inside.recorded, np.arange(len(codes))
    first = known.argmax(axis=1)
    unexplained = kinds & ~np.bitwise_or.reduce(inside.kinds, axis=1)
    kinds = unexplained | (kinds & inside.kinds[rows, first])
    codes = np.where(codes > inside.codes.max(axis=1), codes, np.minimum(codes, inside.codes[rows, first]))
    open_cells = ~known
    open_cells[:, -1] |= known.all(axis=1) & (unexplained > 0)  # The steps were visited twice.
    kinds = kinds | ((kinds > 0) & (open_cells.sum(axis=1) > 1)) * np.uint8(BLURRED)
    return codes[:, None] * open_cells, kinds[:, None] * open_cells


def _columns(sheet: Sheet, chosen: np.ndarray) -> Sheet:
    index = _as_slice(np.flatnonzero(chosen))
    windows = Windows(sheet.windows.first[index], sheet.windows.last[index])
    return Sheet(windows, sheet.codes[:, index], sheet.kinds[:, index])


def _as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """A slice where one will do, which is many times faster."""
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


def _block(rows: np.ndarray, columns: np.ndarray) -> tuple[slice | np.ndarray, ...]:
    block = _as_slice(rows), _as_slice(columns)
    return block if any(isinstance(axis, slice) for axis in block) else np.ix_(rows, columns)
