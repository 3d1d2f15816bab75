"""Ops that answer a NaN with an exception on the CPU, and with a device-side assert under CUDA.

After that assert nothing can be read from the device, so the NaN could not be traced. It is raised here instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.tensors import is_ordinary

ASSERTING_OPS = frozenset(("binary_cross_entropy", "multinomial"))


def asserts_on_device(tensor: torch.Tensor) -> bool:
    """ROCm also counts as CUDA, but may be built without these asserts."""
    return tensor.is_cuda and torch.version.hip is None


def raise_before_op(name: str, args: Sequence[Any]) -> None:
    if name not in ASSERTING_OPS or not args or not isinstance(args[0], torch.Tensor):
        return
    if is_ordinary(args[0]) and asserts_on_device(args[0]) and args[0].isnan().any():
        raise RuntimeError(
            f"{name} got NaN, and needs probabilities between 0 and 1. tb_nanplugin raises this in place of CUDA's "
            "device-side assert, so that its report can say where the NaN came from"
        )


def asserts_inside(module: nn.Module, args: Sequence[Any]) -> bool:
    """Then the model around it needs its inner hooks at every step."""
    return type(module) is nn.BCELoss and any(isinstance(x, torch.Tensor) and asserts_on_device(x) for x in args[:1])


def raise_before_module(module: nn.Module, args: Sequence[Any]) -> None:
    if type(module) is nn.BCELoss and not internals.has_pre_hooks(module):  # A subclass or a hook may mend the input.
        raise_before_op("binary_cross_entropy", args)
