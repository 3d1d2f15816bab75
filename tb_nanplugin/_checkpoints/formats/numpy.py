"""`.npy` and `.npz`."""

from __future__ import annotations

from pathlib import Path
from typing import IO, Any

import numpy as np

from tb_nanplugin._checkpoints.stored import Contents, StoredTensor, UnreadableError, is_inexact


def read_npy(path: Path) -> Contents:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        raise _explained(path.stem, error) from error
    yield from array_contents(path.stem, array)


def read_npz(file: Path | IO[bytes]) -> Contents:
    with np.load(file, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                array = archive[name]
            except ValueError as error:
                yield _explained(name, error)
                continue
            if isinstance(array, np.ndarray):
                yield from array_contents(name, array)


def array_contents(name: str, array: Any) -> Contents:
    if array.dtype.names:
        for field in array.dtype.names:
            yield from array_contents(f"{name}.{field}", array[field])
    elif array.dtype.kind == "V" and not is_inexact(array.dtype):
        yield UnreadableError(f"{name} was saved as raw bytes, as happens to bfloat16; save it as float32")
    else:
        yield StoredTensor.of_array(name, array)


def _explained(name: str, error: ValueError) -> UnreadableError:
    if "object" in str(error).lower():
        return UnreadableError(f"{name} holds pickled Python objects, which are never loaded")
    return UnreadableError(f"{name} is truncated or damaged ({error})")
