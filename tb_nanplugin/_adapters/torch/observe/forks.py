"""A forked child, such as a loader's worker, runs as if unwatched."""

from __future__ import annotations

import os
import weakref
from typing import Protocol


class Removable(Protocol):
    """These are hooks that can be taken out, also for a second time."""

    def remove(self) -> None: ...


_installed: weakref.WeakSet[Removable] = weakref.WeakSet()


def remove_in_children(hooks: Removable) -> None:
    _installed.add(hooks)


def _leave_child() -> None:
    for hooks in list(_installed):
        hooks.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child)
