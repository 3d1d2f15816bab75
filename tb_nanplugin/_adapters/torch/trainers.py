"""`watch` for a trainer, which tells its callbacks where each step begins and ends."""

from __future__ import annotations

import atexit
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.adapter import TorchAdapter
from tb_nanplugin._adapters.torch.names import unwrap
from tb_nanplugin._adapters.torch.observe.suspension import is_running
from tb_nanplugin._watch.attach import attach_for_callback, open_core
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.protocol import NonFiniteError

_open: list[DrivenWatch] = []


class DrivenWatch:
    """A driven watch is one attempt under a trainer. `stop_wanted` tells the callback to end the training."""

    def __init__(
        self,
        options: Options,
        package: str,
        model: Any,
        optimizers: Sequence[Any],
        helpers: Mapping[str, Any] | None = None,
        loop_frame: FrameType | None = None,
    ) -> None:
        """`package` is the trainer's.

        `loop_frame`: for a trainer that lets an exception out without a word, a frame that lasts as it trains.
        """
        for other in list(_open):
            other.close_if_abandoned()
        self.stop_wanted = False
        self.epoch: int | None = None
        self.batch: int | None = None
        self.helpers = helpers or {}
        self._model, self._loop_frame = model, loop_frame
        if options.on_nan == "skip" and not optimizers:
            options = replace(options, on_nan="continue")  # An evaluation has no update to drop.
        core = self._core = open_core(options)
        self._adapter = attach_for_callback(
            core, model, lambda: TorchAdapter(core, [model], optimizers, self), [package]
        )
        _open.append(self)
        atexit.register(self.close_if_abandoned)

    @property
    def is_closed(self) -> bool:
        return self not in _open

    @property
    def has_updated(self) -> bool:
        return self._adapter is not None and self._adapter.has_updated

    def begin_step(self, global_step: int, epoch: int | None, batch: int | None) -> None:
        """`epoch` and `batch` count from 1."""
        self.end_validation()
        self._core.steps.follow(global_step)
        self.epoch, self.batch = epoch, batch

    def end_step(self) -> None:
        if self._adapter:
            self._closing_on_error(self._adapter.end_step)

    def end_validation(self) -> None:
        if self._adapter:
            self._closing_on_error(self._adapter.end_validation)

    def close(self, error: BaseException | None = None, interrupted: bool = False) -> None:
        """`error` is the exception that ends the training, where the trainer tells."""
        adapter, self._adapter, self._loop_frame = self._adapter, None, None
        interrupted = interrupted or error is not None
        if self in _open:
            _open.remove(self)
            atexit.unregister(self.close_if_abandoned)
        try:
            if adapter:
                adapter.close(error)
        except NonFiniteError:
            if not interrupted:
                raise
        finally:
            self._core.close(interrupted)

    def close_if_abandoned(self) -> bool:
        """If the trainer has been left by an exception, which is known only where nothing has caught it."""
        frame = self._loop_frame
        if frame is None or is_running(frame):
            return False
        errors = (error for error in (sys.exc_info()[1], getattr(sys, "last_value", None)) if error)
        passed = (error for error in errors if any(each is frame for each, _ in traceback.walk_tb(error.__traceback__)))
        self.close(next(passed, None), interrupted=True)
        return True

    def stop(self) -> None:
        self.stop_wanted = True

    def admits(self, module: Any) -> bool:
        if self.close_if_abandoned():
            return False
        # To get through DDP's `forward`, Lightning puts `training_step` in the place of the model's own. That is the
        # loop's code, which logs and may step an optimizer, so it must not be replayed as a whole.
        return not (internals.is_redirected(self._model) and unwrap(module) is self._model)

    def _closing_on_error(self, action: Callable[[], None]) -> None:
        try:
            action()
        except NonFiniteError as error:
            self.close(error)
            raise
