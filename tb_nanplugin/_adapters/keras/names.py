"""The user's own names for a Keras model's layers and variables, on any backend and in Keras 2."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tb_nanplugin._adapters.keras import internals
from tb_nanplugin._adapters.keras.internals import Layer, Model, Optimizer, Variable
from tb_nanplugin._records.model import Role
from tb_nanplugin._watch.protocol import Array, SavedVariable

Metric = Any

_DEEPEST_NEST, _LONGEST_NEST = 3, 1000
"""Of the lists and dicts in which a layer's untracked variables are looked for. A longer one is a vocabulary."""


@dataclass(frozen=True)
class NamedVariable:
    """A variable with the name that the verdict gives it."""

    name: str
    role: Role
    variable: Variable
    frozen: bool = False
    """No step changes it."""
    layer_type: str | None = None
    """The class of its layer, if it is not trained."""


class Inventory:
    """The inventory names by ownership, as in `encoder/proj/kernel`. A lone model's own name is left out."""

    def __init__(self, models: Sequence[Model], is_whole: bool = True) -> None:
        """Unless it `is_whole`, there are other models beside these."""
        self._models = models
        self._is_lone = is_whole and len(models) == 1
        self._layers: dict[int, tuple[Any, str, str]] = {}
        self._operations: dict[int, tuple[Any, str]] = {}
        self._strangers: dict[int, Any] = {}
        self._refresh()

    def name_of(self, layer: Layer) -> str | None:
        """Of a layer, or of a functional model's bare op. None for one that is no part of the models."""
        if id(layer) in self._operations:
            return self._operations[id(layer)][1]
        if id(layer) not in self._layers and id(layer) not in self._strangers:
            self._refresh()  # It may have been made since, in a `build`.
            if id(layer) not in self._layers and len(self._strangers) < 10_000:
                self._strangers[id(layer)] = layer
        return self._layers[id(layer)][1] if id(layer) in self._layers else None

    def variables(self) -> list[NamedVariable]:
        """Weights and state, of any dtype, without the metrics' variables.

        What a layer holds without Keras tracking it, as a stateful RNN does, is state and goes by the attribute's name.
        """
        self._refresh()
        named: dict[int, NamedVariable] = {}
        for layer, _, prefix in self._layers.values():
            foreign = [*_sublayers(layer), *getattr(layer, "metrics", ())]
            excluded = {id(variable) for owner in foreign for variable in owner.variables}
            for variable in layer.variables:
                if id(variable) not in excluded and id(variable) not in named:
                    frozen = _is_frozen(layer, variable)
                    role: Role = "weight" if variable.trainable or frozen else "state"
                    layer_type = None if variable.trainable else type(layer).__name__
                    named[id(variable)] = NamedVariable(
                        prefix + _leaf_name(variable), role, variable, frozen, layer_type
                    )
        tracked = {id(variable) for layer, _, _ in self._layers.values() for variable in layer.variables}
        for layer, _, prefix in self._layers.values():
            for attribute, value in internals.own_attributes(layer):
                for path, variable in _variables_in(value, attribute, _DEEPEST_NEST):
                    if id(variable) not in tracked:
                        state = NamedVariable(prefix + path, "state", variable, layer_type=type(layer).__name__)
                        named.setdefault(id(variable), state)
        return _with_unique_names(list(named.values()))

    def prefixes(self) -> list[tuple[Layer, str]]:
        """Each layer, with what the names of its variables begin with."""
        return [(layer, prefix) for layer, _, prefix in self._layers.values()]

    def _refresh(self) -> None:
        self._layers.clear()
        for model, name in _unique_names(self._models):
            self._add(model, name, "" if self._is_lone else f"{name}/")

    def _add(self, layer: Layer, name: str, prefix: str) -> None:
        if id(layer) not in self._layers:
            self._layers[id(layer)] = (layer, name, prefix)
            for sublayer, own_name in _unique_names(_sublayers(layer)):
                self._add(sublayer, prefix + own_name, f"{prefix}{own_name}/")
            for operation in _bare_operations(layer):
                self._operations.setdefault(id(operation), (operation, prefix + operation.name))


def outermost_layers(things: Iterable[Any]) -> list[Layer]:
    """The Keras layers among them that are no part of another."""
    layers = {id(thing): thing for thing in things if isinstance(thing, sys.modules["keras"].Layer)}
    inner = {id(part) for layer in layers.values() for part, _ in Inventory([layer]).prefixes()[1:]}
    return [layer for key, layer in layers.items() if key not in inner]


def slots_of(optimizer: Optimizer, weights: Sequence[NamedVariable]) -> list[NamedVariable]:
    """An optimizer's per-weight variables, named as in `hidden/kernel/momentum`."""
    owners = {_spelling(weight.variable): weight.name for weight in weights}
    longest_first = re.compile("|".join(map(re.escape, sorted(owners, key=len, reverse=True))) or "$^")
    slots = []
    for variable in filter(is_float, variables_of_optimizer(optimizer)):
        spelling = variable.name.partition(":")[0].replace("/", "_")
        if match := longest_first.search(spelling):
            kind = spelling[match.end() :].strip("_") or spelling[: match.start()].strip("_").rpartition("_")[2]
            slots.append(NamedVariable(f"{owners[match[0]]}/{kind}", "slot", variable))
        elif len(variable.shape):
            slots.append(NamedVariable(f"{getattr(optimizer, 'name', 'optimizer')}/{spelling}", "slot", variable))
    return slots


def variables_of_optimizer(optimizer: Optimizer) -> list[Variable]:
    return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)


def without_loss_scaler(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def variables_of_metric(metric: Metric) -> list[NamedVariable]:
    """Its own, since the metrics that it holds go by their own names."""
    inner = {id(variable) for held in getattr(metric, "metrics", ()) for variable in held.variables}
    return [
        NamedVariable(f"{metric.name}/{_leaf_name(variable)}", "metric", variable)
        for variable in metric.variables
        if id(variable) not in inner
    ]


def metric_variables(models: Sequence[Model]) -> list[NamedVariable]:
    """Of all their metrics, however deep: what `compile` was given lies inside one metric that stands for them all."""
    return _with_unique_names([named for metric in metrics_in(models) for named in variables_of_metric(metric)])


def saved_variables(
    models: Sequence[Model], optimizers: Sequence[Optimizer], value_of: Callable[[Variable], Array | None]
) -> list[SavedVariable]:
    """For a capsule. `value_of` gives a variable's value before the step, or None to leave it out."""
    values = ((name, role, value_of(variable)) for name, role, variable in listed_variables(models, optimizers))
    return [SavedVariable(name, role, value) for name, role, value in values if value is not None]


def listed_variables(models: Sequence[Model], optimizers: Sequence[Optimizer]) -> list[tuple[str, Any, Variable]]:
    """What `get_weights` gives, in its order, then the layers' other variables, slots and metrics, with their roles."""
    of_layers, of_metrics = Inventory(models).variables(), metric_variables(models)
    names = {id(named.variable): named for named in [*of_metrics, *of_layers]}
    listed: dict[int, tuple[str, Any, Variable]] = {}
    for model in models:
        for weight in model.weights if hasattr(model, "weights") else model.variables:
            named = names.get(id(weight)) or NamedVariable(_leaf_name(weight), "state", weight)
            # Keras 2 counts the variables of a model's own metrics among its weights.
            listed[id(weight)] = (named.name, "weight" if named.role == "weight" else "state", weight)
    for named in of_layers:
        role = "carried" if is_float(named.variable) else "seed"
        listed.setdefault(id(named.variable), (named.name, role, named.variable))
    slots = _with_unique_names([slot for optimizer in optimizers for slot in slots_of(optimizer, of_layers)])
    for named in [*slots, *of_metrics]:
        listed.setdefault(id(named.variable), (named.name, named.role, named.variable))
    return list(listed.values())


def dtype_name(value: Any) -> str:
    return getattr(value.dtype, "name", None) or str(value.dtype).rpartition(".")[2]


def is_float(value: Any) -> bool:
    return dtype_name(value).startswith(("float", "bfloat", "complex"))


def is_seed(variable: Variable) -> bool:
    return _leaf_name(variable).startswith("seed_generator_state")


def _is_frozen(layer: Layer, variable: Variable) -> bool:
    """`trainable=False` stops the optimizer, and a batch norm's statistics. Another layer may still write its state."""
    if getattr(layer, "trainable", True) or not is_float(variable):
        return False
    is_batch_norm = any(cls.__name__.startswith("BatchNormalization") for cls in type(layer).__mro__)
    return is_batch_norm or not internals.was_made_untrainable(layer, variable)


def _sublayers(layer: Layer) -> list[Any]:
    if (layers := internals.direct_sublayers(layer)) is not None:
        return layers
    modules = getattr(layer, "submodules", ())
    nested = {id(inner) for module in modules for inner in _sublayers(module)}
    return [module for module in modules if id(module) not in nested]


def _bare_operations(layer: Layer) -> list[Any]:
    operations = layer.operations if hasattr(type(layer), "operations") else ()
    return [operation for operation in operations if internals.direct_sublayers(operation) is None]


def metrics_in(owners: Sequence[Model | Metric]) -> list[Metric]:
    held = [metric for owner in owners for metric in getattr(owner, "metrics", ())]
    return list({id(metric): metric for metric in [*held, *(metrics_in(held) if held else ())]}.values())


def _variables_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Variable]]:
    if isinstance(value, list | tuple | Mapping):
        if depth and len(value) <= _LONGEST_NEST:
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from _variables_in(item, f"{path}/{key}", depth - 1)
    elif hasattr(type(value), "assign") and hasattr(value, "trainable"):
        yield path, value


def _with_unique_names(variables: Sequence[NamedVariable]) -> list[NamedVariable]:
    return [named if name == named.name else replace(named, name=name) for named, name in _unique_names(variables)]


def _unique_names(things: Sequence[Any]) -> Iterator[tuple[Any, str]]:
    seen: dict[str, int] = {}
    for thing in things:
        name = getattr(thing, "name", type(thing).__name__)
        seen[name] = seen.get(name, 0) + 1
        yield thing, name if seen[name] == 1 else f"{name}#{seen[name]}"


def _leaf_name(variable: Variable) -> str:
    return variable.name.partition(":")[0].rpartition("/")[2]


def _spelling(variable: Variable) -> str:
    """As it occurs in the names of its slots."""
    return getattr(variable, "path", variable.name).partition(":")[0].replace("/", "_")
