"""A callback for Lightning."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Mapping
from typing import Any

from tb_nanplugin._adapters.torch.trainers import DrivenWatch
from tb_nanplugin._watch.options import Every, Expected, OnNan, Options, ReplayOption
from tb_nanplugin._watch.patching import patched

__all__ = ["NanCallback"]


def _callback_classes() -> list[type]:
    """Lightning comes under two names, and a trainer wants its own package's class. Either may be imported later."""
    classes, failure = [], None
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            classes.append(importlib.import_module(package).Callback)
        except Exception as error:  # One that is not in use may be left over from another release.
            failure = failure or error
    if not classes:
        raise ImportError("tb_nanplugin.lightning needs lightning or pytorch_lightning") from failure
    return classes


class NanCallback(*_callback_classes()):  # type: ignore[misc]
    """Watches the trainer's `fit`, `validate`, `test` and `predict`. Steps are its `global_step`.

    Takes the options of `tb_nanplugin.watch`. Each of these calls is one attempt of the run in `logdir`.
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

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not _is_fitting(trainer):
            self._watch = DrivenWatch(self._options, _package_of(trainer), pl_module, [])
            self._watch.begin_step(trainer.global_step + self._uncounted, None, None)

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *batch: Any, **where: Any) -> None:
        if self._watch and self._watch.stop_wanted and not _is_fitting(trainer):
            raise StopIteration  # These loops know no `should_stop`, and take this for the end of their data.

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, *batch: Any, **where: Any) -> None:
        if self._watch:
            self._watch.end_validation()
            self._stop_if_wanted(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not _is_fitting(trainer):
            self._close(None)

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def _stop_if_wanted(self, trainer: Any) -> None:
        """Lightning ignores `should_stop` until it has trained for its minimum, so that is lifted."""
        if self._watch and self._watch.stop_wanted and _is_fitting(trainer):
            trainer.should_stop = True
            self._minimums.enter_context(patched(trainer.fit_loop, "min_epochs", 0))
            self._minimums.enter_context(patched(trainer.fit_loop.epoch_loop, "min_steps", None))

    def _close(self, error: BaseException | None) -> None:
        watch, self._watch = self._watch, None
        self._minimums.close()
        if watch:
            watch.close(error)


def _is_fitting(trainer: Any) -> bool:
    return trainer.state.fn == "fit"


def _package_of(trainer: Any) -> str:
    return type(trainer.fit_loop).__module__.partition(".")[0]
