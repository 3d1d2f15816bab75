"""Keeps what a step drew from `tf.random`, whose streams cannot be put back, and hands it to the step's replay."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import named_leaves
from tb_nanplugin._adapters.tensorflow.observe.replicas import Flag, Replica

MOST_KEPT = 1 << 23
"""Elements, of one replica's step."""

_Place = tuple[int, int]
"""How many watched tensors came before a draw in its step, and how many draws."""


class Draw(NamedTuple):
    """The result of one random op."""

    op: str
    values: tf.Tensor
    """Flat. They may be padded, where a trace did not know their shape."""


class Draws:
    """The draws of one watched function's latest step."""

    def __init__(self) -> None:
        self.inputs: Callable[[], Mapping[str, Any]] = dict
        """Gives those of the running call, by which a trace guesses the lengths that it does not know."""
        self._traced: dict[tuple[Replica, _Place, str, tf.DType, int], tuple[tf.Variable, Flag]] = {}
        self._eager: list[tuple[Replica, _Place, Draw]] = []

    def begin(self) -> None:
        self._eager = []

    def keep(self, replica: Replica, place: _Place, op: str, values: tf.Tensor, room: int) -> int:
        """Returns how many elements that has taken, which is none unless they fit into `room`."""
        if values.shape.rank is None or not values.dtype.is_numeric or not 0 < (size := self._size(values)) <= room:
            return 0
        flat = tf.reshape(values, [-1])
        if tf.executing_eagerly():
            self._eager.append((replica, place, Draw(op, flat)))
            return size
        if (key := (replica, place, op, values.dtype, size)) not in self._traced:
            variable = internals.new_variable(lambda: tf.zeros([size], values.dtype), replica.device)
            self._traced[key] = variable, Flag(replica)
        variable, is_kept = self._traced[key]
        if not values.shape.is_fully_defined():  # XLA lets no variable change its shape.
            flat = tf.pad(flat[:size], [[0, size - tf.minimum(size, tf.size(flat))]])
        variable.assign(tf.reshape(flat, [size]), read_value=False)
        is_kept.set_if(True)
        return size

    def of_step(self, replica: Replica, tick: int) -> list[Draw]:
        placed = [(place, draw) for owner, place, draw in self._eager if owner is replica]
        for (owner, place, op, *_), (variable, is_kept) in self._traced.items():
            if owner is replica and is_kept.variable.numpy() == tick:
                placed.append((place, Draw(op, variable.read_value())))
        return [draw for _, draw in sorted(placed, key=lambda pair: pair[0])]

    def _size(self, values: tf.Tensor) -> int:
        shapes = [shape for _, leaf in named_leaves("", self.inputs()) if all(shape := list(leaf.shape))]
        return math.prod(
            max((shape[axis] for shape in shapes if axis < len(shape)), default=1) if length is None else length
            for axis, length in enumerate(values.shape)
        )


class Redraws:
    """These give each random op of a rerun what it drew the first time."""

    def __init__(self, draws: Iterable[Draw]) -> None:
        self._queues: dict[tuple[str, tf.DType], deque[tf.Tensor]] = defaultdict(deque)
        for op, values in draws:
            self._queues[op, values.dtype].append(values)

    def take(self, op: str, fresh: tf.Tensor, arguments: tuple[Any, ...]) -> tf.Tensor | None:
        """None if it was not kept. `fresh` is what the op has drawn this time."""
        queue, size = self._queues[op, fresh.dtype], math.prod(fresh.shape)
        if not queue or len(queue[0]) < size:
            return None
        kept = tf.reshape(queue.popleft()[:size], fresh.shape)
        if op == "random_uniform_int" and not tf.reduce_all((arguments[1] <= kept) & (kept < arguments[2])):
            return None  # The code has been changed since.
        return kept
