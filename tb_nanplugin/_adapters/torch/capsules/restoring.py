"""Puts what a capsule holds into a model and its optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.capsules.saving import NO_WEIGHTS, is_saved
from tb_nanplugin._adapters.torch.names import Inventory
from tb_nanplugin._adapters.torch.optimizers import optimizers_in, states_of, updated_by
from tb_nanplugin._adapters.torch.replay.ambient import restore_random_state
from tb_nanplugin._adapters.torch.snapshot import overwrite
from tb_nanplugin._adapters.torch.tensors import dtype_name, is_sparse, map_leaves
from tb_nanplugin._watch.protocol import SavedStep


def restore(saved: SavedStep, model: Any, optimizer: Any) -> None:
    """An optimizer's settings stay as they are, since a change to them may be the fix that is being tried."""
    models, ambient = _listed(model), saved.ambient
    if strangers := [each for each in models if not isinstance(each, nn.Module)]:
        raise TypeError(f"restore got a {type(strangers[0]).__name__} for a PyTorch capsule; give a torch.nn.Module")
    inventory = Inventory(models, [inner for given in _listed(optimizer) for inner in optimizers_in(given)])
    has_weights = ambient.get("trained", ()) is not None
    variables = [*(inventory.weights() if has_weights else ()), *inventory.state()]
    variables = [(name, variable) for name, variable in variables if is_saved(variable)]
    if optimizer is None:  # Only it has the weights that lie in no module.
        in_modules = {
            name: array for name, array in saved.folders.get("weights", {}).items() if "param_groups[" not in name
        }
        saved = replace(saved, folders={**saved.folders, "weights": in_modules})
    arrays = saved.fit("weights", [(name, variable.shape) for name, variable in variables])
    has_slots = has_weights and bool(inventory.optimizers and ambient.get("optimizers"))
    if has_slots:
        _check_optimizers(saved, inventory)

    for (name, variable), array in zip(variables, arrays, strict=True):
        value = torch.from_numpy(array).to(variable.device, variable.dtype)
        overwrite(variable, value.to_sparse(layout=variable.layout) if is_sparse(variable) else value)
        if "trained" in ambient and has_weights and isinstance(variable, nn.Parameter):
            variable.requires_grad_(name in ambient["trained"])
    if has_slots:
        _restore_slots(saved, inventory)
    _restore_ambient(ambient, inventory)
    if not has_weights:
        warnings.warn(f"the weights were not restored from {saved.path}: {NO_WEIGHTS}", stacklevel=3)


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _check_optimizers(saved: SavedStep, inventory: Inventory) -> None:
    kinds, saved_kinds = sorted(type(each).__name__ for each in inventory.optimizers), saved.ambient["optimizers"]
    if kinds != sorted(saved_kinds):
        difference = f"the optimizer is {' and '.join(kinds)}, and {' and '.join(saved_kinds)} in the capsule"
        raise saved.mismatch(difference, "the optimizer")
    claimed = inventory.claimed_weights()
    if stray := next(
        (name for name in saved.ambient["slots"] if id(inventory.weight_named(name)) not in claimed), None
    ):
        raise saved.mismatch(f"the capsule has slots for {stray}, and the optimizer does not train it", "the optimizer")


def _restore_slots(saved: SavedStep, inventory: Inventory) -> None:
    names = {id(weight): name for name, weight in inventory.weights()}
    for optimizer in inventory.optimizers:
        for state in states_of(optimizer):
            state.clear()
            for weight in updated_by(optimizer):
                if slots := saved.ambient["slots"].get(name := names[id(weight)]):
                    state[weight] = {key: _like(slot, key, weight, saved, name) for key, slot in slots.items()}


def _like(slot: Any, key: str, weight: torch.Tensor, saved: SavedStep, name: str) -> Any:
    """A slot follows its weight to another device or dtype. A count stays where PyTorch keeps it."""
    array = saved.folders["weights"].get(name)
    was = saved.dtypes.get(f"weights/{name}") or (array is not None and array.dtype.name)

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return leaf.to(weight.device, weight.dtype if dtype_name(leaf.dtype) == was else None)

    return slot if key == "step" else map_leaves(slot, moved)


def _restore_ambient(ambient: Mapping[str, Any], inventory: Inventory) -> None:
    for module, where in inventory.outputs.items():
        for key, value in ambient.get("attributes", {}).get(where.name, {}).items():
            if key == "training":
                module.training = bool(value)
            elif key in vars(module) and key not in internals.MODULE_REGISTRIES:
                vars(module)[key] = value
    if ambient.get("random"):
        restore_random_state(ambient["random"])
    for kind, dtype in ambient.get("autocast", {}).items():
        torch.set_autocast_enabled(kind, dtype is not None)
        if dtype:
            torch.set_autocast_dtype(kind, getattr(torch, dtype))
            torch.set_autocast_cache_enabled(False)  # Only the end of a `with` block would empty it.
