"""Orbax's folders, through TensorStore, the library that Orbax keeps arrays with.

Orbax's own `restore` would import JAX, and hold the whole tree in memory.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tb_nanplugin._checkpoints.formats.flax import read_flax
from tb_nanplugin._checkpoints.stored import Contents, StoredTensor, UnreadableError, is_inexact, require, slabs

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


def read_orbax(folder: Path) -> Contents:
    tensorstore = require("tensorstore", "Orbax checkpoints", package="orbax-checkpoint")
    metadata = json.loads(file.read_bytes()) if (file := folder / "_METADATA").is_file() else {}
    types = _leaf_types(metadata)
    store: dict[str, Any] = {"driver": "file", "path": os.path.join(folder.absolute(), "")}
    if (folder / "manifest.ocdbt").exists():
        store = {"driver": "ocdbt", "base": store}
    opened = tensorstore.KvStore.open(store).result()
    places = (key.decode().rpartition("/") for key in opened.list().result())
    drivers = {name: _DRIVERS[last] for name, _, last in places if last in _DRIVERS}
    # Older releases leave out a chunk of zeros. Otherwise a chunk that is missing must not be read as one.
    options = {"fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value")}
    for name in sorted(drivers):
        place = opened / f"{name}/" if name else opened
        try:
            array = tensorstore.open({"driver": drivers[name], **options}, kvstore=place, read=True).result()
        except ValueError as error:
            yield UnreadableError(f"{name}: {UnreadableError.wrapping(error)}")
            continue
        dtype = array.dtype.numpy_dtype
        parts = [_elements(array)] if is_inexact(dtype) else []
        yield StoredTensor(name or folder.name, dtype.name, array.shape, parts, is_plain=types.get(name) == "scalar")
    if (aggregate := folder / "checkpoint").is_file():  # Older releases keep small arrays in it.
        yield from read_flax(aggregate)
    for name in sorted(types.keys() - drivers.keys()):
        yield UnreadableError(f"{name} is listed in _METADATA, but its data is missing")


def _leaf_types(metadata: dict[str, Any]) -> dict[str, str]:
    """Of the leaves that are stored as arrays, by name."""
    leaves = ((leaf["key_metadata"], leaf["value_metadata"]) for leaf in metadata.get("tree_metadata", {}).values())
    return {
        ".".join(str(key["key"]) for key in keys): value["value_type"]
        for keys, value in leaves
        if value["value_type"] in _ARRAY_TYPES and not value.get("skip_deserialize")
    }


def _elements(array: Any) -> Iterator[np.ndarray]:
    """A row of chunks at a time, since a chunk is decoded whole for any part of it."""
    if not array.shape:
        yield from slabs(array.read().result())
        return
    rows = array.chunk_layout.read_chunk.shape[0]
    for start in range(0, array.shape[0], rows):
        yield from slabs(array[start : min(start + rows, array.shape[0])].read().result())
