"""A callback for Lightning."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from tb_nanplugin._adapters.torch.trainers import DrivenWatch
from tb_nanplugin._watch.options import Every, Expected, OnNan, Options, ReplayOption
from tb_nanplugin._watch.patching import patched

# Lightning comes under two names, and a trainer takes only its own package's callbacks.
if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback
else:
    try:
        from lightning.pytorch import Callback  # type: ignore[no-redef]
    except ModuleNotFoundError:
        from pytorch_lightning import Callback

__all__ = ["NanCallback"]


class NanCallback(Callback):
    """Watches `Trainer.fit` and the validation within it. Steps are the trainer's `global_step`.

    Takes the options of `tb_nanplugin.watch`. Each `fit` is one attempt of the run in `logdir`.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        *,
        on_nan: OnNan = "continue",
        initial_step: int | None = None,
        hparams: Mapping[Any, Any] | None = None,
        replay: ReplayOption = "auto",
        capsule: bool = False,
        every: Every = "auto",
        expected: Expected | None = None,
    ) -> None:
        self._options = Options(logdir, on_nan, initial_step, hparams, replay, capsule, expected, every)
        self._watch: DrivenWatch | None = None
        self._minimums = contextlib.ExitStack()
        self._global_step = 0
        self._uncounted = 0
        """Steps that `global_step` has missed, since the module stepped an optimizer past Lightning's wrapper."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._watch = DrivenWatch(self._options, _package_of(trainer), pl_module, trainer.optimizers)
        never_counts = not (trainer.global_step or pl_module.automatic_optimization)
        self._uncounted = trainer.fit_loop.epoch_loop.batch_progress.total.processed if never_counts else 0

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._watch:
            self._global_step = trainer.global_step
            self._watch.begin_step(trainer.global_step + self._uncounted, trainer.current_epoch + 1, batch_idx + 1)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        is_counted = trainer.global_step != self._global_step
        if self._watch and (is_counted or self._watch.has_updated):  # Else the gradients are still accumulating.
            self._uncounted += not is_counted
            self._watch.end_step()
            self._watch.begin_step(trainer.global_step + self._uncounted, trainer.current_epoch + 1, None)
            self._stop_if_wanted(trainer)

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, *batch: Any, **where: Any) -> None:
        if self._watch:
            self._watch.end_validation()
            self._stop_if_wanted(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def _stop_if_wanted(self, trainer: Any) -> None:
        """Lightning ignores `should_stop` until it has trained for its minimum, so that is lifted."""
        if self._watch and self._watch.stop_wanted:
            trainer.should_stop = True
            self._minimums.enter_context(patched(trainer.fit_loop, "min_epochs", 0))
            self._minimums.enter_context(patched(trainer.fit_loop.epoch_loop, "min_steps", None))

    def _close(self, error: BaseException | None) -> None:
        watch, self._watch = self._watch, None
        self._minimums.close()
        if watch:
            watch.close(error)


def _package_of(trainer: Any) -> str:
    return type(trainer.fit_loop).__module__.partition(".")[0]
