"""Flax's msgpack files."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from tb_nanplugin._checkpoints.formats.trees import leaves
from tb_nanplugin._checkpoints.stored import Contents, StoredTensor, require


def read_flax(path: Path) -> Contents:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Flax imports JAX, which must leave a job's accelerators alone.
    tree = require("flax", "Flax's msgpack files").serialization.msgpack_restore(path.read_bytes())
    for name, value, is_plain in leaves("", tree, "/"):
        if isinstance(value, np.ndarray | np.generic):
            yield StoredTensor.of_array(name or path.stem, np.asarray(value), is_plain=is_plain)
