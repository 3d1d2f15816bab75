"""safetensors."""

from __future__ import annotations

import contextlib
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tb_nanplugin._checkpoints.stored import (
    CHUNK_BYTES,
    THREADS,
    Contents,
    StoredTensor,
    UnreadableError,
    float_dtype,
    require,
)

_FLOATS = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_ALWAYS_FINITE = ("I", "U", "BOOL", "F4", "F6")


def read_safetensors(path: Path) -> Contents:
    """The library checks the file and lists its tensors, and the bytes are then read in pieces.

    Its own `get_tensor` copies a whole tensor, out of a memory map that leaves the whole file resident.
    """
    with require("safetensors", "safetensors files").safe_open(path, "numpy") as checked:
        names = checked.keys()
    with contextlib.ExitStack() as stack:
        readers = [_Reader(stack.enter_context(path.open("rb"))) for _ in range(THREADS)]
        header_bytes = int.from_bytes(readers[0].file.read(8), "little")
        header = json.loads(readers[0].file.read(header_bytes))
        for name in sorted(names, key=lambda name: header[name]["data_offsets"]):
            code, shape = header[name]["dtype"], tuple(header[name]["shape"])
            start, end = (8 + header_bytes + offset for offset in header[name]["data_offsets"])
            if code in _FLOATS:
                yield StoredTensor(name, _FLOATS[code], shape, _share_out(readers, start, end, _FLOATS[code]))
            elif code.startswith(_ALWAYS_FINITE):
                yield StoredTensor(name, code, shape)
            else:
                yield UnreadableError(f"{name} has the unknown dtype {code}")


class _Reader:
    """One thread's file and buffer."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.file = file
        self._buffer = np.empty(CHUNK_BYTES, np.uint8)

    def chunks(self, start: int, end: int, dtype_name: str) -> Iterator[np.ndarray]:
        dtype = float_dtype(dtype_name)
        self.file.seek(start)
        for position in range(start, end, CHUNK_BYTES):
            chunk = self._buffer[: end - position]
            if self.file.readinto(chunk.data) < len(chunk):
                raise UnreadableError("the file was truncated while it was being read")
            yield chunk.view(dtype)


def _share_out(readers: list[_Reader], start: int, end: int, dtype_name: str) -> list[Iterator[np.ndarray]]:
    share = CHUNK_BYTES * max(1, math.ceil((end - start) / CHUNK_BYTES / len(readers)))
    starts = zip(readers, range(start, end, share), strict=False)
    return [reader.chunks(first, min(first + share, end), dtype_name) for reader, first in starts]
