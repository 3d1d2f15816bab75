"""Reads the output of each layer in a step."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.keras.names import Inventory
from tb_nanplugin._adapters.torch.names import place
from tb_nanplugin._adapters.torch.observe.compiled import Traced
from tb_nanplugin._adapters.torch.observe.round import LOSS
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import PROBE, Place, Screen
from tb_nanplugin._adapters.torch.tensors import tensors_in

LOSS_PROBE = ""
"""The loss travels as a probe, under the one name that no user's probe can have."""


class LayerReader:
    """The tap's listener. Keras's layers are torch modules."""

    def __init__(self, inventory: Inventory, screen: Screen) -> None:
        self.ledger = Ledger()
        self.layers: dict[nn.Module, None] = {}
        self._inventory, self._screen = inventory, screen

    def leave(self, module: nn.Module, output: Any) -> None:
        if where := self._place_of(module):
            for tensor in tensors_in(output):
                self.ledger.add(self._screen.read(where, tensor))

    def take_probe(self, name: str, value: torch.Tensor, expected: int) -> None:
        self.ledger.add(self._screen.read(_probe_place(name, expected), value))

    def take_gradient(self, where: Place, gradient: torch.Tensor) -> None:
        self.ledger.add(self._screen.read(where, gradient))

    def take_traced(self, traced: list[Traced]) -> None:
        for entry in traced:
            where = _probe_place(*entry.place) if isinstance(entry.place, tuple) else self._place_of(entry.place)
            if where and not entry.opens_pass:
                for extremes in entry.extremes:
                    self.ledger.add(self._screen.read_extremes(where, extremes))

    def _place_of(self, module: nn.Module) -> Place | None:
        if (name := self._inventory.name_of(module)) is None:
            return None
        self.layers[module] = None
        return place(name, "output", "forward", type(module).__name__)

    # Keras says what a step is, so the calls need no following.
    def begin_call(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> None: ...

    def enter(self, module: nn.Module, args: Any) -> None: ...

    def between_own_hooks(self, module: nn.Module) -> None: ...

    def end_call(self, output: Any) -> None: ...


def _probe_place(name: str, expected: int) -> Place:
    return LOSS if name == LOSS_PROBE else place(name, "output", "forward", PROBE, expected)
