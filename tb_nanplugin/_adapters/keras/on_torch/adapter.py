"""The adapter for Keras's own step functions on the torch backend, and for those that the user wraps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from tb_nanplugin._adapters.keras.fit import FitHooks
from tb_nanplugin._adapters.keras.internals import Model, Optimizer
from tb_nanplugin._adapters.keras.on_torch.calls import StepCode, argument_parts, keras_parts
from tb_nanplugin._adapters.keras.on_torch.steps import StepReporter
from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.protocol import Core, StepFunction


class KerasTorchAdapter:
    """The adapter implements `Adapter`. Its hooks listen only while one of its step functions runs."""

    def __init__(self, core: Core, models: Sequence[Model], optimizers: Sequence[Optimizer]) -> None:
        self._models = models
        self.fit_hooks = FitHooks(core, models, optimizers, self._build, self._build_predict)
        self._reporter = StepReporter(core, self.fit_hooks, models)

    def wrap(self, step: StepFunction, state: None) -> StepFunction:
        code = StepCode(lambda data: step(*data[0], **data[1]), functools.partial(argument_parts, step), self._models)

        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            return self._reporter.run(code, (args, kwargs))

        return watched

    def close(self, error: BaseException | None) -> None:
        self.fit_hooks.remove()
        self._reporter.close()

    def _build(self, model: Model, split: Split, make_plain: Callable[[], Any]) -> StepFunction:
        plain, method = make_plain(), model.train_step if split == "train" else model.test_step
        code = StepCode(
            lambda data: plain([data]),
            keras_parts,
            [model],
            split,
            is_compiled=bool(model.jit_compile and not model.run_eagerly),
            is_custom=not getattr(method, "__module__", "").startswith("keras."),
        )

        def watched(batches: Any) -> Any:
            logs: Any = {}
            for data in batches:
                logs = self._reporter.run(code, data)
                if self._reporter.has_stopped:
                    break
            return logs

        return watched

    def _build_predict(self, model: Model, make_plain: Callable[[], Any]) -> StepFunction:
        plain, is_compiled = make_plain(), bool(model.jit_compile and not model.run_eagerly)
        code = StepCode(
            lambda data: plain([data]), keras_parts, [model], "validation", is_compiled, is_custom=False, predicts=True
        )

        def watched(batches: Any) -> Any:
            results = []
            for data in batches:
                results.append(self._reporter.run(code, data))
                if self._reporter.has_stopped:
                    break
            return keras.tree.map_structure(lambda *parts: torch.cat(parts), *results) if results[1:] else results[0]

        return watched
