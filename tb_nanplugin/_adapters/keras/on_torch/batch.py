"""What goes into a Keras step, and the loss that comes of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tb_nanplugin._adapters.torch.names import Named
from tb_nanplugin._adapters.torch.observe import device_asserts
from tb_nanplugin._adapters.torch.observe.outside import DIFFERENTIATIONS
from tb_nanplugin._adapters.torch.tensors import map_leaves, named_tensors, tensors_in
from tb_nanplugin._watch.patching import patched

_PARTS = ("x", "y", "sample_weight")


def as_tensors(data: Any) -> Any:
    """`train_on_batch` hands on NumPy arrays as they are."""

    def convert(leaf: Any) -> Any:
        return keras.ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" else leaf

    return map_leaves(data, convert)


def named_parts(data: Any) -> list[Named]:
    parts = data if isinstance(data, tuple | list) and len(data) <= len(_PARTS) else (data,)
    found = (named for name, part in zip(_PARTS, parts, strict=False) for named in named_tensors(part, name))
    return [(name.replace(".", "/"), tensor) for name, tensor in found]


class LossWatch:
    """Shows each loss to `receive`: what `compute_loss` returns, or what a custom step differentiates."""

    def __init__(self, model: Any, receive: Callable[[torch.Tensor], object], custom: bool) -> None:
        self._model, self._receive = model, receive
        self._compute: Any = getattr(model, "compute_loss", None)
        self._custom = custom
        self._computed = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._computed = False
        with (
            patched(self._model, "compute_loss", self._compute_loss),
            _BeforeBackward(self._differentiated) if self._custom else contextlib.nullcontext(),
        ):
            yield

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        at_risk = not torch.compiler.is_dynamo_compiling() and any(
            map(device_asserts.asserts_on_device, tensors_in((args, kwargs)))
        )
        with _BeforeDeviceAssert() if at_risk else contextlib.nullcontext():
            loss = self._compute(*args, **kwargs)
        if isinstance(loss, torch.Tensor):
            self._computed = True
            self._receive(loss)
        return loss

    def _differentiated(self, roots: Any) -> None:
        computed, self._computed = self._computed, False
        for root in tensors_in(roots):
            if not computed and root.numel() == 1:
                self._receive(root)


class _BeforeDeviceAssert(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device_asserts.raise_before_op(getattr(func, "__name__", ""), args)
        return func(*args, **(kwargs or {}))


class _BeforeBackward(TorchFunctionMode):
    def __init__(self, receive: Callable[[Any], None]) -> None:
        super().__init__()
        self._receive = receive

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DIFFERENTIATIONS:
            self._receive(args[0])
        return func(*args, **(kwargs or {}))
