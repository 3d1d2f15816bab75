"""Lets PyTorch's own loops over all weights run without the function mode, which would hear of each weight."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn


class Pausable(Protocol):
    """This is what a chore needs of the hooks."""

    def unheard(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


_CHORES: list[tuple[Any, str, Callable[[Any, Any], bool]]] = [
    # Each with whether a call shows nothing of the loop: zeros written into the gradients and a test for NaN do.
    (torch.optim.Optimizer, "zero_grad", lambda args, kwargs: len(args) == 1 and kwargs.get("set_to_none", True)),
    (nn.Module, "zero_grad", lambda args, kwargs: len(args) == 1 and kwargs.get("set_to_none", True)),
    (nn.utils, "clip_grad_norm_", lambda args, kwargs: len(args) < 4 and not kwargs.get("error_if_nonfinite")),
]

_listeners: list[Pausable] = []
_patches: list[tuple[Any, str, Any, Any]] = []


def spare(hooks: Pausable) -> None:
    _listeners.append(hooks)
    for owner, name, is_dull in () if _patches else _CHORES:
        original = getattr(owner, name)
        _patches.append((owner, name, original, _unheard(original, is_dull)))
        setattr(owner, name, _patches[-1][-1])


def stop_sparing(hooks: Pausable) -> None:
    _listeners.remove(hooks)
    while _patches and not _listeners:
        owner, name, original, ours = _patches.pop()
        if getattr(owner, name) is ours:  # Under somebody else's patch ours stays, and only passes calls on.
            setattr(owner, name, original)


def _unheard(original: Callable[..., Any], is_dull: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    @functools.wraps(original)
    def chore(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (_listeners and is_dull(args, kwargs)):
            return original(*args, **kwargs)
        return _listeners[-1].unheard(original, args, kwargs)

    return chore
