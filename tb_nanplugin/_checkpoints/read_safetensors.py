"""safetensors."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from tb_nanplugin._checkpoints.stored import CHUNK_BYTES, Contents, StoredTensor, UnreadableError, float_dtype, require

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
    with path.open("rb", buffering=0) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        buffer = np.empty(CHUNK_BYTES, np.uint8)
        for name in sorted(names, key=lambda name: header[name]["data_offsets"]):
            code, shape = header[name]["dtype"], tuple(header[name]["shape"])
            if code in _FLOATS:
                start = 8 + header_bytes + header[name]["data_offsets"][0]
                yield StoredTensor(name, _FLOATS[code], shape, _chunks(file, start, _FLOATS[code], shape, buffer))
            elif code.startswith(_ALWAYS_FINITE):
                yield StoredTensor(name, code, shape)
            else:
                yield UnreadableError(f"{name} has the unknown dtype {code}")


def _chunks(file: IO[bytes], start: int, name: str, shape: tuple[int, ...], buffer: np.ndarray) -> Iterator[np.ndarray]:
    dtype = float_dtype(name)
    file.seek(start)
    for left in range(math.prod(shape) * dtype.itemsize, 0, -len(buffer)):
        piece, filled = buffer[:left], 0
        while filled < len(piece):
            if not (count := file.readinto(piece[filled:])):  # type: ignore[attr-defined]
                raise UnreadableError("the file was truncated while it was being read")
            filled += count
        yield piece.view(dtype)
