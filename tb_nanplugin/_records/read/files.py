"""Reads a logdir's event files directly, checking every checksum."""

from __future__ import annotations

import io
import itertools
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2

from tb_nanplugin._records.file_names import is_event_file, is_writer_directory, parts_by_stem
from tb_nanplugin._records.framing import intact_frames, read_frames
from tb_nanplugin._records.hparams import HPARAMS_TAG, decode_hparams
from tb_nanplugin._records.model import Scalar
from tb_nanplugin._records.paths import is_remote, join_path, open_file, remote_store
from tb_nanplugin._records.read.logs import DirectoryLog, RunLog, assemble
from tb_nanplugin._records.read.search import Search, search_file
from tb_nanplugin._records.series import (
    BULK_PLUGIN,
    PLUGIN,
    READINGS_PLUGIN,
    TAG_PREFIX,
    Entry,
    from_summary,
    stream_of,
)
from tb_nanplugin._records.stock.thinning import thinned_events

# Events are parsed only if they hold one of these. The second is the plugin's name as protobuf spells it.
_OUR_MARK = TAG_PREFIX.encode()
_VERDICT_MARK = summary_pb2.SummaryMetadata.PluginData(plugin_name=PLUGIN).SerializeToString()
_HPARAMS_MARK = HPARAMS_TAG.encode()
_DETAIL_MARK = f"{PLUGIN}_".encode()  # The names of the other two plugins begin so.
_PLUGINS = PLUGIN, BULK_PLUGIN, READINGS_PLUGIN
_FAULTS_NAMED = 3
_DOWNLOADS = 16
_SMALL_BYTES = 1 << 18


@dataclass
class _FileLog:
    """What the verdict needs of one file."""

    heads: dict[str, bytes] = field(default_factory=dict)
    """For each series, its head. That is empty if it lies in an earlier file."""
    points: dict[str, bytes] = field(default_factory=dict)
    hparams: dict[str, Scalar] = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)


class LogdirListing(NamedTuple):
    """What lies below a logdir."""

    directories: dict[str, list[str]]
    """The names of the event files in each directory that has any."""
    unlisted: list[DirectoryLog]


def list_logdir(logdir: str) -> LogdirListing:
    """Raises FileNotFoundError if there is no such directory, and another OSError if it cannot be listed."""
    unlisted: list[DirectoryLog] = []
    return LogdirListing(
        _list_store(logdir) if is_remote(logdir) else dict(_list_disk(logdir, unlisted.append)), unlisted
    )


def read_runs(logdir: str, listing: LogdirListing | None = None) -> list[RunLog]:
    directories, unlisted = listing or list_logdir(logdir)
    return assemble([*_read_directories(logdir, directories), *unlisted])


def read_directory(logdir: str, directory: str) -> DirectoryLog:
    return _read_directories(logdir, {directory: _list_directory(logdir, directory)})[0]


def read_entries(logdir: str, directory: str) -> Iterator[Entry]:
    """Every entry in one directory as it was written, the bulk and the readings too."""
    for name in _list_directory(logdir, directory):
        yield from read_file_entries(join_path(logdir, directory, name))


def read_file_entries(path: str, plugins: Collection[str] = _PLUGINS) -> Iterator[Entry]:
    for summary in _read_summaries(path, _OUR_MARK if PLUGIN in plugins else _DETAIL_MARK, []):
        yield from from_summary(summary, plugins)


def files_by_stream(logdir: str, directory: str) -> dict[str | None, list[str]]:
    """The paths of a directory's event files. A watcher's file holds one stream; the others stand under None."""
    paths = [join_path(logdir, directory, name) for name in _list_directory(logdir, directory)]
    if len(paths) < 2 or len(parts_by_stem(map(posixpath.basename, paths))) < 2 or is_remote(logdir):
        return {None: paths}  # Sorting them would cost more than it saves.
    files: dict[str | None, list[str]] = defaultdict(list)
    for path in paths:
        first = next(read_file_entries(path), None) if parts_by_stem([posixpath.basename(path)]) else None
        files[stream_of(first.tag) if first else None].append(path)
    return files


def _list_disk(logdir: str, on_unlisted: Callable[[DirectoryLog], None]) -> Iterator[tuple[str, list[str]]]:
    if not os.path.isdir(logdir):
        raise FileNotFoundError(f"{logdir} {'is a file' if os.path.exists(logdir) else 'does not exist'}")

    def unlisted(error: OSError) -> None:
        name = Path(error.filename).relative_to(logdir).as_posix()
        if name == ".":
            raise error
        if name != "lost+found":
            on_unlisted(DirectoryLog(name, damage=[f"{name}: cannot be listed ({error.strerror})"]))

    # Links come last, so that a run keeps its own name rather than that of a `latest` that points to it.
    seen, roots = set(), [logdir]
    for root in roots:
        for path, subdirectories, names in os.walk(root, onerror=unlisted):
            if (real := os.path.realpath(path)) in seen:
                subdirectories.clear()
                continue
            seen.add(real)
            subdirectories.sort()
            roots += filter(os.path.islink, (os.path.join(path, name) for name in subdirectories))
            if files := sorted(filter(is_event_file, names)):
                yield Path(path).relative_to(logdir).as_posix(), files


def _list_store(url: str) -> dict[str, list[str]]:
    try:
        store, root = remote_store(url)
        paths = store.find(root)
    except OSError:
        raise
    except Exception as error:  # Each store's driver has exceptions of its own.
        raise OSError(f"{url} cannot be listed ({type(error).__name__}: {error})") from error
    if not paths:
        raise FileNotFoundError(f"{url} does not exist")
    directories = defaultdict(list)
    for path in sorted(paths):
        directory, name = posixpath.split(posixpath.relpath(path, root))
        if is_event_file(name):
            directories[directory or "."].append(name)
    return directories


def _list_directory(logdir: str, directory: str) -> list[str]:
    path = join_path(logdir, directory)
    return _list_store(path).get(".", []) if is_remote(path) else sorted(filter(is_event_file, os.listdir(path)))


def _read_directories(logdir: str, directories: dict[str, list[str]]) -> list[DirectoryLog]:
    folders = {directory: join_path(logdir, directory, "") for directory in directories}
    others = {
        name: files for name, files in directories.items() if not (is_writer_directory(name) or parts_by_stem(files))
    }
    with ThreadPoolExecutor(_DOWNLOADS) as pool:  # It starts no thread until it is used.
        mapped = pool.map if is_remote(logdir) else map
        found = mapped(search_file, [folders[directory] + name for directory in others for name in others[directory]])
        searches = {directory: [next(found) for _ in names] for directory, names in others.items()}
        # A directory that holds only other plugins' data is not read, and its damage is none of ours.
        passed = {name: some for name, some in searches.items() if not any(search.may_be_ours for search in some)}
        files = [
            (folders[each], each, name) for each in directories if each not in passed for name in directories[each]
        ]
        logs = mapped(lambda file: _read_file(*file), files)
        return [
            DirectoryLog(directory, hparams=_hparams_in(passed[directory]))
            if directory in passed
            else _merge(directory, names, [next(logs) for _ in names])
            for directory, names in directories.items()
        ]


def _hparams_in(searches: list[Search]) -> dict[str, Scalar]:
    hparams: dict[str, Scalar] = {}
    for summary in _summaries((event for search in searches for event in search.hparams_events), []):
        for value in summary.value:
            hparams |= decode_hparams(value.metadata.plugin_data.content) if value.tag == HPARAMS_TAG else {}
    return hparams


def _merge(directory: str, names: list[str], files: list[_FileLog]) -> DirectoryLog:
    merged = DirectoryLog(directory)
    heads: dict[str, bytes] = {}
    points: dict[str, bytes] = {}
    for file in files:
        for tag, head in file.heads.items():
            heads[tag] = heads.get(tag) or head
        points |= file.points
        merged.damage += file.damage
        merged.hparams |= file.hparams
    merged.series = [Entry(PLUGIN, tag, head, points.get(tag, b"")) for tag, head in heads.items()]
    for stem, parts in parts_by_stem(names).items():
        if missing := max(parts) + 1 - len(parts):
            merged.damage.append(
                f"{directory}/{stem}: {missing:,} of its parts {'is' if missing == 1 else 'are'} missing"
            )
    return merged


def _read_file(folder: str, directory: str, name: str) -> _FileLog:
    log, path = _FileLog(), folder + name
    faults: list[str] = []
    for summary in _read_summaries(path, _VERDICT_MARK, faults):
        for value in summary.value[:]:  # Protobuf ends a plain loop with an exception, which is slow.
            tag, plugin_data = value.tag, value.metadata.plugin_data
            if plugin_data.plugin_name == PLUGIN:
                if not log.heads.get(tag):
                    log.heads[tag] = plugin_data.content
                if point := b"".join(value.tensor.string_val[:]):
                    log.points[tag] = point
            if tag == HPARAMS_TAG:
                log.hparams |= decode_hparams(plugin_data.content)
    if not log.heads and not faults and parts_by_stem([name]):
        faults.append("holds no record")
    if len(faults) > _FAULTS_NAMED:
        faults[_FAULTS_NAMED - 1 :] = [f"{len(faults) - _FAULTS_NAMED + 1:,} more faults"]
    log.damage = [f"{directory}/{name}: {fault}" for fault in faults]
    return log


def _read_summaries(path: str, mark: bytes, faults: list[str]) -> Iterator[summary_pb2.Summary]:
    try:
        events = _small_file_frames(path) or _frames(path, faults)
        yield from _summaries((data for data in events if mark in data or _HPARAMS_MARK in data), faults)
    except Exception as error:  # Each store's driver has exceptions of its own.
        faults.append(f"cannot be read ({getattr(error, 'strerror', None) or error})")


def _summaries(events: Iterable[bytes], faults: list[str]) -> Iterator[summary_pb2.Summary]:
    for data in events:
        try:
            yield event_pb2.Event.FromString(data).summary
        except (DecodeError, UnicodeDecodeError):
            faults.append("an event does not parse")


def _small_file_frames(path: str) -> list[bytes] | None:
    """A restarted job of many ranks leaves thousands of small files, whose opening would take most of the time."""
    if is_remote(path) or not 0 < (status := os.stat(path)).st_size <= _SMALL_BYTES or not S_ISREG(status.st_mode):
        return None
    with io.FileIO(path) as file:
        content = file.read(status.st_size)
    return intact_frames(content) if len(content) == status.st_size else None


def _frames(path: str, faults: list[str]) -> Iterator[bytes]:
    if not parts_by_stem([posixpath.basename(path)]):  # The user's own file may be huge, and mostly scalars.
        with open_file(path) as file:
            yield from itertools.chain.from_iterable(thinned_events(file, faults.append))
    elif is_remote(path):  # A part is small, and is fetched in one request.
        store, key = remote_store(path)
        yield from read_frames(io.BytesIO(store.cat_file(key)), faults.append)
    else:
        with open_file(path) as file:
            yield from read_frames(file, faults.append)
