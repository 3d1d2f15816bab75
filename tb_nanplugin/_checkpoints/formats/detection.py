"""Tells a file's format. The contents decide, since `.ckpt` and `.keras` each stand for several."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from tb_nanplugin._checkpoints.formats.flax import read_flax
from tb_nanplugin._checkpoints.formats.hdf5 import read_hdf5, read_keras
from tb_nanplugin._checkpoints.formats.numpy import read_npy, read_npz
from tb_nanplugin._checkpoints.formats.orbax import read_orbax
from tb_nanplugin._checkpoints.formats.safetensors import read_safetensors
from tb_nanplugin._checkpoints.formats.tensorflow import read_tensorflow
from tb_nanplugin._checkpoints.formats.torch import read_torch
from tb_nanplugin._checkpoints.formats.torch_distributed import read_torch_distributed
from tb_nanplugin._checkpoints.names import SUFFIXES, folder_format
from tb_nanplugin._checkpoints.stored import Contents, UnreadableError

READERS: dict[str, Callable[[Path], Contents]] = {
    "tensorflow": read_tensorflow,
    "keras": read_keras,
    "hdf5": read_hdf5,
    "safetensors": read_safetensors,
    "pytorch": read_torch,
    "pytorch_distributed": read_torch_distributed,
    "orbax": read_orbax,
    "flax": read_flax,
    "npy": read_npy,
    "npz": read_npz,
}
KNOWN = (
    "TensorFlow checkpoints, SavedModels, the folders of Orbax and torch.distributed.checkpoint, "
    f"{', '.join(SUFFIXES[:-1])} and {SUFFIXES[-1]}"
)

_MSGPACK_TREE = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~]", re.DOTALL)
"""A map whose first key is text."""
_TENSORFLOW_TABLE = (0xDB4775248B80FB57).to_bytes(8, "little")
_TORCH_PICKLE = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def identify(path: Path) -> str:
    """A key of `READERS`."""
    if path.is_dir() and (kind := folder_format(os.listdir(path))) and kind in READERS:
        return kind
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise UnreadableError("not a regular file" if path.exists() else "no such file or directory")
    with path.open("rb") as file:
        start = file.read(64)
        file.seek(max(0, path.stat().st_size - len(_TENSORFLOW_TABLE)))
        end = file.read()
    if not start:
        raise UnreadableError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise UnreadableError("this is a Git LFS pointer; fetch the file itself with `git lfs pull`")
    if start.startswith(b"PK"):
        return _identify_archive(path)
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(b"\x89HDF") or path.suffix.lower() in (
        ".h5",
        ".hdf5",
    ):  # Its signature may follow a user's block.
        return "hdf5"
    if start[5:9] == b"\0\0\0{" or path.suffix.lower() == ".safetensors":
        return "safetensors"
    if end == _TENSORFLOW_TABLE:
        return "tensorflow"
    if _MSGPACK_TREE.match(start) or path.suffix.lower() == ".msgpack":
        return "flax"
    if start.startswith(b"\x80") and _TORCH_PICKLE in start:
        return "pytorch"
    if start.startswith(b"\x80"):
        raise UnreadableError("this is a plain pickle, which is never loaded since that may run its code")
    if path.suffix.lower() == ".index":
        raise UnreadableError("the checkpoint's index is truncated or damaged")
    if path.name.lower().endswith(SUFFIXES):
        raise UnreadableError(f"truncated, or of an unknown format in spite of its name; scan reads {KNOWN}")
    raise UnreadableError(f"unknown format; scan reads {KNOWN}")


def guess_format(path: Path) -> str | None:
    """For a file whose name says nothing. TensorFlow's index is found by name, together with its data."""
    try:
        return kind if (kind := identify(path)) != "tensorflow" else None
    except (UnreadableError, OSError):
        return None


def _identify_archive(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except zipfile.BadZipFile as error:
        raise UnreadableError("truncated or damaged: it begins as a zip archive, but has no directory") from error
    if any(member.endswith("/data.pkl") for member in members):
        return "pytorch"
    if "config.json" in members or "model.weights.h5" in members:
        return "keras"
    if path.suffix.lower() == ".npz" or any(member.endswith(".npy") for member in members):
        return "npz"
    raise UnreadableError(f"a zip archive of unknown format; scan reads {KNOWN}")
