"""Objects that a call is given or returns, and that no framework takes apart: a distribution, a cache."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

_DEPTH = 3


def is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, enum.Enum | ModuleType)


def arrays_held_by(result: Any, is_array: Callable[[Any], bool], depth: int = _DEPTH) -> list[Any]:
    """In its attributes, and in the objects and mappings among them. What it keeps in a list is a cache's layers."""
    if is_array(result):
        return [result]
    if not depth or not (isinstance(result, Mapping) or is_plain_object(result)):
        return []
    parts = (result if isinstance(result, Mapping) else vars(result)).values()
    return [array for part in parts for array in arrays_held_by(part, is_array, depth - 1)]
