"""`watch` over a loop that has no `with` block to end it."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tb_nanplugin._watch.attach import attach_to_models
from tb_nanplugin._watch.log import say
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.protocol import NonFiniteError
from tb_nanplugin._watch.session import Session


class _EndingSession(Session):
    """With no block to leave, `on_nan="stop"` ends the program, as `sys.exit()` does."""

    def leave_loop(self) -> NoReturn:
        raise SystemExit


class StandingWatch:
    """A standing watch is one attempt, which lasts until another takes over or the process ends."""

    def __init__(
        self, options: Mapping[str, Any], models: Sequence[Any], optimizers: Sequence[Any], at_exit: Callable[[], None]
    ) -> None:
        self.models, self.optimizers = list(models), list(optimizers)
        self.thread = threading.get_ident()
        self.session = _EndingSession(Options(**options))
        try:
            self.adapter: Any = attach_to_models(self.session, models, optimizers)
        except BaseException:
            self.session.close(interrupted=True)
            raise
        atexit.unregister(at_exit)
        atexit.register(at_exit)  # After the session's own, so that it runs first.
        if multiprocessing.parent_process():  # A forked worker runs these, and no `atexit` functions.
            multiprocessing.util.Finalize(None, at_exit, exitpriority=0)

    def hand_over(self) -> None:
        """One that has seen nothing leaves no record."""
        with contextlib.suppress(SystemExit):  # That training is over anyway.
            self._close(None)

    def close_at_exit(self) -> bool:
        """Returns whether `on_nan="raise"` has only now come to know of harm."""
        error = getattr(sys, "last_value", None)
        try:
            self._close(error)
        except NonFiniteError:
            return error is None
        except SystemExit:
            pass
        return False

    def _close(self, error: BaseException | None) -> None:
        try:
            self.adapter.close(error)
        finally:
            self.session.close(interrupted=error is not None or not self.session.has_observed)


def alive(kind: type) -> list[Any]:
    """All objects of a class that the program can still reach."""
    gc.collect()
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]  # `isinstance` would wake lazy proxies.


def exit_as_failed() -> NoReturn:
    """Python ignores an exception at exit, so this is the only way left to change the exit code."""
    say('the last calls were harmful, so the program exits with 1, as on_nan="raise" asks')
    for file in alive(io.IOBase):
        with contextlib.suppress(Exception):
            file.flush()
    os._exit(1)
