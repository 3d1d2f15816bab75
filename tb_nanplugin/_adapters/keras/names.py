"""The user's own names for a Keras model's layers and variables, on any backend and in Keras 2."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tb_nanplugin._records.model import Phase, Role

PHASE_OF_VARIABLE: dict[Role, Phase] = {"weight": "update", "slot": "update", "state": "state", "metric": "metric"}


@dataclass(frozen=True)
class NamedVariable:
    name: str
    role: Role
    variable: Any
    frozen: bool = False
    """No step changes it."""


class Inventory:
    """Names go by ownership, as in `encoder/proj/kernel`. A lone model's own name is left out of its layers' names."""

    def __init__(self, models: Sequence[Any]) -> None:
        self._models = models
        self._layers: dict[int, tuple[Any, str, str]] = {}
        self._strangers: dict[int, Any] = {}
        self._refresh()

    def name_of(self, layer: Any) -> str | None:
        """None for a layer that is no part of the models."""
        if id(layer) not in self._layers and id(layer) not in self._strangers:
            self._refresh()  # It may have been made since, in a `build`.
            if id(layer) not in self._layers and len(self._strangers) < 10_000:
                self._strangers[id(layer)] = layer
        return self._layers[id(layer)][1] if id(layer) in self._layers else None

    def variables(self) -> list[NamedVariable]:
        """Weights and state, of any dtype, without the metrics' variables."""
        self._refresh()
        named: dict[int, NamedVariable] = {}
        for layer, _, prefix in self._layers.values():
            foreign = [*_sublayers(layer), *getattr(layer, "metrics", ())]
            excluded = {id(variable) for owner in foreign for variable in owner.variables}
            for variable in layer.variables:
                if id(variable) not in excluded and id(variable) not in named:
                    frozen = is_float(variable) and not getattr(layer, "trainable", True)
                    role: Role = "weight" if variable.trainable or frozen else "state"
                    named[id(variable)] = NamedVariable(prefix + _leaf_name(variable), role, variable, frozen)
        return list(named.values())

    def _refresh(self) -> None:
        self._layers.clear()
        for model, name in _unique_names(self._models):
            self._add(model, name, f"{name}/" if len(self._models) > 1 else "")

    def _add(self, layer: Any, name: str, prefix: str) -> None:
        if id(layer) not in self._layers:
            self._layers[id(layer)] = (layer, name, prefix)
            for sublayer, own_name in _unique_names(_sublayers(layer)):
                self._add(sublayer, prefix + own_name, f"{prefix}{own_name}/")


def slots_of(optimizer: Any, weights: Sequence[NamedVariable]) -> list[NamedVariable]:
    """An optimizer's per-weight variables, named as in `hidden/kernel/momentum`."""
    owners = {_spelling(weight.variable): weight.name for weight in weights}
    longest_first = re.compile("|".join(map(re.escape, sorted(owners, key=len, reverse=True))) or "$^")
    variables = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    slots = []
    for variable in filter(is_float, variables):
        spelling = variable.name.partition(":")[0].replace("/", "_")
        if match := longest_first.search(spelling):
            kind = spelling[match.end() :].strip("_") or spelling[: match.start()].strip("_").rpartition("_")[2]
            slots.append(NamedVariable(f"{owners[match[0]]}/{kind}", "slot", variable))
        elif len(variable.shape):
            slots.append(NamedVariable(f"{getattr(optimizer, 'name', 'optimizer')}/{spelling}", "slot", variable))
    return slots


def variables_of_metric(metric: Any) -> list[NamedVariable]:
    """Its own, since the metrics that it holds go by their own names."""
    inner = {id(variable) for held in getattr(metric, "metrics", ()) for variable in held.variables}
    return [
        NamedVariable(f"{metric.name}/{_leaf_name(variable)}", "metric", variable)
        for variable in metric.variables
        if id(variable) not in inner
    ]


def dtype_name(value: Any) -> str:
    return getattr(value.dtype, "name", None) or str(value.dtype).rpartition(".")[2]


def is_float(value: Any) -> bool:
    return dtype_name(value).startswith(("float", "bfloat", "complex"))


def _sublayers(layer: Any) -> list[Any]:
    # Only models list their layers in public.
    if hasattr(layer, "_flatten_layers"):
        return list(layer._flatten_layers(include_self=False, recursive=False))
    modules = getattr(layer, "submodules", ())
    nested = {id(inner) for module in modules for inner in _sublayers(module)}
    return [module for module in modules if id(module) not in nested]


def _unique_names(layers: Sequence[Any]) -> Iterator[tuple[Any, str]]:
    seen: dict[str, int] = {}
    for layer in layers:
        name = getattr(layer, "name", type(layer).__name__)
        seen[name] = seen.get(name, 0) + 1
        yield layer, name if seen[name] == 1 else f"{name}#{seen[name]}"


def _leaf_name(variable: Any) -> str:
    return variable.name.partition(":")[0].rpartition("/")[2]


def _spelling(variable: Any) -> str:
    """As it occurs in the names of its slots."""
    return getattr(variable, "path", variable.name).partition(":")[0].replace("/", "_")
