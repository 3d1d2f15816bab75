"""Reads, copies and restores the weights, the optimizers' slots and the buffers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Inventory, Named, place, updated_by
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import Place, Screen, Screening
from tb_nanplugin._adapters.torch.tensors import is_ordinary, local_part
from tb_nanplugin._records.kinds import NAN
from tb_nanplugin._records.model import Phase, Role

_ALWAYS_COPIED_ELEMENTS = 1 << 16
"""Batch norm writes to its statistics without counting the write. A larger buffer's count is trusted."""


class Variables:
    def __init__(self, inventory: Inventory, screen: Screen) -> None:
        self._inventory, self._screen = inventory, screen
        self._versions: dict[int, int] = {}
        self._large_buffers: dict[str, tuple[torch.Tensor, int, torch.Tensor]] = {}
        self._accepted: dict[Place, int] = {}

    def read_weights(self, ledger: Ledger, optimizer: Any) -> set[int]:
        """Those that an optimizer trains. Returns their ids."""
        own = {id(weight) for weight in updated_by(optimizer) if weight.requires_grad}
        self._read(ledger, [named for named in self._inventory.weights() if id(named[1]) in own], "weight", "update")
        return own

    def read_slots(self, ledger: Ledger, optimizer: Any) -> None:
        self._read(ledger, self._inventory.slots(optimizer), "slot", "update")

    def read_others(self, ledger: Ledger, already_read: set[int], even_unchanged: bool) -> None:
        """A frozen weight costs a pass only when something has written to it."""
        due = []
        for name, weight in self._inventory.weights():
            if id(weight) not in already_read and not torch.nn.parameter.is_lazy(weight):
                version = internals.version(weight)
                if even_unchanged or weight.requires_grad or self._versions.get(id(weight)) != version:
                    self._versions[id(weight)] = version
                    due.append((name, weight))
        self._read(ledger, due, "weight", "update")

    def read_buffers(self, ledger: Ledger) -> None:
        self._read(ledger, self._inventory.buffers(), "state", "state")

    def read_gradients(self, optimizers: Iterable[Any]) -> list[Screening]:
        """As an optimizer gets them: accumulated, reduced across the ranks, and clipped."""
        own = {id(weight) for optimizer in optimizers for weight in updated_by(optimizer)}
        weights = self._inventory.weights()
        ledger = Ledger()
        gradients = [(name, weight.grad) for name, weight in weights if id(weight) in own and weight.grad is not None]
        self._read(ledger, gradients, "gradient", "update")
        return ledger.stretches[0]

    def is_new(self, reading: Screening) -> bool:
        """Whether a variable holds a kind that it did not hold after the last step."""
        return bool(reading.kinds & ~self._accepted.get(reading.place, 0))

    def accept(self, ledger: Ledger) -> None:
        self._accepted = {reading.place: reading.kinds for reading in ledger.bad()}

    @property
    def dead(self) -> bool:
        return any(place.role == "weight" and kinds & NAN for place, kinds in self._accepted.items())

    def weight_bytes(self) -> int:
        parts = (local_part(tensor) for _, tensor in self._inventory.weights() + self._inventory.buffers())
        return sum(part.numel() * part.dtype.itemsize for part in parts if part is not None)

    def copy_weights(self, optimizer: Any = None) -> dict[int, torch.Tensor]:
        """Those that an optimizer trains, or all that are trained."""
        weights = updated_by(optimizer) if optimizer else [weight for _, weight in self._inventory.weights()]
        return {id(weight): weight.detach().clone() for weight in weights if weight.requires_grad}

    def copy_buffers(self) -> dict[str, torch.Tensor]:
        copies: dict[str, torch.Tensor] = {}
        small: dict[tuple[torch.dtype, torch.device], dict[str, torch.Tensor]] = defaultdict(dict)
        for name, buffer in self._inventory.buffers():
            if is_ordinary(buffer) and 0 < buffer.numel() <= _ALWAYS_COPIED_ELEMENTS and not buffer.is_quantized:
                small[buffer.dtype, buffer.device][name] = buffer
            elif not torch.nn.parameter.is_lazy(buffer):
                copies[name] = self._copy_buffer(name, buffer)
        for group in small.values():
            copies.update(zip(group, internals.clone_together(list(group.values())), strict=True))
        return copies

    def restore_buffers(self, copies: dict[str, torch.Tensor]) -> None:
        for name, buffer in self._inventory.buffers():
            if name in copies:
                is_expanded = is_ordinary(buffer) and 0 in buffer.stride()
                if copies[name].shape == buffer.shape and not is_expanded:
                    buffer.data.copy_(copies[name])  # Through `data`, since a graph may have saved the buffer.
                else:
                    buffer.data = copies[name].clone()

    def _copy_buffer(self, name: str, buffer: torch.Tensor) -> torch.Tensor:
        if buffer.numel() <= _ALWAYS_COPIED_ELEMENTS:
            return buffer.detach().clone()
        held, version = self._large_buffers.get(name), internals.version(buffer)
        if held is None or held[0] is not buffer or held[1] != version:
            held = self._large_buffers[name] = (buffer, version, buffer.detach().clone())
        return held[2]

    def _read(self, ledger: Ledger, variables: list[Named], role: Role, phase: Phase) -> None:
        placed = [(place(name, role, phase), variable) for name, variable in variables]
        ledger.stretches[-1] += self._screen.read_variables(placed)
