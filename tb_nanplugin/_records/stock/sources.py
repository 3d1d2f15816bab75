"""Finds the directories of the unwatched runs, and reads their files: at once, or bit by bit for a server."""

from __future__ import annotations

import math
import os
import posixpath
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tb_nanplugin._records.file_names import parts_by_stem
from tb_nanplugin._records.paths import as_logdir, is_remote, join_path
from tb_nanplugin._records.read.files import LogdirListing, list_logdir
from tb_nanplugin._records.read.logs import run_name
from tb_nanplugin._records.stock.files import StockFile, stock_log
from tb_nanplugin._records.stock.tracks import StockLog

_DOWNLOADS = 16
_SECONDS_PER_REQUEST = 1.0


@dataclass(frozen=True)
class StockDirectory:
    """A directory with event files that no watcher wrote."""

    name: str
    path: str
    files: list[str]

    @property
    def size(self) -> float:
        """Infinite where it is not known."""
        try:
            return math.inf if is_remote(self.path) else sum(map(os.path.getsize, self.files))
        except OSError:
            return math.inf


def stock_directories(
    logdir: str, listing: LogdirListing, watched: Collection[str], prefix: str = "."
) -> Iterator[StockDirectory]:
    """Those of the runs that are not among the `watched`. TensorBoard may know them by a `prefix`."""
    for directory, names in listing.directories.items():
        name, path = posixpath.normpath(posixpath.join(prefix, directory)), join_path(logdir, directory)
        if run_name(name) not in watched and (theirs := [each for each in names if not parts_by_stem([each])]):
            yield StockDirectory(name, path, [join_path(path, each) for each in theirs])


def read_stock(directories: Iterable[StockDirectory]) -> list[StockLog]:
    def read(directory: StockDirectory) -> StockLog:
        files = [StockFile(path) for path in directory.files]
        for file in files:
            file.read_on()
        return stock_log(directory.name, directory.path, files)

    directories = list(directories)
    with ThreadPoolExecutor(_DOWNLOADS) as pool:  # It starts no thread until it is used.
        return list((pool.map if any(is_remote(each.path) for each in directories) else map)(read, directories))


class StockFollower:
    """Follows the stock files of a server's logdirs, a second at a time. Safe to share among its threads."""

    def __init__(self, roots: Iterable[tuple[str, str]]) -> None:
        """`roots` has each logdir with the prefix of its directories' names."""
        self._roots = list(roots)
        self._files: dict[tuple[str, int], StockFile] = {}
        self._turn = 0
        """The file at which the last request ran out of time."""
        self._lock = threading.Lock()

    def logs(self, watched: Collection[str]) -> tuple[list[StockLog], bool]:
        """Of the directories that have been read through, and whether those are all that are in reach."""
        with self._lock:
            directories = list(self._directories(watched))
            keys = [[(path, _identity(path)) for path in directory.files] for directory in directories]
            self._files = {key: self._files.get(key) or StockFile(key[0]) for some in keys for key in some}
            is_done = self._read_on(list(self._files.values()))
            logs = [
                stock_log(directory.name, directory.path, (self._files[key] for key in some))
                for directory, some in zip(directories, keys, strict=True)
                if all(self._files[key].was_read_through for key in some)
            ]
        return [log for log in logs if log.tracks], is_done

    def _read_on(self, files: list[StockFile]) -> bool:
        """Goes on with the round over all files where the last request has left it. Says whether it has ended."""
        deadline = time.monotonic() + _SECONDS_PER_REQUEST
        while self._turn < len(files):
            if time.monotonic() > deadline or not files[self._turn].read_on(deadline):
                return False
            self._turn += 1
        self._turn = 0
        return all(file.was_read_through for file in files)

    def _directories(self, watched: Collection[str]) -> Iterator[StockDirectory]:
        for root, prefix in self._roots:
            try:
                yield from stock_directories(logdir := as_logdir(root), list_logdir(logdir), watched, prefix)
            except (OSError, ValueError):  # TensorBoard may reach a store that this process cannot.
                continue


def _identity(path: str) -> int:
    """It changes when a file is replaced, as rsync does."""
    try:
        return 0 if is_remote(path) else os.stat(path).st_ino
    except OSError:
        return 0
