"""A step's readings in execution order, and their translation into a `Step`."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tb_nanplugin._adapters.torch.screen.reduction import Place, Screening
from tb_nanplugin._adapters.torch.tensors import device_name, dtype_name, to_numpy
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Measurement, Tensor
from tb_nanplugin._records.step import Layout, Step

VARIABLE_ROLES = ("weight", "slot", "state")

_Key = tuple[Place, torch.dtype, torch.device]


class Ledger:
    def __init__(self) -> None:
        self.stretches: list[list[Screening]] = [[]]
        """Cut after each backward pass, so that the micro-batches of an update can be told to be alike."""

    def add(self, reading: Screening | None) -> None:
        if reading is not None:
            self.stretches[-1].append(reading)

    def cut(self) -> None:
        self.stretches.append([])

    def bad(self) -> list[Screening]:
        return [reading for stretch in self.stretches for reading in stretch if reading.kinds]

    def to_step(self, number: int, **fields: Any) -> Step:
        """After the readings have been fetched."""
        plan = _plan(tuple(tuple([(r.place, r.dtype, r.device) for r in stretch]) for stretch in self.stretches))
        readings = [reading for stretch in self.stretches for reading in stretch]
        magnitudes = each = np.array([reading.magnitude for reading in readings], np.float64)
        if len(readings) > len(plan.layout.tensors):
            magnitudes = np.full(len(plan.layout.tensors), np.nan)
            np.fmax.at(magnitudes, plan.positions, each)
        step = Step(number, plan.layout, magnitudes, **fields)
        if bad := [(int(plan.positions[index]), reading) for index, reading in enumerate(readings) if reading.kinds]:
            step.kinds = np.zeros(len(magnitudes), np.uint8)
            for position, reading in bad:
                step.kinds[position] |= reading.kinds
            first_bad = dict(reversed(bad))
            step.measure = functools.cache(lambda position: _measure(first_bad.get(position)))
        return step


def _measure(reading: Screening | None) -> Measurement | None:
    if reading is None or reading.tensor is None:
        return None
    measurement = measure(to_numpy(reading.tensor))
    return measurement if measurement.counts.total else None  # A variable may have been mended since.


@dataclass(frozen=True)
class _Plan:
    layout: Layout
    positions: np.ndarray
    """In the layout, of each reading."""


@functools.lru_cache(maxsize=32)
def _plan(stretches: tuple[tuple[_Key, ...], ...]) -> _Plan:
    """Micro-batches that read the same places share their positions, and a variable has just one: its last."""
    starts: dict[tuple[_Key, ...], int] = {}
    keys: list[_Key] = []
    indices: list[int] = []
    for stretch in stretches:
        if stretch not in starts:
            starts[stretch] = len(keys)
            keys += stretch
        indices += range(starts[stretch], starts[stretch] + len(stretch))

    last = {key[0]: index for index, key in enumerate(keys) if key[0].role in VARIABLE_ROLES}
    tensors: list[Tensor] = []
    position_of: dict[int, int] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for index, (place, dtype, device) in enumerate(keys):
        if last.get(place, index) == index:
            position_of[index] = len(tensors)
            tensors.append(_describe(place, dtype, device, len(tensors), seen[place.name, place.role]))
            seen[place.name, place.role] += 1
    positions = [position_of[last.get(keys[index][0], index)] for index in indices]
    return _Plan(Layout(tensors), np.array(positions, np.intp))


def _describe(place: Place, dtype: torch.dtype, device: torch.device, order: int, occurrence: int) -> Tensor:
    return Tensor(
        place.name,
        place.role,
        place.phase,
        device_name(device),
        dtype_name(dtype),
        order,
        occurrence,
        place.expected,
        "max",
        place.layer_type,
    )
