"""Runs a call again, and opens the debugger at the blamed op."""

from __future__ import annotations

import bdb
import contextlib
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from tb_nanplugin._records.model import Source
from tb_nanplugin._watch.replay.inquiry import SpellInquiry
from tb_nanplugin._watch.replay.lineage import Lineage, Site


class _ObservedLineage(Lineage):
    """This lineage shows each op to an observer, while the op's frames are live."""

    wants_every_op = True
    observer: Callable[[Site], None]

    def follow(self, site: Site, *values: Any, **options: Any) -> None:
        self.observer(site)
        super().follow(site, *values, **options)

    def check_time(self) -> None:
        """There is no limit: the user has asked for this call, and may be at the debugger's prompt."""


def _observe(inquiry: SpellInquiry, begin: Callable[[Lineage], Callable[[Site], None]]) -> None:
    def make(*arguments: Any) -> Lineage:
        lineage = _ObservedLineage(*arguments)
        lineage.observer = begin(lineage)
        return lineage

    inquiry.make_lineage = make


class OpCounter:
    """The counter lists a call's ops, so that the blamed one can be found again in a second run."""

    def __init__(self, inquiry: SpellInquiry) -> None:
        self._lineages: list[Lineage] = []
        self._sites: list[Site] = []
        _observe(inquiry, self._begin)

    @property
    def has_births(self) -> bool:
        return any(lineage.has_births for lineage in self._lineages)

    def ordinal_of_blamed(self) -> int | None:
        """For a derivative, that of its forward op, whose frame is gone by the time of the backward pass."""
        blamed = next((lineage.blamed for lineage in reversed(self._lineages) if lineage.blamed), None)
        if blamed is None or not blamed.frames:
            return None
        return next((index for index, site in enumerate(self._sites) if site.frames is blamed.frames), None)

    def _begin(self, lineage: Lineage) -> Callable[[Site], None]:
        self._lineages.append(lineage)
        return self._sites.append


def stop_at(ordinal: int, source: Source | None, inquiry: SpellInquiry, trace: Callable[[SpellInquiry], Any]) -> bool:
    """Returns whether the line had a live frame to stop in."""
    remaining, has_stopped = ordinal, False

    def count(site: Site) -> None:
        nonlocal remaining, has_stopped
        remaining -= 1
        if remaining == -1 and source and (frame := _live_frame(source)):
            has_stopped = True
            _break_in(frame)

    _observe(inquiry, lambda _: count)
    with contextlib.suppress(bdb.BdbQuit):
        trace(inquiry)
    return has_stopped


def _live_frame(source: Source) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not stop_at.__code__:
        file = frame.f_code.co_filename
        if frame.f_lineno == source.line and source.file in (file, os.path.abspath(file)):
            return frame
        frame = frame.f_back
    return None


def _break_in(frame: FrameType) -> None:
    """A debugger stops in the frame that calls `breakpoint`, so that is one with this frame's names, file and line.

    The loop binds no name, and its jump back is a new line to the debugger, which then shows the op's own.
    """
    code = compile("\n" * (frame.f_lineno - 1) + "for () in [()]: breakpoint()", frame.f_code.co_filename, "exec")
    exec(code.replace(co_name=frame.f_code.co_name), frame.f_globals, dict(frame.f_locals))
