"""`NanCallback`: `watch` for as long as one `fit`, `evaluate` or `predict` lasts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import keras

from tb_nanplugin._adapters.keras import tuner
from tb_nanplugin._adapters.keras.fit import FitProgress
from tb_nanplugin._adapters.keras.internals import LoopCall, WithoutBatchHooks, running_trial
from tb_nanplugin._watch.attach import attach_for_callback, open_core
from tb_nanplugin._watch.options import Every, Expected, OnNan, Options, ReplayOption

_running: list[FitProgress] = []


class NanCallback(WithoutBatchHooks, keras.callbacks.Callback):
    """Watches each batch of `fit`, `evaluate` or `predict`: inputs, layers, loss, gradients, variables and metrics.

    Takes the options of `tb_nanplugin.watch`. Each `fit` is one attempt of the run in `logdir`. Under KerasTuner each
    execution of a trial is a run of its own below it.
    """

    __module__ = "tb_nanplugin"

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
        super().__init__()
        self._options = Options(logdir, on_nan, initial_step, hparams, replay, capsule, expected, every)
        trial = running_trial()
        self._has_directory_of_trial = trial is not None and tuner.names_trial(self._options.logdir, trial)
        self._progress: FitProgress | None = None
        self._training = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._open(training=True)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._progress:
            self._progress.epoch, self._progress.batches = epoch, 0

    def on_train_end(self, logs: Any = None) -> None:
        if self._progress:
            self._progress.close()

    def on_test_begin(self, logs: Any = None) -> None:
        if self._progress and not self._progress.abandoned:
            self._progress.validation_batches = 0
        else:
            self._open(training=False)

    def on_test_end(self, logs: Any = None) -> None:
        if self._progress and not self._training:
            self._progress.close()

    on_predict_begin, on_predict_end = on_test_begin, on_test_end

    def _open(self, training: bool) -> None:
        # A `fit` that an exception ended, as in a notebook, still holds its directory.
        for progress in [progress for progress in _running if progress.abandoned or progress is self._progress]:
            progress.close()
        core, call = open_core(self._options_here()), next(iter(LoopCall.all_running()), None)
        adapter: Any = attach_for_callback(core, self.model)

        def close() -> None:
            if self._progress is progress:
                self._progress = None
                _running.remove(progress)
                try:
                    if adapter:
                        adapter.close(None)
                finally:
                    core.close(interrupted=progress.abandoned or progress.failed)
                    # This function and the progress hold each other, and the call holds the data's iterators.
                    progress.call, progress.data = None, {}

        progress = FitProgress(call, close, (self.params or {}).get("steps"))
        self._progress, self._training = progress, training
        _running.append(progress)
        if adapter:
            adapter.fit_hooks.progress = progress
        kinds = {cls.__name__ for callback in (call.callbacks if call else ()) for cls in type(callback).__mro__}
        if training and self._options.on_nan == "stop" and "BackupAndRestore" in kinds:
            core.warn_once(
                'on_nan="stop" ends training normally, and BackupAndRestore then deletes its backup. '
                'Use on_nan="raise" to keep it'
            )

    def _options_here(self) -> Options:
        trial = running_trial()
        if trial is None or self._has_directory_of_trial:
            return self._options
        return self._options.below(tuner.directory_of(trial, self.model), trial.hyperparameters.values)
