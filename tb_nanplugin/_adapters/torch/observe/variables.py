"""Reads, copies and restores the weights, the optimizers' slots and the state."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Inventory, Named, place
from tb_nanplugin._adapters.torch.observe.constants import Constants
from tb_nanplugin._adapters.torch.optimizers import Optimizer, updated_by
from tb_nanplugin._adapters.torch.screen.reduction import Place, Screen, Screening
from tb_nanplugin._adapters.torch.snapshot import overwrite
from tb_nanplugin._adapters.torch.tensors import is_ordinary, is_packed, local_part, stored_bytes
from tb_nanplugin._records.kinds import NAN
from tb_nanplugin._records.model import VARIABLE_ROLES, Phase, Role

ALWAYS_COPIED_ELEMENTS = 1 << 16
"""Batch norm writes to its statistics without counting the write. A larger buffer's count is trusted."""


class Variables:
    """The variables of the watched models and optimizers, and what they held when they were last read."""

    def __init__(self, inventory: Inventory, screen: Screen) -> None:
        self.inventory, self.screen = inventory, screen
        self.constants = Constants(inventory)
        self.written: set[int] = set()
        """The ids of the weights that the loop has written to since the last step, other than to update them."""
        self._versions: dict[int, int] = {}
        self._large_buffers: dict[str, tuple[torch.Tensor, int, torch.Tensor]] = {}
        self._accepted: dict[Place, int] = {}
        self._weight_readings: list[Screening] = []

    def read_weights(self, ids: Collection[int]) -> list[Screening]:
        return self._read([named for named in self.inventory.weights() if id(named[1]) in ids], "weight", "update")

    def read_slots(self, optimizers: Iterable[Optimizer]) -> list[Screening]:
        slots = [slot for optimizer in optimizers for slot in self.inventory.slots(optimizer)]
        return self._read(slots, "slot", "update")

    def read_others(self, already_read: Collection[int], even_unchanged: bool) -> list[Screening]:
        """A frozen weight costs a pass only when something has written to it."""
        due = []
        for name, weight in self.inventory.weights():
            if id(weight) not in already_read and not torch.nn.parameter.is_lazy(weight):
                version = internals.version(weight)
                is_written = self._versions.get(id(weight)) != version or id(weight) in self.written
                if even_unchanged or weight.requires_grad or is_written:
                    self._versions[id(weight)] = version
                    due.append((name, weight))
        return self._read(due, "weight", "update")

    def read_state(self) -> list[Screening]:
        return self._read(self.inventory.state(), "state", "state")

    def read_all(self) -> list[Screening]:
        """Unlike the other readings, these have been fetched."""
        readings = [*self.read_others((), True), *self.read_slots(self.inventory.optimizers), *self.read_state()]
        self.screen.fetch()
        return readings

    def read_gradients(self, weights: Iterable[torch.Tensor], phase: Phase | None = "update") -> list[Screening]:
        """As an update gets them: accumulated, reduced across the ranks, and clipped."""
        own = set(map(id, weights))
        named = self.inventory.weights()
        gradients = [(name, weight.grad) for name, weight in named if id(weight) in own and weight.grad is not None]
        return self._read(gradients, "gradient", phase)

    def is_new(self, reading: Screening) -> bool:
        """Whether a variable holds a kind that it did not hold after the last step."""
        return bool(reading.kinds & ~self._accepted.get(reading.place, 0))

    def accept(self, readings: Sequence[Screening]) -> None:
        """They are what a step has left."""
        if self._accepted or [reading for reading in readings if reading.kinds]:
            self._accepted |= {r.place: r.kinds for r in readings if r.place.role in VARIABLE_ROLES}
            self._accepted = {where: kinds for where, kinds in self._accepted.items() if kinds}
        self._weight_readings = [r for r in readings if r.place.role == "weight"] or self._weight_readings

    @property
    def largest_weight(self) -> float:
        """After the last step. Infinite if that is not known, as after a write."""
        magnitudes = [reading.magnitude for reading in self._weight_readings]
        return math.inf if self.written or math.isnan(sum(magnitudes)) else max(magnitudes, default=math.inf)

    @property
    def dead(self) -> bool:
        bad = (where for where, kinds in self._accepted.items() if where.role == "weight" and kinds & NAN)
        return not all(map(self.constants.began_with_nan, bad))

    def weight_bytes(self) -> int:
        parts = (local_part(tensor) for _, tensor in self.inventory.weights() + self.inventory.state())
        return sum(stored_bytes(part) for part in parts if part is not None)

    def copy_weights(self, optimizer: Optimizer | None, but_for: Collection[str]) -> dict[int, torch.Tensor]:
        """Those that an optimizer trains, or all that are trained."""
        own = set(map(id, updated_by(optimizer))) if optimizer else None
        return {
            id(weight): weight.detach().clone()
            for name, weight in self.inventory.weights()
            if weight.requires_grad and name not in but_for and (own is None or id(weight) in own)
            if not torch.nn.parameter.is_lazy(weight)
        }

    def copy_state(self) -> dict[str, torch.Tensor]:
        copies: dict[str, torch.Tensor] = {}
        small: dict[tuple[torch.dtype, torch.device], dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in self.inventory.state():
            if is_ordinary(tensor) and 0 < tensor.numel() <= ALWAYS_COPIED_ELEMENTS and not tensor.is_quantized:
                small[tensor.dtype, tensor.device][name] = tensor
            elif not torch.nn.parameter.is_lazy(tensor) and not is_packed(tensor):
                copies[name] = self._copy_large(name, tensor)
        for group in small.values():
            copies.update(zip(group, internals.clone_together(list(group.values())), strict=True))
        return copies

    def restore_state(self, copies: dict[str, torch.Tensor]) -> None:
        for name, tensor in self.inventory.state():
            if name in copies:
                overwrite(tensor, copies[name])
        self._large_buffers.clear()  # These writes are not counted.

    def _copy_large(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() <= ALWAYS_COPIED_ELEMENTS or name in self.inventory.written_by_forward:
            return tensor.detach().clone()
        held, version = self._large_buffers.get(name), internals.version(tensor)
        if held is None or held[0] is not tensor or held[1] != version:
            held = self._large_buffers[name] = (tensor, version, tensor.detach().clone())
        return held[2]

    def _read(self, variables: list[Named], role: Role, phase: Phase | None) -> list[Screening]:
        return self.screen.read_variables([(place(name, role, phase), variable) for name, variable in variables])
