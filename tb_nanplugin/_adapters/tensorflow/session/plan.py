"""What one kind of `Session.run` computes, and the ops that are added to the graph to watch it."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.replicas import device_label
from tb_nanplugin._adapters.tensorflow.replay.draws import MOST_KEPT
from tb_nanplugin._adapters.tensorflow.screen.reduction import screen, widen
from tb_nanplugin._records.model import LEARNING_RATE, PHASE_OF_ROLE, Role, Tensor
from tb_nanplugin._records.step import Layout
from tb_nanplugin._watch.protocol import role_of_argument

_WRITES = re.compile(r"Assign(Add|Sub)?(VariableOp)?|(Resource)?(Scatter(?!Nd$)|(Sparse)?Apply)\w*")
_DRAWS = re.compile(r"Random\w+|\w*TruncatedNormal|Multinomial")
_READS = ("VarHandleOp", "VariableV2", "ReadVariableOp")
_GUESSED_LENGTH = 64


class Plan:
    """The plan for one set of fetches and feeds."""

    def __init__(self, graph: tf.Graph, fetches: Sequence[tf.Tensor | tf.Operation], fed: Sequence[tf.Tensor]) -> None:
        self.graph, self.fed = graph, fed
        self.fetched_ops = [getattr(fetch, "op", fetch) for fetch in fetches]
        self.ops = _needed_by(graph, self.fetched_ops, fed)
        self.backward = {op for op in self.ops if internals.differentiated_op(op) or op.name.startswith("gradients")}
        known = [*graph.get_collection("variables"), *graph.get_collection("local_variables")]
        writers = [op for op in self.ops if _WRITES.fullmatch(op.type)]
        self.writers = {variable.op: op for op in writers for variable in known if variable.op in _sources(op)}
        """By a variable's own op, the last one that writes it."""
        self.written = [variable for variable in known if variable.op in self.writers]
        needed = set(self.ops)
        self.read = [variable for variable in known if variable.op in needed and is_float(variable)]
        self.trains = bool(self.backward and self.written)
        floats = [fetch for fetch in fetches if is_float(fetch) and fetch.op in self.ops]
        has_batch = any(tensor.op.type.startswith("Placeholder") and tensor.dtype != tf.string for tensor in fed)
        self.is_step = self.trains or bool(has_batch and floats)
        """Unlike a run that initializes, saves or looks at variables."""
        has_labels = any(role_of_argument(tensor.op.name) == "target" for tensor in fed)
        scalars = [each for each in floats if each.shape.rank == 0 and (has_labels or "loss" in each.name)]
        self.losses = self._differentiated() or scalars
        self.results = [] if self.losses or self.trains else floats
        self.ops = _needed_by(graph, [*self.fetched_ops, *(loss.op for loss in self.losses)], fed)
        after = [op for op in self.ops if op not in self.backward]
        self.gradients = _distinct(each for op in after for each in op.inputs if each.op in self.backward)
        arguments = (pair for op in writers for pair in zip(op.op_def.input_arg, op.inputs, strict=False))
        self.rates = _distinct(each for argument, each in arguments if argument.name in ("lr", "alpha"))
        self.draws = [op.outputs[0] for op in self.ops if _DRAWS.fullmatch(op.type) and graph.is_fetchable(op)]
        self.keeps_draws = sum(map(_guessed_size, self.draws)) <= MOST_KEPT

    def add_screens(self) -> None:
        """Sets `layout`, `watched` and `screens`: for each tensor its screen, its sum and its size."""
        with internals.adding_to(self.graph):
            with tf.control_dependencies(self.fetched_ops):
                variables = [(v.op.name, self.role_of(v), v.read_value()) for v in self.written if is_float(v)]
            watched: list[tuple[str, Role, tf.Tensor]] = [
                *((each.op.name, role_of_argument(each.op.name), each) for each in self.fed if is_float(each)),
                *((each.op.name, "output", each) for each in self.results),
                *(("loss", "loss", each) for each in self.losses),
                *((self._weight_of(each), "gradient", each) for each in self.gradients),
                *((LEARNING_RATE, "learning_rate", each) for each in self.rates),
                *sorted(variables, key=lambda each: each[1] != "weight"),
            ]
            self.watched = [values for *_, values in watched]
            readings = [(screen(each), tf.reduce_sum(widen(each)), tf.size(each)) for each in self.watched]
            self.screens = tf.stack([[tf.cast(value, tf.float64) for value in row] for row in readings])
        self.layout = Layout([describe(name, role, values, at) for at, (name, role, values) in enumerate(watched)])

    def role_of(self, variable: tf.Variable) -> Role:
        is_slot = "Apply" in getattr(self.writers.get(variable.op), "type", "")
        return "weight" if variable.trainable else "slot" if is_slot else "state"

    def _differentiated(self) -> list[tf.Tensor]:
        """The loss, which the updates need not compute. It is the last op with a derivative, or a sum of such."""
        order = {op: index for index, op in enumerate(self.graph.get_operations())}
        forward = [op for op in map(internals.differentiated_op, self.backward) if op and op not in self.backward]
        found, end = [], min((order[op] for op in self.backward), default=0)
        last = max(forward, key=order.__getitem__, default=None)
        while last and self._comes_free(last):
            found = [last.outputs[0]]
            sums = (op for op in found[0].consumers() if op.type in ("AddV2", "AddN", "Identity") and order[op] < end)
            last = next(sums, None)
        return found

    def _comes_free(self, op: tf.Operation) -> bool:
        """Whether fetching it needs no more feeds, and has no effect."""
        more = set(_needed_by(self.graph, [op], self.fed)).difference(self.ops)
        is_plain = (each.type in _READS or not (each.op_def.is_stateful or each.type == "Placeholder") for each in more)
        return self.graph.is_fetchable(op) and all(is_plain)

    def _weight_of(self, gradient: tf.Tensor) -> str:
        names = (
            own.name
            for own, writer in self.writers.items()
            if writer in gradient.consumers() and own is _sources(writer)[0]
        )
        return next(names, gradient.op.name)


def is_float(element: Any) -> bool:
    return hasattr(element, "dtype") and element.dtype.base_dtype.is_floating


def describe(name: str, role: Role, values: tf.Tensor, order: int) -> Tensor:
    return Tensor(name, role, PHASE_OF_ROLE[role], device_label(values.device), values.dtype.base_dtype.name, order)


def _distinct(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    """Of those that can be read."""
    return list({each.name: each for each in tensors if is_float(each) and each.graph.is_fetchable(each)}.values())


def _sources(op: tf.Operation) -> list[tf.Operation]:
    """The variables that it is handed to write, also from inside a `cond`."""
    sources = []
    for each in (each for each in op.inputs if each.dtype == tf.resource or each.dtype != each.dtype.base_dtype):
        while each.op.inputs and each.op.type in ("Switch", "RefSwitch", "Identity"):
            each = each.op.inputs[0]
        sources.append(each.op)
    return sources


def _needed_by(graph: tf.Graph, last: Iterable[tf.Operation], fed: Collection[tf.Tensor]) -> list[tf.Operation]:
    """In the order in which they were built."""
    given = {tensor.op for tensor in fed}
    needed, frontier = set(), list(last)
    while frontier:
        if (op := frontier.pop()) not in needed and op not in given:
            needed.add(op)
            frontier += [*(each.op for each in op.inputs), *op.control_inputs]
    return [op for op in graph.get_operations() if op in needed]


def _guessed_size(tensor: tf.Tensor) -> float:
    return math.inf if tensor.shape.rank is None else math.prod(length or _GUESSED_LENGTH for length in tensor.shape)
