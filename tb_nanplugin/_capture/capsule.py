"""Saves a failing step's batch and weights as a `.npz` file, which loads without pickle."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tb_nanplugin._capture.session import Session
from tb_nanplugin._records.model import Replay, Spell


def with_capsule(
    replay: Replay, session: Session, spell: Spell, batch: Mapping[str, Any], weights: Mapping[str, Any]
) -> Replay:
    """`replay`, with the path of a new capsule if the user asked for one. The values must convert to NumPy."""
    if not session.options.capsule:
        return replay
    with session.contained("the capsule could not be saved"):
        arrays = {f"batch/{name}": _portable(value) for name, value in batch.items()}
        arrays |= {f"weights/{name}": _portable(value) for name, value in weights.items()}
        name = f"nan-capsules/step-{spell.step}-{uuid.uuid4().hex[:6]}.npz"
        path = Path(session.options.logdir, name)
        path.parent.mkdir(exist_ok=True)
        np.savez(path, **arrays)  # type: ignore[arg-type]
        return replace(replay, capsule=name)
    return replay


def _portable(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.type.__module__ == "ml_dtypes":  # NumPy cannot load these back, and float32 holds them exactly.
        return array.astype(np.float32)
    return array.astype(bytes) if array.dtype == object else array
