"""Replaces an attribute for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An instance is patched in its own dict, past any `__setattr__` that would track or refuse the value."""
    previous = vars(owner).get(name, _ABSENT)
    _put(owner, name, value)
    try:
        yield
    finally:
        _put(owner, name, previous)


def _put(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
