"""Where a learning rate comes from, on any backend."""

from __future__ import annotations

import dis
import functools
import inspect
from typing import Any

from tb_nanplugin._adapters.keras.internals import LoopCall
from tb_nanplugin._watch.replay.source import Frame


def schedule_frames(rate: Any) -> list[Frame]:
    """The last line of the plain Python that gives this rate: the schedule itself, or a running callback's."""
    callbacks = (callback for call in LoopCall.all_running() for callback in call.callbacks)
    schedules = [rate] if callable(rate) else [getattr(callback, "schedule", None) for callback in callbacks]
    for schedule in filter(callable, schedules):
        function = schedule.func if isinstance(schedule, functools.partial) else schedule
        function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
        if code := getattr(function, "__code__", None):
            return [Frame(code.co_filename, max(line or 0 for _, line in dis.findlinestarts(code)), code.co_name)]
    return []
