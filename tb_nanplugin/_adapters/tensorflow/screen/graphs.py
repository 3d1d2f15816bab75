"""Collects the watched tensors of one graph, or of eager code, into groups and a ring."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.screen.board import Board
from tb_nanplugin._adapters.tensorflow.screen.groups import MAX_ELEMENTS, MAX_TENSORS, Item, ScreenGroup
from tb_nanplugin._adapters.tensorflow.screen.rings import Marks, known_size


class GraphScope:
    """A scope screens the watched tensors of one graph, and writes their row when it closes."""

    def __init__(self, board: Board, replica: Replica, outermost: bool) -> None:
        self.graph = internals.current_graph()
        self.marks = Marks()
        self.gradient_screens: list[tf.Tensor] = []
        self._board = board
        self._replica = replica
        self._outermost = outermost
        self._pending: list[Item] = []
        self._pending_elements = 0
        self._groups: list[tuple[ScreenGroup, Sequence[Item]]] = []
        self._examined: list[tf.Tensor] = []
        self._sizes: list[Any] = []
        self._held: dict[tuple[int, str], tf.Tensor] = {}

    def holds(self, values: tf.Tensor, role: str) -> bool:
        return (id(values), role) in self._held

    def add(self, item: Item) -> None:
        if self._pending_elements + item.elements > MAX_ELEMENTS or len(self._pending) == MAX_TENSORS:
            self.flush()
        self._pending.append(item)
        self._pending_elements += item.elements
        self._held[id(item.values), item.tensor.role] = item.values

    def flush(self, above_elements: int = 0) -> None:
        """Screens what is pending, which lets its memory go."""
        if not self._pending or self._pending_elements < above_elements:
            return
        items, self._pending, self._pending_elements = self._pending, [], 0
        group = self._board.group_for(self._replica, items)
        examined = group.examine([item.values for item in items])
        self._groups.append((group, items))
        self._examined.append(examined)
        self._sizes += [_size(item.values) for item in items if known_size(item) is None]
        if any(item.tensor.role == "gradient" for item in items):
            self.gradient_screens.append(examined[: len(items)])

    @contextlib.contextmanager
    def screened_first(self, above_elements: int, our_ops: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        """The ops of the block wait for the screen of what is pending, so that they may reuse its memory."""
        items = self._pending
        with our_ops():
            self.flush(above_elements)
        if self._pending is items or self.graph is None or internals.tracing_for_xla():
            yield
            return
        last, examined = items[-1].values, self._examined[-1]
        earlier = set(last.consumers()) if tf.is_symbolic_tensor(last) else None
        yield
        for op in () if earlier is None else set(last.consumers()) - earlier:
            internals.run_after(op, examined.op)

    def close(self) -> None:
        self.flush()
        if self._groups or self._outermost or self.marks.trains or tf.is_tensor(self.marks.scaler_skipped):
            ring = self._board.ring_for(self._replica, self._groups, self._outermost)
            ring.write(self.marks, self._sizes, self._examined, repeats=not self._outermost)


def _size(values: tf.Tensor) -> Any:
    return tf.size(values) if tf.is_symbolic_tensor(values) else float(values.shape.num_elements())
