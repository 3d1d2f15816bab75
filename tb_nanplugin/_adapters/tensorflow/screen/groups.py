"""Screens a few tensors at a time. A healthy step pays one reduction per tensor, and one branch per group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.screen import counting
from tb_nanplugin._adapters.tensorflow.screen.reduction import screen
from tb_nanplugin._records.kinds import NAN
from tb_nanplugin._records.masks import MASK_CELLS
from tb_nanplugin._records.model import Measurement, Tensor

# A group's tensors stay in memory until it is screened, and are copied end to end if the screen trips.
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


class ScreenGroup:
    """The device-side memory for one series of tensors: what they held last, and their latest counts and masks."""

    def __init__(self, replica: Replica, ranks: Sequence[int]) -> None:
        self._replica = replica
        self._ranks = ranks
        self._rank = max(1, *ranks)
        count = len(ranks)
        self._known = replica.new_variable([count + 1], tf.int64)  # The tick, then the kinds.
        self._details = replica.new_variable([count, counting.SHAPE + self._rank], tf.int64)
        self._masks = replica.new_variable([counting.MASKS_PER_GROUP, MASK_CELLS], tf.float32)

    def examine(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """The screens; then the kinds; then the magnitudes of those whose screen tripped."""
        screens = tf.stack([self._screen(tensor) for tensor in values])
        healthy = tf.math.is_finite(tf.reduce_sum(screens))
        nothing = np.zeros(2 * len(values), np.float32)
        findings = tf.cond(healthy, lambda: tf.constant(nothing), lambda: self._resolve(values, screens))
        return tf.concat([screens, tf.reshape(findings, nothing.shape)], 0)

    def fetch(self, lane: int = 0) -> tuple[np.ndarray, np.ndarray]:
        return self._replica.parts(self._details)[lane].numpy(), self._replica.parts(self._masks)[lane].numpy()

    def measurement(self, fetched: tuple[np.ndarray, np.ndarray], index: int, magnitude: float) -> Measurement:
        details, masks = fetched
        return counting.read_measurement(details[index], self._ranks[index], list(masks), magnitude)

    def _screen(self, values: tf.Tensor) -> tf.Tensor:
        large = (values.shape.num_elements() or math.inf) >= _WORTH_FUSING and values.dtype == tf.float32
        if large and internals.tracing_for_xla():
            values = internals.behind_barrier(values)
        return tf.cast(screen(values), tf.float32)

    def _resolve(self, values: Sequence[tf.Tensor], screens: tf.Tensor) -> tf.Tensor:
        tick, stored = self._replica.tick.read_value(), self._known.read_value()
        known = tf.where(stored[0] >= tick - 1, stored[1:], 0)
        has_nan = tf.math.is_nan(screens)
        # A NaN screen is proof, so a run that stays NaN needs no second look.
        due = ~tf.math.is_finite(screens) & ~(has_nan & (known == NAN))

        def look() -> list[tf.Tensor]:
            elements = tf.concat([counting.flatten(tensor) for tensor in values], 0)
            shapes = tf.stack([self._padded_shape(tensor) for tensor in values])
            inspect = counting.inspector(self._rank, internals.tracing_for_xla())
            rough, kinds, magnitudes, details, masks = inspect(elements, shapes, due, has_nan, known)
            counted = tf.reduce_any(kinds >= counting.COUNTED)
            self._details.assign(tf.where(counted, details, self._details))
            self._masks.assign(tf.where(counted, masks, self._masks))
            self._replica.alarm.set_if(counted)
            return [rough, kinds, magnitudes]

        def go_by_screens() -> list[tf.Tensor]:
            kinds = tf.cast(has_nan, tf.int64) * NAN
            return [kinds, kinds, tf.fill([len(values)], np.nan)]

        rough, kinds, magnitudes = tf.cond(tf.reduce_any(due), look, go_by_screens)
        self._known.assign(tf.concat([[tick], rough], 0))
        return tf.concat([tf.cast(kinds, tf.float32), magnitudes], 0)

    def _padded_shape(self, tensor: tf.Tensor) -> Any:
        rank = rank_of(tensor)
        if tensor.shape.is_fully_defined():
            return tf.constant([*tensor.shape, *[1] * (self._rank - rank)])
        shape = [tf.size(tensor)] if tensor.shape.rank is None else tf.shape(tensor)
        return tf.concat([shape, tf.ones([self._rank - rank], tf.int32)], 0)


def rank_of(tensor: tf.Tensor) -> int:
    """One of unknown rank is taken as flat."""
    return 1 if tensor.shape.rank is None else tensor.shape.rank
