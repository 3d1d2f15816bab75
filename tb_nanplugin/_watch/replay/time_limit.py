"""Ends a replay that blocks in the user's Python, as on an empty queue, where no op comes to look at the time."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from tb_nanplugin._watch.replay import lineage
from tb_nanplugin._watch.replay.source import is_ours

_GRACE_SECONDS = 0.5
"""In which a replay that is merely slow ends by itself, at its next op."""


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """Raises `ReplayTimeoutError` in this thread, from the limit on.

    Only a signal wakes a thread that waits, so the main thread borrows one that the program does not use. Its timers
    and its own handlers are left alone. Any other thread is interrupted only while it runs Python.
    """
    thread, done, spare = threading.get_ident(), threading.Event(), _spare_signal()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not done.is_set() and _may_interrupt(frame):
            raise lineage.ReplayTimeoutError

    def keep_time() -> None:
        done.wait(lineage.REPLAY_SECONDS)
        while not done.wait(_GRACE_SECONDS):
            if spare is not None:
                signal.pthread_kill(thread, spare)
            elif _may_interrupt(sys._current_frames().get(thread)):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(lineage.ReplayTimeoutError)
                )

    with contextlib.ExitStack() as stack:
        if spare is not None:
            stack.callback(signal.signal, spare, signal.signal(spare, interrupt))
        keeper = threading.Thread(target=keep_time, name="tb_nanplugin time limit", daemon=True)
        with contextlib.suppress(RuntimeError):  # No thread is to be had, as while the interpreter exits.
            keeper.start()
            stack.callback(keeper.join)
        stack.callback(done.set)
        yield


@functools.cache
def reserve_thread() -> None:
    """glibc keeps an ended thread's 72 MB of address space for the next. Under `ulimit -v`, later is too late."""
    with contextlib.suppress(RuntimeError):
        (thread := threading.Thread()).start()
        thread.join()


def _spare_signal() -> int | None:
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        return None
    # SIGURG comes first: it does nothing by default, so one that arrives late is harmless.
    candidates = [signal.SIGURG, *range(getattr(signal, "SIGRTMAX", 0), getattr(signal, "SIGRTMIN", 0), -1)]
    return next((number for number in candidates if signal.getsignal(number) == signal.SIG_DFL), None)


def _may_interrupt(frame: FrameType | None) -> bool:
    """Not in our own code, which may be putting the model back as it was."""
    return frame is not None and not is_ours(frame.f_code.co_filename) and frame.f_globals is not vars(contextlib)
