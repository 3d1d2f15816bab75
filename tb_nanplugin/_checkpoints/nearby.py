"""The checkpoints that lie in a run's directory, by their names and times alone. None of them is opened."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from tb_nanplugin._checkpoints import names
from tb_nanplugin._checkpoints.series import Position, names_step, position_of
from tb_nanplugin._records.paths import join_path, list_folder, modified_time

_DEPTH = 3
_FOLDERS_SEARCHED = 200
"""A data set may lie there too."""
_NOT_SEARCHED = re.compile(rf"\..*|nan(-worker\d+)?(-\d+)?|nan-capsules|.*{names.UNFINISHED_ORBAX}.*")
_WEIGHTS = re.compile(r"ckpt|checkpoint|model|weights|params|state", re.IGNORECASE)


@dataclass(frozen=True)
class SavedCheckpoint:
    """A file or a folder that is named like a checkpoint."""

    path: str
    """As it would be given to `scan`."""
    position: Position | None
    file: str
    """The file or folder whose time is its own."""

    @property
    def written(self) -> float | None:
        return modified_time(self.file)


def checkpoints_in(directory: str, other_runs: Container[str] = ()) -> list[SavedCheckpoint]:
    """At most three folders deep, and not in the directories of `other_runs`."""
    found: dict[str, SavedCheckpoint] = {}
    queue: list[tuple[str, int, str | None]] = [(directory, 0, None)]
    searched = 0
    for folder, depth, holder in queue:  # `holder` is the folder above that bears the step, as `checkpoint-500` does.
        searched += holder is None
        if holder in found or (holder is None and searched > _FOLDERS_SEARCHED):
            continue
        files, folders = list_folder(folder)
        is_whole = names.folder_format(files) is not None
        for name, file in [(".", ".")] if is_whole else _checkpoints_among(files):
            path = holder or join_path(folder, name)
            position = position_of(Path(path), is_folder=bool(holder) or is_whole)
            found.setdefault(path, SavedCheckpoint(path, position, join_path(folder, file)))
        for name in folders if depth < _DEPTH and not is_whole else ():
            if not _NOT_SEARCHED.fullmatch(name) and (path := join_path(folder, name)) not in other_runs:
                queue.append((path, depth + 1, holder or (path if names_step(Path(name)) else None)))
    return list(found.values())


def _checkpoints_among(files: list[str]) -> Iterator[tuple[str, str]]:
    """The name of each, and of a file of it."""
    for file in files:
        is_array = file.lower().endswith((".npy", ".npz"))  # More often these are data.
        if names.is_checkpoint_name(file) and names.may_hold_weights(file) and (not is_array or _WEIGHTS.search(file)):
            part = names.TENSORFLOW_PART.fullmatch(file)
            yield part[1] if part else file, file
        elif names.FLAX_FILE.fullmatch(file):
            yield file, file
