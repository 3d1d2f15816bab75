"""Remembers how the loop computed a tensor that takes no gradient, such as an advantage or a teacher's answer.

The tape sees such a tensor as given. If it is bad, its trail tells whether the loop made it so, or the data came so.
Every op of the loop's comes by here, so nothing is copied, and an op that only moves data leaves no trail.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.observe.hand_writes import is_in_place
from tb_nanplugin._adapters.torch.replay.ambient import Ambient, is_random
from tb_nanplugin._adapters.torch.replay.objects import copy_object
from tb_nanplugin._adapters.torch.replay.tape import Given, Result, TapedCall, ancestors, callers_of
from tb_nanplugin._adapters.torch.screen.counting import is_finite
from tb_nanplugin._adapters.torch.tensors import (
    is_inexact,
    is_ordinary,
    is_same_memory,
    map_leaves,
    results_in,
)
from tb_nanplugin._watch.protocol import is_plain_object

_MAX_DEPTH = 512
_MAX_ROOTS = 2048
_HELD_BYTES = 32 << 20
"""Of the tensors at which trails begin, besides the largest."""
_HELD_BYTES_BETWEEN_STEPS = 1 << 20
_RECENT_ROOTS = 8
_LOADER_DIRECTORY = os.path.dirname(torch.utils.data.__file__)

_IGNORES_VALUES = re.compile(r"\w+_like|new_\w+|_*(eq|ne|lt|le|gt|ge|arg\w+|any|all|bool|long|int|repr|format)_*")
_JOINS = re.compile(r"[hv]?stack|cat|concat\w*|pad_sequence")
_REORDERS = re.compile(
    rf"{_JOINS.pattern}|__get(item)?__|index_select|gather|take\w*|flip|roll|sort|topk|permute|transpose|t|swap\w+|movedim"
    r"|unbind|split|chunk|narrow|select|repeat\w*|tile|masked_select"
)
_KEEPS_FINITE = re.compile(
    rf"{_REORDERS.pattern}|to|type(_as)?|cpu|cuda|float|double|bfloat16|pin_memory|as_tensor|tensor|clone|detach|contiguous"
    r"|view\w*|reshape\w*|(un)?flatten|(un)?squeeze|expand\w*|pad|where|tri[lu]|abs|neg|clamp|clip|nan_to_num|masked_fill"
    r"|__setitem__|__i(add|sub|mul)__|(_foreach_)?(add|sub|mul|lerp|addcmul|copy|zero|fill|clamp|clip|normal|uniform)_"
)
"""No trail begins with these. The sums among them are how a loop keeps averages, and would each cost a copy."""


@dataclass(eq=False)
class TrailCall(TapedCall):
    """A call on a trail."""

    serial: int = 0
    depth: int = 0

    @property
    def reorders(self) -> bool:
        return bool(_REORDERS.fullmatch(getattr(self.target, "__name__", "")))

    @property
    def writes_down_nonfinite(self) -> bool:
        """As in `x[3] = nan`, which is how a loop marks its data, and no arithmetic that has failed."""
        args, kwargs = self.arguments
        return any(isinstance(value, float) and not math.isfinite(value) for value in (*args, *kwargs.values()))


class _Entry(NamedTuple):
    """What is known of a live tensor, for as long as nothing else writes to it."""

    tensor: weakref.ref[torch.Tensor]
    version: int
    result: Result


class Trail:
    """The trail to a tensor lives as long as that tensor, or a tape that was given it."""

    def __init__(self, accelerators: Sequence[torch.device]) -> None:
        self._accelerators = accelerators
        self._entries: dict[int, _Entry] = {}
        self._roots: deque[tuple[weakref.ref[Given], int]] = deque()
        """Each with its size, the oldest first."""
        self._root_bytes = self._largest_root = 0
        self._serials = itertools.count()

    def history_of(self, tensor: torch.Tensor) -> Result | None:
        entry = self._entries.get(id(tensor))
        return entry.result if entry and entry.version == internals.version(tensor) else None

    def begin(
        self, target: Any, name: str, args: Any, kwargs: Any, tensors: list[torch.Tensor], caller: FrameType
    ) -> TrailCall | None:
        """Before an op runs on these tensors, or a module, whose `name` is empty. None if it leaves no trail."""
        goes_on = not self._entries.keys().isdisjoint(map(id, tensors))
        may_begin, may_go_on = _rules_for(name)
        if not (may_go_on if goes_on else may_begin or (name == "to" and _narrows(args, kwargs))):
            return None
        if not tensors or "out" in kwargs or any(isinstance(t, nn.Parameter) or not is_ordinary(t) for t in tensors):
            return None
        if goes_on and _JOINS.fullmatch(name) and _is_in_loader(caller):  # What a loader yields is the step's input.
            return None
        sources: list[Given | Result] = []

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                known = self.history_of(leaf)
                sources.append(known if known and _depth(known) < _MAX_DEPTH else self._root(leaf))
                return sources[-1]
            return copy_object(leaf, torch.Tensor.detach) if is_plain_object(leaf) else leaf

        arguments = (map_leaves(args, stand_in), map_leaves(kwargs, stand_in) if kwargs else {})
        ambient = Ambient.now(self._accelerators, is_random(name) if name else target.training)
        call = TrailCall(target, arguments, sources, ambient, callers_of(caller))
        call.serial, call.depth = next(self._serials), max(map(_depth, sources), default=0) + 1
        if is_in_place(name) or kwargs.get("inplace"):
            call.returns_argument = name == "__setitem__"
            self._copy_roots_under(tensors[0])
        return call

    def end(self, call: TrailCall, result: Any) -> None:
        for index, tensor in enumerate(results_in(result)):
            if is_inexact(tensor):
                alive = weakref.ref(tensor, functools.partial(self._entries.pop, id(tensor)))
                self._entries[id(tensor)] = _Entry(alive, internals.version(tensor), Result(call, index))

    def end_step(self) -> None:
        """A running average has a trail back to every earlier batch."""
        self._let_go_beyond(_HELD_BYTES_BETWEEN_STEPS)
        self._largest_root = 0

    def _root(self, tensor: torch.Tensor) -> Given:
        for alive, _ in itertools.islice(reversed(self._roots), _RECENT_ROOTS):
            if (root := alive()) and root.is_unchanged and not root.is_copy and _is_same_view(root.tensor, tensor):
                return root
        root, size = Given(tensor, copied=False), tensor.nbytes
        self._roots.append((weakref.ref(root), size))
        self._root_bytes += size
        self._largest_root = max(self._largest_root, size)
        self._let_go_beyond(_HELD_BYTES + self._largest_root)
        return root

    def _let_go_beyond(self, budget: int) -> None:
        while self._root_bytes > budget or len(self._roots) > _MAX_ROOTS:
            alive, size = self._roots.popleft()
            self._root_bytes -= size
            if root := alive():
                root.let_go()

    def _copy_roots_under(self, target: torch.Tensor) -> None:
        """As for `x[:, 0] = x[:, 0].log()`, which overwrites what its own trail begins with."""
        for alive, size in itertools.islice(reversed(self._roots), _RECENT_ROOTS):
            if (root := alive()) and size <= _HELD_BYTES and root.is_unchanged and is_same_memory(root.tensor, target):
                root.take_copy()


def trail_to(given: Given) -> list[TrailCall]:
    """In their order. Empty if there is none, or it cannot be followed again."""
    calls = [call for call in ancestors([given.history.call] if given.history else []) if isinstance(call, TrailCall)]
    return sorted(calls, key=lambda call: call.serial) if all(root.is_unchanged for root in _roots_of(calls)) else []


def is_made_from_finite(given: Given) -> bool:
    """Whether the loop computed it from values that were all finite."""
    calls = trail_to(given)
    is_sound = all(is_finite(root.tensor) for root in _roots_of(calls) if is_inexact(root.tensor))
    return bool(calls) and is_sound and not any(call.writes_down_nonfinite for call in calls)


def _roots_of(calls: Sequence[TrailCall]) -> set[Given]:
    return {source for call in calls for source in call.sources if isinstance(source, Given)}


@functools.lru_cache(maxsize=1024)
def _rules_for(name: str) -> tuple[bool, bool]:
    """Whether a trail may begin with this op, and whether one goes on through it."""
    goes_on = not _IGNORES_VALUES.fullmatch(name)
    return goes_on and not _KEEPS_FINITE.fullmatch(name), goes_on


def _narrows(args: Any, kwargs: Any) -> bool:
    return any(value is torch.float16 for value in (*args, *kwargs.values()))


def _depth(source: Given | Result) -> int:
    return source.call.depth if isinstance(source, Result) and isinstance(source.call, TrailCall) else 0


def _is_same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    is_alike = one.data_ptr() == other.data_ptr() and one.dtype is other.dtype
    return is_alike and (one.shape, one.stride()) == (other.shape, other.stride())


def _is_in_loader(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith(_LOADER_DIRECTORY):
        frame = frame.f_back
    return frame is not None
