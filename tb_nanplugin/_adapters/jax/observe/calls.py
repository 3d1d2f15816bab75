"""What is known about the calls of a step, however it is watched."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.names import (
    Ports,
    StatePairs,
)
from tb_nanplugin._adapters.jax.observe.derivatives import Derivatives
from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._adapters.jax.observe.plan import Plan
from tb_nanplugin._records.model import Role, Split

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]


@dataclass
class Knowledge:
    """What a caller knows about a step that its graph does not tell."""

    state: StatePairs = ()
    split: Split | None = None
    is_alone: Callable[[], bool] = lambda: True
    """Whether no other function is wrapped."""
    amend: Callable[[Ports, Sequence[Any]], None] = lambda ports, leaves: None
    bound: int = 0
    """See `Ports`."""

    def complete(self, ports: Ports, known: Mapping[int, tuple[str, Role]], leaves: Sequence[Array]) -> None:
        """`known` are the arguments that are variables of another step."""
        for index, (name, role) in known.items():
            if index not in ports.carried.values():
                ports.inputs[index], ports.input_roles[index] = name, role
        ports.bound = self.bound
        self.amend(ports, leaves)

    def plan(self, graph: Graph, derivatives: Derivatives, ports: Ports, learns: bool) -> Plan:
        """`learns`: whether the step is seen to."""
        others = [graph.avals[value] for index, value in enumerate(graph.outputs) if index not in ports.carried]
        # A simulation or a search returns its state and some numbers. A decoder returns its cache and an array.
        iterates = self.is_alone() and bool(ports.carried) and not any(getattr(aval, "ndim", 0) for aval in others)
        split = self.split or ("train" if learns or self.state or iterates else "validation")
        if split == "validation" and self.split is None:
            ports.may_hide_loss = not self.is_alone()
            ports.take_weights_by_name()
        return Plan(graph, derivatives, ports, split)


def form_of(leaf: Any) -> tuple[Any, Any]:
    """What makes `jit` compile anew."""
    return getattr(leaf, "aval", None) or jax.typeof(leaf), getattr(leaf, "sharding", None) or _default_sharding()


@functools.cache
def _default_sharding() -> Any:
    return jax.device_put(0, jax.local_devices()[0]).sharding
