"""The part of a run's setting that PyTorch knows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from tb_nanplugin._adapters.torch.names import Inventory
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.optimizers import groups_of
from tb_nanplugin._adapters.torch.tensors import dtype_name
from tb_nanplugin._watch.protocol import TrainingSetting


def accelerators_among(weights: Iterable[torch.Tensor]) -> list[torch.device]:
    return sorted({weight.device for weight in weights if weight.device.type not in ("cpu", "meta")}, key=str)


def device_setting(devices: list[torch.device], ranks: int) -> TrainingSetting:
    device = devices[0] if devices else torch.device("cpu")
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return TrainingSetting(
        framework="torch",
        device_kind=name_of(device) if name_of else device.type.upper(),
        driver=f"CUDA {torch.version.cuda}" if torch.version.cuda else torch.version.hip,
        devices=max(1, len(devices)) * ranks,
        replicas=ranks,
    )


def training_setting(inventory: Inventory, first_step: Sequence[Round], ranks: int) -> TrainingSetting:
    parts = [part for round_ in first_step for part in round_.micro_batches]
    ambients = (call.ambient for part in parts for call in part.calls)
    autocast = next((dtype for ambient in ambients for dtype in ambient.autocast.values() if dtype), None)
    dtype = next((weight.dtype for _, weight in inventory.weights() if weight.is_floating_point()), None)
    seat = min((seat for round_ in first_step for seat in round_.seats), default=0)
    optimizer = inventory.optimizers[seat] if inventory.optimizers else None
    group = next(iter(groups_of(optimizer)), {}) if optimizer else {}
    rate, epsilon = group.get("max_lr", group.get("initial_lr", group.get("lr"))), group.get("eps")
    return TrainingSetting(
        replicas=ranks,
        rows_per_replica=parts[0].size,
        dtype_policy=f"mixed_{dtype_name(autocast)}" if autocast else dtype_name(dtype) if dtype else None,
        compiled=any(part.is_compiled for part in parts),
        optimizer=type(optimizer).__name__ if optimizer else None,
        learning_rate=None if rate is None else float(rate),
        epsilon=epsilon if isinstance(epsilon, float) else None,
    )
