"""Copies the objects that a loop passes to its model, such as a cache of keys and values, which the call may change."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

_MAX_DEPTH = 5
_MAX_PARTS = 1024
"""Whatever lies beyond these is shared with the original."""


def is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, enum.Enum | ModuleType)


def copy_object(original: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """With its lists, dicts and inner objects, and each tensor converted."""
    left = _MAX_PARTS

    def part(value: Any, depth: int) -> Any:
        nonlocal left
        if isinstance(value, torch.Tensor):
            return value if isinstance(value, torch.nn.Parameter) else convert(value)
        left -= len(value) if type(value) in (list, tuple, dict) else 0
        if left < 0 or depth > _MAX_DEPTH:
            return value
        if type(value) in (list, tuple):
            return type(value)(part(item, depth + 1) for item in value)
        if type(value) is dict:
            return {key: part(item, depth + 1) for key, item in value.items()}
        if not is_plain_object(value):
            return value
        try:
            twin = copy.copy(value)
        except Exception:  # A lock or a file, say.
            return value
        if twin is not value:
            vars(twin).update(part(vars(value), depth))
        return twin

    return part(original, 0)
