"""A watcher's sink. It never raises, and a store that is slow, full or gone holds training up only for moments."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from tensorboard.compat.proto import event_pb2

from tb_nanplugin._records.paths import is_remote
from tb_nanplugin._records.series import Entry, Steps, to_summary
from tb_nanplugin._records.write.backlog import Backlog
from tb_nanplugin._records.write.event_files import release_files, share_files

PATIENCE_SECONDS = 10.0
"""The longest that training waits for the files. What it has spent comes back at `_WAITING_SHARE` of the time."""
CLOSING_SECONDS = 30.0
RETRY_SECONDS = 1.0

_WAITING_SHARE = 0.02
_PATIENCE_KEPT_FOR_VERDICTS = 0.8
# Each upload is an object of its own, so routine ones grow rarer as the run ages.
_UPLOAD_SHARE_OF_AGE = 0.05
_UPLOAD_SECONDS = (5.0, 600.0)


class EventWriter:
    """Hands entries to a thread that does all the I/O, and waits for it as long as patience lasts."""

    def __init__(self, logdir: str, rank: int | None, warn: Callable[[str], None] = lambda message: None) -> None:
        self.predecessors = 0
        """The earlier attempts in the directory. Known once something has been written."""
        self.stamp: int | None = None
        """In the name of its first file. Known then too."""
        self._files = share_files(logdir, rank)
        self._remote = is_remote(logdir)
        self._warn, self._warned = warn, False
        self._pid = os.getpid()
        self._lock = threading.RLock()  # Entered directly: Ctrl-C can strike inside a condition's `__exit__`.
        self._changed = threading.Condition(self._lock)
        self._backlog = Backlog()
        self._step = 0
        self._requests = self._tried = 0
        self._urgent = self._closing = self._failing = False
        self._losses: int | None = None
        self._patience = PATIENCE_SECONDS
        self._born = self._due = self._waited_last = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="tb_nanplugin writer", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # No thread is to be had, as while the interpreter exits: the caller writes.
            self._patience = 0.0

    def gaps(self) -> tuple[Steps, ...]:
        """The steps whose history had to be given up."""
        return self._backlog.gaps

    def write(self, entries: list[Entry], step: int, durable: bool) -> None:
        """Unless the store fails or is slow, a disk has the entries when this returns, and any store if `durable`."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._backlog.add(entries)
            self._step = step
            self._requests += 1
            self._urgent |= durable
            self._changed.notify_all()
            late = self._thread.is_alive() and (durable or not (self._remote or self._failing)) and self._wait(durable)
        if not self._thread.is_alive() and self._seconds_until_due() == 0:
            self._deliver()
        if (late and durable) or self._backlog.gaps:
            self._warn_once(f"{self._files.logdir} is slow to write to; the records follow in the background")

    def close(self) -> None:
        if os.getpid() != self._pid or self._closing:
            return
        with self._lock:
            self._closing = True
            self._changed.notify_all()
        if self._thread.ident is None:
            self._run()
            return
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            self._warn_once(f"{self._files.logdir} does not answer, so the last records may be missing")

    def _wait(self, durable: bool) -> bool:
        """Whether patience ran out first."""
        request, started = self._requests, time.monotonic()
        self._patience = min(PATIENCE_SECONDS, self._patience + (started - self._waited_last) * _WAITING_SHARE)
        spare = self._patience - (0 if durable else PATIENCE_SECONDS * _PATIENCE_KEPT_FOR_VERDICTS)
        done = self._changed.wait_for(lambda: self._tried >= request, max(spare, 0))
        self._waited_last = time.monotonic()
        self._patience -= self._waited_last - started
        return not done

    def _run(self) -> None:
        last = False
        while not last:
            with self._lock:
                while not self._closing and (seconds := self._seconds_until_due()) != 0:
                    self._changed.wait(seconds)
                last = self._closing
            if self._backlog:
                self._deliver()
        release_files(self._files)

    def _seconds_until_due(self) -> float | None:
        if not self._backlog:
            return None
        return 0 if self._urgent else max(0, self._due - time.monotonic())

    def _deliver(self) -> None:
        with self._lock:
            entries, request, durable, self._urgent = self._backlog.take(), self._requests, self._urgent, False
        try:
            with self._files.lock:
                if self._look_for_loss():
                    with self._lock:
                        self._backlog.put_back(entries)
                        self._backlog.start_over()
                        entries = self._backlog.take()
                event = event_pb2.Event(wall_time=time.time(), step=self._step, summary=to_summary(entries))
                self._files.append(event.SerializeToString(), durable)
                if self.stamp is None:
                    self.predecessors, self.stamp = self._files.predecessors, self._files.stamp
            failed = False
        except Exception as error:  # Each store's driver has exceptions of its own.
            failed = True
            self._warn_once(
                f"{self._files.logdir} cannot be written ({type(error).__name__}: {error!s:.200}). Training goes on, "
                "verdicts still appear in this log, and recording resumes when it can"
            )
        with self._lock:
            (self._backlog.put_back if failed else self._backlog.confirm)(entries)
            self._failing, self._tried, self._due = failed, request, time.monotonic() + self._pause(failed)
            self._changed.notify_all()

    def _look_for_loss(self) -> bool:
        if self._losses is None:
            self._files.begin_attempt()
            self._losses = self._files.losses
        self._files.check()
        lost, self._losses = self._losses != self._files.losses, self._files.losses
        if lost:
            self._warn_once(
                f"the records in {self._files.logdir} have disappeared. The verdict is written again; "
                "the history up to here is lost"
            )
        return lost

    def _pause(self, failed: bool) -> float:
        if not self._remote:
            return RETRY_SECONDS * failed
        shortest, longest = _UPLOAD_SECONDS
        return min(max(shortest, (time.monotonic() - self._born) * _UPLOAD_SHARE_OF_AGE), longest)

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(message)
