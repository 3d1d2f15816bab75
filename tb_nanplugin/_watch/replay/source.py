"""Finds the user's own line in a stack, and the lines around it that are worth showing."""

from __future__ import annotations

import functools
import glob
import itertools
import linecache
import os
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from tb_nanplugin._records.model import Replay, Source

_CONTEXT_LINES = 3
_MAX_LINE_LENGTH = 240
_MAX_FRAMES = 32
_FRAMEWORKS = frozenset(("torch", "tensorflow", "keras", "tf_keras", "jax", "flax"))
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
    own = [frame for frame in frames if not is_library(frame.file)]
    return next(iter(own or _telling(frames, plumbing) or frames), None)


def with_lines(replay: Replay, frames: Sequence[Frame], plumbing: Sequence[str]) -> Replay:
    """Adds the user's line, the library's line below it, and the stack."""
    if (chosen := choose_frame(frames, plumbing)) is None:
        return replay
    shown = _telling([frame for frame in frames if not is_ours(frame.file)], plumbing) or [chosen]
    if is_library(chosen.file) and replay.phase != "update":  # There the optimizer's own line says most.
        chosen = _model_line(shown) or chosen
    deeper = [frame for frame in shown[: shown.index(chosen)] if not _is_standard(frame.file)]
    library = _model_line(deeper) or next(iter(deeper), None)
    return replace(
        replay,
        source=_source(chosen, _CONTEXT_LINES),
        library_source=library and _source(library, _CONTEXT_LINES),
        stack=tuple(_source(frame) for frame in reversed(_trimmed(shown))),
    )


def with_callers(replay: Replay, callers: Sequence[Frame]) -> Replay:
    """Adds the user's lines that lead to the step. Inside a function that the stack has already, it has moved on."""
    known = {(source.file, source.function) for source in replay.stack}
    own = [_source(frame) for frame in reversed(callers) if not is_library(frame.file) and not is_ours(frame.file)]
    outer = list(itertools.takewhile(lambda source: (source.file, source.function) not in known, own))
    if replay.source is None:
        return replay
    caller = outer[-1] if outer and is_library(replay.source.file) else None
    return replace(replay, stack=(*outer[-_MAX_FRAMES:], *replay.stack), caller=caller)


def _model_line(frames: Sequence[Frame]) -> Frame | None:
    """The line of a model's library says more than that of the framework's layer which it calls."""
    return next((frame for frame in frames if not (_is_framework(frame.file) or _is_standard(frame.file))), None)


def _telling(frames: Sequence[Frame], plumbing: Sequence[str]) -> list[Frame]:
    return [
        frame
        for frame in frames
        if not (is_library(frame.file) and any(part in frame.file.replace(os.sep, "/") for part in plumbing))
    ]


def _trimmed(frames: list[Frame]) -> list[Frame]:
    """Out to the user's outermost line. Of too many, libraries' lines go first, but for the innermost."""
    own = [index for index, frame in enumerate(frames) if not is_library(frame.file)]
    indices = range(own[-1] + 1 if own else len(frames))
    kept = sorted(indices, key=lambda index: index not in (0, *own))[:_MAX_FRAMES]
    return [frames[index] for index in sorted(kept)]


def _source(frame: Frame, context_lines: int = 0) -> Source:
    first = max(1, frame.line - context_lines)
    lines = linecache.getlines(frame.file)[first - 1 : frame.line + context_lines]
    lines = [line.rstrip()[:_MAX_LINE_LENGTH] for line in lines]
    code = "".join(lines[frame.line - first : frame.line - first + 1]).strip()
    file = os.path.abspath(frame.file) if os.path.exists(frame.file) else frame.file
    source = Source(file, frame.line, frame.function, code)
    return replace(source, context=tuple(lines), context_line=first) if context_lines else source


def _is_framework(file: str) -> bool:
    parts = Path(file).parts
    return any(inner in _FRAMEWORKS and outer.endswith("-packages") for outer, inner in itertools.pairwise(parts))


def _is_standard(file: str) -> bool:
    return file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen")) and not _is_in_site(file)


def _is_in_site(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


@functools.cache
def is_library(file: str) -> bool:
    return _is_in_site(file) or _is_standard(file) or any(map(_is_installed_package, Path(file).parents))


@functools.cache
def _is_installed_package(directory: Path) -> bool:
    """`pip install --target` puts packages anywhere, each beside its metadata."""
    return bool(glob.glob(f"{glob.escape(str(directory))}[-_]*.dist-info"))
