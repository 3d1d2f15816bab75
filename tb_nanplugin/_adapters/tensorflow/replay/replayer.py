"""The replay of a failing step: whether it can be trusted, and what its outcome means."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import named_leaves
from tb_nanplugin._adapters.tensorflow.observe.observer import Watched
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.replay.bisection import Bisection
from tb_nanplugin._adapters.tensorflow.replay.sandbox import CannotRerun, part_of
from tb_nanplugin._adapters.tensorflow.replay.tracer import OpTracer
from tb_nanplugin._records.model import Replay, Spell
from tb_nanplugin._watch.replay.capsule import with_capsule


@dataclass
class StepCall:
    """A step's Python code, with what it was given."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name_inputs: Callable[[tuple[Any, ...], dict[str, Any]], Mapping[str, Any]]
    traced: bool

    def inputs(self) -> Mapping[str, Any]:
        return self.name_inputs(self.args, self.kwargs)


def replay_step(watched: Watched, call: StepCall, tick: int, compiled: bool, spell: Spell) -> Replay:
    subject = watched.subject
    if spell.tensor.role in ("weight", "slot"):
        return Replay("unavailable", "the value was born in the update, which overwrites its own inputs")
    replica = next(replica for replica in subject.replicas if replica.label == spell.tensor.device)
    before = subject.snapshots[replica].saved_at(tick)
    weights = [replica.own_copy(weight.variable) for weight in subject.with_role("weight")]
    intact = spell.split == "validation" or spell.update != "applied" or any(id(weight) in before for weight in weights)
    # A metric's fault shows only after the update. The newer weights serve, if they lead to the same.
    if not intact and spell.tensor.phase != "metric":
        over_budget = subject.keeps_weights is False
        return Replay(
            "unavailable", "a copy of the weights is over the budget" if over_budget else "the weights had been updated"
        )

    args, kwargs = part_of(replica, (call.args, call.kwargs))
    args, kwargs = internals.tensors_for_arrays((args, kwargs)) if call.traced else (args, kwargs)
    call = replace(call, args=args, kwargs=kwargs)
    try:
        result = _judge(watched, call, replica, before, spell, compiled, intact)
    except CannotRerun as obstacle:
        result = Replay("unavailable", str(obstacle))
    return _with_capsule(result, subject, replica, before, call, spell) if intact else result


def _judge(
    watched: Watched,
    call: StepCall,
    replica: Replica,
    before: Mapping[int, tf.Tensor],
    spell: Spell,
    compiled: bool,
    intact: bool,
) -> Replay:
    def op_by_op(device: str) -> tuple[Replay | None, bool]:
        rerun = OpTracer(watched.subject, replica, before, device, spell)
        return rerun.run(lambda: call.function(*call.args, **call.kwargs), call.inputs()), rerun.repeatable

    found, repeatable = op_by_op(replica.device)
    repeatable &= watched.history.repeatable
    on_accelerator = not replica.label.startswith("CPU")
    if found:
        if on_accelerator and repeatable and found.op and op_by_op("CPU:0")[0] is None:
            return replace(
                found, outcome="differs", reason=f"the step fails on {replica.label}, but is finite on the CPU"
            )
        return found
    if not intact:
        return Replay(
            "unavailable", "the metric is finite on one replica with the updated weights, and the older ones are gone"
        )
    if not repeatable:
        return Replay(
            "unavailable",
            "the step is finite when run again, but draws on random or other state that cannot be put back",
        )
    if not call.traced and not watched.traces and not on_accelerator:
        return Replay("unavailable", "the step is finite when run again, so it depends on Python state")
    if replica.strategy and spell.tensor.role in ("state", "metric"):
        return Replay(
            "unavailable", "the value was made where the replicas are combined, and a replay joins no collective"
        )
    result = Replay("differs", "the same step, with the same batch and weights, is finite op by op")
    if spell.tensor.phase == "backward":
        with watched.subject.session.contained("the layer whose derivative failed could not be found"):
            layer = Bisection(watched.subject.inventory, replica, before).run(
                call.function, (call.args, call.kwargs), compiled
            )
            return replace(result, name=layer)
    return result


def _with_capsule(
    result: Replay, subject: Variables, replica: Replica, before: Mapping[int, tf.Tensor], call: StepCall, spell: Spell
) -> Replay:
    if not subject.session.options.capsule:
        return result

    def values_before(variables: list[Any]) -> dict[str, Any]:
        copies = ((subject.adopt(variable).name, replica.own_copy(variable)) for variable in variables)
        return {name: before.get(id(copy), copy) for name, copy in copies}

    weights = [weight for model in subject.models for weight in getattr(model, "weights", None) or model.variables]
    saved = set(map(id, weights))
    seeds = [named.variable for named in subject.variables if id(named.variable) not in saved]
    batch = {name: _dense(value) for name, value in named_leaves("", call.inputs())}
    return with_capsule(result, subject.session, spell, batch, values_before(weights), values_before(seeds))


def _dense(value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor):
        return value.to_tensor()
    return tf.sparse.to_dense(tf.sparse.reorder(value)) if isinstance(value, tf.SparseTensor) else value
