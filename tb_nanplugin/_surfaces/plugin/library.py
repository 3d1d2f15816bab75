"""What the dashboard holds between requests: the latest diagnosis, and a bounded cache of decoded history."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import cachetools

from tb_nanplugin._diagnosis.checkpoints import with_scan_advice
from tb_nanplugin._diagnosis.compare.sweep import Comparison, compare_runs
from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._diagnosis.unwatched.results import UnwatchedRun
from tb_nanplugin._diagnosis.unwatched.runs import diagnose_unwatched
from tb_nanplugin._diagnosis.verdict.runs import diagnose_runs
from tb_nanplugin._records.history.detail import RecordSource
from tb_nanplugin._records.read.collector import collector_paused
from tb_nanplugin._records.read.logs import RunLog, StreamLog

CACHE_BYTES = 192 << 20


class _Sized(Protocol):
    """A value that knows its size in memory."""

    @property
    def nbytes(self) -> int: ...


_Value = TypeVar("_Value", bound=_Sized)


@dataclass(frozen=True)
class Snapshot:
    """The diagnosis of all runs at one moment."""

    runs: dict[str, Run]
    """The earliest failure first."""
    streams: dict[str, dict[str, list[StreamLog]]]
    """By run and id. A stream that was copied to a second directory has the same id there."""
    comparison: Comparison


class Library:
    """Safe to share among the server's threads."""

    def __init__(self, cache_bytes: int = CACHE_BYTES) -> None:
        self._snapshot: Snapshot | None = None
        self._unwatched: tuple[list[UnwatchedRun], bool] | None = None
        self._cache: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(cache_bytes, lambda value: value.nbytes)
        self._lock = threading.Lock()

    def snapshot(self, source: RecordSource, refresh: bool = False) -> Snapshot:
        """Only the run list refreshes it, so that all panels of a page show one moment."""
        if refresh or self._snapshot is None:
            with collector_paused():
                logs = source.runs()
                runs = with_scan_advice(diagnose_runs(logs), _locations(source, (log.name for log in logs)))
                streams = {log.name: _by_id(log) for log in logs}
                self._snapshot = Snapshot({run.run: run for run in runs}, streams, compare_runs(runs))
        return self._snapshot

    def unwatched(self, source: RecordSource, refresh: bool = False) -> tuple[list[UnwatchedRun], bool]:
        """The runs that the snapshot lacks, and whether their files have been read to the end."""
        if refresh or self._unwatched is None:
            watched = self.snapshot(source).runs
            logs, settled = source.stock(watched)
            self._unwatched = diagnose_unwatched(logs, _locations(source, watched).values()), settled
        return self._unwatched

    def cached(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        value = self.find(key)
        return self.keep(key, make()) if value is None else value

    def find(self, key: Hashable) -> Any:
        with self._lock:
            return self._cache.get(key)

    def keep(self, key: Hashable, value: _Value) -> _Value:
        with self._lock, contextlib.suppress(ValueError):  # It is larger than the whole cache.
            self._cache[key] = value
        return value


def _locations(source: RecordSource, runs: Iterable[str]) -> dict[str, str]:
    return {run: location for run in runs if (location := source.location(run))}


def _by_id(log: RunLog) -> dict[str, list[StreamLog]]:
    streams = defaultdict(list)
    for stream in log.streams:
        streams[stream.id].append(stream)
    return streams
