"""Takes the global module hooks away during one call of a model, so that its inner modules run as if unwatched."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from tb_nanplugin._adapters.torch import internals


def can_suspend(module: nn.Module) -> bool:
    """An encoder layer leaves its fast path when it has a hook of its own, which changes its results."""
    return bool(internals.own_modules(module)) and not isinstance(module, nn.TransformerEncoderLayer)


class Suspension:
    """A suspension hears of the end of the call that `caller` is making, through hooks of the module's own.

    `key` is the id of a global hook, which no hook of a module has. After Ctrl-C no hook runs. Then `abandoned` is
    called as the module is next entered, with that call's frame.
    """

    def __init__(
        self,
        module: nn.Module,
        key: int,
        caller: FrameType,
        ended: Callable[[nn.Module, Any], None],
        abandoned: Callable[[nn.Module, Any, FrameType], None],
    ) -> None:
        self._ended, self._abandoned = ended, abandoned
        # After an exception it is the outer one that runs the hooks.
        self._callers: tuple[FrameType | None, ...] = (caller, caller.f_back)
        self._module, self._key = module, key
        internals.surround(module, key, _Transient(self._enter), _Transient(self._leave))

    def remove(self) -> None:
        internals.stop_surrounding(self._module, self._key)
        self._callers = ()  # The frames hold our hooks, and that cycle would keep the call's tensors alive.

    def _enter(self, caller: FrameType, module: nn.Module, args: Any) -> None:
        if self._callers and not is_running_anywhere(self._callers[0]):
            self._abandoned(module, args, caller)

    def _leave(self, caller: FrameType, module: nn.Module, args: Any, output: Any) -> None:
        if caller in self._callers:  # The module may call itself, or be called by another thread.
            self._ended(module, output)


class _Transient:
    """A transient hook turns into one that does nothing when its module is copied or pickled."""

    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook = hook

    @internals.never_compile_alone
    def __call__(self, *arguments: Any) -> None:
        self._hook(sys._getframe(1), *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (sys.audit, __name__)  # It takes any arguments, and loads without this package.


def is_running(wanted: FrameType | None, innermost: FrameType | None = None) -> bool:
    frame: FrameType | None = innermost or sys._getframe()
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None


def is_running_anywhere(wanted: FrameType | None) -> bool:
    return any(is_running(wanted, innermost) for innermost in sys._current_frames().values())
