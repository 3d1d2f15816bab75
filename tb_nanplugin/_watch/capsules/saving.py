"""Writes a capsule."""

from __future__ import annotations

import json
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from tb_nanplugin._diagnosis.wording import listing
from tb_nanplugin._records.paths import is_remote, upload
from tb_nanplugin._watch.capsules.contents import StepContents
from tb_nanplugin._watch.capsules.manifest import MANIFEST_KEY, StructureWriter

_FOLDERS = {
    "weight": "weights",
    "state": "weights",
    "slot": "slots",
    "learning_rate": "slots",
    "metric": "metrics",
    "seed": "seeds",
    "carried": "carried",
}


class _Arrays:
    """The arrays of a capsule by key, and the dtypes of those that NumPy cannot save as they are."""

    def __init__(self) -> None:
        self.saved: dict[str, np.ndarray] = {}
        self.dtypes: dict[str, str] = {}
        self._keys: dict[int, tuple[str, Any]] = {}
        """By a value's id, its key, and the value itself, so that the id stays its own."""

    def add(self, key: str, value: Any, dtype: str | None = None) -> str:
        array = np.asarray(value)
        if array.dtype.type.__module__ == "ml_dtypes":  # float32 holds these exactly.
            dtype, array = array.dtype.name, array.astype(np.float32)
        if dtype:
            self.dtypes[key] = dtype
        self.saved[key] = array.astype(bytes) if array.dtype == object else array
        self._keys.setdefault(id(value), (key, value))
        return key

    def key_of(self, value: Any, dtype: str | None) -> str:
        key = self._keys[id(value)][0] if id(value) in self._keys else self.add(f"call/{len(self.saved)}", value)
        if dtype:
            self.dtypes[key] = dtype
        return key


def save_capsule(logdir: str, step: int, contents: StepContents) -> tuple[str, str | None]:
    """Returns its path below the logdir, and what it lacks."""
    arrays = _Arrays()
    for name, value in contents.batch.items():
        arrays.add(f"batch/{name}", value)
    for name, role, value, dtype in contents.variables:
        arrays.add(f"{_FOLDERS[role]}/{name}", value, dtype)
        if contents.is_one_state:  # So that the argument can be rebuilt from one prefix.
            arrays.add(f"weights/{name}", value, dtype)
    writer = StructureWriter(arrays.key_of)
    parts = {part: writer.write(getattr(contents, part)) for part in ("args", "kwargs", "targets", "ambient")}
    unsaved = writer.unsaved and f"None stands for what cannot be saved ({listing(sorted(set(writer.unsaved)))})"
    lacks = ", and ".join(clause for clause in (contents.lacks, unsaved) if clause) or None
    manifest = {"framework": contents.framework, "step": step, "lacks": lacks, "dtypes": arrays.dtypes, **parts}
    arrays.add(MANIFEST_KEY, np.frombuffer(json.dumps(manifest).encode(), np.uint8))
    path = f"nan-capsules/step-{step}-{uuid.uuid4().hex[:6]}.npz"
    _save(f"{logdir}/{path}", arrays.saved)
    return path, lacks


def _save(target: str, arrays: dict[str, Any]) -> None:
    """A capsule is whole or absent: half of one would hold on to the last of a disk that checkpoints need."""
    if is_remote(target):
        with tempfile.TemporaryDirectory() as directory:  # A zip file is written by seeking, and may be gigabytes.
            _save(local := f"{directory}/capsule.npz", arrays)
            upload(target, lambda store, key: store.put_file(local, key))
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
