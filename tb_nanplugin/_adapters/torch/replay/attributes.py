"""What `forward` changes in its modules besides their variables, so that a replay can begin where the pass did."""

from __future__ import annotations

import inspect
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.replay.cells import GENERATORS, QUEUES, Cell, Stream, cells_of, is_stream

Namespace = dict[str, Any]
"""A module's `vars`, or what its `forward` reaches outside it."""


class Root(NamedTuple):
    """An attribute, as the way to its value."""

    namespace: Namespace
    key: str


@dataclass
class SavedAttributes:
    """The attributes of a module and those inside it, as they were before a pass."""

    namespaces: list[Namespace] = field(default_factory=list)
    bindings: list[Namespace] = field(default_factory=list)
    """A shallow copy of each."""
    cells: list[tuple[Root, list[Cell]]] = field(default_factory=list)
    """Of the attributes that the pass is known to change in place."""
    streams: list[Any] = field(default_factory=list)
    """The iterators and queues that it takes from, which cannot be put back."""

    @property
    def takes_from_queue(self) -> bool:
        return any(isinstance(stream, QUEUES) for stream in self.streams)

    def put_back(self) -> None:
        for own, before in zip(self.namespaces, self.bindings, strict=True):
            for key in [key for key in {*own, *before} if key == "training" or key not in internals.MODULE_REGISTRIES]:
                if callable(own.get(key)):  # Such as a patched `forward`, which is not the pass's doing.
                    continue
                if key in before:
                    own[key] = before[key]
                else:
                    del own[key]
        for _, cells in self.cells:
            for cell in cells:
                cell.undo_change()


@dataclass
class _Knowledge:
    """What has been learnt about the passes of one module that the loop calls."""

    namespaces: list[Namespace] = field(default_factory=list)
    changing: dict[tuple[int, str], tuple[Root, bool]] = field(default_factory=dict)
    """Each with whether it holds tensors that are written in place."""
    streams: dict[int, Any] = field(default_factory=dict)
    lessons: Counter[bool] = field(default_factory=Counter)
    """In train mode, and in eval mode."""


class AttributeKeeper:
    """The keeper stands around the outermost call only.

    Of the passes that it may learn from, it compares all attributes around number 1, 2, 4, 8 and so on. Otherwise it
    copies just those that it has seen change, so that a module which changes none costs a few Python calls in all.
    """

    def __init__(self) -> None:
        self.is_learning = False
        self._known: weakref.WeakKeyDictionary[nn.Module, _Knowledge] = weakref.WeakKeyDictionary()
        self._lesson: tuple[_Knowledge, SavedAttributes] | None = None

    def before_pass(self, module: nn.Module, learns: bool) -> SavedAttributes:
        known = self._known.get(module) or self._known.setdefault(module, _Knowledge())
        self.is_learning = not known.namespaces
        if learns:
            lessons = known.lessons[module.training] = known.lessons[module.training] + 1
            self.is_learning |= not lessons & (lessons - 1)
        if self.is_learning:
            modules = list(module.modules())
            known.namespaces = list(map(vars, modules))
            cells = all_cells(modules, known.changing)
        else:
            cells = [
                (root, list(cells_of(root.namespace.get(root.key), tensors, any_size=True)))
                for root, tensors in known.changing.values()
            ]
        saved = SavedAttributes(known.namespaces, list(map(dict.copy, known.namespaces)), cells)
        saved.streams += known.streams.values()
        self._lesson = (known, saved) if self.is_learning else None
        return saved

    def after_pass(self) -> None:
        if self._lesson is None:
            return
        (known, saved), self._lesson = self._lesson, None
        for root, cells in saved.cells:
            changed = [cell for cell in cells if cell.has_changed()]
            known.streams |= {id(cell.live): cell.live for cell in changed if isinstance(cell, Stream)}
            if kept := [cell for cell in changed if not isinstance(cell, Stream)]:
                _, had_tensors = known.changing.get(_key(root), (root, False))
                has_tensors = had_tensors or any(isinstance(cell.live, torch.Tensor) for cell in kept)
                known.changing[_key(root)] = (root, has_tensors)
        saved.cells = [(root, cells) for root, cells in saved.cells if _key(root) in known.changing]
        saved.streams = list(known.streams.values())


def all_cells(modules: Iterable[nn.Module], changing: Iterable[tuple[int, str]] = ()) -> list[tuple[Root, list[Cell]]]:
    found = []
    for root in _roots(list(modules)):
        if cells := list(cells_of(root.namespace[root.key], any_size=_key(root) in changing)):
            found.append((root, cells))
    return found


def _roots(modules: list[nn.Module]) -> Iterator[Root]:
    for own in (module.__dict__ for module in modules):
        yield from (Root(own, key) for key in own if key not in internals.MODULE_REGISTRIES)
    for kind in dict.fromkeys(map(type, modules)):
        yield from _reached_by(inspect.unwrap(inspect.getattr_static(kind, "forward")))


def _reached_by(forward: Any) -> Iterator[Root]:
    """The generators, iterators and queues that it names. Whatever else lies outside a module is the loop's."""
    if not inspect.isfunction(forward):
        return
    for name in forward.__code__.co_names:
        if _is_source(forward.__globals__.get(name)):
            yield Root(forward.__globals__, name)
    for cell in forward.__closure__ or ():
        try:
            if _is_source(cell.cell_contents):
                yield Root({"": cell.cell_contents}, "")
        except ValueError:  # It has not been assigned yet.
            continue


def _is_source(value: Any) -> bool:
    return isinstance(value, GENERATORS) or is_stream(value)


def _key(root: Root) -> tuple[int, str]:
    return (id(root.namespace), root.key) if root.key else (id(root.namespace[""]), "")
