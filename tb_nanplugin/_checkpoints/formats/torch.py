"""PyTorch's files, loaded with `weights_only` so that none of a pickle's code runs."""

from __future__ import annotations

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tb_nanplugin._checkpoints.formats import pickled_containers, pickled_numpy
from tb_nanplugin._checkpoints.formats.trees import leaves
from tb_nanplugin._checkpoints.stored import Contents, StoredTensor, UnreadableError, float_dtype, require, slabs


def read_torch(path: Path) -> Contents:
    torch = require_torch()
    yield from tree_contents(torch, "", load_safely(torch, path), unnamed=path.stem)


def require_torch() -> Any:
    torch = require("torch", "PyTorch files")
    if torch.__version__ < "2.6":  # A TorchVersion, which compares as versions do.
        raise UnreadableError(f"weights_only is not safe in torch {torch.__version__}; upgrade it to 2.6 or later")
    return torch


def tree_contents(torch: Any, root: str, tree: Any, unnamed: str = "") -> Contents:
    for name, value, is_plain in leaves(root, tree, "."):
        if isinstance(value, torch.Tensor):
            yield _stored(torch, name or unnamed, value.detach())
        elif isinstance(value, pickled_numpy.PickledArray):
            yield StoredTensor.of_array(name or unnamed, value.array, is_plain=not value.array.shape)
        elif is_plain:
            yield StoredTensor.of_array(name or unnamed, value, is_plain=True)


def load_safely(torch: Any, file: Path | IO[bytes]) -> Any:
    stand_ins = [*pickled_containers.STAND_INS, *pickled_numpy.STAND_INS]
    try:
        with warnings.catch_warnings(), torch.serialization.safe_globals(stand_ins):
            warnings.simplefilter("ignore")
            can_map = isinstance(file, Path) and zipfile.is_zipfile(file)
            return torch.load(file, map_location="cpu", weights_only=True, mmap=can_map)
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


def has_floats(dtype: Any) -> bool:
    """Whether it can hold a NaN or an Inf, which no 4-bit float can."""
    return (dtype.is_floating_point or dtype.is_complex) and not str(dtype).startswith("torch.float4")


def _stored(torch: Any, name: str, tensor: Any) -> StoredTensor:
    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if tensor.is_meta or not has_floats(tensor.dtype):
        return StoredTensor(name, dtype, shape)
    if tensor.layout == torch.strided:
        return StoredTensor(name, dtype, shape, [chunks_of(torch, tensor)])
    sparse = tensor.to_sparse_coo().coalesce()

    def locate(position: int) -> tuple[int, ...]:
        entry, *within = map(int, np.unravel_index(position, sparse.values().shape))
        return (*sparse.indices()[:, entry].tolist(), *within)

    return StoredTensor(name, dtype, shape, [chunks_of(torch, sparse.values())], locate=locate)


def chunks_of(torch: Any, tensor: Any) -> Iterator[np.ndarray]:
    if tensor.is_complex():
        yield from slabs(tensor.to(torch.promote_types(tensor.dtype, torch.complex64)).numpy(force=True))
    else:  # By way of integers, since `numpy()` knows no bfloat16 or float8.
        bits = tensor.resolve_neg().view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
        yield from slabs(bits.view(float_dtype(str(tensor.dtype).removeprefix("torch."))))
