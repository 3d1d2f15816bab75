"""Runs a failing step again, and gives its contents to a capsule."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Variable
from tb_nanplugin._adapters.keras.names import saved_variables
from tb_nanplugin._adapters.tensorflow.names import named_leaves
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.replay.bisection import Bisection
from tb_nanplugin._adapters.tensorflow.replay.sandbox import StepCall
from tb_nanplugin._adapters.tensorflow.replay.tracer import OpTracer
from tb_nanplugin._records.model import Spell
from tb_nanplugin._watch.protocol import Array, CannotReplayError, Inquiry, Rerun, SavedVariable, StepContents
from tb_nanplugin._watch.replay.lineage import Site

_MOST_MADE_DENSE = 1 << 20


class _Scene(NamedTuple):
    """One replica's step, as far as it can be had again."""

    replica: Replica
    call: StepCall
    before: Mapping[int, tf.Tensor]
    is_intact: bool
    """The weights are those that the step found."""


class StepReplayer:
    """The replayer of one step implements `Replayer`. It is valid until the next step runs."""

    def __init__(self, watched: Watched, call: StepCall, tick: int) -> None:
        self._watched, self._variables = watched, watched.variables
        self._call = call
        self._tick = tick

    def rerun(self, inquiry: Inquiry) -> Rerun:
        if inquiry.is_in_update:
            return Rerun()
        spell = inquiry.spell
        # A metric's fault shows only after the update. The newer weights serve, if they lead to the same.
        scene = self._scene(spell, needs_weights=spell.tensor.role != "metric")

        def tracer_on(device: str) -> OpTracer:
            return OpTracer(self._variables, scene.replica, scene.before, device, inquiry)

        birth = (tracer := tracer_on(scene.replica.device)).run(scene.call)
        is_on_cpu = tf.DeviceSpec.from_string(scene.replica.device).device_type == "CPU"
        doubt = None
        if not scene.is_intact:
            doubt = "the weights had been updated"
        elif not (tracer.repeatable and self._watched.repeatable):
            doubt = "it draws on random or other state that cannot be put back"
        elif is_on_cpu and not self._watched.traces:
            doubt = "it may depend on Python state"
        elif self._variables.strategy and spell.tensor.role in ("state", "metric"):
            doubt = "the replicas' values were combined, and a replay joins no collective"
        return Rerun(
            birth,
            doubt,
            compiled=bool(self._watched.traces),
            is_finite_on_cpu=None if is_on_cpu else lambda: tracer_on("CPU:0").run(scene.call) is None,
            locate_compiled=functools.partial(self._bisect, scene) if spell.tensor.phase == "backward" else None,
        )

    def contents(self, spell: Spell) -> StepContents:
        variables, (replica, call, before, _) = self._variables, self._scene(spell, needs_weights=True)
        is_updated = spell.split == "train" and spell.update == "applied"
        listed: set[int] = set()

        def value_of(variable: Variable) -> Array | None:
            listed.add(id(copy := replica.own_copy(variable)))
            return before.get(id(copy), None if is_updated and not variables.named(variable) else copy)

        saved = saved_variables(variables.models, list(self._watched.optimizers.values()), value_of)
        for named in variables.named_variables:
            if id(replica.own_copy(named.variable)) not in listed:  # It belongs to no model.
                role = "carried" if variables.models or named.role != "weight" else named.role
                saved.append(SavedVariable(named.name, role, value_of(named.variable)))
        return StepContents(dict(_as_arrays(call.inputs())), saved)

    def _scene(self, spell: Spell, needs_weights: bool) -> _Scene:
        variables = self._variables
        if variables.is_traced_once:
            raise CannotReplayError(variables.replay_refusal)
        replica = next(replica for replica in variables.replicas if replica.label == spell.tensor.device)
        before = values_before(self._watched, replica, self._tick)
        weights = [replica.own_copy(weight.variable) for weight in variables.with_role("weight")]
        # A step that raises has come as far as its update only if the alarm has saved the weights, or nothing was bad.
        was_updated = weights and spell.split == "train" and spell.update == "applied" and not spell.raised
        is_intact = not was_updated or any(id(weight) in before for weight in weights)
        if needs_weights and not is_intact:
            raise CannotReplayError(variables.replay_refusal or "the weights had been updated")
        return _Scene(replica, self._call.on(replica), before, is_intact)

    def _bisect(self, scene: _Scene) -> Site | None:
        bisection = Bisection(self._variables.inventory, scene.replica, scene.before)
        layer = bisection.run(scene.call, self._watched.compiled)
        return Site(layer, "backward") if layer else None


def values_before(watched: Watched, replica: Replica, tick: int) -> dict[int, tf.Tensor]:
    """Those that were kept of the latest step, by the `id` of their variable."""
    return watched.undo.values_before() if watched.undo else watched.variables.snapshots[replica].saved_at(tick)


def _as_arrays(inputs: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """A sparse or ragged input is saved as the tensors that it is made of, unless it is small even when dense."""
    for name, value in named_leaves("", inputs):
        if isinstance(value, tf.SparseTensor):
            if math.prod(value.dense_shape.numpy().tolist()) <= _MOST_MADE_DENSE:
                yield name, tf.sparse.to_dense(tf.sparse.reorder(value))
            else:
                yield from ((f"{name}/{part}", getattr(value, part)) for part in ("indices", "values", "dense_shape"))
        elif isinstance(value, tf.RaggedTensor):
            if math.prod(value.bounding_shape().numpy().tolist()) <= _MOST_MADE_DENSE:
                yield name, value.to_tensor()
            else:
                yield f"{name}/flat_values", value.flat_values
                yield from ((f"{name}/row_splits/{axis}", each) for axis, each in enumerate(value.nested_row_splits))
        else:
            yield name, value
