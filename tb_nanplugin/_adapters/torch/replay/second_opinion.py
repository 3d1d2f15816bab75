"""Runs an op that failed on an accelerator again on the CPU, to tell a fault of the device from one of the model."""

from __future__ import annotations

from typing import Any

import torch

from tb_nanplugin._adapters.torch.screen import reduction
from tb_nanplugin._adapters.torch.tensors import is_inexact, map_leaves, tensors_in

_MAX_ELEMENTS = 1 << 24
"""A CPU may need minutes for a larger op, and nothing can interrupt it."""


def is_finite_on_cpu(op: Any, args: Any, kwargs: Any) -> bool:
    """False wherever there is nothing to compare with. The op must not have written to its arguments."""
    tensors = tensors_in((args, kwargs))
    if all(map(reduction.in_host_memory, tensors)) or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    if sum(tensor.numel() for tensor in tensors) > _MAX_ELEMENTS:
        return False
    try:
        args, kwargs = map_leaves((args, kwargs), _on_cpu)
        return all(result.isfinite().all() for result in tensors_in(op(*args, **kwargs)) if is_inexact(result))
    except Exception:  # The CPU lacks the op, or lacks it for this dtype.
        return False


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, torch.device):
        return torch.device("cpu")
    return leaf.to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf
