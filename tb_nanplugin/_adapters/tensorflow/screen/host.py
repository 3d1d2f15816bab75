"""Readings that the host takes itself, one tensor at a time, outside a running step."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.names import dtype_name
from tb_nanplugin._adapters.tensorflow.screen.reduction import screen, screened_rms, stored_values
from tb_nanplugin._records.measure import as_numeric, measure
from tb_nanplugin._records.model import PHASE_OF_ROLE, Measurement, Phase, Role, Tensor
from tb_nanplugin._records.slabs import Elements, Slab, slabs_of
from tb_nanplugin._records.step import Layout, Step


class HostReadings:
    """These are the readings of one step, in the order in which they are added."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._magnitudes: list[float | None] = []
        self._kinds: list[int] = []
        self._measures: list[Callable[[], Measurement | None]] = []
        self._occurrences: Counter[tuple[str, Role, str]] = Counter()
        self._orders: dict[tuple[str, Role, int], int] = {}
        self._next_order = 0

    def add(self, name: str, role: Role, device: str, value: Any, phase: Phase | None = None, **details: Any) -> None:
        values, occurrence = stored_values(value), self._occurrences[name, role, device]
        order = self._orders.setdefault((name, role, occurrence), self._next_order)
        tensor = Tensor(
            name, role, phase or PHASE_OF_ROLE[role], device, dtype_name(value), order, occurrence, **details
        )
        self._append(tensor, *read_tensor(values), lambda: measure(TensorElements(values)))

    def extend(self, step: Step) -> None:
        """With what the devices have read."""
        bad = step.bad_positions()
        for position, tensor in enumerate(step.layout.tensors):
            look = functools.partial(step.measure, position)
            self._append(tensor, step.magnitudes[position], bad.get(position, 0), look)

    def to_step(self, number: int) -> Step:
        magnitudes, kinds = np.array(self._magnitudes, np.float64), np.array(self._kinds, np.uint8)
        layout = Layout(self._tensors)
        return Step(number, layout, magnitudes, kinds if kinds.any() else None, lambda at: self._measures[at]())

    def _append(
        self, tensor: Tensor, magnitude: float | None, kinds: int, look: Callable[[], Measurement | None]
    ) -> None:
        self._tensors.append(tensor)
        self._magnitudes.append(magnitude)
        self._kinds.append(kinds)
        self._measures.append(look)
        self._occurrences[tensor.name, tensor.role, tensor.device] += 1
        self._next_order = max(self._next_order, tensor.order + 1)


def read_tensor(values: tf.Tensor) -> tuple[float | None, int]:
    """Its magnitude, where the screen gives that, and its kinds. The tensor stays on its device."""
    with tf.device(values.device):
        if math.isfinite(screened := float(screen(values))):
            return screened_rms(screened, math.prod(values.shape)), 0
    elements = TensorElements(values)
    found = (kinds for slab in slabs_of(elements.shape) if (kinds := elements.kinds(slab)) is not None)
    return None, functools.reduce(operator.or_, (int(np.bitwise_or.reduce(kinds, None)) for kinds in found), 0)


class TensorElements(Elements):
    """These are the elements of an eager tensor, which come to the host a slab at a time."""

    def __init__(self, tensor: tf.Tensor) -> None:
        self.shape, self._tensor = tuple(tensor.shape), tensor

    def values(self, slab: Slab) -> np.ndarray:
        starts, lengths = [part.start for part in slab], [part.stop - part.start for part in slab]
        is_whole = tuple(lengths) == self.shape
        with tf.device(self._tensor.device):
            part = self._tensor if is_whole else tf.slice(self._tensor, starts, lengths)
        return as_numeric(part.numpy(), "a tensor")[0]
