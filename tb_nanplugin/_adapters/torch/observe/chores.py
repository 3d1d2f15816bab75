"""Lets PyTorch's own loops over all weights run without the function mode, which would hear of each weight."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from tb_nanplugin._watch.patching import patched


class Pausable(Protocol):
    """This is what a chore needs of the hooks."""

    def unheard(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


def _is_plain_clipping(
    parameters: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2,
    error_if_nonfinite: Any = False,
    *_: Any,
    **__: Any,
) -> bool:
    """Then it leaves tame gradients tame, and tests nothing."""
    are_numbers = isinstance(max_norm, int | float) and isinstance(norm_type, int | float)
    return are_numbers and max_norm >= 0 and norm_type in (1, 2, math.inf) and not error_if_nonfinite


_CHORES: list[tuple[Any, str, Callable[[Any, Any], bool]]] = [
    # Each with whether a call shows nothing of the loop: zeros written into the gradients and a test for NaN do.
    (torch.optim.Optimizer, "zero_grad", lambda args, kwargs: len(args) == 1 and kwargs.get("set_to_none", True)),
    (nn.Module, "zero_grad", lambda args, kwargs: len(args) == 1 and kwargs.get("set_to_none", True)),
    (nn.utils, "clip_grad_norm_", lambda args, kwargs: _is_plain_clipping(*args, **kwargs)),
]

_listeners: list[Pausable] = []
_patches = contextlib.ExitStack()


def spare(hooks: Pausable) -> None:
    for owner, name, is_dull in () if _listeners else _CHORES:
        _patches.enter_context(patched(owner, name, _unheard(getattr(owner, name), is_dull)))
    _listeners.append(hooks)


def stop_sparing(hooks: Pausable) -> None:
    _listeners.remove(hooks)
    if not _listeners:
        _patches.close()


def _unheard(original: Callable[..., Any], is_dull: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    @functools.wraps(original)
    def chore(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (_listeners and is_dull(args, kwargs)):
            return original(*args, **kwargs)
        return _listeners[-1].unheard(original, args, kwargs)

    return chore
