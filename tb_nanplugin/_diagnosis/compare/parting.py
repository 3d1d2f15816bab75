"""Where two runs part: the first step and tensor at which their magnitudes differ by more than chance."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

import numpy as np

from tb_nanplugin._records.history.sheet import Sheet, common_columns
from tb_nanplugin._records.history.windows import CODE_OF_ONE, CODES_PER_OCTAVE

# Differences are in the history's codes, of which one is 2.3%.
_SAME = 1
_TWIN_TOLERANCE = 2
_LEAST_TOLERANCE = CODES_PER_OCTAVE
_NOISE_FACTOR = 6
_LASTING_COLUMNS = 8
_READINGS_FOR_NOISE = 256
_CELLS_THAT_PROVE_TWINS = 16


@dataclass(frozen=True)
class Departure:
    """The first window in which one tensor differs, with the steps before it in which that was not read."""

    row: int
    first_step: int
    last_step: int
    left: float
    right: float


@dataclass(frozen=True)
class Parting:
    """The outcome of comparing two runs."""

    departures: list[Departure]
    """The earliest first, and within a step in the order of the rows."""
    compared: tuple[int, int] | None
    """The first and last step that both recorded."""
    twins: bool
    """They began alike, as with one seed, so that 5% is a difference. Otherwise it takes a lasting factor of 2."""


def find_parting(
    left: Sheet, right: Sheet, before: float = math.inf, partial: tuple[np.ndarray, np.ndarray] | None = None
) -> Parting:
    """Compares row with row, over the steps before `before`. Once a run has failed, everything differs.

    Args:
        partial: for each sheet, the cells whose tensor was read in only some of their steps.
    """
    columns = common_columns([left.windows, right.windows], [] if before == math.inf else [int(before)])
    (ours, our_stops), (theirs, their_stops) = left.windows.overlapping(columns), right.windows.overlapping(columns)
    overlap = (ours < our_stops) & (theirs < their_stops) & (columns.last < before)
    ours, theirs = np.unique([ours[overlap], theirs[overlap]], axis=1)
    if not len(ours) or not len(left.codes):
        return Parting([], None, False)
    first = np.array([left.windows.first[ours], right.windows.first[theirs]])
    last = np.array([left.windows.last[ours], right.windows.last[theirs]])
    codes = np.array([left.codes[:, ours], right.codes[:, theirs]], np.float32)
    codes[codes == 0] = np.nan
    codes.transpose(0, 2, 1)[last >= before] = np.nan  # Such a window's largest value may be the failure's own.

    # A window keeps its largest value, so a part of it may be smaller for no reason, but never larger.
    gap = codes[0] - codes[1]
    left_within = np.broadcast_to((first[0] >= first[1]) & (last[0] <= last[1]), gap.shape)
    right_within = np.broadcast_to((first[1] >= first[0]) & (last[1] <= last[0]), gap.shape)
    if partial:  # A window that was read in part holds no other: that may be of the steps which it left out.
        left_within, right_within = left_within & ~partial[1][:, theirs], right_within & ~partial[0][:, ours]
    shared = ~np.isnan(gap)
    gap[(left_within & ~right_within & (gap <= 0)) | (right_within & ~left_within & (gap >= 0))] = np.nan
    gap = np.abs(gap)

    twins = _begin_alike(np.where(left_within & right_within, gap, np.nan))
    tolerance = np.fmax(_LEAST_TOLERANCE, _NOISE_FACTOR * _noise(codes))[:, None]
    parted = _lasting(gap > tolerance, gap <= tolerance / 2, shared)
    if twins:
        parted |= (gap > _TWIN_TOLERANCE) & (left_within | right_within)

    starts, stops = first.max(axis=0), last.min(axis=0)
    rows = np.flatnonzero(parted.any(axis=1))
    departures = []
    for column, row in sorted(zip(parted[rows].argmax(axis=1).tolist(), rows.tolist(), strict=True)):
        since = np.flatnonzero(shared[row, :column]).max(initial=-1) + 1  # It may have begun where it was not read.
        magnitudes = map(_magnitude, codes[:, row, column].tolist())
        departures.append(Departure(row, int(starts[since]), int(stops[column]), *magnitudes))
    return Parting(departures, (int(starts[0]), int(stops[-1])), twins)


def _begin_alike(gap: np.ndarray) -> bool:
    known = np.cumsum((~np.isnan(gap)).sum(axis=0))
    enough = np.flatnonzero(known >= _CELLS_THAT_PROVE_TWINS)
    if not len(enough):
        return False
    beginning = gap[:, : enough[0] + 1]
    # Chance puts many magnitudes within a code of each other, but not nearly all on the very same one.
    return bool(np.nanmax(beginning) <= _SAME and np.nanmean(beginning) <= 0.1)


def _noise(codes: np.ndarray) -> np.ndarray:
    """Each row's usual change from one reading to the next, in the calmer run. A trend adds little to a median."""
    readings = np.take_along_axis(codes, _known_first(~np.isnan(codes))[:, :, :_READINGS_FOR_NOISE], axis=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A row of which nothing is known.
        return np.fmin.reduce(np.nanmedian(np.abs(np.diff(readings, axis=2)), axis=2))


def _lasting(apart: np.ndarray, together: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Where they are apart, and do not come together in the next columns that both have read."""
    order = _known_first(shared)
    reunions = np.cumsum(np.take_along_axis(together, order, axis=1), axis=1, dtype=np.int32)
    ahead = np.minimum(np.arange(apart.shape[1]) + _LASTING_COLUMNS, apart.shape[1] - 1)
    lasts = np.empty_like(apart)
    np.put_along_axis(lasts, order, reunions[:, ahead] == reunions, axis=1)
    return apart & lasts


def _known_first(known: np.ndarray) -> np.ndarray:
    """For each row, the order of its columns that closes the gaps between the known ones."""
    return np.argsort(~known, axis=-1, kind="stable")


def _magnitude(code: float) -> float:
    return 0.0 if code == 1 else 2.0 ** min((code - CODE_OF_ONE) / CODES_PER_OCTAVE, 1023.99)
