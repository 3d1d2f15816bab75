"""Tells a file's format. The contents decide, since `.ckpt` and `.keras` each stand for several."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from pathlib import Path

from tb_nanplugin._checkpoints.formats.hdf5 import read_hdf5, read_keras
from tb_nanplugin._checkpoints.formats.numpy import read_npy, read_npz
from tb_nanplugin._checkpoints.formats.safetensors import read_safetensors
from tb_nanplugin._checkpoints.formats.tensorflow import read_tensorflow
from tb_nanplugin._checkpoints.formats.torch import read_torch
from tb_nanplugin._checkpoints.stored import Contents, UnreadableError

READERS: dict[str, Callable[[Path], Contents]] = {
    "tensorflow": read_tensorflow,
    "keras": read_keras,
    "hdf5": read_hdf5,
    "safetensors": read_safetensors,
    "pytorch": read_torch,
    "npy": read_npy,
    "npz": read_npz,
}
SUFFIXES = (".keras", ".h5", ".hdf5", ".safetensors", ".pt", ".pth", ".pth.tar", ".ckpt", ".npy", ".npz")
KNOWN = f"TensorFlow checkpoints, SavedModels, {', '.join(SUFFIXES[:-1])} and {SUFFIXES[-1]}"

_TENSORFLOW_TABLE = (0xDB4775248B80FB57).to_bytes(8, "little")
_TORCH_PICKLE = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def identify(path: Path) -> str:
    """A key of `READERS`."""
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
    if start.startswith(b"\x89HDF") or path.suffix in (".h5", ".hdf5"):  # Its signature may follow a user's block.
        return "hdf5"
    if start[5:9] == b"\0\0\0{" or path.suffix == ".safetensors":
        return "safetensors"
    if end == _TENSORFLOW_TABLE:
        return "tensorflow"
    if start.startswith(b"\x80") and _TORCH_PICKLE in start:
        return "pytorch"
    if start.startswith(b"\x80"):
        raise UnreadableError("this is a plain pickle, which is never loaded since that may run its code")
    if path.suffix == ".index":
        raise UnreadableError("the checkpoint's index is truncated or damaged")
    if path.name.endswith(SUFFIXES):
        raise UnreadableError(f"truncated, or of an unknown format in spite of its name; scan reads {KNOWN}")
    raise UnreadableError(f"unknown format; scan reads {KNOWN}")


def begins_like_checkpoint(path: Path) -> bool:
    try:
        return identify(path) != "tensorflow"  # Its index is found by name, together with its data.
    except (UnreadableError, OSError):
        return False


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
    if path.suffix == ".npz" or any(member.endswith(".npy") for member in members):
        return "npz"
    raise UnreadableError(f"a zip archive of unknown format; scan reads {KNOWN}")
