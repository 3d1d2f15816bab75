"""Gives the values of a stateless Keras step the names of their layers and variables."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import keras

from tb_nanplugin._adapters.jax.names import Ports, leaves_of
from tb_nanplugin._adapters.jax.observe.marks import LAYER_SCOPE, Mark, mark
from tb_nanplugin._adapters.keras.internals import Model, Variable
from tb_nanplugin._adapters.keras.names import Inventory, is_seed, metric_variables, saved_variables, slots_of
from tb_nanplugin._records.model import Role, Split
from tb_nanplugin._watch.patching import patched
from tb_nanplugin._watch.protocol import Array, SavedVariable


def variables_of(model: Model, split: Split) -> list[Variable]:
    """In the order of the step's state."""
    own = model.optimizer.variables if split == "train" else []
    return [*model.trainable_variables, *model.non_trainable_variables, *own, *model.metrics_variables]


@contextlib.contextmanager
def marking(models: Sequence[Model], model: Model) -> Iterator[None]:
    """While a step is traced, marks each layer's outputs and the batch's own loss."""
    inventory, thread = Inventory(models), threading.current_thread()
    call_layer, compute_loss = keras.Layer.__call__, model.compute_loss
    marked: dict[int, Any] = {}

    def call_marked(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = inventory.name_of(layer) if threading.current_thread() is thread else None
        if name is None:
            return call_layer(layer, *args, **kwargs)
        with jax.named_scope(LAYER_SCOPE + name):
            outputs = call_layer(layer, *args, **kwargs)
            for output in keras.tree.flatten(outputs):
                if id(output) not in marked:
                    marked[id(output)] = output
                    # On the side, since a new tensor would lack the Keras mask that this one carries.
                    mark(output, Mark(name, layer_type=type(layer).__name__))
        return outputs

    def compute_marked_loss(*args: Any, **kwargs: Any) -> Any:
        return mark(compute_loss(*args, **kwargs), Mark("loss", "loss"))

    with patched(keras.Layer, "__call__", call_marked), patched(model, "compute_loss", compute_marked_loss):
        yield


def name_ports(ports: Ports, models: Sequence[Model], model: Model, split: Split, data: Any, is_compiled: bool) -> None:
    ports.has_layers = True
    weights = Inventory(models).variables()
    named = [*weights, *metric_variables([model])]
    named += slots_of(model.optimizer, weights) if split == "train" else []
    known = {id(each.variable): each for each in named}
    variables = variables_of(model, split)
    for result, source in ports.carried.items():
        each = known.get(id(variables[source]))
        ports.inputs[source] = ports.outputs[result] = each.name if each else variables[source].path
        if each:
            ports.output_roles[result] = each.role
    going_on = {*map(id, _loss_scale_of(model.optimizer)), *map(id, filter(is_seed, variables))}
    ports.going_on = {result for result, source in ports.carried.items() if id(variables[source]) in going_on}
    # The logs come before the state, and what stands in for them after it.
    logs = {name: result for result, name in enumerate(ports.outputs[: min(ports.carried, default=0)])}
    for result in range(max(ports.carried, default=0) + 1, len(ports.outputs)):
        ports.stand_ins[logs[ports.outputs[result]]] = result
    for name, result in logs.items():
        # The logged loss is a running mean, but without a look inside it is all there is.
        if is_compiled or name != "loss":
            ports.output_roles[result] = "metric"

    def for_capsule(leaves: Sequence[Array]) -> list[SavedVariable]:
        values = dict(zip(map(id, variables), leaves, strict=False))
        return saved_variables(models, [model.optimizer] * (split == "train"), lambda each: values.get(id(each)))

    ports.saved_variables = for_capsule
    index = len(variables)
    parts: list[tuple[str, Role]] = [("x", "input"), ("y", "target"), ("sample_weight", "target")]
    for (name, role), part in zip(parts, data if isinstance(data, tuple | list) else [data], strict=False):
        for leaf in leaves_of(part, lambda leaf: True):
            ports.inputs[index], ports.input_roles[index] = "/".join((name, *leaf.keys)), role
            index += 1


def _loss_scale_of(optimizer: Any) -> list[Variable]:
    return [getattr(optimizer, name) for name in ("dynamic_scale", "step_counter") if hasattr(optimizer, name)]
