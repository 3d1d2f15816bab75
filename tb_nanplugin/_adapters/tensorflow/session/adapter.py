"""The adapter for a `tf.compat.v1.Session`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.session.plan import Plan, describe
from tb_nanplugin._adapters.tensorflow.session.replayer import GraphReplayer, VariableCopies
from tb_nanplugin._records.kinds import INFINITE, NAN, NEGINF, POSINF
from tb_nanplugin._records.measure import as_numeric, measure
from tb_nanplugin._records.model import VARIABLE_ROLES, BatchPart, Measurement, Split
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._watch.patching import patched
from tb_nanplugin._watch.protocol import CannotReplayError, Core, StepFunction, TrainingSetting


class SessionAdapter:
    """The adapter makes a step of each `run` that trains, and a call of each that is fed and fetches numbers."""

    def __init__(self, core: Core, session: tf.compat.v1.Session) -> None:
        self._core, self._graph, self._run = core, session.graph, session.run
        self._plans: dict[tuple[tuple[str, ...], ...], tuple[Plan, VariableCopies | str] | None] = {}
        self._seen: set[tf.Operation] = set()
        self._patch = contextlib.ExitStack()
        self._patch.enter_context(patched(session, "run", self._watched_run))

    def wrap(self, step: StepFunction, state: None) -> StepFunction:
        return step

    def close(self, error: BaseException | None) -> None:
        self._patch.close()

    def _watched_run(self, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
        core, prepared, feeds = self._core, None, {}
        with core.reading("a run of the session is not watched"):
            feeds = _by_name(self._graph, feed_dict or {})
            prepared = self._prepare(fetches, feeds)
        if prepared is None:
            return self._run(fetches, feed_dict, *args, **kwargs)
        plan, before = prepared
        draws = plan.draws if plan.keeps_draws and not isinstance(before, str) else []
        ours = [plan.screens, plan.losses + plan.rates + plan.results, draws]
        try:
            result, (screens, small, drawn) = self._run([fetches, ours], feed_dict, *args, **kwargs)
        except tf.errors.InvalidArgumentError:
            with core.reading("a run that raised an exception was not read"):
                raise CannotReplayError("its graph gave no readings") from None
            raise
        values = feeds | {each.name: value for each, value in zip([*ours[1], *draws], [*small, *drawn], strict=True)}
        split: Split = "train" if plan.trains else "validation"
        batch, number, step = None if plan.trains else core.steps.count_call(), core.steps.take(split), None
        with core.reading("a step could not be read", number):
            step = self._read(plan, number, screens, values)
            step.split, step.batch = split, batch
            if not isinstance(before, str) and plan.trains:
                self._drop_if_forbidden(step, plan, before)
        feeds |= {each.name: values[each.name] for each in draws}
        if step and core.observe(step, GraphReplayer(self._run, plan, feeds, before)):
            core.leave_loop()
        return result

    def _prepare(self, fetches: Any, feeds: Mapping[str, Any]) -> tuple[Plan, VariableCopies | str] | None:
        """Keeps the variables that the run will write. None if it is no step."""
        graph, core = self._graph, self._core
        elements = [graph.as_graph_element(each) for each in _leaves(fetches)]
        if (key := (tuple(each.name for each in elements), tuple(feeds))) not in self._plans:
            self._plans[key] = None
            if (plan := Plan(graph, elements, list(map(graph.get_tensor_by_name, feeds)))).is_step:
                plan.add_screens()
                size = sum(math.prod(variable.shape) * variable.dtype.size for variable in plan.written)
                refusal = None if core.guard.is_on else core.replays.refusal(size)
                self._plans[key] = plan, refusal or VariableCopies(graph, plan.written)
                core.describe(TrainingSetting(framework="tensorflow"))
                if unseen := [variable for variable in plan.read if variable.op not in self._seen]:
                    self._seen.update(variable.op for variable in unseen)
                    core.observe_initial(self._read_variables(plan, unseen))
        if (prepared := self._plans[key]) and prepared[0].written and not isinstance(prepared[1], str):
            self._run(prepared[1].save)
        return prepared

    def _read(self, plan: Plan, number: int, screens: np.ndarray, values: Mapping[str, Any]) -> Step:
        tensors, (halves, sums, sizes) = plan.layout.tensors, screens.T
        looks: dict[int, Measurement] = {}
        kinds = np.zeros(len(tensors), np.uint8)
        for at in np.flatnonzero(~np.isfinite(halves)).tolist():
            if tensors[at].role == "gradient":  # Its values are gone.
                by_sum = INFINITE if np.isnan(sums[at]) else {np.inf: POSINF, -np.inf: NEGINF}.get(sums[at], 0)
                kinds[at] = NAN if np.isnan(halves[at]) else by_sum
                continue
            own = next((each for each in plan.written if each.op.name == tensors[at].name), None)
            looks[at] = _look(values[plan.watched[at].name] if own is None else self._run(own))
            kinds[at] = looks[at].counts.kinds
        magnitudes = np.where(np.isfinite(halves), np.sqrt(2 * halves / np.maximum(sizes, 1)), np.nan)
        step = Step(number, plan.layout, magnitudes, kinds if kinds.any() else None, looks.get)
        step.results = [at for at, tensor in enumerate(tensors) if tensor.role == "output"]
        step.batch_size = rows = next((len(values[each.name]) for each in plan.fed if each.shape.rank), None)
        step.part = lambda _: BatchPart(rows, 0, rows)
        return step

    def _read_variables(self, plan: Plan, variables: Sequence[tf.Variable]) -> Step:
        looks = list(map(_look, self._run(variables)))
        layout = Layout([describe(each.op.name, plan.role_of(each), each, at) for at, each in enumerate(variables)])
        kinds = np.array([look.counts.kinds for look in looks], np.uint8)
        magnitudes = np.array([look.magnitude for look in looks], np.float64)
        return Step(self._core.steps.current, layout, magnitudes, kinds if kinds.any() else None, looks.__getitem__)

    def _drop_if_forbidden(self, step: Step, plan: Plan, before: VariableCopies) -> None:
        guard, tensors = self._core.guard, step.layout.tensors
        bad = step.bad_positions().items() if guard.is_on else ()
        if step.kinds is None or not any(
            kinds & guard.forbidden(tensors[at].name, tensors[at].role) for at, kinds in bad
        ):
            return
        self._run(before.load)
        after = self._read_variables(plan, plan.read)
        left = {after.layout.tensors[at].name: kinds for at, kinds in after.bad_positions().items()}
        pairs = zip(tensors, step.kinds, strict=True)
        step.left_kinds = np.array([left.get(t.name, 0) if t.role in VARIABLE_ROLES else k for t, k in pairs], np.uint8)
        step.update = "dropped"


def _by_name(graph: tf.Graph, feed_dict: Mapping[Any, Any]) -> dict[str, Any]:
    feeds: dict[str, Any] = {}
    for key, value in feed_dict.items():
        if isinstance(key, tf.SparseTensor):
            key, value = (key.indices, key.values, key.dense_shape), tuple(value)
        if isinstance(key, tuple):
            feeds |= _by_name(graph, dict(zip(key, value, strict=True)))
        else:
            feeds[graph.as_graph_element(key).name] = value
    return feeds


def _leaves(fetches: Any) -> list[Any]:
    """A variable is a composite too, whose part is only its handle."""
    nested = (
        [each] if isinstance(each, tf.Variable) else tf.nest.flatten(each, True) for each in tf.nest.flatten(fetches)
    )
    return [leaf for leaves in nested for leaf in leaves if leaf is not None]


def _look(value: Any) -> Measurement:
    return measure(as_numeric(value, "a tensor")[0])
