"""Entries on their way to the files, in bounded memory however long the files cannot be written."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tb_nanplugin._records.series import Entry, Steps

HISTORY_BYTES = 8 << 20
"""Of routine history that may wait. The oldest is given up first."""
_MAX_GAPS = 16


class Backlog:
    """Only a series' head and its last point matter, so each series is held as one entry. Not thread-safe.

    All but the routine history is kept even once it is written, to be written again if the files vanish. The
    recorder bounds how much of that there is.
    """

    def __init__(self) -> None:
        self.gaps: tuple[Steps, ...] = ()
        self._waiting: dict[str, Entry] = {}
        self._kept: dict[str, Entry] = {}
        self._history_bytes = 0
        self._history_written: Steps | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._waiting[entry.tag] = _updated(self._waiting.get(entry.tag), entry)
            if entry.steps is None:
                self._kept[entry.tag] = _updated(self._kept.get(entry.tag), entry)
            else:
                self._history_bytes += len(entry.point)
        while self._history_bytes > HISTORY_BYTES:
            oldest, steps = next((entry, entry.steps) for entry in self._waiting.values() if entry.steps)
            self._history_bytes -= len(self._waiting.pop(oldest.tag).point)
            self._add_gap(steps)

    def take(self) -> list[Entry]:
        """Follow it with `confirm` or `put_back`."""
        entries, self._waiting, self._history_bytes = list(self._waiting.values()), {}, 0
        return entries

    def confirm(self, entries: Iterable[Entry]) -> None:
        for steps in filter(None, (entry.steps for entry in entries)):
            self._history_written = _span(self._history_written or steps, steps)

    def put_back(self, entries: Iterable[Entry]) -> None:
        self.add([*entries, *self.take()])

    def start_over(self) -> None:
        """What was written is gone."""
        self.put_back(list(self._kept.values()))
        if self._history_written:
            self._add_gap(self._history_written)
        self._history_written = None

    def _add_gap(self, steps: Steps) -> None:
        gaps: list[Steps] = []
        for gap in sorted([*self.gaps, steps]):
            if gaps and (gap[0] <= gaps[-1][1] + 1 or len(gaps) == _MAX_GAPS):
                gap = _span(gaps.pop(), gap)
            gaps.append(gap)
        self.gaps = tuple(gaps)


def _updated(earlier: Entry | None, later: Entry) -> Entry:
    return replace(later, head=earlier.head) if earlier and not later.head else later


def _span(one: Steps, other: Steps) -> Steps:
    return min(one[0], other[0]), max(one[1], other[1])
