"""Keras on the torch backend: Keras says where a step begins and ends, and the PyTorch adapter's parts look into it.

Each step runs between a copy of the variables and a reading of them. The copy serves the replay, and undoes the step.
"""

from __future__ import annotations

from collections.abc import Sequence

from tb_nanplugin._adapters.keras.internals import Model, Optimizer
from tb_nanplugin._adapters.keras.on_torch.adapter import KerasTorchAdapter
from tb_nanplugin._watch.protocol import Core


def attach(core: Core, models: Sequence[Model], optimizers: Sequence[Optimizer]) -> KerasTorchAdapter:
    return KerasTorchAdapter(core, models, optimizers)
