"""Turns the tensors in a structure into what a capsule can hold, and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tb_nanplugin._adapters.torch.replay.objects import copy_object
from tb_nanplugin._adapters.torch.replay.tape import Given
from tb_nanplugin._adapters.torch.tensors import dtype_name, is_sparse, map_leaves, to_numpy
from tb_nanplugin._watch.protocol import Fields, Stored, is_plain_object

_MAX_DEPTH = 4


class Packer:
    """The packer stores each tensor once. `values` has, by id, what some of them held earlier."""

    def __init__(self, values: Mapping[int, torch.Tensor]) -> None:
        self._values = values
        self._stored: dict[int, tuple[Any, Stored]] = {}

    def stored(self, source: torch.Tensor | Given) -> Stored:
        if id(source) not in self._stored:
            held = source.tensor if isinstance(source, Given) else self._values.get(id(source), source)
            array, dtype = _record_of(held) if is_sparse(held) else to_numpy(held), dtype_name(held.dtype)
            narrow = None if dtype == array.dtype.name else dtype
            self._stored[id(source)] = (source, Stored(array, str(held.device), source.requires_grad, narrow))
        return self._stored[id(source)][1]

    def dense(self, source: torch.Tensor | Given) -> Stored:
        """For a key that users read with NumPy."""
        stored = self.stored(source)
        return replace(stored, value=to_numpy(_from_record(stored.value))) if stored.value.dtype.names else stored

    def pack(self, structure: Any, depth: int = 0) -> Any:
        return map_leaves(structure, lambda leaf: self._pack_leaf(leaf, depth))

    def _pack_leaf(self, leaf: Any, depth: int) -> Any:
        if isinstance(leaf, torch.Tensor | Given):
            return self.stored(leaf)
        if is_plain_object(leaf) and depth < _MAX_DEPTH:
            whole = leaf if depth else copy_object(leaf, lambda tensor: tensor)  # The tape may hold a cache in part.
            return Fields(type(leaf), self.pack(vars(whole), depth + 1))
        return str(leaf) if isinstance(leaf, torch.device) else leaf


def tensor(stored: Stored) -> torch.Tensor:
    made = _from_record(stored.value) if stored.value.dtype.names else torch.from_numpy(stored.value)
    dtype = getattr(torch, stored.dtype) if stored.dtype else None
    return made.to(_nearest_device(stored.device), dtype).requires_grad_(stored.requires_grad)


def may_build(cls: type) -> bool:
    """Such as a cache of keys and values. Setting an attribute must run no code."""
    members = [item for base in cls.__mro__[:-1] for item in vars(base).items()]
    has_code = any(name in ("__new__", "__call__") or getattr(member, "fset", None) for name, member in members)
    return not has_code and cls.__dictoffset__ != 0


def _record_of(sparse: torch.Tensor) -> np.ndarray:
    """One array for all of its parts."""
    coo = sparse.detach().to_sparse_coo().coalesce()
    parts = {"indices": to_numpy(coo.indices()), "values": to_numpy(coo.values()), "shape": np.array(coo.shape)}
    parts["is_csr"] = np.array(sparse.layout is torch.sparse_csr)
    return np.array(tuple(parts.values()), [(name, part.dtype, part.shape) for name, part in parts.items()])


def _from_record(record: np.ndarray) -> torch.Tensor:
    indices, values = (torch.from_numpy(record[part].copy()) for part in ("indices", "values"))
    coo = torch.sparse_coo_tensor(indices, values, record["shape"].tolist(), check_invariants=True).coalesce()
    return coo.to_sparse_csr() if record["is_csr"] else coo


def _nearest_device(name: str | None) -> torch.device:
    device = torch.device(name or "cpu")
    backend = getattr(torch, device.type, None)
    if backend is None or not backend.is_available():
        return torch.device("cpu")
    return device if (device.index or 0) < backend.device_count() else torch.device(device.type)
