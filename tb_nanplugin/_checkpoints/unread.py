"""Weights that a scan has passed over, so that their folder is not called finite."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from tb_nanplugin._checkpoints.formats.detection import KNOWN
from tb_nanplugin._checkpoints.results import Checkpoint
from tb_nanplugin._checkpoints.series import names_step

_ORBAX_MARKS = ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", ".zarray")
_NO_WEIGHTS = re.compile(r"rng|random_state|scheduler|scaler|sampler|training_args|optim", re.IGNORECASE)


def unread_format(names: Collection[str]) -> str | None:
    """What a folder with these files holds, if that is a checkpoint in a format that has no reader."""
    if any(name.endswith(".distcp") for name in names):
        return "a torch.distributed.checkpoint"
    return "an Orbax checkpoint" if any(mark in names for mark in _ORBAX_MARKS) else None


def passed_over(folders: Sequence[Path], checkpoints: Sequence[Checkpoint]) -> Iterator[Checkpoint]:
    """Each folder in which nothing was read, and the unread largest file of one in which no weights were."""
    paths = {Path(checkpoint.path) for checkpoint in checkpoints}
    real = {Path(os.path.realpath(path)) for path in paths}
    for folder in folders:
        if not any(path.is_relative_to(folder) for path in paths) and not any(
            path.is_relative_to(folder.resolve()) for path in real
        ):
            yield Checkpoint(str(folder), errors=[f"holds no checkpoint; scan reads {KNOWN}"])
    # A folder in which something could not be read is not called finite anyway.
    settled = {
        folder
        for checkpoint in checkpoints
        if checkpoint.errors or _holds_weights(checkpoint)
        for folder in (Path(checkpoint.path), *Path(checkpoint.path).parents)
    }
    walked = {path.parent for path in paths if any(map(path.parent.is_relative_to, folders))}
    series = {folder.parent for folder in walked if names_step(folder)}
    walked |= {other for parent in series for other in parent.iterdir() if other.is_dir() and names_step(other)}
    for folder in sorted(walked - settled, reverse=True):
        if folder in settled or not any(map(folder.is_relative_to, folders)):
            continue
        files = [Path(directory, name) for directory, _, names in os.walk(folder) for name in names]
        largest = max(filter(Path.is_file, files), key=os.path.getsize, default=None)
        if largest and largest not in paths:
            settled.update(largest.parents)
            error = (
                f"is the largest file of a folder in which no weights were found, and was not read; scan reads {KNOWN}"
            )
            yield Checkpoint(str(largest), errors=[error])


def _holds_weights(checkpoint: Checkpoint) -> bool:
    has_floats = checkpoint.largest_magnitude is not None or bool(checkpoint.bad_tensors)
    name = Path(checkpoint.path).name
    return has_floats and ("model" in name.lower() or not _NO_WEIGHTS.search(name))
