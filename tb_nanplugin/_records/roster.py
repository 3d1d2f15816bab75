"""The names of a stream's logged tensors, in a few bytes each: enough to ask whether a later attempt logs one again."""

from __future__ import annotations

import re
import zlib

MAX_NAMES = 512
"""A roster is written whole each time that it grows. A full one is taken to hold every name."""

_WIDTH = 3


def with_name(roster: bytes, name: str) -> bytes:
    return roster if has_name(roster, name) else roster + _digest(name)


def has_name(roster: bytes, name: str) -> bool:
    digests = {roster[start : start + _WIDTH] for start in range(0, len(roster), _WIDTH)}
    return len(digests) >= MAX_NAMES or _digest(name) in digests


def _digest(name: str) -> bytes:
    plain = re.sub(r"_\d+\b", "", name)  # Keras names a rebuilt `dense` `dense_2`.
    return zlib.crc32(ascii(plain).encode()).to_bytes(4, "little")[:_WIDTH]
