"""Finds the Parameters that `forward` itself writes, such as a codebook's running mean. They are state.

A write through `.data` leaves no mark, so the values are compared, around the passes that attributes are learnt from.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Inventory
from tb_nanplugin._adapters.torch.observe.state_copies import ALWAYS_COPIED_ELEMENTS
from tb_nanplugin._adapters.torch.tensors import REDUCIBLE, are_alike, is_ordinary, is_packed, stored_bytes

_COMPARED_BYTES = 64 << 20
"""The smallest come first. Of the others only a counted write is noticed."""


class _Before(NamedTuple):
    """A variable as it was before a call."""

    tensor: torch.Tensor
    version: int
    copy: torch.Tensor | None


class ForwardWrites:
    """This search enters what it finds in the inventory's `written_by_forward`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._before: dict[str, _Before] = {}

    def before_pass(self) -> None:
        self._before = {}
        if self._inventory.sharded:
            return
        budget, claimed = _COMPARED_BYTES, self._inventory.claimed_weights()
        for name, tensor in sorted(self._candidates().items(), key=lambda named: named[1].numel()):
            is_trained = tensor.requires_grad and (id(tensor) in claimed or not claimed)
            budget -= 0 if is_trained else stored_bytes(tensor)
            copy = tensor.detach().clone() if budget >= 0 and not is_trained else None
            self._before[name] = _Before(tensor, internals.version(tensor), copy)

    def after_pass(self) -> dict[str, torch.Tensor]:
        """Returns what the newly found ones held before the pass, where that is known."""
        before, self._before = self._before, {}
        found: dict[str, torch.Tensor] = {}
        now = self._candidates() if before else {}
        for name in before.keys() & now.keys():
            old, tensor = before[name], now[name]
            if old.copy is not None:
                is_written = not are_alike(tensor, old.copy)
            else:
                is_counted = not tensor.requires_grad and internals.version(tensor) != old.version
                is_written = is_counted or tensor is not old.tensor
            if is_written:
                self._inventory.take_as_state(name)
                if old.copy is not None or tensor is not old.tensor:
                    found[name] = old.tensor.detach().clone() if old.copy is None else old.copy
        return found

    def _candidates(self) -> dict[str, torch.Tensor]:
        """With the Parameters go the large buffers, which are otherwise copied only after a counted write."""
        inventory = self._inventory
        weights = [(name, tensor) for name, tensor in inventory.weights() if type(tensor) is nn.Parameter]
        state = [named for named in inventory.state() if is_ordinary(named[1])]
        return {
            name: tensor
            for name, tensor in [*weights, *(named for named in state if named[1].numel() > ALWAYS_COPIED_ELEMENTS)]
            if is_ordinary(tensor) and tensor.dtype in REDUCIBLE and not (tensor.is_meta or is_packed(tensor))
            if name not in inventory.written_by_forward
        }
