"""Searches other writers' event files for what the verdict needs, without reading them event by event.

The summary op and the HParams plugin write into the user's own files, which may hold gigabytes of images and scalars.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from tb_nanplugin._records.framing import FOOTER_BYTES, HEADER_BYTES, find_header, frame_length, read_frames
from tb_nanplugin._records.hparams import HPARAMS_TAG
from tb_nanplugin._records.paths import open_file
from tb_nanplugin._records.series import TAG_PREFIX

_OUR_MARK = TAG_PREFIX.encode()
_OUR_TAG = re.compile(rb"%b(?<=\x0a.%b)" % (_OUR_MARK, _OUR_MARK), re.DOTALL)
"""The mark behind a tag's key and length, and so not inside a user's tag such as `has_nan/loss`."""
_HPARAMS_MARK = HPARAMS_TAG.encode()

_HEAD_BYTES = 256
"""An event's first tag lies within these, and an event of ours has no other writer's tags."""
_WINDOW_BYTES = 8 << 10
_SPAN_BYTES = 1 << 20
_OVERLAP_BYTES = 64


@dataclass
class Search:
    """What a file was found to hold."""

    may_be_ours: bool = False
    """It has a tag of ours, or cannot be read."""
    hparams_events: list[bytes] = field(default_factory=list)


def search_file(path: str) -> Search:
    search = Search()
    try:
        with open_file(path) as file:
            for start, end, content in _spans(file):
                if _OUR_TAG.search(content):
                    return Search(may_be_ours=True)
                if _HPARAMS_MARK in content:
                    search.hparams_events += (event for event in _events(file, start, end) if _HPARAMS_MARK in event)
    except Exception:  # Each store's driver has exceptions of its own.
        return Search(may_be_ours=True)
    return search


def _spans(file: IO[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """The file in spans of whole events, each with the bytes that are worth searching: of a large event, its head."""
    size, start = file.seek(0, os.SEEK_END), 0
    while start < size:
        file.seek(start)
        window = file.read(_WINDOW_BYTES)
        if (length := _up_to_a_large_event(window)) and start + length <= size:
            yield start, (end := start + length), window
        else:
            end = find_header(file, start + _SPAN_BYTES, size)
            for offset in range(start, end, 2 * _SPAN_BYTES):  # One piece, unless it is damaged or ends large.
                file.seek(offset)
                yield start, end, file.read(min(end - offset, 2 * _SPAN_BYTES + _OVERLAP_BYTES))
        start = end


def _up_to_a_large_event(window: bytes) -> int | None:
    """Where the first large event ends, if its head lies in the window."""
    position = 0
    while position + _HEAD_BYTES <= len(window):
        if (length := frame_length(window[position : position + HEADER_BYTES])) is None:
            break
        position += HEADER_BYTES + length + FOOTER_BYTES
        if length >= _WINDOW_BYTES:
            return position
    return None


def _events(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    for event in read_frames(file, lambda fault: None):
        yield event
        if file.tell() >= end:
            return
