"""How often some runs would hold so many of the failures, if those were dealt out to the runs at random."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

_ROUNDING = 1e-9


class Deal:
    """`failures` among `runs`. Its chances are logarithms, since those of a large sweep are below any float."""

    def __init__(self, runs: int, failures: int) -> None:
        self._runs, self._failures = runs, failures
        factorials = np.concatenate([[0], np.log(np.arange(1, runs + 1)).cumsum()])

        def ways(whole: int, part: np.ndarray) -> np.ndarray:
            inside = np.clip(part, 0, whole)
            return np.where(
                part == inside, factorials[whole] - factorials[inside] - factorials[whole - inside], -np.inf
            )

        sizes, held = np.arange(runs + 1)[:, None], np.arange(failures + 1)
        exactly = ways(failures, held) + ways(runs - failures, sizes - held) - ways(runs, sizes)
        self.tail = np.logaddexp.accumulate(exactly[:, ::-1], axis=1)[:, ::-1]
        """By a number of runs and of failures: that so many runs hold that many or more (Fisher's exact test)."""

    def any_of(self, sizes: np.ndarray, tail: float) -> float:
        """At most how often any set of runs of these sizes has a `tail` as small."""
        reached = np.where(self.tail <= tail + _ROUNDING, self.tail, -np.inf).max(axis=1)
        return float(np.bincount(sizes, minlength=self._runs + 1) @ np.exp(reached))

    def any_of_chains(self, chains: Iterable[Sequence[int]], tail: float) -> float:
        """The same for series of growing sets. Neighbours share most runs, so they count for less than two tries."""
        return sum(count * self._crossing(sizes, tail) for sizes, count in Counter(map(tuple, chains)).items())

    def _crossing(self, sizes: Sequence[int], tail: float) -> float:
        """Deals to one run after the other, and takes out the deals in which one of the sets has reached `tail`."""
        if len(sizes) == 1:
            return self.any_of(np.array(sizes), tail)
        undealt = self._failures - np.arange(self._failures + 1)
        open_deals, crossed, stops = (undealt == self._failures).astype(float), 0.0, set(sizes)
        for size in range(1, sizes[-1] + 1):
            failing = open_deals * undealt / (self._runs - size + 1)
            open_deals -= failing
            open_deals[1:] += failing[:-1]
            if size in stops:
                reached = self.tail[size] <= tail + _ROUNDING
                crossed += open_deals[reached].sum()
                open_deals[reached] = 0
        return float(crossed)


deal = functools.lru_cache(4)(Deal)
