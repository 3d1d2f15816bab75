"""Puts watched step functions into a Keras model and takes them out again, on any backend."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.session import Session

_KERAS_WORD: dict[Split, str] = {"train": "train", "validation": "test"}
_ABSENT = object()

# Keras's own counter leaves out skipped steps, so a second `fit` in one process carries on from ours.
_steps_ahead_of_counter: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@dataclass
class FitProgress:
    """What only a callback learns of a `fit` or an `evaluate`. It hands this to the session's `FitHooks`."""

    frame: FrameType | None
    """Of that call. An exception ends it without a word to the callbacks."""
    close: Callable[[], None]
    steps_per_epoch: int | None = None
    epoch: int | None = None
    """From 0."""
    batches: int = 0
    validation_batches: int = 0
    failed: bool = False

    @property
    def abandoned(self) -> bool:
        running = (frame for top in sys._current_frames().values() for frame in frames_outward(top))
        return self.frame is not None and not any(frame is self.frame for frame in running)


class FitHooks:
    """Makes `fit`, `evaluate` and the `*_on_batch` methods of some models use the functions that `build` returns.

    `build(model, split, make_plain)` gets a function that makes Keras's own step function anew, from whatever
    `model.train_step` or `model.test_step` is at that moment. Nothing else about the model changes.
    """

    def __init__(
        self,
        session: Session,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        build: Callable[[Any, Split, Callable[[], Any]], Callable[..., Any]],
    ) -> None:
        self.progress: FitProgress | None = None
        self._session = session
        self._models = [model for model in models if hasattr(model, "make_train_function")]
        self._given_optimizers = optimizers
        self._build = build
        self._saved: list[tuple[Any, str, Any]] = []
        self._counting = False
        for model in self._models:
            if earlier := getattr(vars(model).get("make_train_function"), "hooks", None):
                earlier.give_way()
            for split in _KERAS_WORD:
                self._hook(model, split)

    @property
    def optimizers(self) -> list[Any]:
        """Those given, or else those that the models hold."""
        held = (value for model in self._models for value in vars(model).values() if hasattr(value, "apply_gradients"))
        return list({id(optimizer): optimizer for optimizer in self._given_optimizers or held}.values())

    def start_counting(self) -> None:
        """Sets the session's step. Call it at the first step: a backup is restored only after we are attached."""
        if self._counting:
            return
        self._counting = True
        if self._session.options.initial_step is None and (optimizers := self.optimizers):
            step = min(_updates(optimizer) + _steps_ahead_of_counter.get(optimizer, 0) for optimizer in optimizers)
            if self.progress and self.progress.epoch and self.progress.steps_per_epoch:
                step = max(step, self.progress.epoch * self.progress.steps_per_epoch)
            self._session.step = step

    def next_batch(self, split: Split) -> tuple[int | None, int | None]:
        """Counts one batch, and returns its epoch and number as the progress bar shows them."""
        if self.progress is None:
            return None, None
        epoch = None if self.progress.epoch is None else self.progress.epoch + 1
        if split == "train":
            self.progress.batches += 1
            return epoch, self.progress.batches
        self.progress.validation_batches += 1
        return epoch, self.progress.validation_batches

    def stop(self) -> None:
        """Ends the running `fit` or `evaluate`, or else the user's own loop."""
        frame = keras_loop_frame()
        if frame is None:
            self._session.leave_loop()
        frame.f_locals["self"].stop_training = frame.f_locals["self"].stop_evaluating = True

    def fail(self) -> None:
        """An exception is leaving a step function, and Keras will not tell the callback."""
        if self.progress:
            self.progress.failed = True
            self.progress.close()

    def give_way(self) -> None:
        """Another watcher takes the model."""
        if self.progress and self.progress.abandoned:
            self.progress.close()
        else:
            self._session.warn_once("another watcher has taken over this model, so this one records no more of it")
            self.remove()

    def remove(self) -> None:
        while self._saved:
            model, name, value = self._saved.pop()
            if value is _ABSENT:
                vars(model).pop(name, None)
            else:
                vars(model)[name] = value
        if self._counting:
            self._counting = False
            with self._session.contained("the optimizer's step count could not be read"):  # The device may be lost.
                for optimizer in self.optimizers:
                    _steps_ahead_of_counter[optimizer] = max(0, self._session.step - _updates(optimizer))

    def _hook(self, model: Any, split: Split) -> None:
        attribute = f"{_KERAS_WORD[split]}_function"
        make_own = getattr(model, f"make_{attribute}")
        watched: Any = _ABSENT

        def make_plain() -> Any:
            current = vars(model).get(attribute)
            make_own(force=True)
            plain, vars(model)[attribute] = getattr(model, attribute), current
            return plain

        def make_watched(force: bool = False) -> Any:
            nonlocal watched
            if self.progress and self.progress.abandoned:
                self.progress.close()
                return make_own(force=force)
            if vars(model).get(attribute) is not watched or force:
                if watched is not _ABSENT:  # Compiled anew, so the function that we put aside is out of date.
                    self._saved.insert(0, (model, attribute, None))
                # Built at its first call, since the model may not even be compiled yet.
                build = functools.cache(lambda: self._build(model, split, make_plain))
                watched = vars(model)[attribute] = lambda *args, **kwargs: build()(*args, **kwargs)
            return watched

        make_watched.hooks = self  # type: ignore[attr-defined]
        # Straight into the instance's dict, so that neither Keras nor TensorFlow tracks or saves any of it.
        self._saved += [(model, name, vars(model).get(name, _ABSENT)) for name in (attribute, f"make_{attribute}")]
        vars(model)[f"make_{attribute}"] = make_watched
        make_watched()  # `fit` has made its function before a callback hears of it.


def describe_keras(models: Sequence[Any], optimizers: Sequence[Any]) -> dict[str, Any]:
    """The part of a run's setting that Keras knows."""
    setting: dict[str, Any] = {"dtype_policy": getattr(getattr(models[0], "dtype_policy", None), "name", None)}
    if optimizers:
        optimizer = getattr(optimizers[0], "inner_optimizer", optimizers[0])
        config = optimizer.get_config()
        rate = config.get("learning_rate")
        setting |= {
            "optimizer": type(optimizer).__name__,
            # A float32 variable turns 0.01 into 0.009999999776.
            "learning_rate": rate.get("class_name") if isinstance(rate, dict) else rate and float(f"{rate:.6g}"),
            "epsilon": config.get("epsilon"),
        }
    return setting


def keras_loop_frame() -> FrameType | None:
    """That of the outermost `fit` or `evaluate` of Keras's on this thread."""
    frames = [
        frame
        for frame in frames_outward(sys._getframe())
        if frame.f_code.co_name in ("fit", "evaluate")
        and frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras."))
    ]
    return frames[-1] if frames else None


def frames_outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _updates(optimizer: Any) -> int:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    # The public counter is divided by `gradient_accumulation_steps`, and our steps are batches.
    counter = getattr(optimizer, "_iterations", None)
    counter = optimizer.iterations if counter is None else counter
    return int(np.asarray(counter.numpy()))
