"""Appends to an event file in a directory that no other live writer uses."""

from __future__ import annotations

import itertools
import os
import socket
import sys
import time
from pathlib import Path
from typing import IO

from tensorboard.compat.proto import event_pb2

from tb_nanplugin._records.framing import frame
from tb_nanplugin._records.series import Entry, to_summary

_DIRECTORY = "nan"


class EventWriter:
    """One new file in `<logdir>/nan`, or in the first sibling of it that is free.

    A second live file in one directory makes TensorBoard's Python loader abandon the first, so the file never
    lies beside the user's. A restart takes its predecessor's directory, so that the run list does not grow.
    """

    def __init__(self, logdir: str, rank: int | None) -> None:
        base = _DIRECTORY if rank is None else f"{_DIRECTORY}-worker{rank}"
        for number in itertools.count(1):
            self.directory = Path(logdir, base if number == 1 else f"{base}-{number}")
            self.directory.mkdir(parents=True, exist_ok=True)
            self._lock = open(self.directory / ".lock", "ab")  # noqa: SIM115
            if _try_lock(self._lock):
                break
            self._lock.close()
        earlier = [path.name for path in self.directory.glob("events.out.tfevents.*")]
        self.predecessors = len(earlier)
        self._file = open(self.directory / _next_name(earlier), "xb", buffering=0)  # noqa: SIM115
        self._append(event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, entries: list[Entry], step: int, durable: bool) -> None:
        """Survives the death of the process once it returns, and if `durable` that of the machine."""
        self._append(event_pb2.Event(wall_time=time.time(), step=step, summary=to_summary(entries)))
        if durable:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._lock.close()

    def _append(self, event: event_pb2.Event) -> None:
        data = memoryview(frame(event.SerializeToString()))
        while data:
            data = data[self._file.write(data) :]


def _next_name(earlier: list[str]) -> str:
    # The Python loader never reads a file that sorts before the one it is on, so names must rise.
    stamps = [name.split(".")[3] for name in earlier]
    stamp = max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdecimal())])
    return f"events.out.tfevents.{stamp:010d}.{socket.gethostname()}.{os.getpid()}"


def _try_lock(file: IO[bytes]) -> bool:
    """Whether this process now holds the lock, which ends with it however it dies."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        pass  # A file system without locks: ranks still keep workers apart.
    return True
