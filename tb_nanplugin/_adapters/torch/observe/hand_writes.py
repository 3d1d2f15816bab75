"""Recognises the ops with which a loop's own code writes to the weights, or uses their gradients."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch

from tb_nanplugin._adapters.torch.names import Inventory, Named
from tb_nanplugin._adapters.torch.tensors import memory_of, tensors_in

_IN_PLACE = re.compile("[^_]_$|^__i(add|sub|mul|truediv|div|pow)__$|^__setitem__$")
_METADATA = frozenset(("requires_grad_", "detach_", "share_memory_"))


@functools.lru_cache(maxsize=1024)
def is_in_place(name: str) -> bool:
    return bool(_IN_PLACE.search(name)) and name not in _METADATA


class WeightFinder:
    """The finder knows a weight by its memory, since `.data`, `detach` and indexing all give other objects."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._listed: list[Named] | None = None
        self._by_id: dict[int, torch.Tensor] = {}
        self._by_memory: dict[int, list[torch.Tensor]] = {}
        self._gradients: set[int] | None = None

    def written_by(self, target: Any) -> list[torch.Tensor]:
        """The weights behind an op's target: a tensor, or a list of them."""
        if self._listed is not self._inventory.known_weights:
            self._listed, self._by_memory = self._inventory.known_weights, {}
            self._by_id = {id(weight): weight for _, weight in self._listed}
            for weight in self._by_id.values():
                self._by_memory.setdefault(memory_of(weight), []).append(weight)
        found = []
        for tensor in tensors_in(target):
            if id(tensor) in self._by_id:
                found.append(tensor)
            elif (memory := memory_of(tensor)) in self._by_memory:
                found += [weight for weight in self._by_memory[memory] if memory_of(weight) == memory != 0]
        return found

    def note_moved(self, weight: torch.Tensor) -> None:
        """After `weight.data = ...`."""
        owners = self._by_memory.setdefault(memory_of(weight), [])
        if not any(owner is weight for owner in owners):
            owners.append(weight)
        if len(self._by_memory) > 4 * len(self._by_id):
            self._listed = None

    def are_gradients(self, tensors: Iterable[torch.Tensor]) -> bool:
        if self._gradients is None:
            self._gradients = set(map(id, map(attrgetter("grad"), self._inventory.listed_weights.tensors)))
        return not self._gradients.isdisjoint(map(id, tensors))

    def forget_gradients(self) -> None:
        self._gradients = None
