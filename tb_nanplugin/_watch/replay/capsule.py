"""Saves a failing step's batch and weights as a `.npz` file, which loads without pickle."""

from __future__ import annotations

import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tb_nanplugin._records.model import Replay, Spell
from tb_nanplugin._records.paths import is_remote, remote_store
from tb_nanplugin._watch.session import Session


def with_capsule(
    replay: Replay,
    session: Session,
    spell: Spell,
    batch: Mapping[str, Any],
    weights: Mapping[str, Any],
    seeds: Mapping[str, Any] | None = None,
) -> Replay:
    """`replay`, with the path of a new capsule if the user asked for one. The values must convert to NumPy."""
    if not session.options.capsule:
        return replay
    with session.contained("the capsule could not be saved"):
        parts = {"batch": batch, "weights": weights, "seeds": seeds or {}}
        arrays = {f"{part}/{key}": _portable(value) for part, values in parts.items() for key, value in values.items()}
        name = f"nan-capsules/step-{spell.step}-{uuid.uuid4().hex[:6]}.npz"
        _save(f"{session.options.logdir}/{name}", arrays)
        return replace(replay, capsule=name)
    return replay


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


def _portable(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.type.__module__ == "ml_dtypes":  # NumPy cannot load these back, and float32 holds them exactly.
        return array.astype(np.float32)
    return array.astype(bytes) if array.dtype == object else array
