"""`watch` for a trainer, which tells its callbacks where each step begins and ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from tb_nanplugin._adapters.torch.adapter import TorchAdapter
from tb_nanplugin._adapters.torch.names import unwrap
from tb_nanplugin._adapters.torch.observe.hooks import is_running
from tb_nanplugin._diagnosis.error import NonFiniteError
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.session import Session

_open: list[DrivenWatch] = []


class DrivenWatch:
    """One attempt. `stop_wanted` tells the callback to end the training."""

    def __init__(
        self, options: Options, model: Any, optimizers: Sequence[Any], loop_frame: FrameType | None = None
    ) -> None:
        """`loop_frame`: for a trainer that lets an exception out without a word, a frame that lasts as it trains."""
        for abandoned in [watch for watch in _open if watch._is_abandoned()]:
            abandoned.close(interrupted=True)
        self.stop_wanted = False
        self._model, self._loop_frame = model, loop_frame
        self._offset: int | None = None
        self._session = Session(options)
        self._adapter: TorchAdapter | None = None
        with self._session.contained("this model cannot be watched"):
            self._adapter = TorchAdapter(self._session, [model], optimizers, self._stop)
            self._adapter.tap._admits = self._admits
        _open.append(self)

    def begin_step(self, global_step: int, epoch: int | None, batch: int | None) -> None:
        """`epoch` and `batch` count from 1."""
        if self._offset is None:
            initial = self._session.options.initial_step
            self._offset = 0 if initial is None else initial - global_step
        if self._adapter:
            self.end_validation()
            self._session.step = global_step + self._offset
            self._adapter.judge.epoch, self._adapter.judge.batch = epoch, batch

    def end_step(self) -> None:
        if self._adapter:
            self._closing_on_error(self._adapter.end_step)

    def end_validation(self) -> None:
        if self._adapter:
            self._closing_on_error(self._adapter.end_validation)

    def close(self, interrupted: bool = False) -> None:
        adapter, self._adapter, self._loop_frame = self._adapter, None, None
        if self in _open:
            _open.remove(self)
        try:
            if adapter:
                adapter.close()
        except NonFiniteError:
            if not interrupted:
                raise
        finally:
            self._session.close(interrupted)

    def _closing_on_error(self, action: Callable[[], None]) -> None:
        try:
            action()
        except NonFiniteError:
            self.close(interrupted=True)
            raise

    def _stop(self) -> None:
        self.stop_wanted = True

    def _is_abandoned(self) -> bool:
        return self._loop_frame is not None and not is_running(self._loop_frame)

    def _admits(self, module: Any) -> bool:
        if self._is_abandoned():
            self.close(interrupted=True)
            return False
        # To get through DDP's `forward`, Lightning puts `training_step` in the place of the model's own. That is the
        # loop's code, which logs and may step an optimizer, so it must not be replayed as a whole.
        redirected = getattr(vars(self._model).get("forward"), "__name__", None) == "wrapped_forward"
        return not (redirected and unwrap(module) is self._model)
