"""What one process of the program has been found to train, and whose turn it is to watch.

This is imported before the program's first line, so it loads no library: not even NumPy, whose settings the program may
still want to make.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tb_nanplugin._watch.imports import after_import

if TYPE_CHECKING:
    from tb_nanplugin._run.standing import StandingWatch

OPTIONS = "TB_NANPLUGIN_RUN"
MARKER = "TB_NANPLUGIN_RUN_MARKER"
"""Names a file that a child process makes when it has found something, so that the first does not say the opposite."""

_SCOUTS = {
    "torch": ("on_torch", "look_out"),
    "keras": ("on_keras", "look_out"),
    "tf_keras": ("on_keras", "look_out"),
    "transformers.trainer": ("on_trainers", "look_out_in_transformers"),
    "lightning.pytorch": ("on_trainers", "look_out_in_lightning"),
    "pytorch_lightning": ("on_trainers", "look_out_in_lightning"),
}
_WHAT_TO_ADD = """\
A JAX step, or a TensorFlow loop of your own, has to be wrapped in the program:
    watcher = tb_nanplugin.watch({logdir!r})  # In TensorFlow, also give the model and the optimizer.
    step = watcher.wrap(step)"""


class Lookout:
    """The lookout keeps a program from being watched twice, and says what has been found."""

    def __init__(self, given: str) -> None:
        self.standing: StandingWatch | None = None
        """The watch over a loop of the program's own."""
        self.has_trained = False
        self._given = given
        self._program_watches = self._has_found = self._fails_late = False
        self._thread = threading.local()
        self._said: set[str] = set()
        self._first_pid = None if MARKER in os.environ else os.getpid()
        folder = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
        self._marker = os.environ.setdefault(MARKER, os.path.join(folder, f"tb-nanplugin-{os.urandom(8).hex()}"))

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The arguments of `watch` and of the callbacks."""
        return importlib.import_module("json").loads(self._given)

    @property
    def is_free(self) -> bool:
        """Whether neither the program nor a callback of ours watches what this thread runs."""
        return not (self._program_watches or getattr(self._thread, "is_occupied", False))

    @contextlib.contextmanager
    def occupied(self) -> Iterator[None]:
        before, self._thread.is_occupied = getattr(self._thread, "is_occupied", False), True
        try:
            yield
        finally:
            self._thread.is_occupied = before

    def stand(self, models: Sequence[Any], optimizers: Sequence[Any], **overrides: Any) -> StandingWatch:
        """Ends the standing watch, and begins another."""
        from tb_nanplugin._run.standing import StandingWatch

        self.stand_down()
        with self.occupied():
            self.standing = StandingWatch(self.options | overrides, models, optimizers, self._close_at_exit)
        return self.standing

    def stand_down(self) -> None:
        standing, self.standing = self.standing, None
        if standing:
            standing.hand_over()

    def make_way(self) -> None:
        """The program opens a watcher of its own."""
        if self.is_free:
            self._program_watches = True
            self.stand_down()
            self._note_found()
            self.say("the program watches by itself, so its own logdir and options hold, and not those of `run`")

    def announce(self, models: Sequence[Any], optimizers: Sequence[Any], how: str = "") -> None:
        def kinds(things: Sequence[Any]) -> str:
            return " and ".join(type(thing).__name__ for thing in things)

        found = f"the model{'s' * (len(models) > 1)} {kinds(models)}" if models else "tensors outside any model"
        trained = f" with the optimizer{'s' * (len(optimizers) > 1)} {kinds(optimizers)}" if optimizers else ""
        self._note_found()
        self.say(f"found {found}{trained}{how and f', {how}'}", is_warning=False)

    def say(self, message: str, is_warning: bool = True) -> None:
        """Once."""
        import logging

        from tb_nanplugin._watch.log import say

        if message not in self._said:
            self._said.add(message)
            say(message, logging.WARNING if is_warning else logging.INFO)

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        """A fault in the search for models must not end the program."""
        try:
            yield
        except Exception as error:
            from tb_nanplugin._watch.protocol import NonFiniteError, describe_error
            from tb_nanplugin._watch.versions import UnsupportedVersionError

            if isinstance(error, NonFiniteError | UnsupportedVersionError):
                raise
            self.say(f"a model may go unwatched, and on_nan does not protect it ({describe_error(error)})")

    def forget_parent(self) -> None:
        """In a forked child, where the adapters have taken their hooks out."""
        self.standing, self._has_found = None, False

    def finish(self) -> None:
        """The last thing that the process does."""
        if os.getpid() == self._first_pid:
            self._say_what_is_missing()
        if self._fails_late:
            importlib.import_module("tb_nanplugin._run.standing").exit_as_failed()

    def _say_what_is_missing(self) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._marker)
            return
        if self._program_watches or self.has_trained or "tb_nanplugin._watch.watcher" in sys.modules:
            return
        advice = _WHAT_TO_ADD.format(logdir=self.options["logdir"])
        if not self._has_found:
            self.say(f"no model of PyTorch or Keras was found in use, so nothing was watched or protected. {advice}")
        elif "keras" in sys.modules or "jax" in sys.modules:
            self.say(f"calls of a model were watched, but no training was found. {advice}")

    def _note_found(self) -> None:
        if not self._has_found and os.getpid() != self._first_pid:
            with contextlib.suppress(OSError), open(self._marker, "x"):
                pass
        self._has_found = True

    def _close_at_exit(self) -> None:
        standing, self.standing = self.standing, None
        if standing:
            self._fails_late = standing.close_at_exit()


def start() -> None:
    if OPTIONS not in os.environ:
        return
    lookout = Lookout(os.environ[OPTIONS])

    def send(scout: str, function: str, module: Any) -> None:
        with lookout.contained():
            getattr(importlib.import_module(f"{__package__}.{scout}"), function)(lookout, module)

    after_import(
        {name: functools.partial(send, *scout) for name, scout in _SCOUTS.items()}
        | {"tb_nanplugin._watch.attach": lambda attach: attach.before_attaching.append(lookout.make_way)}
    )
    atexit.register(lookout.finish)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lookout.forget_parent)
