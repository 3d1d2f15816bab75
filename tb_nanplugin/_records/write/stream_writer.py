"""Turns one stream's records into entries for a sink."""

from __future__ import annotations

import uuid
from typing import Protocol

from tb_nanplugin._records import model
from tb_nanplugin._records.codec import encode, encode_reading
from tb_nanplugin._records.read.logs import StreamLog
from tb_nanplugin._records.series import BULK_PLUGIN, PLUGIN, READINGS_PLUGIN, Entry, bulk_label, make_tag


class Sink(Protocol):
    """A sink takes a stream's entries: a watcher's own files, or the user's summary writer."""

    def write(self, entries: list[Entry], step: int, durable: bool) -> None: ...

    def close(self) -> None: ...


class StreamWriter:
    """Queues records until `commit`. `log` holds what a reader will find, so that both give one verdict."""

    def __init__(self, sink: Sink, start: model.Start) -> None:
        self._sink = sink
        self._queue: dict[str, Entry] = {}
        self._series = 0
        self._spell_tags: dict[int, str] = {}
        self._roster_tag: str | None = None
        self._event_step = 0
        self.log = StreamLog(uuid.uuid4().hex[:12], ".")
        self._start_tag = self.add(start)

    def add(self, head: model.Record) -> str:
        """Opens a series, and returns its tag."""
        tag = self._new_tag()
        self._put(Entry(PLUGIN, tag, head=encode(head)))
        if isinstance(head, model.Spell):
            self._spell_tags[head.id] = tag
        self.log.add(head)
        return tag

    def add_forerunner(self, spell: model.Spell) -> None:
        """For a spell that is about to open. A reader prefers the later record with the same id."""
        self._put(Entry(PLUGIN, self._new_tag(), head=encode(spell)))

    def add_progress(self, progress: model.Progress) -> None:
        self._update(self._start_tag, progress)
        self.log.progress = progress

    def add_course(self, spell: int, course: model.Course) -> None:
        self._update(self._spell_tags[spell], course)
        self.log.courses[spell] = course

    def add_roster(self, roster: bytes) -> None:
        self._roster_tag = self._roster_tag or self.add(model.Setting())
        self._update(self._roster_tag, model.Setting(logged=roster))
        self.log.roster = roster

    def add_bulk(self, record: model.Bulk) -> None:
        self._put(Entry(BULK_PLUGIN, self._new_tag(), bulk_label(record), encode(record)))

    def add_routine_history(self, history: model.History) -> None:
        """Like `add_bulk`, for what a sink in trouble may give up."""
        steps = min(history.first_steps), max(history.last_steps)
        self._put(Entry(BULK_PLUGIN, self._new_tag(), bulk_label(history), encode(history), steps))

    def add_reading(self, step: int, tensor_id: int, magnitude: float | None, kinds: int) -> None:
        tag = make_tag(self.log.id, f"r{tensor_id}")
        self._put(Entry(READINGS_PLUGIN, tag, b"", encode_reading(step, tensor_id, magnitude, kinds)))

    def commit(self, step: int, durable: bool = False) -> None:
        if self._queue:
            # The fast loader drops a series' points when its step goes back, so the events' steps never do.
            self._event_step = max(self._event_step, step)
            self._sink.write(list(self._queue.values()), self._event_step, durable)
            self._queue.clear()  # Only now: after Ctrl-C, an entry that is written twice does no harm.

    def close(self) -> None:
        self._sink.close()

    def _update(self, tag: str, update: model.Record) -> None:
        # One point per tag and event: the loaders differ on which of two they keep.
        head = self._queue[tag].head if tag in self._queue else b""
        self._put(Entry(PLUGIN, tag, head, encode(update)))

    def _put(self, entry: Entry) -> None:
        self._queue[entry.tag] = entry

    def _new_tag(self) -> str:
        self._series += 1
        return make_tag(self.log.id, self._series)
