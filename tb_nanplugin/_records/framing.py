"""The framing of event files: length, checksum of the length, data, checksum of the data.

TensorBoard's own reader and writer import TensorFlow where it is installed, and checksum in pure Python where not.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import IO

import google_crc32c

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_MAX_EVENT_BYTES = 1 << 31


def frame(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _FOOTER.pack(_checksum(length)) + data + _FOOTER.pack(_checksum(data))


def read_frames(file: IO[bytes], on_damage: Callable[[str], None]) -> Iterator[bytes]:
    """The data of each intact frame."""
    offset = 0
    while header := file.read(_HEADER.size):
        if len(header) < _HEADER.size:
            on_damage(f"cut short at byte {offset:,}")
            return
        length, checksum = _HEADER.unpack(header)
        if checksum != _checksum(header[:8]) or length > _MAX_EVENT_BYTES:
            on_damage(f"unreadable from byte {offset:,} on")
            return
        data, footer = file.read(length), file.read(_FOOTER.size)
        if len(footer) < _FOOTER.size:
            on_damage(f"cut short at byte {offset:,}")
            return
        if _FOOTER.unpack(footer)[0] == _checksum(data):
            yield data
        else:
            on_damage(f"the event at byte {offset:,} fails its checksum")
        offset += _HEADER.size + length + _FOOTER.size


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
