"""The dashboard's records straight from the files: for `report --html`, and where TensorBoard has lost some."""

from __future__ import annotations

import functools
import itertools
import os
import posixpath
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tb_nanplugin._records.file_names import is_event_file, is_writer_directory, parts_by_stem
from tb_nanplugin._records.framing import frame, read_frames
from tb_nanplugin._records.paths import join_path
from tb_nanplugin._records.read.files import files_by_stream, list_logdir, read_directory, read_file_entries, read_runs
from tb_nanplugin._records.read.logs import DirectoryLog, RunLog, StreamLog
from tb_nanplugin._records.series import BULK_PLUGIN, READINGS_PLUGIN, Entry, stream_of
from tb_nanplugin._records.stock.sources import read_stock, stock_directories
from tb_nanplugin._records.stock.tracks import StockLog

_AUDIT_SECONDS = 0.2
_DIRECTORIES_SEARCHED = 5000
_FRAMING_BYTES = len(frame(b""))


class FileSource:
    """A logdir, whose directories TensorBoard may know by a `prefix`."""

    settled = True

    def __init__(self, logdir: str, prefix: str = ".") -> None:
        self._logdir = logdir
        self._prefix = prefix
        self._files = functools.lru_cache(8)(lambda name: files_by_stream(logdir, self._relative(name)))
        self._read = functools.lru_cache(8)(_entries_by_stream)

    def runs(self) -> list[RunLog]:
        return read_runs(self._logdir)

    def location(self, run: str) -> str | None:
        return join_path(self._logdir, self._relative(run))

    def stock(self, watched: Collection[str]) -> tuple[list[StockLog], bool]:
        return read_stock(stock_directories(self._logdir, list_logdir(self._logdir), watched, self._prefix)), True

    def directory(self, name: str) -> DirectoryLog:
        return replace(read_directory(self._logdir, self._relative(name)), name=name)

    def path_of(self, name: str) -> str | None:
        """Where a directory lies on this machine, if it does."""
        relative = self._relative(name)
        path = os.path.join(self._logdir, relative)
        return path if relative.split("/")[0] not in ("..", "") and os.path.isdir(path) else None

    def bulk(self, streams: Sequence[StreamLog], wanted: Callable[[bytes], bool]) -> Iterator[Sequence[bytes]]:
        for stream in streams:
            yield [entry.point for entry in self._entries(stream, BULK_PLUGIN) if wanted(entry.head)]

    def readings(self, streams: Sequence[StreamLog]) -> Iterator[Sequence[Sequence[bytes]]]:
        for stream in streams:
            points: dict[str, list[bytes]] = defaultdict(list)
            for entry in self._entries(stream, READINGS_PLUGIN) if stream.has_readings else ():
                points[entry.tag].append(entry.point)
            yield list(points.values())

    def _entries(self, stream: StreamLog, plugin: str) -> Iterable[Entry]:
        files = self._files(stream.directory)
        paths = sorted([*files.get(None, ()), *files.get(stream.id, ())])
        return self._read(*paths).get((stream.id, plugin), ())

    def _relative(self, name: str) -> str:
        return name if self._prefix == "." else posixpath.relpath(name, self._prefix)


def _entries_by_stream(*paths: str) -> dict[tuple[str, str], list[Entry]]:
    """And by plugin."""
    entries = defaultdict(list)
    for path in paths:
        for entry in read_file_entries(path, (BULK_PLUGIN, READINGS_PLUGIN)):
            entries[stream_of(entry.tag), entry.plugin].append(entry)
    return entries


@dataclass
class _Checked:
    """How much of a file is known to be intact."""

    inode: int
    offset: int = 0


class FileAudit:
    """Checks the checksums of local event files, each byte once.

    TensorBoard drops the rest of a damaged file and tells no plugin, so a run that failed later would look finite.
    """

    def __init__(self, logdir: str, logdir_spec: str) -> None:
        groups = [(".", logdir)] if logdir else [_group(part) for part in logdir_spec.split(",") if part]
        self.roots = [(os.path.expanduser(path), prefix) for prefix, path in groups]
        """Each logdir, with the prefix of its directories' names."""
        self._checked: dict[str, _Checked] = {}
        self._reread: dict[str, tuple[object, DirectoryLog]] = {}
        self._lock = threading.Lock()
        self.settled = True
        """Whether the last audit got through all the files in its time. The next one goes on from there."""

    def reread(self, names: Collection[str], distrusted: Collection[str]) -> dict[str, DirectoryLog]:
        """From their files, the directories that are damaged or `distrusted`."""
        with self._lock:
            deadline = time.monotonic() + _AUDIT_SECONDS
            self.settled = True
            reread = {}
            for name in sorted({*names, *self._writer_directories()}):
                if located := self._locate(name):
                    source, path = located
                    files = _event_files(path)
                    suspect = name in distrusted or _lacks_a_part(files)
                    if suspect or not all(self._is_intact(*file, deadline) for file in files.items()):
                        state = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in files.items()]
                        earlier = self._reread.get(name)
                        reread[name] = earlier if earlier and earlier[0] == state else (state, source.directory(name))
            self._reread = reread
            return {name: directory for name, (_, directory) in reread.items()}

    def substitute(self, name: str) -> FileSource | None:
        """Where the rest of a directory is to be read from, if it was reread."""
        return self.local(name) if name in self._reread else None

    def local(self, name: str) -> FileSource | None:
        """Where a directory can be read from, if it lies on this machine."""
        located = self._locate(name)
        return located[0] if located else None

    def _writer_directories(self) -> Iterator[str]:
        """TensorBoard does not even list one whose file is damaged from its first record on."""
        for root, prefix in self.roots:
            for path, _, _ in itertools.islice(os.walk(root), _DIRECTORIES_SEARCHED):
                name = posixpath.normpath(posixpath.join(prefix, Path(path).relative_to(root).as_posix()))
                if is_writer_directory(name):
                    yield name

    def _locate(self, name: str) -> tuple[FileSource, str] | None:
        sources = (FileSource(*root) for root in self.roots)
        return next(((source, path) for source in sources if (path := source.path_of(name))), None)

    def _is_intact(self, path: str, stat: os.stat_result, deadline: float) -> bool:
        checked = self._checked.get(path)
        if checked is None or checked.inode != stat.st_ino or checked.offset > stat.st_size:
            checked = self._checked[path] = _Checked(stat.st_ino)
        if checked.offset == stat.st_size:
            return True
        if time.monotonic() > deadline:
            self.settled = False
            return True
        faults: list[object] = []
        try:
            with open(path, "rb") as file:
                file.seek(checked.offset)
                for data in read_frames(file, faults.append):
                    if faults:
                        break
                    checked.offset += len(data) + _FRAMING_BYTES
                    if time.monotonic() > deadline:
                        self.settled = False
                        break
        except OSError:
            return False
        return not faults


def _group(part: str) -> tuple[str, str]:
    """The name and the path in one part of `--logdir_spec`."""
    name, colon, path = part.partition(":")
    unnamed = not colon or part.startswith("/") or path.startswith("//") or os.path.splitdrive(part)[0]
    return (".", part) if unnamed else (name, path)


def _lacks_a_part(files: dict[str, os.stat_result]) -> bool:
    names = {os.path.basename(path): stat.st_size for path, stat in files.items()}
    written = parts_by_stem(name for name, size in names.items() if size)
    return any(written.get(stem) != list(range(max(parts) + 1)) for stem, parts in parts_by_stem(names).items())


def _event_files(directory: str) -> dict[str, os.stat_result]:
    try:
        with os.scandir(directory) as entries:
            paths = sorted(entry.path for entry in entries if is_event_file(entry.name) and entry.is_file())
        return {path: os.stat(path) for path in paths}
    except OSError:
        return {}
