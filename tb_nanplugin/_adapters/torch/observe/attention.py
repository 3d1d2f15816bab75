"""What all hooks share: whether they listen just now, and that a fault in them never reaches the training."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tb_nanplugin._adapters.torch.observe.compiled import CompiledReadings
from tb_nanplugin._watch.protocol import Core

T = TypeVar("T")

UNREAD = "a part of the model or the loop could not be watched"
"""One sentence for all faults that lose readings, so that the user is told once."""

_attentions: weakref.WeakSet[Attention] = weakref.WeakSet()


class Attention:
    """The attention of one adapter's hooks."""

    def __init__(self, core: Core) -> None:
        self.is_deaf = False
        """While what runs is not the user's step: a recomputation for the backward pass, or a replay."""
        self.compiled = CompiledReadings()
        self._core = core
        _attentions.add(self)

    @contextlib.contextmanager
    def deafened(self) -> Iterator[None]:
        before, self.is_deaf = self.is_deaf, True
        try:
            yield
        finally:
            self.is_deaf = before
            self.compiled.take()

    def safely(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """`Core.reading`, at no cost until something goes wrong."""
        try:
            return function(*arguments)
        except Exception:
            with self._core.reading(UNREAD):
                raise
        return None


@contextlib.contextmanager
def all_deafened() -> Iterator[None]:
    """For `explain` inside a `watch` block, whose call is no part of a step."""
    with contextlib.ExitStack() as stack:
        for attention in list(_attentions):
            stack.enter_context(attention.deafened())
        yield
