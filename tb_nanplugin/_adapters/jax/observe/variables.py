"""Readings of a step's variables: before the first step, and from one step to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.observe.plan import Tap
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.screen.reduction import KINDS, MAGNITUDE
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import VARIABLE_ROLES, Measurement
from tb_nanplugin._records.step import Layout, Step


class Standstill:
    """A standstill of the weights and slots shows that something, such as a loss scaler, has withheld an update."""

    def __init__(self) -> None:
        self._before: dict[tuple[str, str], float] = {}
        self._pending: dict[Layout, np.ndarray] = {}
        self._tolerance = 0.0

    def note(self, step: Step, is_initial: bool = False) -> None:
        """Takes readings of variables that were left as they were read. The first are summed in another order."""
        self._tolerance = 1e-5 * is_initial
        self._pending.pop(step.layout, None)  # Only a step with a bad gradient pays for reading them by name.
        self._pending[step.layout] = step.magnitudes

    def is_shown_by(self, step: Step, positions: Sequence[int]) -> bool:
        """Whether all these variables have exactly the magnitudes that they had before."""
        for layout, magnitudes in self._pending.items():
            readings = zip(layout.tensors, magnitudes.tolist(), strict=True)
            self._before |= {(each.name, each.device): size for each, size in readings if each.role in VARIABLE_ROLES}
        self._pending.clear()
        tensors = step.layout.tensors
        return bool(positions) and all(
            math.isclose(
                self._before.get((tensors[p].name, tensors[p].device), math.nan),
                step.magnitudes[p],
                rel_tol=self._tolerance,
            )
            for p in positions
        )


def initial_step(number: int, program: Program, taps: Sequence[Tap], leaves: Sequence[Array]) -> Step:
    """The variables among a call's arguments."""
    placement = program.placement
    magnitudes, kinds = split_readings(program.read_variables(taps, leaves))

    def look(position: int) -> Measurement:
        tap, device = taps[position % len(taps)], placement.names[position // len(taps)]
        return measure(np.asarray(placement.part_of(leaves[tap.like or 0], tap, device)))

    return Step(
        number,
        program.layout_of(taps),
        magnitudes.ravel(),
        kinds.ravel() if kinds.any() else None,
        look,
        is_constant=lambda position: program.plan.is_constant(taps[position % len(taps)]),
    )


def split_readings(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The magnitudes and the kinds, as devices × taps."""
    kinds = rows[..., KINDS].astype(np.uint8)
    return np.where(kinds, np.nan, rows[..., MAGNITUDE].astype(np.float64)), kinds
