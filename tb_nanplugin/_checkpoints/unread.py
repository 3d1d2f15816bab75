"""Weights that a scan has passed over, so that their folder is not called finite."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tb_nanplugin._checkpoints.formats.detection import KNOWN
from tb_nanplugin._checkpoints.names import may_hold_weights
from tb_nanplugin._checkpoints.results import Checkpoint
from tb_nanplugin._checkpoints.series import names_step


def passed_over(folders: Sequence[Path], checkpoints: Sequence[Checkpoint]) -> Iterator[Checkpoint]:
    """Each folder in which nothing was read, and the unread largest file of one in which no weights were."""
    paths = {Path(checkpoint.path) for checkpoint in checkpoints}
    holders = {
        folder for path in paths for each in (path, Path(os.path.realpath(path))) for folder in (each, *each.parents)
    }
    for folder in folders:
        is_part = folder.parent in paths  # Of a checkpoint that is a folder, as `scan DIRECTORY/*` gives them.
        if holders.isdisjoint((folder, folder.resolve())) and not is_part:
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
    return has_floats and may_hold_weights(Path(checkpoint.path).name)
