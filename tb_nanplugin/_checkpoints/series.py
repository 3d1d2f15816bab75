"""Reads steps out of paths, and so sorts checkpoints into series."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tb_nanplugin._checkpoints.results import Checkpoint, Series

_SUFFIX = re.compile(r"(-(\d+|\*)-of-\d+)?(\.(h5|hdf5|[a-z]+))*$", re.IGNORECASE)
_SCORE = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?|-?(?<![a-z])(nan|inf)(?![a-z])")
"""A metric in a name, as in `weights.03-0.52.h5` and then `weights.04-nan.h5`."""
_LABELS = {"step": "steps?|iter(?:ation)?s?", "epoch": "epochs?", "checkpoint": "ckpt|checkpoint"}
_LABELLED = {label: re.compile(rf"(?:{words})[-_=. ]?(\d+)") for label, words in _LABELS.items()}
"""The finest count first."""


@dataclass(frozen=True)
class Position:
    """A checkpoint's place in a series."""

    series: tuple[str, str]
    """The directory, and the name with its changing parts taken out."""
    order: tuple[int, ...]
    step: int
    path: str
    """The file, or the directory if that is what bears the step."""
    label: str | None
    """The word before the step in its name, as a key of `_LABELS`."""


def arrange(checkpoints: Sequence[Checkpoint]) -> tuple[list[Checkpoint], list[Series]]:
    """Sets each checkpoint's step. Returns them in step order, and the series among them."""
    positions = _positions([Path(checkpoint.path) for checkpoint in checkpoints])
    placed = [(position, checkpoint) for position, checkpoint in zip(positions, checkpoints, strict=True) if position]
    placed.sort(key=lambda pair: (_natural(pair[0].series[0]), pair[0].series, pair[0].order, pair[1].path))
    grouped: dict[tuple[str, str], dict[str, list[Checkpoint]]] = defaultdict(lambda: defaultdict(list))
    for position, checkpoint in placed:
        grouped[position.series][position.path].append(checkpoint)
    for position, checkpoint in placed:
        is_step = position.label or len(grouped[position.series]) > 1
        checkpoint.step = position.step if is_step else None
    others = [checkpoint for position, checkpoint in zip(positions, checkpoints, strict=True) if not position]
    ordered = [checkpoint for _, checkpoint in placed] + sorted(others, key=lambda other: _natural(other.path))
    inside: dict[str, list[Checkpoint]] = defaultdict(list)  # A folder is only as good as all that lies below it.
    for checkpoint in checkpoints:
        for folder in Path(checkpoint.path).parents:
            inside[str(folder)].append(checkpoint)
    series = [{path: own + inside[path] for path, own in members.items()} for members in grouped.values()]
    return ordered, [_judge(members) for members in series if len(members) > 1]


def names_step(folder: Path) -> bool:
    return folder.name.isdecimal() or any(pattern.search(folder.name.lower()) for pattern in _LABELLED.values())


def _judge(members: dict[str, list[Checkpoint]]) -> Series:
    paths = list(members)
    finite = [path for path in paths if all(part.status in ("finite", "benign") for part in members[path])]
    failed = [path for path in paths if any(part.status == "failed" for part in members[path])]
    recovered = bool(finite and failed) and paths.index(finite[-1]) > paths.index(failed[-1])
    return Series(paths, finite[-1] if finite else None, failed[0] if failed else None, recovered)


def _positions(paths: list[Path]) -> list[Position | None]:
    """A file's own number counts, unless its directory is one of a series: `checkpoint-500/rng_state_0.pth`."""
    of_parents = [position_of(path.parent, is_folder=True) for path in paths]
    siblings = defaultdict(set)
    for directory in filter(None, of_parents):
        siblings[directory.series].add(directory.path)
    positions = []
    for path, parent in zip(paths, of_parents, strict=True):
        own = position_of(path)
        in_series = parent and len(siblings[parent.series]) > 1 and (parent.label or path.parent.name.isdecimal())
        positions.append(parent if in_series and not (own and own.label) else own)
    return positions


def position_of(path: Path, is_folder: bool = False) -> Position | None:
    """From its own name alone. None if that has no number."""
    name = _SCORE.sub("~", (path.name if is_folder else _SUFFIX.sub("", path.name, count=1)).lower())
    labelled = [(label, match) for label, pattern in _LABELLED.items() for match in pattern.finditer(name)]
    numbers = list(re.finditer(r"(\d+)", name))
    if not numbers:
        return None
    # A number before the count tells models apart: `resnet50_epoch3`, `seed1_200`.
    start = min((match.start(1) for _, match in labelled), default=numbers[-1].start())
    pattern = name[:start] + re.sub(r"\d+", "#", name[start:])
    order = tuple(int(match[1]) for match in numbers if match.start() >= start)
    label, step = (labelled[0][0], int(labelled[0][1][1])) if labelled else (None, order[0])
    return Position((str(path.parent), pattern), order, step, str(path), label)


def _natural(text: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", text)]
