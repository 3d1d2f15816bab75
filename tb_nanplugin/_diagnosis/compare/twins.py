"""Whether two runs began with the same values, as with one seed, so that any difference means something."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tb_nanplugin._diagnosis.compare.conditions import is_seed
from tb_nanplugin._diagnosis.compare.trajectories import Trajectory
from tb_nanplugin._records.history.windows import CODES_PER_OCTAVE

# Differences are the logarithms of ratios, so these are about the relative ones.
_IDENTICAL = 1e-6
_ALIKE = 2e-3
"""Another machine or a narrower dtype stays within it."""
_CLEAR_OF_ROUNDING = 10
_SHARE_ALIKE = 0.9
_ROWS_THAT_PROVE_TWINS = 4
_CELLS_THAT_PROVE_TWINS = 16
_FIRST_WINDOWS = 32
_BEFORE_THE_UPDATE = frozenset({"input", "target", "output", "loss", "gradient"})
_GIVEN = frozenset({"input", "target"})


@dataclass(frozen=True)
class Beginning:
    """How two runs began."""

    twins: bool
    apart: np.ndarray
    """For each pair of rows, whether twins differ in it in their first step, however little."""
    settings: np.ndarray
    """Whether it is an input that differs but acts only on the update, as a learning rate that JAX is passed."""


def compare_beginnings(left: Trajectory, right: Trajectory, ours: np.ndarray, theirs: np.ndarray) -> Beginning:
    """The rows `ours` of `left` are the places `theirs` of `right`."""
    gap, is_exact = _first_gap(left, right, ours, theirs)
    known, nowhere = ~np.isnan(gap), np.zeros(len(gap), bool)
    roles = left.places.roles[ours].tolist()
    causes = known & [role in _BEFORE_THE_UPDATE for role in roles]
    # What is given or constant is the same whatever the seed.
    given = known & [role in _GIVEN for role in roles]
    telling = known & ~given & left.varies[ours]
    identical = telling & (gap <= _IDENTICAL) & is_exact
    seeds = [
        value == right.settings[key] for key, value in left.settings.items() if is_seed(key) and key in right.settings
    ]

    settings = given & (gap > _ALIKE) & (given & left.varies[ours] & (gap <= _IDENTICAL)).any()
    causes &= ~settings
    # A last layer that starts at zero gives the same loss for any seed, so with other seeds all must agree.
    judged = causes if all(seeds) else known
    is_proven = (identical & causes).any() or (telling & causes).sum() >= _ROWS_THAT_PROVE_TWINS
    if is_proven and _mostly_alike(gap[judged]):
        return Beginning(True, ~settings & (gap > _CLEAR_OF_ROUNDING * max(_IDENTICAL, gap[causes].max())), settings)
    if seeds and all(seeds) and identical.any():
        return Beginning(True, gap > (_ALIKE if causes.any() else _CLEAR_OF_ROUNDING * _IDENTICAL), nowhere)
    if is_exact and not _mostly_alike(gap[known]):
        return Beginning(False, nowhere, nowhere)
    return Beginning(_first_windows_agree(left, right, ours, theirs), nowhere, nowhere)


def _mostly_alike(gaps: np.ndarray) -> bool:
    """Not all: a gradient that is zero but for rounding differs on each machine."""
    return bool((gaps <= _ALIKE).sum() >= _SHARE_ALIKE * len(gaps))


def _first_gap(left: Trajectory, right: Trajectory, ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, bool]:
    """In their first step, if that is the same; and whether both have it unrounded, which old logs do not."""
    steps = {int(steps[0]) for each in (left, right) for steps in (each.sheet.windows.first, each.sheet.windows.last)}
    if len(steps) > 1:
        return np.full(len(ours), np.nan), False
    rounded = np.abs(left.codes[ours, 0] - right.codes[theirs, 0]) * np.log(2) / CODES_PER_OCTAVE
    if left.unrounded is None or right.unrounded is None:
        return rounded, False
    with np.errstate(divide="ignore", invalid="ignore"):
        exact = np.abs(np.log(left.unrounded[ours] / right.unrounded[theirs]))
    return np.where(np.isnan(exact + rounded), rounded, exact), not np.isnan(exact).all()


def _first_windows_agree(left: Trajectory, right: Trajectory, ours: np.ndarray, theirs: np.ndarray) -> bool:
    """A resumed attempt's single steps are pooled into the other's windows."""
    _, *cuts = np.intersect1d(left.sheet.windows.first, right.sheet.windows.first, True, return_indices=True)
    if len(cuts[0]) < 2:
        return False
    pooled = []
    for run, rows, columns in (left, ours, cuts[0][:_FIRST_WINDOWS]), (right, theirs, cuts[1][:_FIRST_WINDOWS]):
        cells = rows, slice(columns[-1])
        codes = run.codes[cells] if run.partial is None else np.where(run.partial[cells], np.nan, run.codes[cells])
        pooled.append(np.maximum.reduceat(codes, columns[:-1], axis=1))
    gap = np.abs(pooled[0] - pooled[1])
    enough = np.flatnonzero(np.cumsum((~np.isnan(gap)).sum(axis=0)) >= _CELLS_THAT_PROVE_TWINS)
    if not len(enough):
        return False
    beginning = gap[:, : enough[0] + 1]
    # Chance puts many magnitudes within a code of each other, but not nearly all on the very same one.
    return bool(np.nanmax(beginning) <= 1 and np.nanmean(beginning) <= 0.1)
