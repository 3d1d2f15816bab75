"""The adapter for Keras models on TensorFlow, and for hand-written TensorFlow steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tb_nanplugin._adapters.keras.fit import FitHooks
from tb_nanplugin._adapters.keras.on_tensorflow import KerasSteps
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.observe.wrapping import wrap_step
from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.session import Session


class TensorFlowAdapter:
    def __init__(self, session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> None:
        self._subject = Variables(session, models)
        self.fit_hooks = FitHooks(session, models, optimizers, self._build)
        self._subject.optimizers |= {id(optimizer): optimizer for optimizer in self.fit_hooks.optimizers}

    def wrap(self, step: Callable[..., Any], state: tuple[int, int] | None) -> Callable[..., Any]:
        if state is not None:
            raise ValueError(
                "wrap got state=, which is for JAX; TensorFlow keeps its state in variables, so leave it out"
            )
        return wrap_step(self._subject, self.fit_hooks, step)

    def close(self, error: BaseException | None = None) -> None:
        self.fit_hooks.remove()

    def _build(self, model: Any, split: Split, make_plain: Callable[[], Any]) -> Callable[..., Any]:
        return KerasSteps(self._subject, self.fit_hooks, model, split, make_plain)
