"""Where two runs part: the first step and tensor at which their magnitudes differ by more than chance."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from tb_nanplugin._diagnosis.compare.conditions import is_label
from tb_nanplugin._diagnosis.compare.trajectories import Trajectory, era_of, known_first
from tb_nanplugin._diagnosis.compare.twins import compare_beginnings
from tb_nanplugin._records.history.sheet import Windows, common_columns
from tb_nanplugin._records.history.windows import CODE_OF_ONE, CODES_PER_OCTAVE, ZERO

MAX_DEPARTURES = 12


def _codes(factor: float) -> float:
    """Differences are in the history's codes, of which one is 2.3%."""
    return CODES_PER_OCTAVE * math.log2(factor)


_TWIN_TOLERANCE = 2
_LEAST_TOLERANCE = _codes(2)
_NOISE_FACTOR = 6
_MARGIN = _codes(3)
_MARGINS = {"weight": _codes(4), "gradient": _codes(10), "slot": _codes(100)}
"""These are often a few numbers that start at random or pass through zero, so their being small means nothing."""
_MARGIN_AT_START = _MARGIN_BELOW = _codes(10)
_LASTING_COLUMNS = 8


@dataclass(frozen=True)
class Departure:
    """The first window in which one tensor differs, with the steps before it in which that was not read."""

    rows: tuple[int, int]
    first_step: int
    last_step: int
    magnitudes: tuple[float, float]

    def mirrored(self) -> Departure:
        return Departure(self.rows[::-1], self.first_step, self.last_step, self.magnitudes[::-1])


@dataclass(frozen=True)
class Parting:
    """The outcome of comparing two runs."""

    departures: list[Departure]
    """The earliest first, and within a step in the order of the rows."""
    compared: tuple[int, int] | None = None
    """The first and last step that both recorded."""
    twins: bool = False
    """They began with the same values, as with one seed, so that any clear difference counts."""
    first_clear: Departure | None = None
    """Of twins, the first difference of more than 5%."""

    def mirrored(self) -> Parting:
        """With left and right swapped."""
        first_clear = self.first_clear and self.first_clear.mirrored()
        return Parting([each.mirrored() for each in self.departures], self.compared, self.twins, first_clear)


@dataclass(frozen=True)
class _Columns:
    """The windows of two runs that overlap, side by side."""

    indices: np.ndarray
    first: np.ndarray
    last: np.ndarray
    within: np.ndarray
    """For each side, whether its window lies within the other's."""


def find_parting(left: Trajectory, right: Trajectory) -> Parting:
    """Compares place with place, over the steps before the earlier failure. After that, everything differs."""
    before = min(left.failure, right.failure)
    rows = left.places.match(right.places)
    columns = _align(_key(left.sheet.windows), _key(right.sheet.windows), before)
    if not rows.size or not columns.indices.size:
        return Parting([])
    runs = left, right
    codes = np.array([run.codes[rows[side]][:, columns.indices[side]] for side, run in enumerate(runs)])
    codes.transpose(0, 2, 1)[columns.last >= before] = np.nan
    starts, stops = columns.first.max(axis=0), columns.last.min(axis=0)
    compared = int(starts[0]), int(stops[-1])

    def earliest(parted: np.ndarray, most: int) -> list[Departure]:
        found = np.flatnonzero(parted.any(axis=1))
        departures = []
        for column, row in sorted(zip(parted[found].argmax(axis=1).tolist(), found.tolist(), strict=True))[:most]:
            since = column
            while since and math.isnan(codes[0, row, since - 1] + codes[1, row, since - 1]):
                since -= 1  # It may have begun where it was not read.
            pair = int(rows[0, row]), int(rows[1, row])
            ours, theirs = (
                _magnitude(runs[side], pair[side], columns.indices[side, column]) for side in range(len(runs))
            )
            departures.append(Departure(pair, int(starts[since]), int(stops[column]), (ours, theirs)))
        return departures

    beginning = compare_beginnings(left, right, *rows)
    if not beginning.twins:
        parted = _leaves(left, right, rows, codes, stops) | _leaves(right, left, rows[::-1], codes[::-1], stops)
        return Parting(earliest(parted, MAX_DEPARTURES), compared)
    parted = _twins_differ(runs, rows, codes, columns) & ~beginning.settings[:, None]
    first_clear = next(iter(earliest(parted, 1)), None)
    parted[:, 0] |= beginning.apart
    return Parting(earliest(parted, MAX_DEPARTURES), compared, True, first_clear)


def _twins_differ(
    runs: tuple[Trajectory, Trajectory], rows: np.ndarray, codes: np.ndarray, columns: _Columns
) -> np.ndarray:
    """A window keeps its largest value, so a part of it may be smaller for no reason, but never larger."""
    parted = np.zeros(codes.shape[1:], bool)
    tripwires = np.zeros(columns.indices.shape, bool)
    for side, other in (0, 1), (1, 0):
        is_held = columns.within[other]
        if (partial := runs[side].partial) is not None:  # The other's value may be of a step that this left out.
            is_held = is_held & ~partial[rows[side]][:, columns.indices[side]]
        if (own := runs[side].tripwires) is not None:
            tripwires[side] = own[columns.indices[side]]
        parted |= is_held & (codes[other] - codes[side] > _TWIN_TOLERANCE)
    # A tripwire reads the variables before the update, and a step in full after it.
    read_alike = ~tripwires.any(axis=0) | (tripwires & (columns.first == columns.last)).all(axis=0)
    return parted & (read_alike | ~runs[0].places.variables[rows[0], None])


def _leaves(run: Trajectory, other: Trajectory, rows: np.ndarray, codes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Where `run` sets out to leave the range of `other` and of the healthy runs like that, to stay out."""
    ours, theirs = rows
    roles = run.places.roles[ours].tolist()
    margins = np.array([[_MARGINS.get(role, _MARGIN)] for role in roles])
    is_erratic = np.array([[role in _MARGINS] for role in roles])
    start, usual, high = run.start[ours, None], other.usual_for_role[theirs], other.healthy_range.high[theirs]
    # What it began with is chance too, unless that is far above the rest of the model.
    allowed = np.fmin(start, np.fmax(high, usual) + _MARGIN_AT_START - _MARGIN)
    ceiling = np.fmax(np.where(is_erratic, np.fmax(high, usual), high), allowed)
    bounds = [(1, ceiling, margins)]
    if run.failure < math.inf or not _are_repeats(run, other):  # Of two repeats, one may just learn sooner.
        floor = np.fmin(other.healthy_range.low[theirs], start)
        bounds.append((-1, np.where(is_erratic, np.nan, floor), np.full_like(margins, _MARGIN_BELOW)))

    parted = np.zeros(codes.shape[1:], bool)
    eras = era_of(steps)
    for sign, bound, margin in bounds:
        excess = sign * (codes[0] - bound[:, eras])
        if len(found := np.flatnonzero((excess > margin).any(axis=1))):
            noise = np.fmin(run.noise[ours[found]], other.noise[theirs[found]])
            fails_next = run.failure <= other.failure and run.failure < math.inf
            gap, least = sign * (codes[0, found] - codes[1, found]), 1 if fails_next else _LASTING_COLUMNS
            parted[found] |= _onsets(gap, excess[found], margin[found], noise, least)
    return parted


def _onsets(gap: np.ndarray, excess: np.ndarray, margin: np.ndarray, noise: np.ndarray, least: int) -> np.ndarray:
    """In each row, the cell from which a run is out of range on its way past the `margin`, to stay apart.

    Args:
        gap: how far it is from the other run, and `excess` how far out of range.
        least: how many readings must show it, in a run that has twice as many.
    """
    order = known_first(shared := ~np.isnan(gap))
    gap, excess = (np.take_along_axis(cells, order, axis=1) for cells in (gap, excess))
    tolerance, index = np.fmax(_LEAST_TOLERANCE, _NOISE_FACTOR * noise)[:, None], np.arange(gap.shape[1])
    reunions = np.cumsum(gap <= tolerance / 2, axis=1)
    lasts = reunions[:, np.minimum(index + _LASTING_COLUMNS, index[-1])] == reunions
    readings = shared.sum(axis=1, keepdims=True)
    is_out = (excess > 0) & (gap > tolerance)
    has_left = is_out & (excess > margin) & lasts & (index + np.minimum(least, readings // 2) <= readings)
    onset = np.where(is_out | np.logical_or.accumulate(has_left, axis=1), -1, index).max(axis=1) + 1
    found, onsets = np.flatnonzero(has_left.any(axis=1)), np.zeros_like(shared)
    onsets[found, order[found, onset[found]]] = True
    return onsets


def _are_repeats(left: Trajectory, right: Trajectory) -> bool:
    return all(is_label(key) for key, _ in left.settings.items() ^ right.settings.items())


def _key(windows: Windows) -> tuple[bytes, bytes]:
    return windows.first.astype(np.int64).tobytes(), windows.last.astype(np.int64).tobytes()


@functools.lru_cache(64)
def _align(left: tuple[bytes, bytes], right: tuple[bytes, bytes], before: float) -> _Columns:
    """The runs of a sweep mostly have the same windows."""
    sides = [Windows(*(np.frombuffer(steps, np.int64) for steps in side)) for side in (left, right)]
    columns = common_columns(sides, [] if before == math.inf else [int(before)])
    (ours, our_stops), (theirs, their_stops) = (side.overlapping(columns) for side in sides)
    overlap = (ours < our_stops) & (theirs < their_stops) & (columns.last < before)
    ours, theirs = ours[overlap], theirs[overlap]
    indices = np.array([ours, theirs])[:, np.diff(ours + theirs, prepend=-1) > 0]
    first = np.array([side.first[own] for side, own in zip(sides, indices, strict=True)])
    last = np.array([side.last[own] for side, own in zip(sides, indices, strict=True)])
    return _Columns(indices, first, last, (first >= first[::-1]) & (last <= last[::-1]))


def _magnitude(run: Trajectory, row: int, column: int) -> float:
    if column == 0 and run.unrounded is not None and math.isfinite(run.unrounded[row]):
        return float(run.unrounded[row])
    code = int(run.sheet.codes[row, column])
    return 0.0 if code == ZERO else 2.0 ** min((code - CODE_OF_ONE) / CODES_PER_OCTAVE, 1023.99)
