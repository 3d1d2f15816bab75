"""A copy of weights and optimizer slots that can be put back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.optimizers import Optimizer, family, groups_of, states_of, updated_by
from tb_nanplugin._adapters.torch.tensors import is_ordinary, local_part, map_leaves

Buffers = dict[int, torch.Tensor]
"""By the id of the tensor that each is a copy of."""


class UpdateCopy:
    """The copy has each tensor as it was when it was first held. It fills the `spare` buffers of an earlier one."""

    def __init__(self, spare: Buffers) -> None:
        self.buffers: Buffers = {}
        self._spare = spare
        self._originals: list[torch.Tensor] = []
        self._tables: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        """Each live dict of an optimizer's, and what it held."""

    def hold(self, tensors: Iterable[torch.Tensor]) -> None:
        targets, sources = [], []
        for tensor in tensors:
            if id(tensor) not in self.buffers:
                source, buffer = _elements(tensor), self._spare.pop(id(tensor), None)
                if buffer is not None and is_ordinary(source) and _form(buffer) == _form(source):
                    targets.append(buffer)
                    sources.append(source)
                else:
                    buffer = source.clone()
                self.buffers[id(tensor)] = buffer
                self._originals.append(tensor)
        if targets:
            internals.copy_together(targets, sources)

    def hold_optimizer(self, optimizer: Optimizer) -> None:
        """Its weights, its slots, and what it counts in its groups."""
        tensors = [weight for weight in updated_by(optimizer) if weight.requires_grad or weight.grad is not None]
        for state in states_of(optimizer):
            self._hold_table(state, dict(state))
            for slots in state.values():
                if isinstance(slots, dict):
                    # The lists are L-BFGS's history, whose tensors are added and dropped but never changed.
                    self._hold_table(slots, map_leaves(slots, lambda leaf: leaf))
                    tensors += [slot for slot in slots.values() if isinstance(slot, torch.Tensor)]
        for group in (group for member in family(optimizer) for group in groups_of(member)):
            self._hold_table(group, dict(group))
        self.hold(tensors)

    def table(self, live: dict[Any, Any]) -> dict[Any, Any]:
        """What one of an optimizer's dicts held. Its tensors are the live ones."""
        return self._tables[id(live)][1] if id(live) in self._tables else live

    def put_back(self) -> None:
        for tensor in self._originals:
            overwrite(tensor, self.buffers[id(tensor)])
        for table, held in self._tables.values():
            scheduled = {"lr": table["lr"]} if "lr" in table else {}
            table.clear()
            table.update(held | scheduled)

    def _hold_table(self, table: dict[Any, Any], held: dict[Any, Any]) -> None:
        self._tables.setdefault(id(table), (table, held))


def overwrite(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    """Through `data`, since a graph may have saved the tensor."""
    target = _elements(tensor)
    if target.layout is not torch.strided:
        with torch.no_grad():
            tensor.copy_(copy)
    elif target.shape == copy.shape and 0 not in target.stride():
        target.data.copy_(_elements(copy))
    else:
        tensor.data = copy.clone()


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """Of a sharded tensor this rank's own, so that copying them is no collective."""
    local = local_part(tensor)
    return tensor.detach() if local is None else local


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout
