"""Gives each watched tensor its place in the step's order, and hands it to the scope of the graph that it is in."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.names import NamedVariable, dtype_name, is_float
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import is_float_data
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.screen.graphs import GraphScope
from tb_nanplugin._adapters.tensorflow.screen.groups import Item
from tb_nanplugin._adapters.tensorflow.screen.reduction import stored_values
from tb_nanplugin._records.model import PHASE_OF_ROLE, Phase, Role, Tensor


class Scopes:
    """These are the open scopes of one replica in one step: a function's, a branch's or a loop's inside the step's."""

    def __init__(self, watched: Watched, replica: Replica) -> None:
        self.replica = replica
        self.order = 0
        self.occurrences: Counter[tuple[str, Role]] = Counter()
        self._watched = watched
        self._open: list[GraphScope] = []

    @property
    def innermost(self) -> GraphScope:
        return self._open[-1]

    def count_on_from(self, other: Scopes) -> None:
        self.order, self.occurrences = max(self.order, other.order), self.occurrences | other.occurrences

    def is_in_first(self) -> bool:
        return internals.current_graph() is self._open[0].graph

    def is_in_innermost(self) -> bool:
        return internals.current_graph() is self.innermost.graph

    def can_record(self) -> bool:
        """Not in the graphs that Keras builds to infer shapes, nor in a `tf.data` function."""
        graph = internals.current_graph()
        while graph is not self.innermost.graph and internals.is_control_flow(graph):
            graph = graph.outer_graph  # type: ignore[union-attr]
        return graph is self.innermost.graph

    @contextlib.contextmanager
    def opened(self, outermost: bool = False) -> Iterator[None]:
        self._open.append(scope := GraphScope(self._watched.board, self.replica, outermost))
        try:
            yield
        except Exception:
            if scope.graph is None:  # What eager code has computed may be why it raises.
                self._close(scope)
            raise
        else:
            self._close(scope)
        finally:
            self._open.pop()
        if self._open and scope.marks.trains:  # A step that may update is one of training, even when it does not.
            self.innermost.marks.trains = 1

    def here(self) -> contextlib.AbstractContextManager[None]:
        """A branch or a loop's body is a graph of its own, whose tensors cannot leave it."""
        return contextlib.nullcontext() if self.is_in_innermost() else self.opened()

    def add(
        self, name: str, role: Role, nest: Any, phase: Phase | None = None, again: bool = False, **details: Any
    ) -> None:
        """A tensor that is watched in this role already is passed over, unless it is wanted `again`."""
        scope, phase, label = self.innermost, phase or PHASE_OF_ROLE[role], self.replica.label
        for values in map(stored_values, filter(is_float_data, tf.nest.flatten(nest))):
            if values.shape.num_elements() == 0 or (scope.holds(values, role) and not again):
                continue
            occurrence = self.occurrences[name, role]
            tensor = Tensor(name, role, phase, label, dtype_name(values), self.order, occurrence, **details)
            scope.add(Item(tensor, values))
            self.occurrences[name, role] += 1
            self.order += 1

    def add_variables(self, variables: Sequence[NamedVariable]) -> None:
        self._watched.variables.mark_seen(variables)
        for named in variables:
            if is_float(named.variable):
                value = self.replica.own_copy(named.variable).value()
                self.add(named.name, named.role, value, layer_type=named.layer_type)

    def _close(self, scope: GraphScope) -> None:
        with self._watched.our_ops():
            scope.close()
            self._watched.note_graph(scope.graph)
