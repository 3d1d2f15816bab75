"""The line that built each node of a functional or sequential model, on any backend and in Keras 2.

When such a model runs, no line of the user's is on the stack, and Keras does not note where a node came from. So that
is noted here, from the import of this package on. It imports no framework.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from types import FrameType, ModuleType
from typing import Any

from tb_nanplugin._adapters.keras import internals
from tb_nanplugin._watch.imports import after_import
from tb_nanplugin._watch.replay.source import Frame, choose_frame, is_ours

_DEEPEST_BUILDER = 16

_built_at: weakref.WeakKeyDictionary[Any, tuple[Frame, ...]] = weakref.WeakKeyDictionary()
"""Of nodes and of layers' trackers, from the first frame outside Keras on."""


def note_builders() -> None:
    """Takes effect at once where Keras is imported, and otherwise as soon as it is."""
    after_import({name: functools.partial(_note_instances, owner) for name, owner in internals.BUILT.items()})


def stack_with_builders(innermost: FrameType | None, outermost: FrameType | None) -> list[Frame]:
    """Like `stack_between`. Where a model is running a node, the line that built it follows the node's own frames."""
    frames: list[Frame] = []
    for frame in internals.frames_outward(innermost):
        if frame is outermost:
            break
        frames += _builder_in(frame)
        if not is_ours(frame.f_code.co_filename):
            frames.append(_as_frame(frame))
    return frames


def running_builders() -> list[Frame]:
    """The lines that built the nodes which are running on this thread, innermost first."""
    return [builder for frame in internals.frames_outward(sys._getframe()) for builder in _builder_in(frame)]


def _builder_in(frame: FrameType) -> list[Frame]:
    node = internals.node_being_run(frame)
    builder = None if node is None else choose_frame(_built_at.get(node, ()))
    return [builder] if builder else []


def _note_instances(owner: str, module: ModuleType) -> None:
    if (cls := getattr(module, owner, None)) is None:
        return
    own = cls.__init__

    @functools.wraps(own)
    def noting(built: Any, /, *args: Any, **kwargs: Any) -> None:
        own(built, *args, **kwargs)
        _built_at[built] = _builders(built, sys._getframe(1))

    cls.__init__ = noting


def _builders(built: Any, caller: FrameType) -> tuple[Frame, ...]:
    frames = list(internals.frames_outward(caller))
    inside = list(itertools.takewhile(lambda frame: internals.is_of_keras(frame) or _is_ours(frame), frames))
    # A Sequential makes its nodes anew with each layer, or only in `fit`. Where the layer was made says more.
    if (tracker := internals.tracker_of_layer(built)) is not None and any(map(internals.is_of_sequential, inside)):
        return _built_at.get(tracker, ())
    return tuple(map(_as_frame, frames[len(inside) : len(inside) + _DEEPEST_BUILDER]))


def _is_ours(frame: FrameType) -> bool:
    return is_ours(frame.f_code.co_filename)


def _as_frame(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
