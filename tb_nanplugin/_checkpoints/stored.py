"""What the reader of each format hands over."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

CHUNK_BYTES = 2 << 20
"""Small enough to be still in the processor's cache when it is looked at."""
THREADS = min(4, os.cpu_count() or 1)
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])
"""Stands for the commonest dtype that NumPy lacks: importing ml_dtypes takes longer than scanning 4 GB."""


class UnreadableError(Exception):
    """Its text is the cause, in words for the user. A reader yields one to give up on a single tensor."""

    @classmethod
    def wrapping(cls, error: Exception) -> UnreadableError:
        if isinstance(error, cls):
            return error
        if isinstance(error, PermissionError):
            return cls("permission denied")
        if isinstance(error, MemoryError):
            return cls("a tensor does not fit in memory")
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        return cls(
            f"cannot be read ({detail})" if getattr(error, "errno", None) else f"truncated or damaged ({detail})"
        )


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, whose elements are read only when its parts are iterated."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    parts: Sequence[Iterable[np.ndarray]] = ()
    """The elements in row-major order, in parts that may be read side by side, of chunks that are each valid until
    the next is taken. Empty if the dtype has no NaN or Inf."""
    alias: str | None = None
    is_plain: bool = False
    """Python numbers beside the tensors: settings and bookkeeping."""
    locate: Callable[[int], tuple[int, ...]] | None = None
    """For a sparse tensor, the index of its n-th stored element."""

    @classmethod
    def of_array(cls, name: str, array: Any, **details: Any) -> StoredTensor:
        """From a NumPy array, or anything on disk that is sliced like one."""
        return cls(name, array.dtype.name, array.shape, [slabs(array)] if is_inexact(array.dtype) else (), **details)


Contents = Iterator[StoredTensor | UnreadableError]


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or "float" in dtype.name


def slabs(array: Any, outer: tuple[int, ...] = (), slab_bytes: int = CHUNK_BYTES) -> Iterator[np.ndarray]:
    """Flat pieces of `array[outer]` in row-major order, whatever its order in memory."""
    shape = array.shape[len(outer) :]
    row_bytes = math.prod(shape[1:]) * array.dtype.itemsize
    if not shape:
        yield np.ravel(array[outer])
    elif row_bytes > slab_bytes:
        for row in range(shape[0]):
            yield from slabs(array, (*outer, row), slab_bytes)
    elif row_bytes:
        rows = slab_bytes // row_bytes
        for start in range(0, shape[0], rows):
            yield np.ravel(array[(*outer, slice(start, start + rows))])


def float_dtype(name: str) -> np.dtype:
    """Also those that NumPy lacks."""
    if name == "bfloat16":
        return BFLOAT16_BITS
    if hasattr(np, name):
        return np.dtype(name)
    if narrow := getattr(require("ml_dtypes", f"{name} tensors"), name, None):
        return np.dtype(narrow)
    raise UnreadableError(f"cannot decode {name} values; a newer ml_dtypes may")


def require(library: str, purpose: str, package: str | None = None) -> Any:
    """`package` is the one to install, if that has another name."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        if error.name != library:
            raise UnreadableError(f"reading {purpose} needs {library}, which fails to import ({error})") from error
        raise UnreadableError(
            f"reading {purpose} needs {library}, which is not installed: pip install {package or library}"
        ) from error
