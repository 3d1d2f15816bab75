"""Copies the objects that a loop passes to its model, such as a cache of keys and values, which the call may change."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tb_nanplugin._adapters.torch.tensors import are_alike, is_ordinary
from tb_nanplugin._watch.protocol import CannotReplayError, is_plain_object

_MAX_DEPTH = 5
_MAX_PARTS = 1024
"""Whatever lies beyond these is shared with the original."""
_COPIED_BYTES = 16 << 20
"""Of one object. A tiny tensor is copied beyond that too: it may say how full a static cache is."""
_TINY_BYTES = 1024
_ATOMS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device))


class _Slot(NamedTuple):
    """Where in an object a tensor lies."""

    path: str
    """With no index of a list, so that the layers of a cache are alike."""
    holder: Any
    key: Any

    def content(self) -> Any:
        with contextlib.suppress(LookupError):
            return self.holder[self.key]


class _Prefix:
    """A prefix stands for a tensor that the call will replace by a longer one. To hold it would double the cache."""

    def __init__(self, tensor: torch.Tensor, slot: _Slot, axis: int) -> None:
        self._old, self._shape, self._slot, self._axis = weakref.ref(tensor), tensor.shape, slot, axis

    def tensor(self) -> torch.Tensor:
        if (old := self._old()) is not None:
            return old
        if _longer_axis(self._shape, new := self._slot.content()) != self._axis:
            raise CannotReplayError("the cache from before the call was not held")
        return new.narrow(self._axis, 0, self._shape[self._axis])


class ObjectKeeper:
    """The keeper learns what a model does to the tensors in its objects, and copies only those that it overwrites."""

    def __init__(self) -> None:
        self._overwritten: set[str] = set()
        self._axes: dict[str, int | None] = {}
        """For the others that are known: the axis along which the call makes them longer, if it does."""
        self._lengths: dict[str, int] = {}
        self._before: list[tuple[_Slot, torch.Tensor, torch.Tensor]] = []

    def hold(self, original: Any, learns: bool, is_judged_at_once: bool) -> Any:
        """Before a call. `is_judged_at_once`: no replay will come after the loop has had the object again."""
        room, lengths = _COPIED_BYTES, self._lengths.copy()

        def held(tensor: torch.Tensor, slot: _Slot) -> Any:
            nonlocal room
            path = slot.path
            is_known = not learns and (path in self._axes or path in self._overwritten)
            if is_known and path not in self._overwritten:
                if (axis := self._axes[path]) is None or axis >= tensor.ndim:
                    return tensor.detach()
                length = self._lengths[path] = tensor.shape[axis]
                grows = length != lengths.get(path)  # A sliding window stops.
                return _Prefix(tensor, slot, axis) if grows and is_judged_at_once else tensor.detach()
            if not is_ordinary(tensor):
                return tensor.detach()
            twin, size = tensor.detach(), tensor.nbytes
            if size <= max(room, _TINY_BYTES):
                room, twin = room - size, twin.clone()
            if not is_known and size:
                self._before.append((slot, tensor, twin))
            return twin

        return _copy(original, held)

    def after_call(self) -> None:
        before, self._before = self._before, []
        for slot, tensor, twin in {entry[0].path: entry for entry in before}.values():
            if twin.data_ptr() != tensor.data_ptr() and not are_alike(tensor, twin):
                self._overwritten.add(slot.path)
            axis = _longer_axis(tensor.shape, new := slot.content())
            is_appended = axis is not None and are_alike(new.narrow(axis, 0, tensor.shape[axis]), twin)
            self._axes[slot.path] = axis if is_appended else None


def copy_object(original: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """With its lists, dicts and inner objects, and each tensor converted."""
    return _copy(original, lambda tensor, slot: convert(tensor))


def _copy(original: Any, convert: Callable[[torch.Tensor, _Slot], Any]) -> Any:
    left = _MAX_PARTS

    def part(value: Any, depth: int, path: str, holder: Any, key: Any) -> Any:
        nonlocal left
        kind = type(value)
        if kind is _Prefix:
            value = value.tensor()
        if isinstance(value, torch.Tensor):
            return value if isinstance(value, torch.nn.Parameter) else convert(value, _Slot(path, holder, key))
        left -= len(value) if kind in (list, tuple, dict) else 0
        if left < 0 or depth > _MAX_DEPTH:
            return value
        if kind in (list, tuple):
            return kind([part(item, depth + 1, path, value, index) for index, item in enumerate(value)])
        if kind is dict:
            return {
                name: item if type(item) in _ATOMS else part(item, depth + 1, f"{path}.{name}", value, name)
                for name, item in value.items()
            }
        if not is_plain_object(value):
            return value
        try:
            twin = copy.copy(value)
        except Exception:  # A lock or a file, say.
            return value
        if twin is not value:
            vars(twin).update(part(vars(value), depth, f"{path}/{kind.__name__}", None, None))
        return twin

    return part(original, 0, "", None, None)


def _longer_axis(shape: torch.Size, new: Any) -> int | None:
    """The one axis along which `new` is longer, where it is alike along the others."""
    if not isinstance(new, torch.Tensor) or new.ndim != len(shape):
        return None
    axes = [axis for axis, length in enumerate(shape) if new.shape[axis] != length]
    return axes[0] if len(axes) == 1 and new.shape[axes[0]] > shape[axes[0]] else None
