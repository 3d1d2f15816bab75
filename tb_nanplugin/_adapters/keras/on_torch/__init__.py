"""Keras on the torch backend: Keras says where a step begins and ends, and the PyTorch adapter's parts look into it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tb_nanplugin._adapters.keras.on_torch.adapter import KerasTorchAdapter
from tb_nanplugin._watch.session import Session


def attach(session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> KerasTorchAdapter:
    return KerasTorchAdapter(session, models, optimizers)
