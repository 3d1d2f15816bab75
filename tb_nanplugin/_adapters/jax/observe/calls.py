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
from tb_nanplugin._records.model import Role, Split

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]


@dataclass
class Knowledge:
    """What a caller knows about a step that its graph does not tell."""

    state: StatePairs = ()
    split: Callable[[bool], Split] = lambda learns: "train"
    """Takes whether the step computes a gradient."""
    amend: Callable[[Ports, Sequence[Any]], None] = lambda ports, leaves: None

    def complete(self, ports: Ports, known: Mapping[int, tuple[str, Role]], leaves: Sequence[Array]) -> None:
        """`known` are the arguments that are variables of another step."""
        for index, (name, role) in known.items():
            if index not in ports.carried.values():
                ports.inputs[index], ports.input_roles[index] = name, role
        self.amend(ports, leaves)


def form_of(leaf: Any) -> tuple[Any, Any]:
    """What makes `jit` compile anew."""
    return getattr(leaf, "aval", None) or jax.typeof(leaf), getattr(leaf, "sharding", None) or _default_sharding()


@functools.cache
def _default_sharding() -> Any:
    return jax.device_put(0, jax.local_devices()[0]).sharding
