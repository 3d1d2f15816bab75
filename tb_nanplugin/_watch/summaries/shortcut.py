"""The quick way for a call that cannot change the verdict: a small, finite tensor that was finite last time too.

Between a step's kernels Python runs from a cold cache, where the recorder's bookkeeping costs several times what it
does in a loop. So such a call only writes its reading and the progress, into messages that are kept ready, and the
recorder catches up on many at once.
"""

from __future__ import annotations

import time

from tb_nanplugin._records import model
from tb_nanplugin._records.codec import decode, encode_progress, encode_reading
from tb_nanplugin._records.series import PLUGIN, READINGS_PLUGIN, Entry, to_summary
from tb_nanplugin._watch.recording.recorder import Recorder
from tb_nanplugin._watch.summaries.place import LoggedPlace

_BACKLOG = 64
_CALM_MAGNITUDE = 256.0
"""No overflow is forecast below it, so no forecast comes late."""


class Shortcut:
    """The shortcut writes the reading of a healthy call itself, and lets the recorder catch up later."""

    def __init__(self, recorder: Recorder, progress_tag: str) -> None:
        self._recorder = recorder
        self._progress_message = _Message(PLUGIN, progress_tag)
        self._first_step = self._last_step = self._tensors = 0
        self._calm: dict[tuple[str, str], tuple[int, _Message]] = {}
        self._last_harm: dict[tuple[str, str], int] = {}
        self._backlog: list[tuple[LoggedPlace, int, model.Measurement]] = []

    def take(self, subject: LoggedPlace, step: int, seen: model.Measurement) -> bytes | None:
        """The serialized `Summary` of a call, or None if the call is the recorder's."""
        calm, magnitude = self._calm.get((subject.name, subject.device)), seen.magnitude
        if calm is None or seen.first_index is not None or magnitude is None or magnitude >= _CALM_MAGNITUDE:
            return None
        if len(self._backlog) >= _BACKLOG or step < self._first_step:
            return None
        self._backlog.append((subject, step, seen))
        tensor_id, message = calm
        summary = message.holding(encode_reading(step, tensor_id, magnitude, 0))
        if step <= self._last_step:
            return summary
        self._last_step = step
        progress = encode_progress(time.time(), self._first_step, step, self._tensors)
        return summary + self._progress_message.holding(progress)  # Messages that are joined parse as one.

    def catch_up(self) -> None:
        """Must come before the recorder is given a call."""
        backlog, self._backlog = self._backlog, []
        for subject, step, seen in backlog:
            self._recorder.catch_up(subject.name, subject.device, subject.dtype, subject.expected, step, seen)

    def learn(self, subject: LoggedPlace, step: int, harmful: bool, entries: list[Entry]) -> None:
        """From a call that the recorder was given, and what it wrote."""
        place, progress = (subject.name, subject.device), self._recorder.writer.log.progress
        if progress and progress.first_step is not None and progress.last_step is not None:
            self._first_step, self._last_step, self._tensors = progress.first_step, progress.last_step, progress.tensors
        if harmful:
            self._calm.pop(place, None)
            self._last_harm[place] = max(step, self._last_harm.get(place, step))
        elif place not in self._calm and step > self._last_harm.get(place, step - 1):  # Its spells have closed.
            (entry,) = (entry for entry in entries if entry.plugin == READINGS_PLUGIN)
            if isinstance(reading := decode(entry.point), model.Reading):
                self._calm[place] = reading.tensor_id, _Message(READINGS_PLUGIN, entry.tag)


class _Message:
    """A `Summary` with one point of a series that is open already."""

    def __init__(self, plugin: str, tag: str) -> None:
        self._summary = to_summary([Entry(plugin, tag)])
        self._strings = self._summary.value[0].tensor.string_val

    def holding(self, point: bytes) -> bytes:
        self._strings[0] = point
        return self._summary.SerializeToString()
