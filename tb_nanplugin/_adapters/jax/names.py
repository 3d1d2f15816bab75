"""Names a step's arguments and results, and finds out which results are its next arguments: the state."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.observe.derivatives import Derivatives
from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._records.model import Role
from tb_nanplugin._watch.protocol import StepContents
from tb_nanplugin._watch.replay.source import Frame

StatePairs = tuple[tuple[int, int | None], ...]
Keys = tuple[str, ...]

_BOXED = jax.tree_util.GetAttrKey("value")  # As in Flax's variables. It adds nothing to a name.
_DEEPEST_STATE = 3
_BATCH_ROLES = ("input", "target")
_WEIGHTS_NAME = re.compile(r"(\w*_)?(params|parameters|variables)(/|$)|(\w*_)?(weights|model|state)/")
_HOW = "as in state=(0, 0) for `state, loss = step(state, batch)`"


class StateError(ValueError):
    """The user's `state=` does not fit the step."""


@dataclass
class Ports:
    """The flat arguments and results of a step."""

    inputs: list[str]
    outputs: list[str]
    arity: int
    """How many of `inputs` are the step's own. A view from outside takes the step's results after them."""
    carried: dict[int, int] = field(default_factory=dict)
    """For each result that is state, the argument that it replaces."""
    input_roles: dict[int, Role] = field(default_factory=dict)
    layer_types: dict[int, str | None] = field(default_factory=dict)
    """For an argument that is a layer's state, that layer's class."""
    output_roles: dict[int, Role] = field(default_factory=dict)
    """Like `input_roles`, those that are known and need not be worked out."""
    state_of: Callable[[Sequence[Any]], Any] = lambda results: None
    """The state among the flat results, as the step takes it. A tuple if it takes several arguments."""
    has_device_axis: bool = False
    """Each has one row for each device, as under `pmap`."""
    has_layers: bool = False
    """The step's layers open a `LAYER_SCOPE`, and what lies outside them all is the loss."""

    sparse: set[int] = field(default_factory=set)
    """The arguments that are the elements or the indices of a sparse array."""
    going_on: set[int] = field(default_factory=set)
    """The state that moves on even in a dropped step, such as a seed or a loss scale."""
    stand_ins: dict[int, int] = field(default_factory=dict)
    """For a result that a dropped step must not return, another that takes its place and is not watched."""
    unchanged: set[int] = field(default_factory=set)
    """The state that a view from outside saw come back as it went in."""
    may_hide_loss: bool = True
    """A number among the results that has no name may be the loss."""
    rate_frames: Callable[[], Sequence[Frame]] = tuple
    """Those of the plain Python that gives the learning rate."""
    call_of: Callable[[Sequence[Array]], tuple[Sequence[Any], Mapping[str, Any]]] = lambda leaves: ((), {})
    """From the flat arguments, those that the user gave."""
    places: dict[str, int | str] = field(default_factory=dict)
    """By its name, each argument's position in that call, or its keyword."""
    bound: int = 0
    """How many of its first arguments a `partial` or a method has given."""
    contents: Callable[[Sequence[Array]], StepContents] | None = None
    """From the flat arguments, a capsule, where a trainer has a form of its own."""

    @functools.cached_property
    def batch(self) -> list[int]:
        """The arguments that are no variables."""
        state = set(self.carried.values())
        return [i for i in range(self.arity) if i not in state and self.input_roles.get(i, "input") in _BATCH_ROLES]

    def take_weights_by_name(self) -> None:
        """Where there is no gradient to tell the weights by."""
        for index, name in enumerate(self.inputs[: self.arity]):
            if _WEIGHTS_NAME.match(name) and index not in self.carried.values():
                self.input_roles.setdefault(index, "weight")

    def without_results(self) -> Ports:
        """Those of the step itself, from those of a view from outside."""
        roles = {index: role for index, role in self.input_roles.items() if index < self.arity}
        return replace(self, inputs=self.inputs[: self.arity], input_roles=roles)


class Leaf(NamedTuple):
    """An array's place in a pytree."""

    keys: Keys
    shape: tuple[int, ...]


class Argument(NamedTuple):
    """One argument of a call, with its leaves."""

    position: int | None
    name: str
    first: int
    """The flat index of its first leaf."""
    leaves: list[Leaf]
    rebuild: Callable[[Sequence[Any]], Any]
    sparse: Sequence[int]
    """The flat indices of the leaves that make up sparse arrays."""
    place: int | str
    """Its position, or its keyword if it was given by that."""


def parse_state(state: Any) -> StatePairs:
    if state is None:
        return ()
    nested = isinstance(state, list | tuple) and bool(state) and isinstance(state[0], list | tuple)
    pairs = state if nested else [state]
    for pair in pairs:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        if not is_pair or type(pair[0]) is not int or not (pair[1] is None or type(pair[1]) is int):
            raise TypeError(f"state= got {state!r}; give the argument's index and the output's, {_HOW}")
    return tuple(map(tuple, pairs))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufcV")


def is_number(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, float | np.floating)


def leaves_of(tree: Any, counts: Callable[[Any], bool]) -> list[Leaf]:
    return [
        Leaf(tuple(jax.tree_util.keystr((key,), simple=True) for key in path if key != _BOXED), np.shape(leaf))
        for path, leaf in jax.tree.leaves_with_path(tree)
        if counts(leaf)
    ]


def list_arguments(
    step: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], counts: Callable[[Any], bool]
) -> list[Argument]:
    """In the order in which JAX flattens them. Only the leaves that `counts` accepts are numbered."""
    try:
        parameters = list(inspect.signature(step).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    given: list[tuple[int | None, str, Any]] = [
        (position, names[position] if position < len(names) else f"args/{position}", value)
        for position, value in enumerate(args)
    ]
    given += [(names.index(name) if name in names else None, name, kwargs[name]) for name in sorted(kwargs)]
    arguments: list[Argument] = []
    first = 0
    for position, name, value in given:
        sparse = [first + index for index, is_sparse in enumerate(_sparseness(value, counts)) if is_sparse]
        leaves, place = leaves_of(value, counts), len(arguments) if len(arguments) < len(args) else name
        arguments.append(Argument(position, name, first, leaves, rebuilder(value, counts), sparse, place))
        first += len(arguments[-1].leaves)
    return arguments


def rebuilder(tree: Any, counts: Callable[[Any], bool]) -> Callable[[Sequence[Any]], Any]:
    """A function that makes `tree` anew around other values for the leaves that count. It keeps none of those alive."""
    leaves, structure = jax.tree.flatten(tree)
    others = [None if counts(leaf) else leaf for leaf in leaves]

    def rebuild(values: Sequence[Any]) -> Any:
        remaining = iter(values)
        return structure.unflatten([next(remaining) if other is None else other for other in others])

    return rebuild


def find_ports(
    arguments: Sequence[Argument], results: Sequence[Leaf], declared: StatePairs, flow: tuple[Graph, Derivatives] | None
) -> Ports:
    """Takes the declared state, and each other argument that comes back in the same form and by a likely way."""
    inputs = ["/".join((argument.name, *leaf.keys)) for argument in arguments for leaf in argument.leaves]
    ports = Ports(inputs, [_result_name(leaf.keys) for leaf in results], len(inputs))
    ports.sparse = {index for argument in arguments for index in argument.sparse}
    ports.places = {each.name: each.place for each in arguments}
    subtrees = _subtrees(results)
    found: dict[int, tuple[Argument, list[int]]] = {}

    def take(argument: Argument, indices: list[int]) -> None:
        found[argument.first] = argument, indices
        for offset, index in enumerate(indices):
            ports.carried[index] = argument.first + offset
            ports.outputs[index] = ports.inputs[argument.first + offset]

    for pair in declared:
        take(*_declared_state(pair, arguments, results, subtrees))
    # A function from one array to another like it is most often a model, with its weights in a closure.
    is_map = len(inputs) == len(results) == 1 and not results[0].keys and not (flow and flow[1].gradients)
    for argument in () if is_map else arguments:
        if argument.leaves and argument.first not in found:
            for keys, indices in _lookalikes(argument, results, subtrees):
                if ports.carried.keys().isdisjoint(indices) and _is_carried(argument, keys, indices, flow):
                    take(argument, indices)
                    break

    def state_of(values: Sequence[Any]) -> Any:
        parts = [found[first][0].rebuild([values[index] for index in found[first][1]]) for first in sorted(found)]
        return tuple(parts) if len(parts) > 1 else next(iter(parts), None)

    ports.state_of = state_of
    return ports


def _sparseness(tree: Any, counts: Callable[[Any], bool]) -> list[bool]:
    """For each leaf that counts, whether it is part of a sparse array. Empty if the program has no such arrays."""
    if (sparse := sys.modules.get("jax.experimental.sparse")) is None:
        return []
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, sparse.JAXSparse))
    return [isinstance(node, sparse.JAXSparse) for node in nodes for leaf in jax.tree.leaves(node) if counts(leaf)]


def _result_name(keys: Keys) -> str:
    """`accuracy` for a dict's entry, and `output/2` where there is nothing but positions."""
    named = next((index for index, key in enumerate(keys) if not key.isdigit()), None)
    return "/".join(("output", *keys) if named is None else keys[named:])


def _subtrees(results: Sequence[Leaf]) -> dict[Keys, list[int]]:
    subtrees: dict[Keys, list[int]] = {}
    for depth in range(_DEEPEST_STATE + 1):
        for index, leaf in enumerate(results):
            if len(leaf.keys) >= depth:
                subtrees.setdefault(leaf.keys[:depth], []).append(index)
    return subtrees


def _lookalikes(
    argument: Argument, results: Sequence[Leaf], subtrees: Mapping[Keys, list[int]]
) -> Iterator[tuple[Keys, list[int]]]:
    for keys, indices in subtrees.items():
        if len(indices) == len(argument.leaves) and all(
            Leaf(results[index].keys[len(keys) :], results[index].shape) == leaf
            for index, leaf in zip(indices, argument.leaves, strict=True)
        ):
            yield keys, indices


def _declared_state(
    pair: tuple[int, int | None],
    arguments: Sequence[Argument],
    results: Sequence[Leaf],
    subtrees: dict[Keys, list[int]],
) -> tuple[Argument, list[int]]:
    argument = next((argument for argument in arguments if argument.position == pair[0]), None)
    if argument is None or not argument.leaves:
        raise StateError(
            f"state={pair} names argument {pair[0]}, but the step got no arrays there; count from 0, {_HOW}"
        )
    keys: Keys = () if pair[1] is None else (str(pair[1]),)
    fitting = dict(_lookalikes(argument, results, subtrees))
    if keys in fitting:
        return argument, fitting[keys]
    hints = [other[0] if other else None for other in fitting if not other or (len(other) == 1 and other[0].isdigit())]
    raise StateError(
        f"state={pair} says that output {pair[1]} is the next `{argument.name}`, but its structure or shapes differ; "
        + (f"state=({pair[0]}, {hints[0]}) would fit" if hints else f"give the output that carries the state, {_HOW}")
    )


def _is_carried(argument: Argument, keys: Keys, indices: list[int], flow: tuple[Graph, Derivatives] | None) -> bool:
    """Tells the state from what only looks like it: the gradients, or a reconstruction of the batch."""
    is_bare = not argument.leaves[0].keys
    is_in_place = argument.position == 0 or keys == (str(argument.position),)
    if flow is None:
        return not is_bare or is_in_place
    graph, derivatives = flow
    results = [graph.outputs[index] for index in indices]
    if all(graph.is_transposed(graph.origin(result)) for result in results):
        return False
    if not is_bare:
        return True
    updated = graph.descendants([graph.inputs[argument.first]], lambda value: not graph.is_differentiated(value))
    return results[0] in updated and (is_in_place or bool(derivatives.gradients))
