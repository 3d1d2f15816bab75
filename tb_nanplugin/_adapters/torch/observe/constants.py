"""Tells whether a variable that began with a NaN is ever written."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Inventory
from tb_nanplugin._adapters.torch.screen.reduction import Place, Screening
from tb_nanplugin._adapters.torch.tensors import are_alike, is_ordinary
from tb_nanplugin._records.kinds import NAN

_COMPARED_ELEMENTS = 1 << 22


class _Original(NamedTuple):
    """A variable as it was at the start."""

    tensor: torch.Tensor
    version: int
    copy: torch.Tensor | None
    """None where its values would tell nothing, or cost too much."""


class Constants:
    """The constants are the frozen weights and buffers that began with a NaN, for as long as they stay as they were."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._originals: dict[str, _Original] = {}

    def note_initial(self, readings: Iterable[Screening]) -> None:
        names = {reading.place.name for reading in readings if reading.kinds & NAN}
        for name, tensor in self._variables().items() if names else ():
            if name in names and not tensor.requires_grad and not self._inventory.is_statistic(name):
                tells = is_ordinary(tensor) and tensor.numel() <= _COMPARED_ELEMENTS and not tensor.isnan().all()
                copy = tensor.detach().clone() if tells else None
                self._originals[name] = _Original(tensor, internals.version(tensor), copy)

    def began_with_nan(self, where: Place) -> bool:
        return where.name in self._originals

    def is_constant(self, where: Place) -> bool:
        original, tensor = self._originals.get(where.name), self._variables().get(where.name)
        if original is None or tensor is None or tensor.requires_grad:
            return False
        if original.copy is not None:  # DDP's broadcast of the buffers counts as a write, though it changes nothing.
            return are_alike(tensor, original.copy)
        return tensor is original.tensor and internals.version(tensor) == original.version

    def _variables(self) -> dict[str, torch.Tensor]:
        return dict(self._inventory.weights() + self._inventory.state())
