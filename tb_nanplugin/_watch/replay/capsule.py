"""What a capsule holds: a failing step's batch and variables, as a `.npz` file that loads without pickle."""

from __future__ import annotations

import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from tb_nanplugin._records.paths import is_remote, remote_store
from tb_nanplugin._watch.protocol import Array, StepContents

_FOLDERS = {
    "weight": "weights",
    "state": "weights",
    "slot": "slots",
    "metric": "metrics",
    "seed": "seeds",
    "carried": "carried",
}


def save_capsule(logdir: str, step: int, contents: StepContents) -> str:
    """Returns its path below the logdir."""
    arrays = {f"batch/{name}": _portable(value) for name, value in contents.batch.items()}
    for name, role, value in contents.variables:
        arrays[f"{_FOLDERS[role]}/{name}"] = array = _portable(value)
        if contents.is_one_state:  # So that the argument can be rebuilt from one prefix.
            arrays[f"weights/{name}"] = array
    path = f"nan-capsules/step-{step}-{uuid.uuid4().hex[:6]}.npz"
    _save(f"{logdir}/{path}", arrays)
    return path


def _save(target: str, arrays: dict[str, Any]) -> None:
    """A capsule is whole or absent: half of one would hold on to the last of a disk that checkpoints need."""
    if is_remote(target):
        store, key = remote_store(target)
        with tempfile.TemporaryDirectory() as directory:  # A zip file is written by seeking, and may be gigabytes.
            _save(local := f"{directory}/capsule.npz", arrays)
            store.put_file(local, key)
        return
    path = Path(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, **arrays)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _portable(value: Array) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.type.__module__ == "ml_dtypes":  # NumPy cannot load these back, and float32 holds them exactly.
        return array.astype(np.float32)
    return array.astype(bytes) if array.dtype == object else array
