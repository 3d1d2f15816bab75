"""The part of a run's setting that PyTorch knows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from tb_nanplugin._adapters.torch.names import Inventory
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.tensors import dtype_name
from tb_nanplugin._watch.protocol import TrainingSetting


def accelerators_among(weights: Iterable[torch.Tensor]) -> list[torch.device]:
    return sorted({weight.device for weight in weights if weight.device.type not in ("cpu", "meta")}, key=str)


def device_setting(devices: list[torch.device], ranks: int) -> TrainingSetting:
    return TrainingSetting("torch", **describe_devices(devices, ranks))


def describe_devices(devices: list[torch.device], ranks: int) -> dict[str, Any]:  # TRANSITION
    device = devices[0] if devices else torch.device("cpu")
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return {
        "device_kind": name_of(device) if name_of else device.type.upper(),
        "devices": max(1, len(devices)) * ranks,
        "replicas": ranks,
        "driver": f"CUDA {torch.version.cuda}" if torch.version.cuda else torch.version.hip,
    }


def describe_training(inventory: Inventory, first: Round) -> dict[str, Any]:
    passes = [call for call in first.tape.calls if call.is_pass]
    autocast = next((dtype for call in passes for dtype in call.ambient.autocast.values() if dtype), None)
    dtype = next((weight.dtype for _, weight in inventory.weights() if weight.is_floating_point()), None)
    setting = {
        "framework": "torch",
        "dtype_policy": f"mixed_{dtype_name(autocast)}" if autocast else dtype and dtype_name(dtype),
        "compiled": first.compiled,
        "batch_size": first.batch_size,
    }
    if inventory.optimizers:
        optimizer = inventory.optimizers[0]
        group = optimizer.param_groups[0]
        rate, epsilon = group.get("max_lr", group.get("initial_lr", group.get("lr"))), group.get("eps")
        setting |= {
            "optimizer": type(optimizer).__name__,
            "learning_rate": None if rate is None else float(rate),
            "epsilon": epsilon if isinstance(epsilon, float) else None,
        }
    return setting


def updates_so_far(optimizer: Any) -> int:
    """Adam and its kin count them, and their `state_dict` carries the count through a checkpoint."""
    counts = [state["step"] for state in optimizer.state.values() if isinstance(state, dict) and "step" in state]
    return int(max(counts, default=0))
