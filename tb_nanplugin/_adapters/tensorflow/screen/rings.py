"""Carries a step's readings from the device to the host: one small variable per function and replica."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.screen.counting import COUNTED
from tb_nanplugin._adapters.tensorflow.screen.feeds import trace_feeds
from tb_nanplugin._adapters.tensorflow.screen.groups import Item, ScreenGroup
from tb_nanplugin._records.model import Measurement

_STAMPS = 1 << 23  # float32 holds whole numbers exactly up to twice this.


@dataclass
class Marks:
    """What a row says besides its tensors."""

    trains: Any = 0
    scaler_skipped: Any = 0
    batch_size: Any = 0


_HEAD = 1 + len(fields(Marks))


class Lane:
    """A lane is what one device writes of a ring."""

    def __init__(self, ring: Ring, index: int, label: str, variable: tf.Variable) -> None:
        self.ring, self.index, self.label = ring, index, label
        self.tensors = [replace(tensor, device=label) for tensor in ring.tensors]
        self._variable = variable

    def fetch(self) -> np.ndarray:
        # `numpy()` on the variable itself costs three times as much, which a tiny model notices.
        return tf.raw_ops.ReadVariableOp(resource=self._variable.handle, dtype=tf.float32).numpy()

    def reading(self, fetched: np.ndarray, tick: int) -> RingRow | None:
        row = fetched[tick % len(fetched)]
        return RingRow(self, row) if row[0] == tick % _STAMPS else None


class RingRow:
    """One step's row of a ring, on one device."""

    def __init__(self, lane: Lane, row: np.ndarray) -> None:
        self.lane, ring = lane, lane.ring
        self.marks = Marks(*row[1:_HEAD].tolist())
        self.kinds: np.ndarray | None = None
        self._fetched: dict[ScreenGroup, tuple[np.ndarray, np.ndarray]] = {}
        screens, half_sizes = row[ring.screen_columns].astype(np.float64), ring.half_sizes
        if len(ring.unsized):
            half_sizes = half_sizes.copy()
            half_sizes[ring.unsized] = np.maximum(row[_HEAD : _HEAD + len(ring.unsized)], 1) / 2
        self.magnitudes = np.sqrt(screens / half_sizes)
        if not np.isfinite(screens.sum()):
            found = row[ring.screen_columns + ring.group_lengths].astype(np.uint8)
            self._counted = found >= COUNTED
            self.kinds = found % COUNTED if found.any() else None
            tripped = ~np.isfinite(screens)
            self.magnitudes[tripped] = row[ring.screen_columns + 2 * ring.group_lengths][tripped]

    def measure(self, position: int) -> Measurement | None:
        """Valid until the next step runs."""
        if self.kinds is None or not self._counted[position]:
            return None
        group, index = self.lane.ring.members[position]
        if group not in self._fetched:
            self._fetched[group] = group.fetch(self.lane.index)
        return group.measurement(self._fetched[group], index, self.magnitudes[position])


class Ring:
    """A ring of rows, one per step. Each begins with its step's tick, since a function may not run in every step."""

    def __init__(self, replica: Replica, groups: Sequence[tuple[ScreenGroup, Sequence[Item]]], rows: int) -> None:
        items = [item for _, members in groups for item in members]
        self.tensors = [item.tensor for item in items]
        self.members = [(group, index) for group, members in groups for index in range(len(members))]
        sizes = [known_size(item) for item in items]
        self.half_sizes = np.array([(size or 1) / 2 for size in sizes])
        self.unsized = np.array([position for position, size in enumerate(sizes) if size is None], np.intp)
        self.group_lengths = np.array([len(members) for _, members in groups for _ in members], np.intp)
        within_group = np.array([index for _, index in self.members], np.intp)
        group_starts = np.arange(len(items)) - within_group
        self.screen_columns = _HEAD + len(self.unsized) + 3 * group_starts + within_group
        self._replica = replica
        self._rows = rows
        self._symbolic = [item.values if tf.is_symbolic_tensor(item.values) else None for item in items]
        self._variable = replica.new_variable([rows, _HEAD + len(self.unsized) + 3 * len(items)], tf.float32, -1)
        parts = zip(replica.labels, replica.parts(self._variable), strict=True)
        self.lanes = [Lane(self, index, label, part) for index, (label, part) in enumerate(parts)]

    def write(self, marks: Marks, sizes: Sequence[Any], examined: Sequence[tf.Tensor], repeats: bool) -> None:
        """`sizes` are those of the items with no known size. A function that `repeats` keeps its first bad call."""
        tick = self._replica.tick.read_value()
        head = tf.stack([tf.cast(value, tf.float32) for value in (tick % _STAMPS, *vars(marks).values(), *sizes)])
        row = tf.concat([head, *examined], 0)
        if repeats and self.tensors:
            earlier = tf.gather(self._variable.value(), tick % self._rows)
            tripped = ~tf.reduce_all(tf.math.is_finite(tf.gather(earlier, self.screen_columns)))
            row = tf.where((earlier[0] == row[0]) & tripped, earlier, row)
        if self._rows == 1:
            self._variable.assign(tf.reshape(row, self._variable.shape), read_value=False)
        else:
            # The op itself, since a TPU's variable has no such method.
            indices = [[tick % self._rows]]
            tf.raw_ops.ResourceScatterNdUpdate(ref=self._variable.handle, indices=indices, updates=row[None])

    def feeds(self) -> Mapping[int, Collection[int]]:
        return trace_feeds(self.tensors, self._symbolic)


def known_size(item: Item) -> int | None:
    """None in eager code too, where batches of every size share one ring."""
    varies = not tf.is_symbolic_tensor(item.values) and item.tensor.role in ("input", "target", "output", "gradient")
    return None if varies else item.values.shape.num_elements()
