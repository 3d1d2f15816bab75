"""A step's readings in execution order, and their translation into a `Step`."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tb_nanplugin._adapters.torch.screen.counting import measure_tensor
from tb_nanplugin._adapters.torch.screen.reduction import Place, Screening, Sweep
from tb_nanplugin._adapters.torch.tensors import device_name, dtype_name
from tb_nanplugin._records.model import VARIABLE_ROLES, BatchPart, Measurement, Tensor
from tb_nanplugin._records.step import Layout, Step

_Key = tuple[Place, torch.dtype, torch.device]
_Stretch = tuple[tuple[_Key, ...], bool]
"""The places that were read, and whether they must have positions of their own."""


class Ledger:
    """A ledger holds a step's readings in execution order."""

    def __init__(self) -> None:
        self.stretches: list[list[Screening]] = [[]]
        """Cut after each backward pass, so that the micro-batches of an update can be told to be alike."""

    def add(self, reading: Screening | None) -> None:
        if reading is not None:
            self.stretches[-1].append(reading)

    def extend(self, readings: Iterable[Screening]) -> None:
        self.stretches[-1] += readings

    def cut(self) -> None:
        self.stretches.append([])

    def bad(self) -> list[Screening]:
        """A sweep that has found something gives way to the readings of its tensors."""
        bad = [reading for stretch in self.stretches for reading in stretch if reading.kinds]
        if not any(isinstance(reading, Sweep) for reading in bad):
            return bad
        for stretch in self.stretches:
            stretch[:] = [each for r in stretch for each in (r.opened if isinstance(r, Sweep) and r.kinds else [r])]
        return self.bad()

    def tensor_of(self, reading: Screening) -> Tensor:
        """How the core knows the place of a reading."""
        alike = (each for stretch in self.stretches for each in stretch if each.place is reading.place)
        occurrence = sum(1 for _ in itertools.takewhile(lambda each: each is not reading, alike))
        return _describe(reading.place, reading.dtype, reading.device, 0, occurrence)

    def to_step(
        self,
        number: int,
        *,
        left: Iterable[Screening] | None = None,
        part: Callable[[Screening], BatchPart | None] = lambda reading: None,
        is_constant: Callable[[Place], bool] = lambda place: False,
        is_new: Callable[[Screening], bool] = lambda reading: False,
        results: Collection[Screening] = (),
        **fields: Any,
    ) -> Step:
        """After the readings have been fetched. `left` are the variables as they were read again after an undo."""
        is_bad = bool(self.bad())
        stretches = _harm_first(self.stretches, is_new) if is_bad else [(stretch, False) for stretch in self.stretches]
        plan = _plan(tuple((tuple([(r.place, r.dtype, r.device) for r in each]), apart) for each, apart in stretches))
        readings = [reading for stretch, _ in stretches for reading in stretch]
        values: list[float] = []
        for reading in readings:
            values += reading.magnitudes if isinstance(reading, Sweep) else (reading.magnitude,)
        magnitudes = each = np.array(values, np.float64)
        if len(values) > len(plan.places):
            magnitudes = np.full(len(plan.places), np.nan)
            np.fmax.at(magnitudes, plan.positions, each)
        step = Step(number, plan.layout, magnitudes, is_constant=lambda at: is_constant(plan.places[at]), **fields)
        if not (is_bad or results):
            return step
        spread = [each for reading in readings for each in [reading] * (len(reading.place.members) or 1)]
        step.results = [at for at, reading in zip(plan.positions.tolist(), spread, strict=True) if reading in results]
        if not is_bad:
            return step
        step.kinds = np.zeros(len(magnitudes), np.uint8)
        first_bad: dict[int, Screening] = {}
        for position, reading in zip(plan.positions.tolist(), spread, strict=True):
            if reading.kinds:
                step.kinds[position] |= reading.kinds
                first_bad.setdefault(position, reading)
        step.measure = functools.cache(lambda position: _measure(first_bad.get(position)))
        step.part = lambda position: part(first_bad[position]) if position in first_bad else None
        if left is not None:
            again = {place: 0 for place in plan.places if place.role == "slot"}  # The undo removes those that were new.
            again |= {reading.place: reading.kinds for reading in left}
            pairs = zip(plan.places, step.kinds.tolist(), strict=True)
            step.left_kinds = np.array([again.get(place, kinds) for place, kinds in pairs], np.uint8)
        return step


@functools.lru_cache(maxsize=16)
def layout_of(place: Place, dtype: torch.dtype, device: torch.device) -> Layout:
    """Of a step that records one tensor."""
    return Layout([_describe(place, dtype, device, 0, 0)])


def _harm_first(
    stretches: list[list[Screening]], is_new: Callable[[Screening], bool]
) -> list[tuple[list[Screening], bool]]:
    """Alike micro-batches share their positions, so a bad value in one could pass for the cause of harm in another.

    The first whose loss or gradients are bad therefore leads the others, and one that is bad elsewhere stands apart.
    """
    places = [[reading.place for reading in stretch] for stretch in stretches]
    ends = ("loss", "gradient")
    harmed = next((i for i, s in enumerate(stretches) if any(r.kinds and r.place.role in ends for r in s)), None)
    if harmed is None:
        return [(stretch, False) for stretch in stretches]
    earlier = (r for stretch in stretches[:harmed] for r in stretch if r.place.role in VARIABLE_ROLES)
    if spoiled := {r.place for r in earlier if r.kinds and is_new(r)}:
        # An earlier update of the step has done the harm, so its variables must come before the pass that shows it.
        later = ([reading for reading in stretch if reading.place not in spoiled] for stretch in stretches[harmed:])
        return [*((stretch, False) for stretch in stretches[:harmed]), *((stretch, True) for stretch in later)]
    leader, alike = stretches[harmed], [index for index, each in enumerate(places) if each == places[harmed]]
    order = list(range(len(stretches)))
    order.insert(alike[0], order.pop(harmed))
    return [
        (
            stretches[i],
            i in alike and any(r.kinds and not own.kinds for r, own in zip(stretches[i], leader, strict=True)),
        )
        for i in order
    ]


def _measure(reading: Screening | None) -> Measurement | None:
    if reading is None:
        return None
    measurement = reading.measurement if reading.tensor is None else measure_tensor(reading.tensor)
    return measurement if measurement and measurement.counts.total else None  # A variable may have been mended since.


@dataclass(frozen=True)
class _Plan:
    """A plan lays a ledger's readings out."""

    layout: Layout
    places: list[Place]
    """Position by position."""
    positions: np.ndarray
    """In the layout, of each reading."""


@functools.lru_cache(maxsize=32)
def _plan(stretches: tuple[_Stretch, ...]) -> _Plan:
    """Micro-batches that read the same places share their positions, and a variable has just one: its last."""
    starts: dict[_Stretch, int] = {}
    keys: list[_Key] = []
    indices: list[int] = []
    for read, apart in stretches:
        stretch = (tuple(member for key in read for member in key[0].members or [key]), apart)
        if stretch not in starts:
            starts[stretch] = len(keys)
            keys += stretch[0]
        indices += range(starts[stretch], starts[stretch] + len(stretch[0]))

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
    return _Plan(Layout(tensors), [keys[index][0] for index in position_of], np.array(positions, np.intp))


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
