"""Makes a part of the watcher fail. These are the only private names of the product that the generator knows."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from unittest import mock

from tb_nanplugin._records import measure
from tb_nanplugin._records.write.event_files import EventFiles
from tb_nanplugin._watch.recording.recorder import Recorder
from tb_nanplugin._watch.replay.lineage import Lineage
from tests.generated.program import Injection


@contextlib.contextmanager
def injected(injection: Injection | None) -> Iterator[None]:
    with _patch(injection) if injection else contextlib.nullcontext():
        yield


def _patch(injection: Injection) -> contextlib.AbstractContextManager:
    if injection.part == "counting":
        return mock.patch.object(measure, "mask_of", side_effect=MemoryError("injected"))
    if injection.part == "replay":
        return mock.patch.object(Lineage, "follow", side_effect=MemoryError("injected"))
    add_step = Recorder.add_step

    def add_step_or_fail(recorder, step, *args, **kwargs):
        if (step.split, step.number) != ("train", injection.step):
            return add_step(recorder, step, *args, **kwargs)
        if injection.part == "reading":
            raise MemoryError("injected")
        with mock.patch.object(EventFiles, "append", side_effect=OSError(errno.ENOSPC, "injected")):
            return add_step(recorder, step, *args, **kwargs)

    return mock.patch.object(Recorder, "add_step", add_step_or_fail)
