"""HDF5 files, and Keras's archives around them."""

from __future__ import annotations

import tempfile
import zipfile
from pathlib import Path
from typing import Any

from tb_nanplugin._checkpoints.formats.numpy import array_contents, read_npz
from tb_nanplugin._checkpoints.stored import (
    BFLOAT16_BITS,
    Contents,
    StoredTensor,
    UnreadableError,
    is_inexact,
    require,
    slabs,
)

_SLAB_BYTES = 32 << 20
"""Large, since a compressed block is inflated anew for each slab that touches it."""


def read_hdf5(path: Path) -> Contents:
    h5py = require("h5py", "HDF5 and Keras files")
    with h5py.File(path, "r", locking=False) as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            if isinstance(dataset := file[name], h5py.Dataset) and dataset.shape is not None:
                yield from _dataset_contents(name, dataset)


def read_keras(path: Path) -> Contents:
    require("h5py", "HDF5 and Keras files")
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
        members = [name for name in archive.namelist() if name.endswith((".weights.h5", ".weights.npz"))]
        if not members:
            raise UnreadableError("the archive holds no model.weights.h5")
        for member in members:
            # HDF5 seeks back and forth, and in a zip member each seek back reads it again from its start.
            extracted = Path(archive.extract(member, scratch))
            yield from read_hdf5(extracted) if member.endswith(".h5") else read_npz(extracted)


def _dataset_contents(name: str, dataset: Any) -> Contents:
    dtype, alias = dataset.dtype, _keras_alias(name, dataset)
    chunks = slabs(dataset, slab_bytes=_SLAB_BYTES)
    if dtype.kind != "V":
        yield StoredTensor(name, dtype.name, dataset.shape, [chunks] if is_inexact(dtype) else (), alias)
    elif dataset.attrs.get("dtype") == "bfloat16":  # How Keras stores what HDF5 lacks.
        yield StoredTensor(name, "bfloat16", dataset.shape, [(chunk.view(BFLOAT16_BITS) for chunk in chunks)], alias)
    else:
        yield from array_contents(name, dataset[...])


def _keras_alias(name: str, dataset: Any) -> str | None:
    """Keras 3 files a layer under its class and numbers its variables, but notes the layer's own name."""
    group, _, number = name.rpartition("/")
    owner = dataset.parent.attrs.get("name") if group.endswith("vars") else None
    return f"{owner}/{number}" if isinstance(owner, str) else None
