"""One attempt's magnitudes before it failed, and the range that healthy runs like it keep to."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tb_nanplugin._diagnosis.compare.conditions import Settings
from tb_nanplugin._diagnosis.compare.places import match_tensors
from tb_nanplugin._records.history.sheet import Sheet
from tb_nanplugin._records.history.windows import ZERO
from tb_nanplugin._records.model import VARIABLE_ROLES, Tensor

ERAS = 40
_READINGS_FOR_NOISE = 256
_FENCE = 1.5


def era_of(steps: np.ndarray) -> np.ndarray:
    """Each era is twice as long as the one before."""
    return np.minimum(np.frexp(steps)[1], ERAS - 1)


@dataclass(frozen=True)
class Range:
    """Rows × eras: how high and how low each tensor has been by the end of the next era, in the history's codes.

    It looks ahead since runs with other seeds do the same things, but not at the same steps.
    """

    high: np.ndarray
    low: np.ndarray


class Places:
    """A model's tensors. Runs of one model share an instance, so that two models are matched only once."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.roles = np.array([tensor.role for tensor in tensors], str)
        self.variables = np.isin(self.roles, VARIABLE_ROLES)
        self._matches: dict[Places, np.ndarray] = {}

    def match(self, other: Places) -> np.ndarray:
        """The rows here and the rows there that are the same places."""
        if other not in self._matches:
            pairs = match_tensors(self.tensors, other.tensors).items()
            self._matches[other] = np.array(list(pairs), int).reshape(-1, 2).T
        return self._matches[other]


@dataclass(eq=False)
class Trajectory:
    """All that is worked out for one attempt is kept, since a saved page compares it with every other."""

    places: Places
    sheet: Sheet
    failure: float = math.inf
    """The step from which its damage lasts."""
    settings: Settings = field(default_factory=dict)
    tripwires: np.ndarray | None = None
    """For each column, whether it has a step that was not read in full. None if there is no such step."""
    inner: np.ndarray | None = None
    """For each row, whether those steps leave it out."""
    unrounded: np.ndarray | None = None
    """The first column's magnitudes as they were read."""
    peers: Callable[[], Sequence[Trajectory]] = tuple
    """Other runs, which are healthy."""

    @functools.cached_property
    def codes(self) -> np.ndarray:
        """NaN where nothing is known, and in a window whose largest value may be the failure's own."""
        is_known = (self.sheet.codes > 0) & (self.sheet.windows.last < self.failure)
        return np.where(is_known, self.sheet.codes, np.float32(np.nan))

    @functools.cached_property
    def partial(self) -> np.ndarray | None:
        """The cells of several steps whose tensor was not read in each."""
        if self.tripwires is None:
            return None
        is_sparse = (self.places.roles == "slot") | (False if self.inner is None else self.inner)
        return is_sparse[:, None] & self.tripwires & (self.sheet.windows.first < self.sheet.windows.last)

    @functools.cached_property
    def start(self) -> np.ndarray:
        return self._readings[:, 0]

    @functools.cached_property
    def varies(self) -> np.ndarray:
        return (self.own_range.high[:, -1] > self.own_range.low[:, -1]) & (self.start > ZERO)

    @functools.cached_property
    def noise(self) -> np.ndarray:
        """Each row's usual change from one reading to the next. A trend adds little to a median."""
        return _quantile(np.abs(np.diff(self._readings, axis=1, append=np.nan)).T, 0.5)

    @functools.cached_property
    def own_range(self) -> Range:
        eras, columns = np.unique(era_of(self.sheet.windows.first), return_index=True)
        ahead = np.minimum(np.arange(ERAS) + 1, ERAS - 1)
        extremes = []
        for extreme in np.fmax, np.fmin:
            by_era = np.full((len(self.codes), ERAS), np.nan, np.float32)
            by_era[:, eras] = extreme.reduceat(self.codes, columns, axis=1)
            extremes.append(extreme.accumulate(by_era, axis=1)[:, ahead])
        return Range(*extremes)

    @functools.cached_property
    def healthy_range(self) -> Range:
        """Its own, widened by the spread among healthy runs. One of those that is about to fail does not widen it."""
        own = self.own_range
        ranges = np.full((len(peers := self.peers()) + 1, 2, *own.high.shape), np.nan, np.float32)
        for extremes, run in zip(ranges, [*peers, self], strict=True):
            if run.failure == math.inf:
                ours, theirs = self.places.match(run.places)
                extremes[:, ours] = run.own_range.high[theirs], -run.own_range.low[theirs]
        upper = _quantile(ranges, 0.75)
        high, low = upper + _FENCE * (upper - _quantile(ranges, 0.25))  # Tukey's fences.
        return Range(np.fmax(own.high, high), np.fmin(own.low, -low))

    @functools.cached_property
    def usual_for_role(self) -> np.ndarray:
        """Rows × eras: the middle of the heights of all tensors with that row's role."""
        usual = np.empty_like(self.healthy_range.high)
        for role in set(self.places.roles.tolist()):
            rows = self.places.roles == role
            usual[rows] = -_quantile(-self.healthy_range.high[rows], 0.5)
        return usual

    @property
    def _readings(self) -> np.ndarray:
        order = known_first(~np.isnan(self.codes))[:, :_READINGS_FOR_NOISE]
        return np.take_along_axis(self.codes, order, axis=1)


def known_first(known: np.ndarray) -> np.ndarray:
    """For each row, the order of its columns that closes the gaps between the known ones."""
    return np.argsort(~known, axis=-1, kind="stable")


def _quantile(values: np.ndarray, share: float) -> np.ndarray:
    """Along the first axis, rounding down to a known value. `np.nanquantile` would loop in Python."""
    ranks = (np.maximum((~np.isnan(values)).sum(axis=0, keepdims=True) - 1, 0) * share).astype(int)
    return np.take_along_axis(np.sort(values, axis=0), ranks, axis=0)[0]
