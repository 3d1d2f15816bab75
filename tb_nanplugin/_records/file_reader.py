"""Reads a logdir's event files directly, checking every checksum."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from tb_nanplugin._records.framing import read_frames
from tb_nanplugin._records.logs import DirectoryLog, RunLog, assemble, is_writer_directory
from tb_nanplugin._records.series import PLUGIN, TAG_PREFIX, Entry, from_summary

_MARK = TAG_PREFIX.encode()


def read_runs(logdir: str) -> list[RunLog]:
    return assemble(_read_directory(name, files) for name, files in _event_directories(logdir))


def read_entries(logdir: str, directory: str) -> Iterator[Entry]:
    """Every entry in one directory as it was written, the bulk and the readings too."""
    path = Path(logdir, directory)
    for file in _event_files(path, os.listdir(path)):
        yield from _read_file(file, [])


def _event_directories(logdir: str) -> Iterator[tuple[str, list[Path]]]:
    seen = set()
    for path, subdirectories, names in os.walk(logdir, followlinks=True):
        if (real := os.path.realpath(path)) in seen:
            subdirectories.clear()
            continue
        seen.add(real)
        subdirectories.sort()
        if files := _event_files(Path(path), names):
            yield Path(path).relative_to(logdir).as_posix(), files


def _event_files(directory: Path, names: list[str]) -> list[Path]:
    return [directory / name for name in sorted(names) if "tfevents" in name]


def _read_directory(name: str, files: list[Path]) -> DirectoryLog:
    series: dict[str, Entry] = {}
    damage: list[str] = []
    for file in files:
        faults: list[str] = []
        for entry in _read_file(file, faults):
            if entry.plugin == PLUGIN:
                series[entry.tag] = Entry(PLUGIN, entry.tag, series.get(entry.tag, entry).head, entry.point)
        damage += [f"{name}/{file.name}: {fault}" for fault in faults]
    # Damage in a directory that holds only other plugins' data is none of ours.
    return DirectoryLog(name, list(series.values()), damage if series or is_writer_directory(name) else [])


def _read_file(file: Path, faults: list[str]) -> Iterator[Entry]:
    try:
        with file.open("rb") as stream:
            for data in read_frames(stream, faults.append):
                if _MARK in data:
                    try:
                        yield from from_summary(event_pb2.Event.FromString(data).summary)
                    except DecodeError:
                        faults.append("an event does not parse")
    except OSError as error:
        faults.append(f"cannot be read ({error.strerror})")
