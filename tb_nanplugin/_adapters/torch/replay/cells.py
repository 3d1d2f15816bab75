"""Saves and puts back, in place, the mutable things that a module's attributes lead to.

This is no restorer of object graphs. It knows containers, arrays, tensors and random generators, and looks one level
into an object of the user's.
"""

from __future__ import annotations

import abc
import itertools
import multiprocessing.queues
import operator
import queue
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.tensors import are_alike, is_ordinary
from tb_nanplugin._watch.protocol import is_plain_object

QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

_ATOMS = frozenset((type(None), bool, int, float, str))
_MAX_DEPTH = 3
_MAX_ITEMS = 256
"""Of one container, that are looked into."""
_COPIED_BYTES = 16 << 20


class Cell(abc.ABC):
    """A cell is one mutable object, with what it held when the cell was made."""

    def __init__(self, live: Any) -> None:
        self.live = live
        self.held = self._content()

    def has_changed(self) -> bool:
        return bool(self._content() != self.held)

    def undo_change(self) -> None:
        """Where that can be done."""
        if self.has_changed():
            self._put_back()

    def _put_back(self) -> None:
        return None

    @abc.abstractmethod
    def _content(self) -> Any: ...


class _Container(Cell):
    """A list, set, deque or dict, whose items are compared by identity."""

    def has_changed(self) -> bool:
        now = self._content()
        return len(now) != len(self.held) or not all(map(operator.is_, now, self.held))

    def _put_back(self) -> None:
        self.live.clear()
        if isinstance(self.live, dict):
            for key, item in zip(self.held[: len(self.held) // 2], self.held[len(self.held) // 2 :], strict=True):
                self.live[key] = item
        else:
            (self.live.update if isinstance(self.live, set) else self.live.extend)(self.held)

    def _content(self) -> list[Any]:
        return [*self.live, *self.live.values()] if isinstance(self.live, dict) else list(self.live)


class _Array(Cell):
    """A NumPy array."""

    def has_changed(self) -> bool:
        return self.live.tobytes() != self.held.tobytes()

    def _put_back(self) -> None:
        self.live[...] = self.held

    def _content(self) -> np.ndarray:
        return self.live.copy()


class _Tensor(Cell):
    """A tensor that is neither a weight nor a buffer."""

    def has_changed(self) -> bool:
        return not are_alike(self.live, self.held)

    def _put_back(self) -> None:
        with torch.inference_mode(self.live.is_inference()):
            self.live.data.copy_(self.held)

    def _content(self) -> torch.Tensor:
        return self.live.clone()


class _LargeTensor(Cell):
    """A tensor that is not worth a copy until it is known to be written."""

    def _content(self) -> int:
        return internals.version(self.live)


class _Generator(Cell):
    """A random generator."""

    def has_changed(self) -> bool:
        return repr(_listed(self._content())) != repr(_listed(self.held))

    def _put_back(self) -> None:
        if isinstance(self.live, np.random.Generator):
            self.live.bit_generator.state = self.held
        else:
            (self.live.setstate if isinstance(self.live, random.Random) else self.live.set_state)(self.held)

    def _content(self) -> Any:
        if isinstance(self.live, np.random.Generator):
            return self.live.bit_generator.state
        return self.live.getstate() if isinstance(self.live, random.Random) else self.live.get_state()


class Stream(Cell):
    """An iterator or a queue. Where nothing shows how far it has come, it counts as used."""

    def _content(self) -> Any:
        if isinstance(self.live, itertools.count):
            return repr(self.live)
        return left if (left := operator.length_hint(self.live, -1)) >= 0 and not _is_sized(self.live) else object()


def cells_of(value: Any, tensors: bool = True, any_size: bool = False) -> Iterator[Cell]:
    """`any_size`: the value is known to change, so a copy is worth its memory."""

    def walk(value: Any, depth: int, in_object: bool) -> Iterator[Cell]:
        if type(value) in _ATOMS or depth > _MAX_DEPTH:
            return
        if isinstance(value, torch.Tensor):
            is_own = tensors and type(value) is torch.Tensor and not value.requires_grad and not value.is_meta
            if is_own and is_ordinary(value) and not value.is_quantized and 0 not in value.stride():
                yield _Tensor(value) if any_size or value.nbytes <= _COPIED_BYTES else _LargeTensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _COPIED_BYTES:
                yield _Array(value)
        elif isinstance(value, GENERATORS):
            if not isinstance(value, random.SystemRandom):
                yield _Generator(value)
        elif type(value) not in (list, tuple, dict) and is_stream(value):
            yield Stream(value)
        elif isinstance(value, list | tuple | set | deque | dict):
            if not isinstance(value, tuple):
                yield _Container(value)
            for item in list(itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)):
                if type(item) not in _ATOMS:
                    yield from walk(item, depth + 1, in_object)
        elif not in_object and is_plain_object(value) and not isinstance(value, torch.optim.Optimizer):
            yield from walk(vars(value), depth, True)

    return walk(value, 0, False)


def is_stream(value: Any) -> bool:
    """A file is an iterator too, but `forward` would only write to one."""
    return isinstance(value, QUEUES) or (isinstance(value, Iterator) and not hasattr(value, "write"))


def _is_sized(value: Any) -> bool:
    """A loader's iterator gives the loader's length, and not what is left."""
    return hasattr(value, "__len__")


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(part) for key, part in state.items()}
    if isinstance(state, tuple):
        return [_listed(part) for part in state]
    return state.tolist() if hasattr(state, "tolist") else state
