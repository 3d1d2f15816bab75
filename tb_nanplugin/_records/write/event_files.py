"""The event files of one watcher's directory: appended to on a disk, and uploaded part by part to a store."""

from __future__ import annotations

import abc
import contextlib
import errno
import itertools
import os
import posixpath
import sys
import threading
import time
from pathlib import Path
from typing import IO

from tensorboard.compat.proto import event_pb2

from tb_nanplugin._records.file_names import directory_name, new_stem, part_name, parts_by_stem, stamp_of
from tb_nanplugin._records.framing import frame
from tb_nanplugin._records.paths import is_remote, remote_store, upload


class EventFiles(abc.ABC):
    """`<logdir>/nan` or a sibling of it. Hold `lock` to call a method; any of them may block or raise.

    A second live file in one directory makes TensorBoard's Python loader abandon the first. So the files never lie
    beside the user's, and the watchers of one process share them: a notebook may leave an earlier one open.
    """

    def __init__(self, logdir: str, rank: int | None) -> None:
        self.logdir, self.rank = logdir, rank
        self.lock = threading.Lock()
        self.users = 0
        self.predecessors = 0
        """How many writers came before the latest."""
        self.stamp: int | None = None
        """In the names of the latest writer's files."""
        self.losses = 0
        """How often what had been written has disappeared."""
        self._stem: str | None = None
        self._parts = 0

    def begin_attempt(self) -> None:
        self.close_part()
        self._stem, self._parts = None, 0

    def check(self) -> None:
        """Writes to a file that has been deleted succeed, so a vanished logdir shows only to one who looks."""
        if self._stem and self._parts and not self._exists(part_name(self._stem, self._parts - 1)):
            self.losses += 1
            self.close()

    def append(self, event: bytes, durable: bool) -> None:
        """Writes all of it or nothing. If `durable`, it survives the death of the machine too."""
        if self._stem is None:
            earlier = self._enter_directory()
            self._stem, self.predecessors = new_stem(earlier), len(parts_by_stem(earlier))
            self.stamp = stamp_of(self._stem)
        if not self._extend_part(frame(event), durable):
            version = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
            self._create_part(part_name(self._stem, self._parts), frame(version) + frame(event), durable)
            self._parts += 1

    def close(self) -> None:
        self.begin_attempt()

    @abc.abstractmethod
    def close_part(self) -> None: ...

    @abc.abstractmethod
    def _enter_directory(self) -> list[str]:
        """Returns the names in it."""

    @abc.abstractmethod
    def _exists(self, name: str) -> bool: ...

    @abc.abstractmethod
    def _extend_part(self, data: bytes, durable: bool) -> bool:
        """False if there is no part that can grow."""

    @abc.abstractmethod
    def _create_part(self, name: str, data: bytes, durable: bool) -> None: ...


class _DiskFiles(EventFiles):
    """Files on a disk grow, and a lock keeps other processes out of their directory."""

    def __init__(self, logdir: str, rank: int | None) -> None:
        super().__init__(logdir, rank)
        self._directory = Path(logdir)
        self._claim: IO[bytes] | None = None
        self._file: IO[bytes] | None = None

    def close_part(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def close(self) -> None:
        super().close()
        claim, self._claim = self._claim, None
        if claim:
            claim.close()

    def _enter_directory(self) -> list[str]:
        """Takes the first that no live process holds: a restart gets its predecessor's, and adds no run to the list."""
        for number in itertools.count(1):
            if self._claim and self._exists(".lock"):
                break
            self.close()
            self._directory = Path(self.logdir, directory_name(self.rank, number))
            self._directory.mkdir(parents=True, exist_ok=True)
            self._claim = _try_lock(self._directory / ".lock")
        return os.listdir(self._directory)

    def _exists(self, name: str) -> bool:
        return (self._directory / name).exists()

    def _extend_part(self, data: bytes, durable: bool) -> bool:
        if self._file is None:
            return False
        file, size, rest = self._file, self._file.tell(), memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
            if durable:
                _sync(file)
        except OSError:
            # Half a frame would read as damage. TensorBoard may have seen it already, so the file never grows again.
            with contextlib.suppress(OSError):
                file.truncate(size)
            self.close_part()
            raise
        return True

    def _create_part(self, name: str, data: bytes, durable: bool) -> None:
        try:
            self._file = open(self._directory / name, "wb", buffering=0)  # noqa: SIM115
            self._extend_part(data, durable)
        except OSError:
            with contextlib.suppress(OSError):
                (self._directory / name).unlink()
            if not self._parts:
                self.close()  # The directory itself may be gone.
            raise


class _StoreFiles(EventFiles):
    """An object cannot grow, so each write is a whole part. A store has no locks, so only ranks keep writers apart."""

    _can_list = True
    """A job may be allowed to write and nothing else. Each driver says so in its own way: gcsfs by a bare OSError."""

    def close_part(self) -> None:
        pass

    def _enter_directory(self) -> list[str]:
        store, path = remote_store(self._url(""))
        try:
            names, self._can_list = [posixpath.basename(name) for name in store.find(path)], True
        except Exception as error:  # If the store is down, the write that follows shows it.
            names, self._can_list = [], isinstance(error, FileNotFoundError)
        return names

    def _exists(self, name: str) -> bool:
        """True unless the store says otherwise. Its own `exists` takes no answer for a missing file."""
        store, path = remote_store(self._url(name))
        try:
            return not self._can_list or bool(store.info(path))
        except Exception as error:
            return not isinstance(error, FileNotFoundError)

    def _extend_part(self, data: bytes, durable: bool) -> bool:
        return False

    def _create_part(self, name: str, data: bytes, durable: bool) -> None:
        try:
            upload(self._url(name), lambda store, path: store.pipe_file(path, data))
        except Exception:
            if not (self._parts or self._can_list):
                self.close()  # The store was down, so the earlier attempts are still to be listed.
            raise

    def _url(self, name: str) -> str:
        return posixpath.join(self.logdir, directory_name(self.rank), name)


_shared: dict[tuple[str, int | None], EventFiles] = {}
_sharing = threading.Lock()


def share_files(logdir: str, rank: int | None) -> EventFiles:
    """This process's files for a logdir. Touches no disk; pair it with `release_files`."""
    with _sharing:
        if (files := _shared.get((logdir, rank))) is None:
            files = _shared[logdir, rank] = (_StoreFiles if is_remote(logdir) else _DiskFiles)(logdir, rank)
        files.users += 1
        return files


def release_files(files: EventFiles) -> None:
    with files.lock:
        with _sharing:
            files.users -= 1
            unused = not files.users
        if unused:
            files.close()
        with _sharing:  # Only now: a successor must find the directory free.
            if not files.users:
                del _shared[files.logdir, files.rank]


def _forget_after_fork() -> None:
    """A data loader's worker must neither write to its parent's files nor keep their directory claimed."""
    global _sharing
    _sharing = threading.Lock()
    while _shared:
        _shared.popitem()[1].close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_after_fork)


def _sync(file: IO[bytes]) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def _try_lock(path: Path) -> IO[bytes] | None:
    """The file, with a lock that ends with this process however it dies. None if another process holds it."""
    file = open(path, "ab", buffering=0)  # noqa: SIM115
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        return None
    except OSError:
        pass  # A file system without locks: ranks still keep workers apart.
    return file
