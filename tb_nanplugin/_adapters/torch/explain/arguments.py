"""Copies a call's arguments, which it may write to, and names them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from tb_nanplugin._adapters.torch.names import Named
from tb_nanplugin._adapters.torch.replay.objects import copy_object
from tb_nanplugin._adapters.torch.tensors import map_leaves, named_tensors
from tb_nanplugin._watch.protocol import is_plain_object, role_of_argument

_NOT_COPIED = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
"""These belong to the variables, and are put back with them."""


class Arguments:
    """The copies for one run. `array_dtype` is for floating NumPy arrays, and None leaves all arrays as they are."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, array_dtype: torch.dtype | None, all_vary: bool
    ) -> None:
        self.named: list[Named] = []
        self.leaves: list[torch.Tensor] = []
        """Those that take a gradient."""
        self._array_dtype, self._all_vary = array_dtype, all_vary
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By id, each original with its copy. Attention's fast path asks whether two arguments are one."""
        names = _positional_names(function)
        self.args = [self._copy(names[i] if i < len(names) else "input", value) for i, value in enumerate(args)]
        self.kwargs = {name: self._copy(name, value) for name, value in kwargs.items()}

    def _copy(self, name: str, value: Any) -> Any:
        value = map_leaves(value, self._as_tensor)
        paths = {id(tensor): path for path, tensor in named_tensors(value, name)}

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            path = paths.get(id(tensor), name)
            if isinstance(tensor, nn.Parameter):
                self.named.append((path, tensor))
                return tensor
            if id(tensor) not in self._copies:
                may_vary = self._all_vary and tensor.is_floating_point() and role_of_argument(path) == "input"
                copy = tensor.detach().clone()
                if tensor.requires_grad or may_vary:  # The function may write to one that was no leaf.
                    self.leaves.append(copy.requires_grad_())
                    copy = copy if tensor.requires_grad and tensor.is_leaf else copy.clone()
                self._copies[id(tensor)] = (tensor, copy)
                self.named.append((path, copy))
            return self._copies[id(tensor)][1]

        def copy_leaf(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return copy_tensor(leaf)
            is_data = is_plain_object(leaf) and not isinstance(leaf, _NOT_COPIED)
            return copy_object(leaf, copy_tensor) if is_data else leaf

        return map_leaves(value, copy_leaf)

    def _as_tensor(self, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        if self._array_dtype is None or leaf.dtype.kind not in "biufc":
            return leaf.copy()
        return torch.tensor(leaf.copy(), dtype=self._array_dtype if leaf.dtype == np.float64 else None)


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except (TypeError, ValueError):  # TorchScript and C functions have none.
        return []
    return [name for name, parameter in parameters.items() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
