"""A step's arguments as a capsule, and back. This module implements `Restorer`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.names import leaves_of
from tb_nanplugin._adapters.jax.observe.plan import Plan
from tb_nanplugin._records.model import VARIABLE_ROLES, Role
from tb_nanplugin._watch.protocol import SavedStep, SavedVariable, StepContents, Stored

_KEY = "key:"
"""Begins the dtype of a random key, and the name of its algorithm follows."""
_PLACES = "state_arguments"


def contents_of(plan: Plan, leaves: Sequence[Array]) -> StepContents:
    ports, stored = plan.ports, {id(leaf): store(leaf) for leaf in leaves}
    values = [getattr(stored[id(leaf)], "value", leaf) for leaf in leaves]
    variables = [
        SavedVariable(name, _saved_role(plan.role_of(index), leaves[index]), values[index], _dtype_of(leaves[index]))
        for index, name in enumerate(ports.inputs[: ports.arity])
        if index not in ports.batch
    ]
    places = {
        name: place if isinstance(place, str) else place - ports.bound
        for name, place in ports.places.items()
        if any(f"{variable.name}/".startswith(f"{name}/") for variable in variables)
    }

    def saved(place: int | str, tree: Any) -> Any:
        if place in places.values():
            return _without_code(tree, stored)
        return jax.tree.map(lambda leaf: stored.get(id(leaf), leaf), tree)

    args, kwargs = ports.call_of(leaves)
    return StepContents(
        {ports.inputs[index]: values[index] for index in ports.batch},
        variables,
        is_one_state=True,
        framework="jax",
        args=[saved(position, tree) for position, tree in enumerate(args[ports.bound :])],
        kwargs={name: saved(name, tree) for name, tree in kwargs.items()},
        ambient={_PLACES: places},
    )


def store(leaf: Any) -> Any:
    """What is no array of JAX's stays as it is."""
    if not isinstance(leaf, jax.Array):
        return leaf
    return Stored(jax.random.key_data(leaf) if _is_key(leaf) else leaf, dtype=_dtype_of(leaf))


def tensor(stored: Stored) -> Array:
    if stored.dtype and stored.dtype.startswith(_KEY):
        return jax.random.wrap_key_data(jnp.asarray(stored.value), impl=stored.dtype.removeprefix(_KEY))
    return jnp.asarray(stored.value, stored.dtype)


def may_build(cls: type) -> bool:
    return False


def restore(saved: SavedStep, model: Any, optimizer: Any) -> Any:
    """One state for each that is given. A module of NNX is updated in place."""
    states, is_several = _restored(saved, model, optimizer)
    return tuple(states.values()) if is_several else next(iter(states.values()))


def state_arguments(saved: SavedStep, model: Any, optimizer: Any) -> dict[int | str, Any]:
    places = saved.ambient.get(_PLACES, {})
    return {places[name]: state for name, state in _restored(saved, model, optimizer)[0].items() if name in places}


def _restored(saved: SavedStep, model: Any, optimizer: Any) -> tuple[dict[str, Any], bool]:
    """By the argument's name. With whether they were given as several."""
    arrays = saved.folders.get("weights", {})
    names = list(saved.ambient.get(_PLACES) or dict.fromkeys(name.partition("/")[0] for name in arrays))
    is_several = len(names) > 1 and type(model) in (list, tuple) and len(model) == len(names) and optimizer is None
    given = list(model) if is_several else [model] if optimizer is None else [model, optimizer]
    if len(given) > len(names):
        raise ValueError(
            f"restore got {len(given)} states, but the step in {saved.path} took {len(names)} ({', '.join(names)}); "
            "give one for each, in the step's own structure"
        )
    trees = dict(zip(names, given, strict=False))
    paths = {
        name: ["/".join((name, *leaf.keys)) for leaf in leaves_of(tree, lambda _: True)] for name, tree in trees.items()
    }
    wanted = {
        path: leaf
        for name, tree in trees.items()
        for path, leaf in zip(paths[name], jax.tree.leaves(tree), strict=True)
        if hasattr(leaf, "shape") or path in arrays
    }
    own = {path: array for path, array in arrays.items() if any(f"{path}/".startswith(f"{name}/") for name in trees)}
    fitting = dataclasses.replace(saved, folders={"weights": own}).fit("weights", [*map(_form, wanted.items())])
    values = {path: _like(wanted[path], array) for path, array in zip(wanted, fitting, strict=True)}
    for name, tree in trees.items():
        leaves, structure = jax.tree.flatten(tree)
        trees[name] = _into(tree, structure.unflatten([*map(values.get, paths[name], leaves)]))
    return trees, len(given) > 1


def _form(item: tuple[str, Any]) -> tuple[str, tuple[int, ...]]:
    path, leaf = item
    return path, jax.eval_shape(jax.random.key_data, leaf).shape if _is_key(leaf) else np.shape(leaf)


def _like(leaf: Any, array: np.ndarray) -> Any:
    """In the leaf's own dtype and on its devices, so that the step takes it as it would the leaf."""
    if not hasattr(leaf, "shape"):
        return array.item()
    value = (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array.astype(leaf.dtype)
    )
    return jax.device_put(value, leaf.sharding if getattr(leaf, "committed", False) else None)


def _into(given: Any, restored: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(given, nnx.Module | nnx.Optimizer | nnx.Rngs):
        return restored
    nnx.update(given, nnx.state(restored))
    return given


def _without_code(tree: Any, stored: Mapping[int, Any]) -> Any:
    """An object that holds functions too, as a `TrainState` does, becomes a dict. `restore` gives it back whole."""
    if jax.tree_util.all_leaves([tree]):
        return stored.get(id(tree), None if callable(tree) else tree)
    children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    values = [_without_code(child, stored) for _, child in children]
    is_all_data = dataclasses.is_dataclass(tree) and len(dataclasses.fields(tree)) == len(values)
    if tree is None or isinstance(tree, dict | list | tuple) or is_all_data:
        return structure.unflatten(values)
    return {jax.tree_util.keystr(path, simple=True): value for (path, _), value in zip(children, values, strict=True)}


def _saved_role(role: Role, leaf: Array) -> Any:
    """A loss scale is watched like a gradient, and what an evaluation carries like an output."""
    return "seed" if _is_key(leaf) else role if role in (*VARIABLE_ROLES, "metric", "learning_rate") else "state"


def _dtype_of(leaf: Array) -> str | None:
    return f"{_KEY}{jax.random.key_impl(leaf)}" if _is_key(leaf) else None


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
