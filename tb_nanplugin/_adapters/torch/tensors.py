"""Finding the tensors in a value, and getting at their elements."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._watch.protocol import arrays_held_by

_ATOMS = frozenset((type(None), bool, int, float, str, slice, torch.dtype, torch.device))
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_DENSE_ELEMENTS = 1 << 22
_WIDENED_ELEMENTS = 1 << 22

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
REDUCIBLE = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
DROPPING_NAN = {"mps", "xla"}
"""The devices whose minimum, maximum and norm of order inf may pass over a NaN."""


def named_tensors(value: Any, name: str = "") -> list[tuple[str, torch.Tensor]]:
    """Through tuples, lists, mappings and dataclasses, with paths such as `batch.image`."""
    if isinstance(value, torch.Tensor):
        return [(name, value)]
    return [found for key, item in _items(value) for found in named_tensors(item, f"{name}.{key}")]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[torch.Tensor] = []
    for item in value if type(value) in (tuple, list) else [item for _, item in _items(value)]:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif type(item) not in _ATOMS:
            found += tensors_in(item)
    return found


def results_in(value: Any) -> list[torch.Tensor]:
    """Of what a call returns, which may hold objects such as a distribution."""
    if isinstance(value, torch.Tensor):
        return [value]
    if items := _items(value):
        return [tensor for _, item in items for tensor in results_in(item)]
    return [] if type(value) in _ATOMS else arrays_held_by(value, torch.is_tensor)


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A like structure, with each leaf converted."""
    kind = type(value)
    if kind in PLAIN_TYPES:
        return convert(value)
    if kind is tuple or kind is list:
        return kind([item if type(item) in _ATOMS else map_leaves(item, convert) for item in value])
    if kind is dict:
        return {key: item if type(item) in _ATOMS else map_leaves(item, convert) for key, item in value.items()}
    if isinstance(value, torch.Tensor) or kind is torch.Size or not (items := _items(value)):
        return convert(value)
    converted = {key: map_leaves(item, convert) for key, item in items}
    if isinstance(value, tuple):
        return type(value)(*converted.values()) if hasattr(value, "_fields") else tuple(converted.values())
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return converted
    result = copy.copy(value)
    for key, item in converted.items():
        if isinstance(value, Mapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result


def _items(value: Any) -> list[tuple[Any, Any]]:
    if type(value) in _ATOMS:
        return []
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if hasattr(type(value), "__dataclass_fields__"):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def is_packed(tensor: torch.Tensor) -> bool:
    """bitsandbytes may keep 4-bit weights in a tensor of a float dtype, whose bit patterns are no numbers."""
    return getattr(tensor, "quant_state", None) is not None


def stored_bytes(tensor: torch.Tensor) -> int:
    """Of a sparse tensor, only the values."""
    if tensor.is_nested:
        return 0
    return (
        tensor if tensor.layout not in _SPARSE else internals.stored_values(tensor.detach())
    ).numel() * tensor.dtype.itemsize


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in _SPARSE


def is_too_sparse(tensor: torch.Tensor) -> bool:
    """Whether it must not be made dense."""
    return tensor.layout in _SPARSE and tensor.numel() > _DENSE_ELEMENTS


def are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Element for element, with NaN like NaN."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return bool(((one == other) | ((one != one) & (other != other))).all())


def form_of(tensors: Sequence[torch.Tensor]) -> object:
    """It changes when they are converted, moved or resized. None where that cannot be told in a few calls."""
    try:
        return list(map(attrgetter("nbytes"), tensors)), tensors[0].dtype, tensors[0].device, type(tensors[0])
    except (RuntimeError, ValueError):  # A sparse or a lazy tensor has no size in bytes.
        return None


def is_ordinary(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    return plain and not tensor.is_nested and not internals.is_transformed(tensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """What this process holds of a tensor, detached. None if it has no elements that can be read."""
    if is_packed(tensor):
        return None
    if type(tensor) not in PLAIN_TYPES:
        if torch.nn.parameter.is_lazy(tensor):
            return None
        if hasattr(tensor, "to_local"):
            return local_part(tensor.detach().to_local())
        if tensor.is_nested:
            return local_part(tensor.detach().values())
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        tensor = tensor.as_subclass(torch.Tensor)
    if tensor.is_meta or internals.is_transformed(tensor) or internals.is_implied_zero(tensor):
        return None
    return tensor.detach().values() if tensor.is_nested else tensor.detach()


def reducible(local: torch.Tensor) -> torch.Tensor:
    """A tensor with the same extremes, that `aminmax` reads without a copy. float8 is widened piece by piece."""
    if local.layout is not torch.strided:
        local = internals.stored_values(local)
    if local.dtype not in REDUCIBLE:
        local = torch.view_as_real(local.resolve_conj()) if local.is_complex() else local
    if not local.is_contiguous():
        local = local.permute(sorted(range(local.ndim), key=local.stride, reverse=True))
    if local.dtype in REDUCIBLE:
        return local
    pieces = local.reshape(-1).split(_WIDENED_ELEMENTS) if local.numel() else ()
    return torch.cat([extremes_of(piece.float()) for piece in pieces]) if pieces else local.float()


def extremes_of(values: torch.Tensor) -> torch.Tensor:
    """The lowest and the highest. Both are NaN if any value is, on every device."""
    extremes = torch.stack(torch.aminmax(values))
    return extremes.masked_fill(values.isnan().any(), torch.nan) if values.device.type in DROPPING_NAN else extremes


def peaks_of(tensors: list[Any]) -> torch.Tensor:
    """The largest magnitude of each, of tensors with one dtype and device. It keeps a NaN."""
    if tensors[0].device.type in DROPPING_NAN:
        low, high = torch.stack([extremes_of(tensor.detach()) for tensor in tensors]).abs().unbind(1)
        return torch.where(low > high, low, high)
    return internals.largest_magnitudes(tensors)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Of a large sparse tensor, only the stored values."""
    local = local_part(tensor)
    if local is None:
        return np.zeros(0, np.float32)
    if local.layout is not torch.strided:
        local = internals.stored_values(local) if is_too_sparse(local) else local.to_dense()
    if local.is_floating_point() and local.dtype not in (torch.float16, torch.float32, torch.float64):
        local = local.float()
    return local.numpy(force=True)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    return f"{'GPU' if device.type == 'cuda' else device.type.upper()}:{device.index or 0}"


def leaves_behind(roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors to whose `grad` a backward pass from here would add."""
    seen = {root.grad_fn for root in roots if root.grad_fn}
    frontier = list(seen)
    while frontier:
        for node, _ in frontier.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                frontier.append(node)
    return [node.variable for node in seen if hasattr(node, "variable")]


def is_same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one is other or memory_of(one) == memory_of(other) != 0


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_ordinary(tensor) else 0
