"""Puts watched step functions into a Keras model and takes them out again, on any backend."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tb_nanplugin._adapters.keras import internals
from tb_nanplugin._adapters.keras.examples import UserData
from tb_nanplugin._adapters.keras.internals import LoopCall, Model, Optimizer
from tb_nanplugin._adapters.keras.names import without_loss_scaler
from tb_nanplugin._records.model import BatchPart, Split
from tb_nanplugin._watch.protocol import Core

Position = tuple[int | None, int | None]
"""A batch's epoch and number, as the progress bar shows them."""

_FUNCTIONS: dict[Split, str] = {"train": "train_function", "validation": "test_function"}
_Builder = Callable[[Model, Callable[[], Any]], Callable[..., Any]]
_ABSENT = object()

# Keras's own counter leaves out skipped steps, so a second `fit` in one process carries on from ours.
_steps_ahead_of_counter: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@dataclass
class FitProgress:
    """What only a callback learns of `fit`, `evaluate` or `predict`. It hands this to the adapter's `FitHooks`."""

    call: LoopCall | None
    """None if the user's own loop calls the callback."""
    close: Callable[[], None]
    steps_per_epoch: int | None = None
    epoch: int | None = None
    """From 0."""
    batches: int = 0
    validation_batches: int = 0
    failed: bool = False
    data: dict[Split, UserData] = field(default_factory=dict)
    """Looked at only when a step has gone bad."""

    @property
    def abandoned(self) -> bool:
        """An exception ends the call without a word to the callbacks."""
        return self.call is not None and self.call.has_ended


class FitHooks:
    """The hooks make `fit`, `evaluate` and the `*_on_batch` methods of some models use what `build` returns.

    `build(model, split, make_plain)` gets a function that makes Keras's own step function anew, from whatever
    `model.train_step` or `model.test_step` is at that moment. `build_predict(model, make_plain)` does the
    same for `predict`, whose calls have the split `validation`. Nothing else about the model changes.
    """

    def __init__(
        self,
        core: Core,
        models: Sequence[Model],
        optimizers: Sequence[Optimizer],
        build: Callable[[Model, Split, Callable[[], Any]], Callable[..., Any]],
        build_predict: _Builder | None = None,
    ) -> None:
        self.progress: FitProgress | None = None
        self._core = core
        self._models = [model for model in models if hasattr(model, "make_train_function")]
        self._given_optimizers = optimizers
        self._saved: list[tuple[Any, str, Any]] = []
        self._counting = False
        for model in self._models:
            if earlier := getattr(vars(model).get("make_train_function"), "hooks", None):
                earlier.give_way()
            for split, attribute in _FUNCTIONS.items():
                self._hook(model, attribute, functools.partial(_build_for, build, split))
            if build_predict:
                self._hook(model, "predict_function", build_predict)

    @property
    def optimizers(self) -> list[Any]:
        """Those given, or else those that the models hold."""
        held = (value for model in self._models for value in vars(model).values() if hasattr(value, "apply_gradients"))
        return list({id(optimizer): optimizer for optimizer in self._given_optimizers or held}.values())

    @property
    def _counting_optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers if hasattr(optimizer, "iterations")]  # Not PyTorch's.

    def start_counting(self) -> None:
        """Sets the step's number. Call it at the first step: a backup is restored only after we are attached."""
        if self._counting:
            return
        self._counting = True
        if optimizers := self._counting_optimizers:
            step = min(_updates(optimizer) + _steps_ahead_of_counter.get(optimizer, 0) for optimizer in optimizers)
            if self.progress and self.progress.epoch and self.progress.steps_per_epoch:
                step = max(step, self.progress.epoch * self.progress.steps_per_epoch)
            self._core.steps.resume(step)

    def next_batch(self, split: Split) -> Position:
        """Counts one batch."""
        call = self._core.steps.count_call() if split == "validation" else None
        if self.progress is None:
            return None, call
        epoch = None if self.progress.epoch is None else self.progress.epoch + 1
        if split == "train":
            self.progress.batches += 1
            return epoch, self.progress.batches
        self.progress.validation_batches += 1
        return epoch, self.progress.validation_batches

    def locate(self, part: BatchPart, split: Split, position: Position, batch: Any = None) -> BatchPart:
        """Adds where the part's rows are in the user's arrays, as far as that is known. It may be called steps late.

        `batch` is the data of that step, or its leaves: the whole batch or the part's own rows, on any device.
        """
        call = self.progress.call if self.progress else next(iter(LoopCall.all_running()), None)
        if call is None:
            return part
        with self._core.contained("a failing row could not be looked for in your data"):
            known = self.progress.data if self.progress else {}
            data = known[split] = known.get(split) or UserData(call, split)
            part = replace(part, shuffled=data.is_shuffled)
            return replace(part, examples=data.examples(part, position[1], batch))
        return part

    def stop(self) -> None:
        """Ends the running `fit`, `evaluate` or `predict`, or else the user's own loop."""
        if not (calls := LoopCall.all_running()):
            self._core.leave_loop()
        model = calls[0].model
        model.stop_training = model.stop_evaluating = model.stop_predicting = True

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
            self._core.narrow("another watcher has taken over this model, so this one records no more of it")
            self.remove()

    def remove(self) -> None:
        self.progress = None
        while self._saved:
            model, name, value = self._saved.pop()
            if value is _ABSENT:
                vars(model).pop(name, None)
            else:
                vars(model)[name] = value
        if self._counting:
            self._counting = False
            with self._core.contained("the optimizer's step count could not be read"):  # The device may be lost.
                for optimizer in self._counting_optimizers:
                    _steps_ahead_of_counter[optimizer] = max(0, self._core.steps.current - _updates(optimizer))

    def _hook(self, model: Any, attribute: str, build_function: _Builder) -> None:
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
                build = functools.cache(lambda: build_function(model, make_plain))
                watched = vars(model)[attribute] = lambda *args, **kwargs: build()(*args, **kwargs)
            return watched

        make_watched.hooks = self  # type: ignore[attr-defined]
        # Straight into the instance's dict, so that neither Keras nor TensorFlow tracks or saves any of it.
        self._saved += [(model, name, vars(model).get(name, _ABSENT)) for name in (attribute, f"make_{attribute}")]
        vars(model)[f"make_{attribute}"] = make_watched
        make_watched()  # `fit` has made its function before a callback hears of it.


def _build_for(build: Callable[..., Any], split: Split, model: Model, make_plain: Callable[[], Any]) -> Any:
    return build(model, split, make_plain)


def _updates(optimizer: Optimizer) -> int:
    return int(np.asarray(internals.batch_counter(without_loss_scaler(optimizer)).numpy()))
