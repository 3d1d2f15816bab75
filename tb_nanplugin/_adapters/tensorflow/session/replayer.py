"""Runs a step of a TF1 graph again with every tensor fetched, and walks the graph with their values."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.replay.sites import PLUMBING, composite_in, kind_of
from tb_nanplugin._adapters.tensorflow.session.plan import Plan, is_float
from tb_nanplugin._records.measure import as_numeric
from tb_nanplugin._records.model import LEARNING_RATE, Replay, Spell
from tb_nanplugin._watch.protocol import (
    CannotReplayError,
    Inquiry,
    Rerun,
    SavedVariable,
    StepContents,
    UpdateEvidence,
    role_of_argument,
)
from tb_nanplugin._watch.replay.lineage import Lineage, Site, Value
from tb_nanplugin._watch.replay.source import Frame

_TAKES_A_BATCH = re.compile(r"IteratorGetNext\w*|QueueDequeue\w*")


class VariableCopies:
    """These are copies of some variables, on their devices."""

    def __init__(self, graph: tf.Graph, variables: Sequence[tf.Variable]) -> None:
        with internals.adding_to(graph):
            self.values = [internals.graph_variable_like(variable) for variable in variables]
            pairs = list(zip(self.values, variables, strict=True))
            self.save = tf.group([copy.assign(_snapshot(variable), read_value=False) for copy, variable in pairs])
            self.load = tf.group([variable.assign(copy, read_value=False) for copy, variable in pairs])


def _snapshot(variable: tf.Variable) -> tf.Tensor:
    """A variable of the old kind is written in place, whoever shares its memory."""
    return variable.value() if variable.dtype == variable.dtype.base_dtype else tf.raw_ops.DeepCopy(x=variable)


class GraphReplayer:
    """The replayer of one `Session.run` implements `Replayer`."""

    def __init__(
        self, run: Callable[..., Any], plan: Plan, feeds: Mapping[str, Any], before: VariableCopies | str
    ) -> None:
        """`feeds` are by the tensors' names, and hold the random draws too. `before` is text if it was not kept."""
        self._run, self._plan, self._feeds, self._before = run, plan, feeds, before
        self._values: dict[str, Value] = {}

    def rerun(self, inquiry: Inquiry) -> Rerun:
        plan, before = self._plan, self._kept()
        if any(_TAKES_A_BATCH.fullmatch(op.type) for op in plan.ops):
            raise CannotReplayError("the graph draws its own batch; feed it through placeholders instead")
        meanwhile = VariableCopies(plan.graph, plan.written)
        self._run(meanwhile.save)
        try:
            self._run(before.load)
            rerun = self._trace(inquiry, inquiry.lineage(PLUMBING))
        finally:
            self._run(meanwhile.load)
        is_repeatable = plan.keeps_draws and not any("PyFunc" in op.type for op in plan.ops)
        return replace(rerun, doubt=None if is_repeatable else "it draws on state that cannot be put back")

    def contents(self, spell: Spell) -> StepContents:
        plan = self._plan
        earlier = {variable.op: copy for variable, copy in zip(plan.written, self._kept().values, strict=True)}
        values = self._run([earlier.get(variable.op, variable) for variable in plan.read])
        saved = [SavedVariable(v.op.name, plan.role_of(v), value) for v, value in zip(plan.read, values, strict=True)]
        batch = {tensor.op.name: self._feeds[tensor.name] for tensor in plan.fed}
        return StepContents(batch, saved, framework="tensorflow", kwargs={"feed_dict": dict(self._feeds)})

    def _kept(self) -> VariableCopies:
        if isinstance(self._before, str):
            raise CannotReplayError(self._before)
        return self._before

    def _trace(self, inquiry: Inquiry, lineage: Lineage) -> Rerun:
        plan, updating = self._plan, set[tf.Operation]()
        for op in plan.ops:
            sources = [*(each.op for each in op.inputs), *op.control_inputs]
            if op not in plan.backward and any(each in plan.backward or each in updating for each in sources):
                updating.add(op)
        for tensor in filter(is_float, plan.fed):
            value = self._note(tensor.name, np.asarray(self._feeds[tensor.name], tensor.dtype.as_numpy_dtype))
            lineage.give(value, tensor.op.name, role_of_argument(tensor.op.name))
        held = {
            each.op: self._note(each.op.name, value)
            for each, value in zip(plan.read, self._run(plan.read), strict=True)
        }
        for variable in plan.read:
            lineage.give(held[variable.op], variable.op.name, plan.role_of(variable))

        # The update runs apart, since a fetched variable of the old kind shows what is written to it later.
        self._follow([op for op in plan.ops if op not in updating], lineage, held)
        for role, tensors in (("loss", plan.losses), ("gradient", plan.gradients), ("learning_rate", plan.rates)):
            if inquiry.traces(role) and (birth := lineage.blame(self._known(tensors))):  # type: ignore[arg-type]
                return Rerun(replace(birth, name=LEARNING_RATE, phase="update") if tensors is plan.rates else birth)
        if inquiry.traces("output"):
            return Rerun(lineage.blame_result(self._known(plan.results)))
        self._run(self._kept().load)
        self._follow([op for op in plan.ops if op in updating], lineage, held, plan.fetched_ops)
        variable = next((each for each in plan.written if each.op.name == inquiry.spell.tensor.name), None)
        return Rerun() if variable is None else self._blame_variable(variable, lineage, held[variable.op])

    def _blame_variable(self, variable: tf.Variable, lineage: Lineage, before: Value) -> Rerun:
        writer, after = self._plan.writers[variable.op], self._note("after", self._run(variable))
        lineage.follow(replace(self._site(writer), phase="update"), [before, *self._known(writer.inputs)], [after])
        birth: Replay | None = lineage.blame([after])
        if birth and birth.op:
            birth = replace(birth, name=None, phase=None)  # The variable's name says more than the op's scope.
        gradient = self._known([each for each in self._plan.gradients if writer in each.consumers()])
        return Rerun(birth, includes_update=True, update=UpdateEvidence(next(iter(gradient), None)))

    def _follow(
        self,
        ops: Sequence[tf.Operation],
        lineage: Lineage,
        held: Mapping[tf.Operation, Value],
        also: Sequence[Any] = (),
    ) -> None:
        graph = self._plan.graph
        tensors = [
            each for op in ops if graph.is_fetchable(op) and op not in held for each in filter(is_float, op.outputs)
        ]
        for tensor, array in zip(tensors, self._run([tensors, also], self._feeds)[0], strict=True):
            self._note(tensor.name, array)
        for op in ops:
            if results := self._known(op.outputs):
                operands = [*self._known(op.inputs), *(held[each.op] for each in op.inputs if each.op in held)]
                if op in self._plan.backward or any(value.bad for value in (*operands, *results)):
                    lineage.follow(self._site(op), operands, results)

    def _site(self, op: tf.Operation) -> Site:
        written = op
        while forward := internals.differentiated_op(written):
            written = forward
        frames = [Frame(frame.filename, frame.lineno, frame.name) for frame in reversed(list(written.traceback or ()))]
        scope = written.name.rpartition("/")[0]
        site = Site(scope, "forward") if scope or not self._plan.losses else Site("loss", "loss")
        site = replace(site, op=op.type, frames=frames, kind=kind_of(op.type), composite=composite_in(frames))
        if op not in self._plan.backward:
            return site
        forward_op = None if written is op else written.type
        return replace(site, phase="backward", forward_op=forward_op, forward_kind=kind_of(written.type))

    def _note(self, key: str, array: np.ndarray) -> Value:
        numbers, dtype = as_numeric(array, key)
        self._values[key] = Value(key, dtype, not np.isfinite(numbers).all(), lambda: numbers)
        return self._values[key]

    def _known(self, tensors: Sequence[tf.Tensor]) -> list[Value]:
        return [self._values[tensor.name] for tensor in tensors if tensor.name in self._values]
