"""A callback for the Hugging Face `Trainer`."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from tb_nanplugin._adapters.torch.trainers import DrivenWatch
from tb_nanplugin._watch.options import Every, Expected, OnNan, Options, ReplayOption

__all__ = ["NanCallback"]


class NanCallback(TrainerCallback):
    """Watches `Trainer.train` and the evaluations within it. Steps are the trainer's `global_step`.

    Takes the options of `tb_nanplugin.watch`. Each `train` is one attempt of the run in `logdir`.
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

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._watch:
            self._watch.close(interrupted=True)
        model, frame = parts["model"], _training_frame()
        helpers = _helpers_of(frame.f_locals["self"], model) if frame else {}
        self._watch = DrivenWatch(self._options, "transformers", model, [parts["optimizer"]], helpers, frame)
        self._watch.begin_step(state.global_step, None, None)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._watch:
            self._watch.begin_step(state.global_step, math.floor(state.epoch or 0) + 1, None)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._watch:
            self._watch.end_step()
            control.should_training_stop |= self._watch.stop_wanted

    def on_prediction_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._watch:
            self._watch.end_validation()
            control.should_training_stop |= self._watch.stop_wanted

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()


def _training_frame() -> FrameType | None:
    """That of the trainer's `train`. A callback is given neither the trainer, nor word of an exception."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "train" and isinstance(frame.f_locals.get("self"), Trainer)):
        frame = frame.f_back
    return frame


def _helpers_of(trainer: Trainer, model: nn.Module) -> dict[str, nn.Module]:
    """The models that a trainer keeps beside the trained one, such as TRL's `ref_model`."""
    held = {name: value for name, value in vars(trainer).items() if isinstance(value, nn.Module)}
    return {
        name: module
        for name, module in held.items()
        if model not in module.modules() and any(True for _ in module.parameters())
    }
