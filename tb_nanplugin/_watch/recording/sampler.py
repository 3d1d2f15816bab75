"""Chooses which bad tensors' counts and masks are kept, so that a run that stays NaN writes a bounded amount."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tb_nanplugin._records.model import Finding, Findings
from tb_nanplugin._records.step import Step

FIRST_BAD_STEPS = 16
"""A tensor is measured in each of its first bad steps, and later at every doubling of their number."""
MAX_FINDINGS = 20_000
MASK_BUDGET_BYTES = 2 << 20

_PER_STEP = 256


class FindingSampler:
    """The sampler measures the bad tensors that are due, and holds the findings until they are written."""

    def __init__(self) -> None:
        self._bad_steps = np.zeros(0, np.int64)
        self._pending: list[Finding] = []
        self._findings_left = MAX_FINDINGS
        self._mask_bytes_left = MASK_BUDGET_BYTES

    @property
    def pending(self) -> bool:
        return bool(self._pending)

    def add(self, step: Step, ids: np.ndarray) -> None:
        if step.kinds is None or not self._findings_left:
            return
        positions = np.flatnonzero(step.kinds)
        if (missing := int(ids.max(initial=0)) + 1 - len(self._bad_steps)) > 0:
            self._bad_steps = np.append(self._bad_steps, np.zeros(missing, np.int64))
        self._bad_steps[ids[positions]] += 1
        seen = self._bad_steps[ids[positions]]
        due = positions[(seen <= FIRST_BAD_STEPS) | (seen & (seen - 1) == 0)]
        for position in due[: min(_PER_STEP, self._findings_left)].tolist():
            if (measurement := step.measure(position)) is None:
                continue
            if measurement.mask and len(measurement.mask.cells) > self._mask_bytes_left:
                measurement = replace(measurement, mask=None)
            self._mask_bytes_left -= len(measurement.mask.cells) if measurement.mask else 0
            self._findings_left -= 1
            self._pending.append(Finding(step.number, step.split, int(ids[position]), measurement))

    def take(self) -> Findings | None:
        pending, self._pending = self._pending, []
        return Findings(tuple(pending)) if pending else None
