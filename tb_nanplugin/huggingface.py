"""A callback for the Hugging Face `Trainer`."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from tb_nanplugin._adapters.torch.trainers import DrivenWatch
from tb_nanplugin._watch.log import say
from tb_nanplugin._watch.options import Every, Expected, OnNan, Options, ReplayOption

__all__ = ["NanCallback"]


class NanCallback(TrainerCallback):
    """Watches the trainer's `train`, `evaluate` and `predict`. Steps are its `global_step`.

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
        self._has_warned = False
        self._stand_around_evaluation()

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
        elif not self._has_warned:
            self._has_warned = True
            say("this trainer evaluates in a loop of its own, which is not watched. Put `watch` around the call")

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()

    @classmethod
    def _stand_around_evaluation(cls) -> None:
        """A callback hears of an evaluation only after its first batch. A trainer with none of ours runs as ever."""
        loop, evaluating = Trainer.evaluation_loop, cls._evaluating
        if hasattr(loop, "tells_nan_callbacks"):
            return

        @functools.wraps(loop)
        def evaluation_loop(trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for callback in trainer.callback_handler.callbacks:
                    if isinstance(callback, NanCallback):
                        dataloader = stack.enter_context(evaluating(callback, trainer, dataloader))
                return loop(trainer, dataloader, *args, **kwargs)

        evaluation_loop.tells_nan_callbacks = True  # type: ignore[attr-defined]
        Trainer.evaluation_loop = evaluation_loop

    @contextlib.contextmanager
    def _evaluating(self, trainer: Any, dataloader: Any) -> Iterator[Any]:
        if self._watch and not self._watch.close_if_abandoned() and not self._watch.is_closed:
            yield dataloader  # The training's own watch sees it.
            return
        model = trainer.model
        watch = self._watch = DrivenWatch(self._options, "transformers", model, [], _helpers_of(trainer, model))
        watch.begin_step(trainer.state.global_step, None, None)
        try:
            yield _Stoppable(dataloader, watch) if self._options.on_nan == "stop" else dataloader
        except BaseException as error:
            watch.close(error)
            raise
        finally:
            self._watch = None
        watch.close()


class _Stoppable:
    """This loader ends when `on_nan="stop"` asks, since nothing else can end an evaluation."""

    def __init__(self, loader: Any, watch: DrivenWatch) -> None:
        self._loader, self._watch = loader, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            yield batch
            if self._watch.stop_wanted:
                return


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
