"""The framing of event files: length, checksum of the length, data, checksum of the data.

TensorBoard's own reader and writer import TensorFlow where it is installed, checksum in pure Python where not, and
give up on a file at its first fault.
"""

from __future__ import annotations

import functools
import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import IO

import google_crc32c
import numpy as np

MAX_EVENT_BYTES = 256 << 20
"""No event of ours comes near it, so a larger one is passed over unread."""

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
HEADER_BYTES, FOOTER_BYTES = _HEADER.size, _FOOTER.size
_MASK = 0xA282EAD8
_SEARCH_BYTES = 1 << 20
# The upper half of a length, its checksum, and the key of `wall_time`, with which every event begins.
_LIKELY_HEADER = re.compile(rb"\0\0\0\0....\x09", re.DOTALL)


def frame(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _FOOTER.pack(_checksum(length)) + data + _FOOTER.pack(_checksum(data))


def read_frames(file: IO[bytes], on_damage: Callable[[str], None]) -> Iterator[bytes]:
    """The data of each intact frame from the file's position on. After a fault it finds the next frame."""
    offset = file.tell()
    size = rereading_left = file.seek(0, os.SEEK_END)
    file.seek(offset)
    while offset < size:
        length = frame_length(file.read(_HEADER.size))
        end = offset + _HEADER.size + (length or 0) + _FOOTER.size
        if length is not None and end <= size:
            if length > MAX_EVENT_BYTES:
                offset = file.seek(end)
                continue
            data = file.read(length)
            if file.read(_FOOTER.size) == _FOOTER.pack(_checksum(data)):
                yield data
                offset = end
                continue
            rereading_left -= length
        # Bytes may be missing, so the next frame may begin inside this one. The budget keeps the search linear.
        found = find_header(file, offset + 1 if rereading_left > 0 or end > size else end, size)
        if found == size and end > size:
            if file.seek(0, os.SEEK_END) == size:  # Otherwise a live writer was in the middle of this frame.
                on_damage(f"cut short at byte {offset:,}")
            return
        on_damage(f"bytes {offset:,} to {found - 1:,} fail their checksum")
        offset = file.seek(found)


def are_intact(frames: np.ndarray) -> bool:
    """Checks many frames of one size at once, given as rows of bytes.

    Data that is followed by its own CRC leaves the CRC's register in one state, whatever the data. So intact rows of
    that form have, all together, the same CRC as that many copies of any one of them.
    """
    first = frames[0].tobytes()
    if frame(first[HEADER_BYTES:-FOOTER_BYTES]) != first:
        return False
    if frames[:, :HEADER_BYTES].tobytes() != first[:HEADER_BYTES] * len(frames):
        return False
    rows = frames[:, HEADER_BYTES:].copy()
    rotated = rows[:, -FOOTER_BYTES:].copy().view("<u4") - np.uint32(_MASK)
    rows[:, -FOOTER_BYTES:] = (rotated << 15 | rotated >> 17).astype("<u4").view(np.uint8)
    return google_crc32c.value(rows.tobytes()) == google_crc32c.value(rows[0].tobytes() * len(rows))


def intact_frames(content: bytes) -> list[bytes] | None:
    """`read_frames` for a small file that was read whole, in half the time. None if it has a fault."""
    frames, offset = [], 0
    while offset < len(content):
        start = offset + _HEADER.size
        if (length := frame_length(content[offset:start])) is None:
            return None
        frames.append(data := content[start : start + length])
        offset = start + length + _FOOTER.size
        if content[start + length : offset] != _FOOTER.pack(_checksum(data)):
            return None
    return frames


@functools.lru_cache(4096)
def frame_length(header: bytes) -> int | None:
    """The length of its data, if the header is intact."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


def find_header(file: IO[bytes], offset: int, size: int) -> int:
    """Where the next intact header begins, or else `size`."""
    span = 1 << 12
    while offset < size:
        file.seek(offset)
        chunk, position = file.read(span + _HEADER.size), 4
        while match := _LIKELY_HEADER.search(chunk, position):
            start = match.start() - 4
            if frame_length(chunk[start : start + _HEADER.size]) is not None:
                return min(offset + start, size)
            position = match.start() + 1
        offset += span
        span = min(2 * span, _SEARCH_BYTES)
    return size


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF
