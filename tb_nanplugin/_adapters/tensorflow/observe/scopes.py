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

_MAKE_NOTHING = frozenset((
    "Identity", "IdentityN", "StopGradient", "EnsureShape", "Reshape", "ExpandDims", "Squeeze", "Transpose", "ConcatV2",
    "Pack", "Unpack", "Split", "SplitV", "Slice", "StridedSlice", "GatherV2", "Tile", "BroadcastTo", "Pad", "MirrorPad",
    "ReverseV2", "Relu", "Relu6", "Elu", "Tanh", "Sigmoid", "Abs", "Neg", "Maximum", "Minimum", "MaxPool", "SelectV2",
    "Const", "Fill", "OneHot", "ReadVariableOp", "ResourceGather",
))  # fmt: skip
"""A result of these is bad only if an input is, or a constant or a variable."""
_LONGEST_DETOUR = 6


class Scopes:
    """These are the open scopes of one replica in one step: a function's, a branch's or a loop's inside the step's."""

    def __init__(self, watched: Watched, replica: Replica) -> None:
        self.replica = replica
        self.order = 0
        self.occurrences: Counter[tuple[str, Role]] = Counter()
        self._watched = watched
        self._open: list[GraphScope] = []
        self._read: dict[int, tuple[Any, Tensor]] = {}
        self._makers: dict[int, tuple[Any, str]] = {}
        """Like `_read`, by the `id` of a value, which is held so that the `id` stays its own."""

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
        for given in filter(is_float_data, tf.nest.flatten(nest)):
            values = stored_values(given)
            if values.shape.num_elements() == 0 or (scope.holds(values, role) and not again):
                continue
            own = self._makers.get(id(given), (None, name))[1] if role == "output" and not again else name
            tensor = Tensor(
                own, role, phase, label, dtype_name(values), self.order, self.occurrences[own, role], **details
            )
            scope.add(Item(tensor, values))
            self._read[id(given)] = (given, tensor)
            self.occurrences[own, role] += 1
            self.order += 1

    def name_maker(self, name: str, nest: Any) -> None:
        """If these come to be read as a layer's inputs or outputs, this is their name."""
        self._makers |= {id(value): (value, name) for value in tf.nest.flatten(nest) if is_float_data(value)}

    def add_unread(self, name: str, phase: Phase, nest: Any) -> None:
        """Those that could be bad although all that is read so far is finite."""
        unread = [value for value in tf.nest.flatten(nest) if is_float_data(value) and not self._is_vouched_for(value)]
        self.add(name, "output", unread, phase)

    def add_result(self, name: str, value: Any) -> tuple[str, int] | None:
        """Returns the name and occurrence of the output that it is, if it has any elements."""
        if id(value) not in self._read or self._read[id(value)][1].role != "output":
            self.add(name, "output", value)
        tensor = self._read.get(id(value), (None, None))[1]
        return (tensor.name, tensor.occurrence) if tensor and tensor.role == "output" else None

    def last_output(self) -> tuple[str, int] | None:
        """Its name and occurrence."""
        outputs = [tensor for _, tensor in self._read.values() if tensor.role == "output"]
        return (outputs[-1].name, outputs[-1].occurrence) if outputs else None

    def add_variables(self, variables: Sequence[NamedVariable]) -> None:
        self._watched.variables.mark_seen(variables)
        for named in variables:
            if is_float(named.variable):
                value = self.replica.own_copy(named.variable).value()
                self.add(named.name, named.role, value, layer_type=named.layer_type)

    def _is_vouched_for(self, value: Any, depth: int = _LONGEST_DETOUR) -> bool:
        if id(value) in self._read or not is_float_data(value):
            return True
        if not tf.is_symbolic_tensor(value):
            return isinstance(value, tf.Tensor) and not tf.executing_eagerly()  # A constant of the trace.
        op = value.op
        is_widening = op.type == "Cast" and (value.dtype.size > op.inputs[0].dtype.size or op.inputs[0].dtype.is_bool)
        is_harmless = depth > 0 and (is_widening or op.type in _MAKE_NOTHING)
        return is_harmless and all(self._is_vouched_for(operand, depth - 1) for operand in op.inputs)

    def _close(self, scope: GraphScope) -> None:
        with self._watched.our_ops():
            scope.close()
            self._watched.note_graph(scope.graph)
