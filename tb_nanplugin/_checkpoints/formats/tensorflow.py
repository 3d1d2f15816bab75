"""TensorFlow checkpoints, and the one inside a SavedModel."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tb_nanplugin._checkpoints.names import TENSORFLOW_PART
from tb_nanplugin._checkpoints.stored import Contents, StoredTensor, UnreadableError, require, slabs

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def read_tensorflow(path: Path) -> Contents:
    """`path` is the `.index` file, or the single file of the oldest format."""
    with _prefix_of(path) as prefix:
        yield from _read(prefix)


@contextlib.contextmanager
def _prefix_of(path: Path) -> Iterator[str]:
    """TensorFlow finds the parts only by their suffixes in lower case, so any others get links."""
    if path.suffix.lower() != ".index":
        yield str(path)
        return
    matches = ((TENSORFLOW_PART.fullmatch(name), name) for name in os.listdir(path.parent))
    parts = {f"{path.stem}.{m[2].lower()}": name for m, name in matches if m and m[1].lower() == path.stem.lower()}
    if all(path.with_name(name).exists() for name in parts):
        yield str(path.with_suffix(""))
        return
    with tempfile.TemporaryDirectory() as folder:
        for link, name in parts.items():
            Path(folder, link).symlink_to(path.with_name(name).absolute())
        yield os.path.join(folder, path.stem)


def _read(prefix: str) -> Contents:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    tf = require("tensorflow", "TensorFlow checkpoints")
    reader = tf.train.load_checkpoint(prefix)
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()

    def read(key: str) -> Any:
        try:
            return reader.get_tensor(key)
        except tf.errors.OpError as error:
            if "No such file" not in error.message:
                raise
            raise UnreadableError(f"a data file is missing ({error.message})") from error

    def chunks(key: str) -> Iterator[np.ndarray]:
        yield from slabs(np.asarray(read(key)))

    try:
        aliases = _variable_names(read(_OBJECT_GRAPH)) if _OBJECT_GRAPH in shapes else {}
    except Exception as error:  # It lies at the end of the data, so it is the first to go; the rest may be there.
        aliases = {}
        yield UnreadableError.wrapping(error)
    for key in sorted(shapes.keys() - {_OBJECT_GRAPH}):
        name, dtype = key.removesuffix(_VALUE), dtypes[key]
        alias = aliases.get(key) if aliases.get(key) not in (name, "", "Variable") else None
        is_inexact = dtype.is_floating or dtype.is_complex
        yield StoredTensor(name, dtype.name, tuple(shapes[key]), [chunks(key)] if is_inexact else (), alias)


def _variable_names(serialized: bytes) -> dict[str, str]:
    from tensorboard.compat.proto.trackable_object_graph_pb2 import TrackableObjectGraph  # Slow to import.

    nodes = TrackableObjectGraph.FromString(serialized).nodes
    return {attribute.checkpoint_key: attribute.full_name for node in nodes for attribute in node.attributes}
