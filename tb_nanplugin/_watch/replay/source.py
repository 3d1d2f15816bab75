"""Finds the user's own line in a stack."""

from __future__ import annotations

import functools
import glob
import linecache
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from tb_nanplugin._records.model import Source

_CONTEXT_LINES = 3
_MAX_LINE_LENGTH = 240
_OUR_DIRECTORY = f"{Path(__file__).parents[2]}{os.sep}"


class Frame(NamedTuple):
    """One frame of a stack."""

    file: str
    line: int
    function: str


def is_ours(file: str) -> bool:
    return file.startswith(_OUR_DIRECTORY)


def stack_between(innermost: FrameType | None, outermost: FrameType | None) -> list[Frame]:
    """The frames from `innermost` out to just inside `outermost`, less our own."""
    frames = []
    frame = innermost
    while frame is not None and frame is not outermost:
        if not is_ours(frame.f_code.co_filename):
            frames.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def choose_frame(frames: Sequence[Frame], plumbing: Sequence[str] = ()) -> Frame | None:
    """The innermost line of the user's code, or else of a library's. `frames` run from the inside out.

    A library file whose path holds one of `plumbing` only dispatches ops, so its caller says more.
    """
    frames = [frame for frame in frames if not is_ours(frame.file)]
    own = [frame for frame in frames if not _is_library(frame.file)]
    telling = [frame for frame in frames if not any(part in frame.file.replace(os.sep, "/") for part in plumbing)]
    return next(iter(own or telling or frames), None)


def choose_source(frames: Sequence[Frame], plumbing: Sequence[str] = ()) -> Source | None:
    """The line that `choose_frame` picks, with its text and the lines around it."""
    if (frame := choose_frame(frames, plumbing)) is None:
        return None
    lines = [line.rstrip()[:_MAX_LINE_LENGTH] for line in linecache.getlines(frame.file)]
    first = max(1, frame.line - _CONTEXT_LINES)
    code = "".join(lines[frame.line - 1 : frame.line]).strip()
    file = os.path.abspath(frame.file) if os.path.exists(frame.file) else frame.file
    return Source(file, frame.line, frame.function, code, tuple(lines[first - 1 : frame.line + _CONTEXT_LINES]), first)


@functools.cache
def _is_library(file: str) -> bool:
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    standard = file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen"))
    return installed or standard or any(map(_is_installed_package, Path(file).parents))


@functools.cache
def _is_installed_package(directory: Path) -> bool:
    """`pip install --target` puts packages anywhere, each beside its metadata."""
    return bool(glob.glob(f"{glob.escape(str(directory))}[-_]*.dist-info"))
