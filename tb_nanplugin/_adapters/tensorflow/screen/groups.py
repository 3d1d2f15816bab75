"""Screens a few tensors at a time. A healthy step pays one reduction per tensor, and one branch per group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.screen import counting
from tb_nanplugin._adapters.tensorflow.screen.branches import seldom
from tb_nanplugin._adapters.tensorflow.screen.reduction import screen
from tb_nanplugin._records.kinds import NAN
from tb_nanplugin._records.masks import MASK_CELLS
from tb_nanplugin._records.model import Measurement, Tensor

# A group's tensors stay in memory until it is screened. Under XLA they are copied end to end if the screen trips.
MAX_TENSORS = 96
MAX_ELEMENTS = 1 << 24
_GUESSED_LENGTH = 64
_WORTH_FUSING = 1 << 14


@dataclass(frozen=True)
class Item:
    """A watched tensor with its values."""

    tensor: Tensor
    values: tf.Tensor

    @property
    def elements(self) -> int:
        """A guess, where the shape is not known yet."""
        shape = self.values.shape if self.values.shape.rank is not None else [None] * 3
        return math.prod(_GUESSED_LENGTH if length is None else length for length in shape)


class _Memory(NamedTuple):
    """The variables that a group uses on its device."""

    tick: tf.Variable
    alarm: tf.Variable
    known: tf.Variable
    """The tick at which the screen last tripped, then the kinds that each tensor held."""
    details: tf.Variable
    masks: tf.Variable


class ScreenGroup:
    """The device-side memory for one series of tensors: what they held last, and their latest counts and masks."""

    def __init__(self, replica: Replica, ranks: Sequence[int]) -> None:
        self._replica = replica
        self._ranks = ranks
        self._memory = _Memory(
            replica.tick,
            replica.alarm.variable,
            replica.new_variable([len(ranks) + 1], tf.int64),
            replica.new_variable([len(ranks), counting.SHAPE + max(1, *ranks)], tf.int64),
            replica.new_variable([counting.MASKS_PER_GROUP, MASK_CELLS], tf.float32),
        )

    def examine(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """The screens; then the kinds; then the magnitudes of those whose screen tripped."""
        screens = tf.stack([self._screen(tensor) for tensor in values])
        trips, nothing = ~tf.math.is_finite(tf.reduce_sum(screens)), np.zeros(2 * len(values), np.float32)
        findings = seldom(trips, _resolve, tuple(values), screens, self._memory, otherwise=nothing)
        return tf.concat([screens, findings], 0)

    def fetch(self, lane: int = 0) -> tuple[np.ndarray, np.ndarray]:
        parts = self._replica.parts
        return parts(self._memory.details)[lane].numpy(), parts(self._memory.masks)[lane].numpy()

    def measurement(self, fetched: tuple[np.ndarray, np.ndarray], index: int, magnitude: float) -> Measurement:
        details, masks = fetched
        return counting.read_measurement(details[index], self._ranks[index], list(masks), magnitude)

    def _screen(self, values: tf.Tensor) -> tf.Tensor:
        large = (values.shape.num_elements() or math.inf) >= _WORTH_FUSING and values.dtype == tf.float32
        if large and internals.tracing_for_xla():
            values = internals.behind_barrier(values)
        return tf.cast(screen(values), tf.float32)


def _resolve(values: Sequence[tf.Tensor], screens: tf.Tensor, memory: _Memory) -> tf.Tensor:
    tick, stored = memory.tick.read_value(), memory.known.read_value()
    known = tf.where(stored[0] >= tick - 1, stored[1:], 0)
    has_nan = tf.math.is_nan(screens)
    # A NaN screen is proof, so a run that stays NaN needs no second look.
    due = ~tf.math.is_finite(screens) & ~(has_nan & (known == NAN))

    def look() -> list[tf.Tensor]:
        rough, kinds, magnitudes, details, masks = counting.inspect(values, due, has_nan, known)
        counted = tf.reduce_any(kinds >= counting.COUNTED)
        for variable, value in ((memory.details, details), (memory.masks, masks), (memory.alarm, tick)):
            variable.assign(tf.where(counted, value, variable), read_value=False)
        return [rough, kinds, magnitudes]

    def go_by_screens() -> list[tf.Tensor]:
        kinds = tf.cast(has_nan, tf.int64) * NAN
        return [kinds, kinds, tf.fill([len(values)], np.nan)]

    rough, kinds, magnitudes = tf.cond(tf.reduce_any(due), look, go_by_screens)
    memory.known.assign(tf.concat([[tick], rough], 0), read_value=False)
    return tf.reshape(tf.concat([tf.cast(kinds, tf.float32), magnitudes], 0), [2 * len(values)])
