"""The adapter for Keras models on TensorFlow, and for hand-written TensorFlow steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from tb_nanplugin._adapters.keras.fit import FitHooks
from tb_nanplugin._adapters.keras.internals import LoopCall, Model, Optimizer
from tb_nanplugin._adapters.keras.on_tensorflow import KerasPredictions, KerasSteps
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.observe.wrapping import watching_calls, wrap_step
from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.protocol import Core, StepFunction


class TensorFlowAdapter:
    """The adapter watches the steps that Keras runs for the models, and those that the user wraps."""

    def __init__(self, core: Core, models: Sequence[Model], optimizers: Sequence[Optimizer]) -> None:
        self._variables = Variables(core, models, optimizers)
        self.fit_hooks = FitHooks(core, models, optimizers, self._build, self._build_predict)
        self._patches = contextlib.ExitStack()
        for model in () if optimizers or LoopCall.all_running() else models:
            if hasattr(model, "call") and "call" not in vars(model):
                self._patches.enter_context(watching_calls(self._variables, self.fit_hooks, model))

    def wrap(self, step: StepFunction, state: None) -> StepFunction:
        return wrap_step(self._variables, self.fit_hooks, step)

    def close(self, error: BaseException | None) -> None:
        self._patches.close()
        self.fit_hooks.remove()
        self._variables.is_watched = False

    def _build(self, model: Model, split: Split, make_plain: Callable[[], Any]) -> StepFunction:
        return KerasSteps(
            self._variables, self.fit_hooks, model, "train_step" if split == "train" else "test_step", make_plain
        )

    def _build_predict(self, model: Model, make_plain: Callable[[], Any]) -> StepFunction:
        return KerasPredictions(self._variables, self.fit_hooks, model, "predict_step", make_plain)
