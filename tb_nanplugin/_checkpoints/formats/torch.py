"""PyTorch's files, loaded with `weights_only` so that none of a pickle's code runs."""

from __future__ import annotations

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tb_nanplugin._checkpoints.formats.pickled_numpy import STAND_INS, PickledArray
from tb_nanplugin._checkpoints.stored import Contents, StoredTensor, UnreadableError, float_dtype, require, slabs


def read_torch(path: Path) -> Contents:
    torch = require("torch", "PyTorch files")
    if torch.__version__ < "2.6":  # A TorchVersion, which compares as versions do.
        raise UnreadableError(f"weights_only is not safe in torch {torch.__version__}; upgrade it to 2.6 or later")
    for name, value in _leaves("", _load(torch, path), set()):
        name = name or path.stem
        if isinstance(value, torch.Tensor):
            yield _stored(torch, name, value.detach())
        elif isinstance(value, PickledArray):
            yield StoredTensor.of_array(name, value.array, is_plain=not value.array.shape)
        elif isinstance(value, float | complex | np.ndarray):
            yield StoredTensor.of_array(name, np.asarray(value), is_plain=True)


def _load(torch: Any, path: Path) -> Any:
    try:
        with warnings.catch_warnings(), torch.serialization.safe_globals([argparse.Namespace, *STAND_INS]):
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError) as error:
        # PyTorch's own text mostly tells how to turn the protection off.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"its pickle would call {refused[1]}"
        elif "TorchScript" in str(error):
            cause = "it is a TorchScript program"
        elif detail := re.search(r"WeightsUnpickler error:\s*(.*)", str(error)):
            raise UnreadableError(f"damaged, or no pickle that weights_only can load ({detail[1]})") from error
        else:
            raise
        raise UnreadableError(f"{cause}, and scan never runs a file's code; save a state_dict instead") from error


def _leaves(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    value = vars(value) if isinstance(value, argparse.Namespace) else value
    if not isinstance(value, Mapping | list | tuple):
        yield name, value
    elif value and not isinstance(value, Mapping) and all(type(item) is float for item in value):
        yield name, np.array(value)
    elif id(value) not in seen:  # A pickle may hold itself.
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}" if name else str(key), item, seen)


def _stored(torch: Any, name: str, tensor: Any) -> StoredTensor:
    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()) or dtype.startswith("float4"):
        return StoredTensor(name, dtype, shape)
    if tensor.layout == torch.strided:
        return StoredTensor(name, dtype, shape, [_chunks(torch, tensor)])
    sparse = tensor.to_sparse_coo().coalesce()

    def locate(position: int) -> tuple[int, ...]:
        entry, *within = map(int, np.unravel_index(position, sparse.values().shape))
        return (*sparse.indices()[:, entry].tolist(), *within)

    return StoredTensor(name, dtype, shape, [_chunks(torch, sparse.values())], locate=locate)


def _chunks(torch: Any, tensor: Any) -> Iterator[np.ndarray]:
    if tensor.is_complex():
        yield from slabs(tensor.to(torch.promote_types(tensor.dtype, torch.complex64)).numpy(force=True))
    else:  # By way of integers, since `numpy()` knows no bfloat16 or float8.
        bits = tensor.resolve_neg().view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
        yield from slabs(bits.view(float_dtype(str(tensor.dtype).removeprefix("torch."))))
