"""The host's share of a summary op: one stream of records for each of the user's writers."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from tb_nanplugin._records.model import Measurement
from tb_nanplugin._records.series import PLUGIN, READINGS_PLUGIN, Entry, to_summary
from tb_nanplugin._watch.environment import launched_worker
from tb_nanplugin._watch.log import describe_error, logger, say
from tb_nanplugin._watch.recording.recorder import Recorder
from tb_nanplugin._watch.summaries.place import LoggedPlace
from tb_nanplugin._watch.summaries.shortcut import Shortcut

WriteDurably = Callable[[bytes, int], object]
"""Writes a serialized `Summary` at a step, and flushes."""


class LoggedStream:
    """Thread-safe, since TensorFlow calls host functions from its own threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sink = _PendingEntries()
        self._recorder = Recorder(self._sink, launched_worker(), own_directory=False)
        self._shortcut: Shortcut | None = None
        self._harmful: dict[tuple[str, str], bool] = {}
        self._described: set[LoggedPlace] = set()

    def add(self, subject: LoggedPlace, step: int, seen: Measurement, write_durably: WriteDurably) -> tuple[bytes, int]:
        """Records one call. Returns a serialized `Summary` that is left to write, and its event's step.

        What opens a series or turns the verdict is written before the lock is released: TensorBoard keeps only a
        tag's first metadata, so no other thread may overtake it, and no failing op may cancel it.
        """
        with self._lock:
            if self._shortcut and (summary := self._shortcut.take(subject, step, seen)):
                self._sink.step = max(self._sink.step, step)
                return summary, self._sink.step
            place, harmful = (subject.name, subject.device), bool(seen.counts.kinds & ~subject.expected)
            if self._shortcut:
                self._shortcut.catch_up()
            entries = self._record(subject, step, seen)
            self._shortcut = self._shortcut or Shortcut(self._recorder, self._sink.opening.tag)
            self._shortcut.learn(subject, step, harmful, entries)
            turned, self._harmful[place] = self._harmful.get(place, False) != harmful, harmful
            if turned or any(entry.head and entry.plugin == PLUGIN for entry in entries):
                write_durably(self._serialize(entries, subject), self._sink.step)
                return b"", self._sink.step
            return self._serialize(entries, subject), self._sink.step

    def add_unordered(self, subject: LoggedPlace, order: int, step: int, seen: Measurement) -> tuple[bytes, int]:
        """Like `add`, for calls that run and are written in any order. All is left to write."""
        with self._lock:
            entries = self._record(subject, step, seen, order=order)
            opening = self._sink.opening  # The one series that several ops update.
            entries = [replace(entry, head=opening.head) if entry.tag == opening.tag else entry for entry in entries]
            return self._serialize(entries, subject), self._sink.step

    def _record(self, subject: LoggedPlace, step: int, seen: Measurement, **options: int) -> list[Entry]:
        self._recorder.add_logged(subject.name, subject.device, subject.dtype, subject.expected, step, seen, **options)
        return self._sink.take()

    def _serialize(self, entries: list[Entry], subject: LoggedPlace) -> bytes:
        summary = to_summary(entries)
        if subject.description and subject not in self._described:
            self._described.add(subject)
            for value in summary.value:
                if value.metadata.plugin_data.plugin_name == READINGS_PLUGIN:
                    value.metadata.summary_description = subject.description
        return summary.SerializeToString()


class _PendingEntries:
    """A sink that gathers what one call writes into one event."""

    def __init__(self) -> None:
        self.step = 0
        self.opening = Entry("", "")
        self._entries: dict[str, Entry] = {}

    def write(self, entries: list[Entry], step: int, durable: bool) -> None:
        self.step = max(self.step, step)
        if not self.opening.tag:
            self.opening = entries[0]
        for entry in entries:
            earlier = self._entries.get(entry.tag)
            self._entries[entry.tag] = Entry(entry.plugin, entry.tag, earlier.head, entry.point) if earlier else entry

    def take(self) -> list[Entry]:
        entries, self._entries = self._entries, {}
        return list(entries.values())

    def close(self) -> None:
        """The file is the user's."""


_streams: WeakKeyDictionary[Any, LoggedStream] = WeakKeyDictionary()
_streams_lock = threading.Lock()
_warned: set[str] = set()


def stream_of(writer: Any) -> LoggedStream:
    """The writer's stream, which lives as long as it does."""
    with _streams_lock:
        if (stream := _streams.get(writer)) is None:
            stream = _streams[writer] = LoggedStream()
        return stream


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        say(message, logging.WARNING)


def report_fault(name: str, error: Exception) -> None:
    """A fault of ours never ends the user's step."""
    logger.debug("tb_nanplugin: the fault in full", exc_info=error)
    warn_once(
        type(error).__name__, f"the summary {name!r} was not recorded, and training goes on ({describe_error(error)})"
    )
