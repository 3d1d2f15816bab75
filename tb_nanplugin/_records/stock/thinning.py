"""Passes over the scalar events that change nothing, many at a time: a log may hold tens of millions.

Events that differ only in their time, step, tag and value have those at the same bytes. So a block of them is a table,
in which NumPy finds each tag's first and last event and those around a change of kind. Only these are parsed.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tb_nanplugin._records.framing import FOOTER_BYTES, HEADER_BYTES, are_intact, read_frames

_BLOCK_BYTES = 2 << 20
_LEAST_FRAMES = 1000
"""A block with fewer is parsed sooner than it is thinned."""
_LAYOUTS_TRIED = 6

_VARINT = rb"[\x80-\xff]{0,9}[\0-\x7f]"
# wall_time, step, summary, its first value, and the length of that one's tag.
_UP_TO_TAG = re.compile(rb"\x09(.{8})(?:\x10(%b))?\x2a%b\x0a%b\x0a([\0-\x7f])" % (_VARINT, _VARINT, _VARINT), re.DOTALL)
# A simple_value, or a float32 tensor without axes.
_NUMBER = re.compile(rb"(?:\x15|\x42%b\x08\x01(?:\x12\0)?[\x22\x2a]\x04)(.{4})" % _VARINT, re.DOTALL)


def thinned_events(file: IO[bytes], on_damage: Callable[[str], None]) -> Iterator[list[bytes]]:
    """The intact events from the file's position on, a block at a time. After each the file stands at its end."""
    while block := file.read(_BLOCK_BYTES):
        start, bounds = file.tell() - len(block), _frame_bounds(block)
        if len(bounds) > _LEAST_FRAMES and (events := _thin(block, np.array(bounds))) is not None:
            file.seek(start + bounds[-1])
            yield events
            continue
        events, end = [], file.seek(start)
        for event in read_frames(file, on_damage):
            events.append(event)
            if (end := file.tell()) >= start + _BLOCK_BYTES:
                break
        file.seek(end)
        yield events
        if end < start + _BLOCK_BYTES:
            return


def _frame_bounds(block: bytes) -> list[int]:
    """Where each whole frame begins, and the last one ends, if their lengths are to be believed."""
    bounds, position, length_at = [], 0, struct.Struct("<Q").unpack_from
    framing, last = HEADER_BYTES + FOOTER_BYTES, len(block) - HEADER_BYTES
    while position <= last:
        bounds.append(position)
        position += length_at(block, position)[0] + framing
    return [*bounds, position] if position <= len(block) else bounds


def _thin(block: bytes, bounds: np.ndarray) -> list[bytes] | None:
    """None if a frame is damaged."""
    data, sizes = np.frombuffer(block, np.uint8), np.diff(bounds)
    is_kept = np.ones(len(sizes), bool)
    for size in np.unique(sizes):
        numbers = np.flatnonzero(sizes == size)
        frames = sliding_window_view(data, size)[bounds[numbers]]
        if not are_intact(frames):
            return None
        is_kept[numbers[_idle_rows(frames[:, HEADER_BYTES:-FOOTER_BYTES])]] = False
    starts, ends = bounds[:-1][is_kept] + HEADER_BYTES, bounds[1:][is_kept] - FOOTER_BYTES
    return [block[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _idle_rows(events: np.ndarray) -> np.ndarray:
    """Of events of one length, the scalars whose tag has one of the same kind just before and just after."""
    rows, idle = np.arange(len(events)), [np.empty(0, int)]
    for _ in range(_LAYOUTS_TRIED):
        if len(rows) < 3:
            break
        alike = np.arange(len(rows)) == 0
        if layout := _layout(events[0].tobytes()):
            fixed, tag, number = layout
            differences = (events ^ events[0]) & fixed
            alike = ~differences.any(axis=1) if differences.any() else np.ones(len(rows), bool)
            idle.append(rows[alike][_inside_stretches(events[:, tag][alike], events[:, number][alike])])
        events, rows = events[~alike], rows[~alike]
    return np.concatenate(idle)


def _layout(event: bytes) -> tuple[np.ndarray, slice, slice] | None:
    """For a scalar's event: the bits that all with its layout share, and where its tag and its number lie."""
    if not (head := _UP_TO_TAG.match(event)) or not head[3][0]:
        return None
    tag = slice(head.end(), head.end() + head[3][0])
    if not (tail := _NUMBER.match(event, tag.stop)):
        return None
    fixed, number = np.full(len(event), 0xFF, np.uint8), slice(*tail.span(1))
    fixed[slice(*head.span(1))] = fixed[tag] = fixed[number] = 0
    fixed[slice(*head.span(2))] = 0x80  # These bits give the step's length.
    return fixed, tag, number


def _inside_stretches(tags: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The positions of those whose neighbours with the same tag are of the same kind. Both come as rows of bytes."""
    values = np.ascontiguousarray(numbers).view("<f4")[:, 0]
    kinds = np.select([np.isnan(values), values == np.inf, values == -np.inf], [1, 2, 3])
    words = np.pad(tags, [(0, 0), (0, -tags.shape[1] % 8)]).view(np.uint64).T
    order = np.lexsort(words)
    is_repeat = np.logical_and.reduce([np.diff(column[order]) == 0 for column in (*words, kinds)])
    return order[1:-1][is_repeat[:-1] & is_repeat[1:]]
