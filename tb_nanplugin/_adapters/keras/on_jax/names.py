"""Gives the values of a stateless Keras step the names of their layers and variables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal

import jax

from tb_nanplugin._adapters.jax.names import Ports, leaves_of
from tb_nanplugin._adapters.keras.capsules import model_call, saved_counters
from tb_nanplugin._adapters.keras.internals import Model, Variable, learning_rate_as_given
from tb_nanplugin._adapters.keras.names import (
    Inventory,
    is_seed,
    metric_variables,
    saved_variables,
    slots_of,
    without_loss_scaler,
)
from tb_nanplugin._adapters.keras.rates import schedule_frames
from tb_nanplugin._records.model import Role
from tb_nanplugin._watch.protocol import Array, StepContents, Stored

Task = Literal["train", "test", "predict"]


def variables_of(model: Model, task: Task) -> list[Variable]:
    """In the order of the step's state."""
    own = model.optimizer.variables if task == "train" else []
    metrics = [] if task == "predict" else model.metrics_variables
    return [*model.trainable_variables, *model.non_trainable_variables, *own, *metrics]


def name_ports(ports: Ports, models: Sequence[Model], model: Model, task: Task, data: Any, is_compiled: bool) -> None:
    ports.has_layers = True
    optimizer = model.optimizer if task == "train" else None
    ports.rate_frames = lambda: schedule_frames(learning_rate_as_given(without_loss_scaler(optimizer)))
    weights = Inventory(models).variables()
    named = [*weights, *metric_variables([model])]
    named += slots_of(model.optimizer, weights) if task == "train" else []
    known = {id(each.variable): each for each in named}
    variables = variables_of(model, task)
    for result, source in ports.carried.items():
        each = known.get(id(variables[source]))
        ports.inputs[source] = ports.outputs[result] = each.name if each else variables[source].path
        if each:
            ports.input_roles[source] = ports.output_roles[result] = each.role
            ports.layer_types[source] = each.layer_type
    going_on = {*map(id, _loss_scale_of(optimizer)), *map(id, filter(is_seed, variables))}
    ports.going_on = {result for result, source in ports.carried.items() if id(variables[source]) in going_on}
    # The logs come before the state, and what stands in for them after it.
    logs = {name: result for result, name in enumerate(ports.outputs[: min(ports.carried, default=0)])}
    for result in range(max(ports.carried, default=0) + 1, len(ports.outputs)):
        ports.stand_ins[logs[ports.outputs[result]]] = result
    for name, result in logs.items():
        if task == "predict":
            ports.outputs[result] = re.sub("^output/0", lambda _: model.name, name)
            ports.output_roles[result] = "output"
        elif is_compiled or name != "loss":  # That is a running mean, but without a look inside it is all there is.
            ports.output_roles[result] = "metric"

    structure, optimizers = jax.tree.structure(data), [optimizer] if optimizer else []

    def contents(leaves: Sequence[Array]) -> StepContents:
        values = dict(zip(map(id, variables), leaves, strict=False))
        batch = {ports.inputs[index]: leaves[index] for index in ports.batch}
        call = structure.unflatten([Stored(leaves[index]) for index in ports.batch])
        return StepContents(
            batch,
            saved_variables(models, optimizers, lambda each: values.get(id(each))),
            framework="keras.on_jax",
            ambient=saved_counters(models, optimizers, lambda each: values.get(id(each))),
            **model_call(call, training=task == "train"),
        )

    ports.contents = contents
    index = len(variables)
    parts: list[tuple[str, Role]] = [("x", "input"), ("y", "target"), ("sample_weight", "target")]
    for (name, role), part in zip(parts, data if isinstance(data, tuple | list) else [data], strict=False):
        for leaf in leaves_of(part, lambda leaf: True):
            ports.inputs[index], ports.input_roles[index] = "/".join((name, *leaf.keys)), role
            index += 1


def _loss_scale_of(optimizer: Any) -> list[Variable]:
    return [getattr(optimizer, name) for name in ("dynamic_scale", "step_counter") if hasattr(optimizer, name)]
