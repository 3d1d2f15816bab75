"""What a watcher's directories and event files are called."""

from __future__ import annotations

import posixpath
import re
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable

_DIRECTORY = re.compile(r"nan(-worker\d+)?(-\d+)?")
_PART = re.compile(r"(events\.out\.tfevents\..*\.nan-[0-9a-f]{8})\.([0-9]{6})")
_STAMP = re.compile(r"events\.out\.tfevents\.([0-9]{1,10})\.")


def directory_name(rank: int | None, number: int = 1) -> str:
    return "nan" + f"-worker{rank}" * (rank is not None) + f"-{number}" * (number > 1)


def is_writer_directory(directory: str) -> bool:
    """A guess from the name, for when the record that says so is lost."""
    return _DIRECTORY.fullmatch(posixpath.basename(directory)) is not None


def is_event_file(name: str) -> bool:
    """By TensorBoard's rule."""
    return "tfevents" in name and not name.endswith(".profile-empty")


def new_stem(earlier: Iterable[str]) -> str:
    """What the parts that one writer puts beside the files `earlier` have in common."""
    # The Python loader never reads a file that sorts before the one it is on, so names must rise.
    stamp = max([int(time.time()), *((stamp_of(name) or 0) + 1 for name in earlier)])
    return f"events.out.tfevents.{stamp:010d}.{socket.gethostname()}.nan-{uuid.uuid4().hex[:8]}"


def stamp_of(stem: str) -> int | None:
    return int(match[1]) if (match := _STAMP.match(stem)) else None


def part_name(stem: str, part: int) -> str:
    return f"{stem}.{part:06d}"


def parts_by_stem(names: Iterable[str]) -> dict[str, list[int]]:
    """Of the files that a watcher wrote."""
    parts = defaultdict(list)
    for match in filter(None, map(_PART.fullmatch, names)):
        parts[match[1]].append(int(match[2]))
    return parts
