"""Reads every point of the stock series from their event files. TensorBoard itself keeps only a sample."""

from __future__ import annotations

import math
import posixpath
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2

from tb_nanplugin._records.kinds import NAN
from tb_nanplugin._records.paths import open_file
from tb_nanplugin._records.stock.thinning import thinned_events
from tb_nanplugin._records.stock.tracks import Point, SeriesType, StockLog, Track, edge_kinds, joined, scalar_kinds

STOCK_PLUGINS: dict[str, SeriesType] = {"scalars": "scalar", "histograms": "histogram"}

_FAULTS_NAMED = 3
_FORMATS: dict[int, str] = {types_pb2.DT_FLOAT: "f", types_pb2.DT_DOUBLE: "d"}


class StockFile:
    """One event file, which may still grow. Each byte is read once."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.tracks: dict[str, Track] = {}
        self.was_read_through = False
        self._plugins: dict[str, str] = {}
        """By tag, since TF1's writer names the plugin only in a series' first event."""
        self._offset = 0
        self._faults: dict[str, None] = {}
        self._passing_faults: list[str] = []
        """These may be gone at the next reading: a live writer leaves half an event at the end."""

    @property
    def faults(self) -> list[str]:
        faults = [*self._faults, *self._passing_faults]
        if len(faults) > _FAULTS_NAMED:
            faults[_FAULTS_NAMED - 1 :] = [f"{len(faults) - _FAULTS_NAMED + 1:,} more faults"]
        return faults

    def read_on(self, deadline: float = math.inf) -> bool:
        """Whether it got to the end before `deadline`, by `time.monotonic`."""
        self._passing_faults = []
        try:
            with open_file(self.path) as file:
                file.seek(self._offset)
                for events in thinned_events(file, self._note_fault):
                    for event in events:
                        self._add(event)
                    self._offset = file.tell()
                    if time.monotonic() > deadline:
                        return False
        except Exception as error:  # Each store's driver has exceptions of its own.
            self._passing_faults.append(f"cannot be read ({getattr(error, 'strerror', None) or error})")
        self.was_read_through = True
        return True

    def _note_fault(self, fault: str) -> None:
        if fault.startswith("cut short"):
            self._passing_faults.append(fault)
        else:
            self._faults[fault] = None

    def _add(self, data: bytes) -> None:
        try:
            event = event_pb2.Event.FromString(data)
        except (DecodeError, UnicodeDecodeError):
            self._note_fault("an event does not parse")
            return
        for value in event.summary.value:
            if seen := self._look_at(value):
                track = self.tracks.get(value.tag) or self.tracks.setdefault(value.tag, Track(seen[0]))
                track.add(Point(event.step, event.wall_time, seen[1]))

    def _look_at(self, value: summary_pb2.Summary.Value) -> tuple[SeriesType, int] | None:
        """The type and the kinds of a stock scalar or histogram."""
        form = value.WhichOneof("value")
        if form == "simple_value":
            return "scalar", scalar_kinds(value.simple_value)
        if form == "histo":  # PyTorch leaves bad values out of the buckets, but not out of the extremes.
            low, high = value.histo.min, value.histo.max
            return "histogram", NAN if math.isnan(low) or math.isnan(high) else edge_kinds(low, high)
        plugin = self._plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
        if plugin not in STOCK_PLUGINS or not (numbers := _numbers(value.tensor)):
            return None
        if plugin == "scalars":
            return "scalar", scalar_kinds(numbers[0])
        return ("histogram", edge_kinds(numbers[0], numbers[-2])) if len(numbers) >= 3 else None


def stock_log(name: str, path: str, files: Iterable[StockFile]) -> StockLog:
    """What has been read so far of one directory's files."""
    log, tracks = StockLog(name, path), defaultdict(list)
    for file in files:
        log.damage += [f"{posixpath.join(name, posixpath.basename(file.path))}: {fault}" for fault in file.faults]
        log.by_tensorflow |= file.path.endswith(".v2")
        for tag, track in file.tracks.items():
            tracks[tag].append(track)
    log.tracks = {tag: joined(some) for tag, some in tracks.items()}
    return log


def _numbers(tensor: tensor_pb2.TensorProto) -> Sequence[float]:
    if (code := _FORMATS.get(tensor.dtype)) and (content := tensor.tensor_content):
        return struct.unpack_from(f"<{len(content) // struct.calcsize(code)}{code}", content)
    return tensor.float_val or tensor.double_val
