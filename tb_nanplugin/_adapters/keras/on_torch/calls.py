"""A step function, what goes into it and what comes out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import torch

from tb_nanplugin._adapters.keras.internals import Model
from tb_nanplugin._adapters.torch.tensors import map_leaves, named_tensors
from tb_nanplugin._records.model import BatchPart, Role, Split
from tb_nanplugin._watch.protocol import StepFunction, role_of_argument

_KERAS_PARTS: dict[str, Role] = {"x": "input", "y": "target", "sample_weight": "target"}


class Part(NamedTuple):
    """A part is one tensor of a step's data or of its result."""

    name: str
    role: Role
    tensor: torch.Tensor


@dataclass(eq=False)
class StepCode:
    """The code of a step: Keras's function for one batch, or one that the user has wrapped."""

    run: Callable[[Any], Any]
    parts_of: Callable[[Any], list[Part]]
    models: Sequence[Model]
    split: Split | None = None
    """None where each call shows it, by taking a gradient or not."""
    is_compiled: bool = False
    is_custom: bool = True
    """The user wrote it, so it may compute its loss and update its weights in any way."""
    predicts: bool = False
    has_trained: bool = False
    last_result: Any = None
    """Kept only for Keras's logs."""


def as_tensors(data: Any) -> Any:
    """`train_on_batch` hands on NumPy arrays as they are."""

    def convert(leaf: Any) -> Any:
        return keras.ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" else leaf

    return map_leaves(data, convert)


def keras_parts(data: Any) -> list[Part]:
    values = data if isinstance(data, tuple | list) and len(data) <= len(_KERAS_PARTS) else (data,)
    return [
        Part(path, role, tensor)
        for (name, role), value in zip(_KERAS_PARTS.items(), values, strict=False)
        for path, tensor in _paths(value, name)
    ]


def argument_parts(step: StepFunction, data: tuple[Sequence[Any], Mapping[str, Any]]) -> list[Part]:
    try:
        arguments = dict(inspect.signature(step).bind(*data[0], **data[1]).arguments)
    except (TypeError, ValueError):  # It has no signature, or is about to raise by itself.
        arguments = {"args": data[0], **data[1]}
    named = (found for name, value in arguments.items() for found in _paths(value, name))
    return [Part(path, role_of_argument(path), tensor) for path, tensor in named]


def result_parts(result: Any, needs_loss: bool) -> list[Part]:
    """The entries of a dict are metrics. Where nothing else has shown the loss, it is a scalar that is returned."""
    result = map_leaves(result, lambda leaf: torch.tensor(leaf) if isinstance(leaf, np.floating) else leaf)
    is_logs = isinstance(result, Mapping)
    entries = result.items() if is_logs else enumerate(result if isinstance(result, tuple | list) else [result])
    parts = []
    for key, value in entries:
        value = torch.tensor(value, dtype=torch.float64, device="cpu") if isinstance(value, float) else value
        for name, tensor in _paths(value, str(key)):
            if needs_loss and not tensor.ndim and (not is_logs or "loss" in name):
                parts.append(Part("loss", "loss", tensor))
            elif is_logs:
                parts.append(Part(name, "metric", tensor))
    return parts


def returned_parts(result: Any, code: StepCode) -> list[Part]:
    """What a call returns, where no loss has followed. The numbers that a step of the user's logs stay metrics."""
    name = code.models[0].name if code.predicts else "output"
    return [Part(path, "output", tensor) for path, tensor in _paths(result, name) if code.predicts or tensor.ndim]


def batch_part(parts: Sequence[Part]) -> BatchPart:
    """The first tensor gives the rows, and the length of a sequence of tokens or of features."""
    first = next((part.tensor for part in parts if part.tensor.ndim), None)
    if first is None:
        return BatchPart(None, 0, None)
    is_sequence = first.ndim == 2 + first.is_floating_point()
    return BatchPart(len(first), 0, len(first), positions=first.shape[1] if is_sequence else None)


def _paths(value: Any, name: str) -> list[tuple[str, torch.Tensor]]:
    return [(name + path.replace(".", "/"), tensor) for path, tensor in named_tensors(value)]
