"""Implements `Restorer` for Keras on the torch backend."""

from __future__ import annotations

from typing import Any

from tb_nanplugin._adapters.keras.capsules import restore_variables
from tb_nanplugin._adapters.torch.capsules import may_build, tensor
from tb_nanplugin._adapters.torch.replay.ambient import restore_random_state
from tb_nanplugin._watch.protocol import SavedStep

__all__ = ["may_build", "restore", "tensor"]


def restore(saved: SavedStep, model: Any, optimizer: Any) -> None:
    restore_variables(saved, model, optimizer)
    if random_state := saved.ambient.get("random"):  # Dropout draws from torch's own generator.
        restore_random_state(random_state)
