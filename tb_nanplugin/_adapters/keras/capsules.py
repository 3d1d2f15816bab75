"""What a capsule holds of a Keras model beside its variables, and how it is all put back, on any backend."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tb_nanplugin._adapters.keras.internals import Model, Optimizer, Variable
from tb_nanplugin._adapters.keras.names import dtype_name, listed_variables, variables_of_optimizer
from tb_nanplugin._watch.protocol import Array, SavedStep

_COUNTERS = "optimizer_counters"


def model_call(data: Any, training: bool) -> dict[str, Any]:
    """`args`, `kwargs` and `targets` of `StepContents`, for the data of one of Keras's steps."""
    x, *rest = data if isinstance(data, tuple | list) and 1 <= len(data) <= 3 else [data]
    targets = {name: part for name, part in zip(("y", "sample_weight"), rest, strict=False) if part is not None}
    return {"args": (x,), "kwargs": {"training": training}, "targets": targets}


def saved_counters(
    models: Sequence[Model], optimizers: Sequence[Optimizer], value_of: Callable[[Variable], Array | None]
) -> dict[str, Any]:
    """For `StepContents.ambient`: the optimizers' variables that are no slots, such as the count and the rate."""
    values = {name: value_of(variable) for name, variable in _counters(models, optimizers).items()}
    return {_COUNTERS: {name: np.asarray(value).item() for name, value in values.items() if value is not None}}


def restore_variables(saved: SavedStep, model: Any, optimizer: Any) -> None:
    """`model` and `optimizer` may be sequences. Plain variables may stand in for a model."""
    saved = _with_weights_alone(saved)
    owners, optimizers = _listed(model), _listed(optimizer) if saved.ambient or "slots" in saved.folders else []
    models, plain = [each for each in owners if not hasattr(each, "assign")], []
    for each in owners:
        if hasattr(each, "assign"):
            plain.append((each.name.partition(":")[0], "weight", each))
        elif not hasattr(each, "variables"):
            raise TypeError(f"restore got a {type(each).__name__}; give the Keras model or the tf.Module of the run")
    weights = [*(weight for each in models for weight in each.trainable_variables), *(each for *_, each in plain)]
    # With several optimizers, nothing says which trains what.
    if len(optimizers) == 1 and not getattr(optimizers[0], "built", False) and hasattr(optimizers[0], "build"):
        optimizers[0].build(weights)
    listed = [*listed_variables(models, optimizers), *plain]
    assignments: list[tuple[Variable, Any]] = []
    for folder, roles in (("weights", ("weight", "state")), ("seeds", ("seed",)), ("slots", ("slot",))):
        own = [(name, variable) for name, role, variable in listed if role in roles]
        if folder == "weights" or (folder in saved.folders and (optimizers or folder == "seeds")):
            arrays = saved.fit(folder, [(name, variable.shape) for name, variable in own], renames=True)  # type: ignore[arg-type]
            assignments += zip((variable for _, variable in own), arrays, strict=True)
    # A model that is not compiled has no metrics, and a step may have carried variables that belong to no model.
    for folder, role in (("metrics", "metric"), ("carried", "carried")):
        own = [(name, variable) for name, its_role, variable in listed if its_role == role]
        assignments += _matches(own, saved.folders.get(folder, {}))
    assignments += _matches(list(_counters(models, optimizers).items()), saved.ambient.get(_COUNTERS, {}))
    for variable, value in assignments:
        variable.assign(np.asarray(value, dtype_name(variable)))  # Keras has made NumPy know bfloat16.


def _with_weights_alone(saved: SavedStep) -> SavedStep:
    """On JAX that folder has the whole state: in format 1, the optimizer's and the metrics' follow its `iteration`."""
    others = {name for folder, arrays in saved.folders.items() if folder not in ("weights", "batch") for name in arrays}
    names = itertools.takewhile(lambda name: not name.endswith("/iteration"), saved.folders.get("weights", {}))
    own = [name for name in names if "seed_generator_state" not in name and name not in others]
    return replace(saved, folders={**saved.folders, "weights": {name: saved.folders["weights"][name] for name in own}})


def _matches(own: Sequence[tuple[str, Variable]], saved: Mapping[str, Any]) -> list[tuple[Variable, Any]]:
    """By name, or in order where Keras has numbered the layers anew."""
    is_renamed = len(own) == len(saved) and {name for name, _ in own} != set(saved)
    values = saved.values() if is_renamed else [saved.get(name) for name, _ in own]
    return [
        (variable, value)
        for (_, variable), value in zip(own, values, strict=True)
        if value is not None and np.shape(value) == tuple(variable.shape)
    ]


def _counters(models: Sequence[Model], optimizers: Sequence[Optimizer]) -> dict[str, Variable]:
    slots = {id(variable) for _, _, variable in listed_variables(models, optimizers)}
    return {
        f"{index}/{variable.name.partition(':')[0].rpartition('/')[2]}": variable
        for index, optimizer in enumerate(optimizers)
        for variable in variables_of_optimizer(optimizer)
        if id(variable) not in slots and not len(variable.shape)
    }


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
