"""Large logdirs in seconds: one stream that the real recorder wrote, copied as other ranks, attempts and runs."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from tensorboard.compat.proto import event_pb2

import tb_nanplugin
from tb_nanplugin._records.codec import decode, encode
from tb_nanplugin._records.file_names import directory_name, part_name
from tb_nanplugin._records.framing import frame, read_frames
from tb_nanplugin._records.read.files import read_runs
from tb_nanplugin._records.series import make_tag

_SECONDS_BETWEEN_ATTEMPTS = 10_000


class Original:
    """The events of the one stream that `write(logdir)` makes."""

    def __init__(self, write):
        with tempfile.TemporaryDirectory() as logdir:
            write(logdir)
            (self._stream,) = read_runs(logdir)[0].streams
            self._events = []
            for path in sorted(Path(logdir).rglob("*tfevents*")):
                with path.open("rb") as file:
                    self._events += read_frames(file, on_damage=print)
        self._first_tag = make_tag(self._stream.id, 1)

    def copy(self, run, attempt=0, rank=None, ranks=None):
        stream, delay = f"{attempt:06x}{rank or 0:06x}", attempt * _SECONDS_BETWEEN_ATTEMPTS
        stamp = self._stream.progress.file_stamp + delay
        start = replace(
            self._stream.start, time=self._stream.start.time + delay, rank=rank, ranks=ranks, session=stream
        )
        frames = []
        for data in self._events:
            event = event_pb2.Event.FromString(data)
            for value in event.summary.value:
                if value.tag == self._first_tag:
                    if value.metadata.plugin_data.content:
                        value.metadata.plugin_data.content = encode(start)
                    if point := value.tensor.string_val[0]:
                        progress = decode(point)
                        moved = replace(progress, time=progress.time + delay, file_stamp=stamp)
                        value.tensor.string_val[0] = encode(moved)
                value.tag = value.tag.replace(self._stream.id, stream)
            frames.append(frame(event.SerializeToString()))
        directory = Path(run, directory_name(rank))
        directory.mkdir(parents=True, exist_ok=True)
        (directory / part_name(f"events.out.tfevents.{stamp}.host.nan-{stream[-8:]}", 0)).write_bytes(b"".join(frames))

    def copy_job(self, run, ranks, attempts=1):
        for attempt in range(attempts):
            for rank in range(ranks):
                self.copy(run, attempt, rank, ranks)


def record_collapse(logdir, tensors, steps=3):
    """All but the first tenth of the recorded tensors go bad in step 1."""
    with tb_nanplugin.watch(logdir) as watcher:
        for step in range(steps):
            for index in range(tensors):
                value = np.nan if step and index >= tensors // 10 else 1.0
                watcher.record(f"t{index}", np.array([value]), step=step)
