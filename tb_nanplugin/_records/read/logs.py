"""Series, from whichever reader, put together as streams and runs."""

from __future__ import annotations

import functools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from tb_nanplugin._records import model
from tb_nanplugin._records.codec import DamagedRecordError, decode
from tb_nanplugin._records.file_names import is_writer_directory
from tb_nanplugin._records.series import Entry, stream_of
from tb_nanplugin._records.settings import without_secrets

_SPLIT_DIRECTORIES = ("train", "validation")
_REPEATED = (model.Course, model.Harmless, model.Setting)
"""Records that are often the same to the byte, for all ranks of a job or all tensors that went bad together."""


@dataclass(slots=True)
class StreamLog:
    """What the verdict needs of one stream: every record but the bulk."""

    id: str
    directory: str
    """Named as TensorBoard names a run."""
    start: model.Start | None = None
    progress: model.Progress | None = None
    setting: model.Setting = field(default_factory=model.Setting)
    spells: dict[int, model.Spell] = field(default_factory=dict)
    courses: dict[int, model.Course] = field(default_factory=dict)
    replays: dict[int, model.Replay] = field(default_factory=dict)
    notes: dict[tuple[int, int | None], model.Notes] = field(default_factory=dict)
    harmless: list[model.Harmless] = field(default_factory=list)
    forecasts: list[model.Forecast] = field(default_factory=list)
    roster: bytes = b""

    def add(self, head: model.Record) -> None:
        if isinstance(head, model.Spell):
            self.spells[head.id] = head
        elif isinstance(head, model.Start):
            self.start = head
        elif isinstance(head, model.Setting):
            hparams = self.setting.hparams | without_secrets(head.hparams) if head.hparams else self.setting.hparams
            self.setting = model.Setting(self.setting.values | head.values, hparams)
        elif isinstance(head, model.Replay):
            self.replays[head.spell] = head
        elif isinstance(head, model.Notes):
            self.notes[head.step, head.call] = head
        elif isinstance(head, model.Harmless):
            self.harmless.append(replace(head, others=()) if head.others else head)
            for tensor, kinds in head.others:
                self.harmless.append(replace(head, tensor=tensor, kinds=kinds, others=()))
        elif isinstance(head, model.Forecast):
            self.forecasts.append(head)

    def update(self, head: model.Record | None, update: model.Record) -> None:
        if isinstance(update, model.Progress):
            self.progress = update
        elif isinstance(head, model.Spell) and isinstance(update, model.Course):
            self.courses[head.id] = update
        elif isinstance(update, model.Setting):
            self.roster = update.logged or b""

    def device_label(self, device: str) -> str:
        """A device's name within the whole run."""
        return device if self.rank is None else f"worker{self.rank}/{device}"

    @property
    def rank(self) -> int | None:
        return self.start.rank if self.start else None

    @property
    def revision(self) -> int:
        return self.start.revision if self.start else 0

    @property
    def has_readings(self) -> bool:
        """Only a stream that goes to the user's own writer has any."""
        return not (self.start and self.start.own_directory)

    @property
    def user_directory(self) -> str:
        """The directory that the user gave to `watch` or to the summary writer."""
        owned = self.start.own_directory if self.start else is_writer_directory(self.directory)
        return _parent(self.directory) if owned else self.directory

    @property
    def is_validation(self) -> bool:
        """Whether all of it is validation, whatever its records say: a summary knows only its writer."""
        return self.user_directory.rpartition("/")[2] == "validation"


@dataclass
class RunLog:
    """All the streams of one run."""

    name: str
    streams: list[StreamLog] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)


@dataclass
class DirectoryLog:
    """What a reader found in one directory."""

    name: str
    series: list[Entry] = field(default_factory=list)
    """Of the `nan` plugin, each with its head and its last point."""
    damage: list[str] = field(default_factory=list)
    hparams: dict[str, model.Scalar] = field(default_factory=dict)
    """As logged for the HParams plugin."""


def assemble(directories: Iterable[DirectoryLog]) -> list[RunLog]:
    runs: dict[str, RunLog] = {}
    hparams: dict[str, dict[str, model.Scalar]] = {}
    decoder = _sparing_decoder()
    for directory in directories:
        if directory.hparams:
            hparams.setdefault(run_name(directory.name), {}).update(without_secrets(directory.hparams))
        streams, damage = _decode_streams(directory, decoder)
        if not streams and not damage:
            continue
        for stream in streams:
            name = run_name(stream.user_directory)
            runs.setdefault(name, RunLog(name)).streams.append(stream)
        name = run_name((streams[0] if streams else StreamLog("", directory.name)).user_directory)
        runs.setdefault(name, RunLog(name)).damage += damage
    _attach_hparams(runs, hparams)
    return [runs[name] for name in sorted(runs)]


@functools.lru_cache(1024)
def run_name(user_directory: str) -> str:
    return _parent(user_directory) if posixpath.basename(user_directory) in _SPLIT_DIRECTORIES else user_directory


@functools.lru_cache(1024)
def _parent(directory: str) -> str:
    return posixpath.dirname(directory) or "."


def _attach_hparams(runs: dict[str, RunLog], hparams: dict[str, dict[str, model.Scalar]]) -> None:
    """A run takes those of its own directory, else of its only subdirectory with any, else of the nearest above."""
    below = defaultdict(list)
    for name in hparams.keys() - runs.keys():  # PyTorch's `add_hparams` makes a subdirectory.
        below[_parent(name)].append(name)
    for name, run in runs.items():
        source = below[name][0] if name not in hparams and len(below[name]) == 1 else name
        while source not in hparams and source != _parent(source):
            source = _parent(source)
        for stream in run.streams if source in hparams else ():
            stream.setting = model.Setting(stream.setting.values, hparams[source] | stream.setting.hparams)


def _sparing_decoder() -> Callable[[bytes], model.Record]:
    known: dict[bytes, model.Record] = {}

    def decode_once(data: bytes) -> model.Record:
        if (earlier := known.get(data)) is not None:
            return earlier
        if isinstance(record := decode(data), _REPEATED):
            known[data] = record
        return record

    return decode_once


def _decode_streams(
    directory: DirectoryLog, decoder: Callable[[bytes], model.Record]
) -> tuple[list[StreamLog], list[str]]:
    streams: dict[str, StreamLog] = {}
    damage = list(directory.damage)
    for series in sorted(directory.series, key=lambda series: (len(series.tag), series.tag)):
        stream_id = stream_of(series.tag)
        stream = streams.get(stream_id) or streams.setdefault(stream_id, StreamLog(stream_id, directory.name))
        head = None
        try:
            if series.head or not series.point:
                stream.add(head := decoder(series.head))
            if series.point:
                stream.update(head, decoder(series.point))
            if head is None:
                raise DamagedRecordError("a series has lost its first record")
        except DamagedRecordError as error:
            damage.append(f"{directory.name}: {error}")
    if not damage and any(stream.start is None for stream in streams.values()):
        damage.append(f"{directory.name}: the first record of a writer is missing")
    return list(streams.values()), list(dict.fromkeys(damage))
