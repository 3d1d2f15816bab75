"""Tensors × windows of steps, and how such tables are laid over one another without losing a bad value."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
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
        return self.last.searchsorted(others.first), self.first.searchsorted(others.last, side="right")


class Ranges:
    """Ranges of steps in any order, which may overlap."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.windows = Windows(*np.array(sorted(ranges), np.int64).reshape(-1, 2).T)
        self._reach = np.maximum.accumulate(np.append(np.iinfo(np.int64).min, self.windows.last))

    def touch(self, columns: Windows) -> np.ndarray:
        """For each column, whether it has a step in any of them."""
        return self._reach[self.windows.first.searchsorted(columns.last, side="right")] >= columns.first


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

    def take(self, rows: Sequence[int] | np.ndarray | slice) -> Sheet:
        return Sheet(self.windows, self.codes[rows], self.kinds[rows])

    def absorb(self, rows: np.ndarray, other: Sheet) -> None:
        """Keeps the worse of each cell here and in `other`, whose rows are these distinct `rows`."""
        starts, stops = self.windows.overlapping(other.windows)
        spans = stops - starts
        kinds = other.kinds
        if (spans > 1).any():
            kinds = kinds | ((kinds > 0) & (spans > 1)) * np.uint8(BLURRED)
        sources = np.arange(len(spans)).repeat(spans)
        targets = np.arange(len(sources)) + (starts - spans.cumsum() + spans).repeat(spans)
        self.raise_cells(rows, targets, Sheet(other.windows, other.codes, kinds), sources)

    def raise_cells(self, rows: np.ndarray, targets: np.ndarray, other: Sheet, sources: np.ndarray) -> None:
        """Keeps the worse of the columns `targets` here and the columns `sources` of `other`."""
        if len(rows) == 1:
            np.maximum.at(self.codes[rows[0]], targets, other.codes[0, sources])
            np.bitwise_or.at(self.kinds[rows[0]], targets, other.kinds[0, sources])
            return
        # `at` is slow in two dimensions. An assignment keeps one of several values, so no target may repeat in one.
        while len(targets):
            unique, taken = np.unique(targets, return_index=True)
            cells, given = _block(rows, unique), _as_slice(sources[taken])
            self.codes[cells] = np.maximum(self.codes[cells], other.codes[:, given])
            self.kinds[cells] |= other.kinds[:, given]
            targets, sources = np.delete(targets, taken), np.delete(sources, taken)


Part = tuple[np.ndarray, Sheet]
"""A sheet, and the rows that it has of a larger one."""

_NO_STEPS = np.empty(0, np.int64)


def joined(all_windows: Sequence[Windows]) -> Windows:
    first = np.concatenate([_NO_STEPS, *(windows.first for windows in all_windows)])
    return Windows(first, np.concatenate([_NO_STEPS, *(windows.last for windows in all_windows)]))


def common_columns(all_windows: Sequence[Windows], focus: Collection[int] = ()) -> Windows:
    """The finest columns that cover all the windows. Past `MAX_COLUMNS`, those far from `focus` are joined."""
    windows = joined(all_windows)
    first, last = np.sort(windows.first), np.sort(windows.last)
    cuts, votes = np.unique(np.concatenate([first, last + 1]), return_counts=True)
    covered = first.searchsorted(cuts[:-1], side="right") > last.searchsorted(cuts[:-1])
    first, last, votes = cuts[:-1][covered], cuts[1:][covered] - 1, votes[:-1][covered]
    if len(first) <= MAX_COLUMNS:
        return Windows(first, last)
    near = Ranges((step - LEAD_UP_STEPS, step + LEAD_UP_STEPS) for step in focus).touch(Windows(first, first))
    near[0] = True
    # Cuts that many windows share lose least; among equals, the golden ratio spreads the survivors evenly.
    kept = np.sort(np.lexsort((np.arange(len(first)) * 0.618034 % 1, -votes, ~near))[:MAX_COLUMNS])
    return Windows(first[kept], last[np.append(kept[1:], len(last)) - 1])


def overlay(rows: int, parts: Sequence[Part], focus: Collection[int] = ()) -> Sheet:
    """One stream's histories as one sheet."""
    written = joined([part.windows for _, part in parts])
    return overlay_on(common_columns([written], focus), rows, parts, written)


def overlay_on(columns: Windows, rows: int, parts: Sequence[Part], written: Windows) -> Sheet:
    """A step that was also kept on its own is shown as it was.

    Args:
        columns: the parts' `common_columns`.
        written: the windows in which all that was read was recorded.
    """
    coarse, fine = Sheet.empty(rows, columns), Sheet.empty(rows, columns)
    is_step = columns.first == columns.last
    split_windows = []
    for part_rows, part in parts:
        starts, stops = columns.overlapping(part.windows)
        single = (part.windows.first == part.windows.last) & is_step[starts]
        split = stops - starts > 1
        for sheet, sources in (fine, single.nonzero()[0]), (coarse, (~(single | split)).nonzero()[0]):
            if len(sources):
                sheet.raise_cells(part_rows, starts[sources], part, sources)
        split_windows += [(part_rows, part, i, slice(starts[i], stops[i])) for i in split.nonzero()[0]]
    if split_windows:
        kept = np.zeros(len(columns), bool)
        kept[columns.last.searchsorted(written.first[written.first == written.last])] = True
        kept &= is_step
    for part_rows, part, index, span in split_windows:
        inside = Sheet(columns, fine.codes[part_rows, span], fine.kinds[part_rows, span])
        codes, kinds = _remainder(part.codes[:, index], part.kinds[:, index], inside, kept[span])
        coarse.codes[part_rows, span] = np.maximum(coarse.codes[part_rows, span], codes)
        coarse.kinds[part_rows, span] |= kinds
    return Sheet(columns, np.maximum(coarse.codes, fine.codes), coarse.kinds | fine.kinds)


def _remainder(codes: np.ndarray, kinds: np.ndarray, inside: Sheet, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a window says of its steps that are not `inside` one by one.

    The window that ends with a failure must not smear it over the steps before its lead-up. So what the single steps
    account for is left out of the rest, unless the first of them shows it too. What a `kept` step lacks was not read
    in it.
    """
    known, rows = inside.recorded, np.arange(len(codes))
    first = known.argmax(axis=1)
    unexplained = kinds & ~np.bitwise_or.reduce(inside.kinds, axis=1)
    kinds = unexplained | (kinds & inside.kinds[rows, first])
    codes = np.where(codes > inside.codes.max(axis=1), codes, np.minimum(codes, inside.codes[rows, first]))
    open_cells = ~(known | kept)
    open_cells[:, -1] |= ~open_cells.any(axis=1) & (unexplained > 0)  # The steps were visited twice.
    kinds = kinds | ((kinds > 0) & (open_cells.sum(axis=1) > 1)) * np.uint8(BLURRED)
    return codes[:, None] * open_cells, kinds[:, None] * open_cells


def _as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """A slice where one will do, which is many times faster."""
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


def _block(rows: np.ndarray, columns: np.ndarray) -> tuple[slice | np.ndarray, ...]:
    block = _as_slice(rows), _as_slice(columns)
    return block if any(isinstance(axis, slice) for axis in block) else np.ix_(rows, columns)
