"""Gives `fit`, `evaluate`, `predict` and the `*_on_batch` methods watched steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from tb_nanplugin._adapters.jax.observe.calls import Knowledge
from tb_nanplugin._adapters.jax.observe.flight import Occasion
from tb_nanplugin._adapters.jax.observe.wrapping import watched_step
from tb_nanplugin._adapters.jax.steps import StepReporter
from tb_nanplugin._adapters.keras.fit import FitHooks
from tb_nanplugin._adapters.keras.internals import Model, Optimizer
from tb_nanplugin._adapters.keras.logs import logs_without_step
from tb_nanplugin._adapters.keras.on_jax import internals
from tb_nanplugin._adapters.keras.on_jax.marking import marking
from tb_nanplugin._adapters.keras.on_jax.names import Task, name_ports, variables_of
from tb_nanplugin._adapters.keras.setting import describe_keras
from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.protocol import Core, StepFunction

State = Any
"""The values of a model's variables, as Keras hands them to a step."""


class KerasJaxAdapter:
    """The adapter compiles Keras's own stateless step itself, and calls it once for each batch."""

    def __init__(self, core: Core, models: Sequence[Model], optimizers: Sequence[Optimizer]) -> None:
        if internals.uses_nnx():
            raise NotImplementedError("Keras's NNX mode is not supported; unset KERAS_NNX_ENABLED")
        self._core, self._models = core, models
        self._reporter = StepReporter(core)
        self._is_stopping = False
        self.fit_hooks = FitHooks(
            core,
            models,
            optimizers,
            lambda model, split, make_plain: self._build(model, "train" if split == "train" else "test", make_plain),
            lambda model, make_plain: self._build(model, "predict", make_plain),
        )

    def wrap(self, step: StepFunction, state: None) -> StepFunction:
        raise TypeError(
            "wrap got a step, but on JAX a Keras model is watched only in fit, evaluate, predict and the "
            "*_on_batch methods, which need no wrap. For a step of your own, give watch no model: call watch(logdir)"
        )

    def close(self, error: BaseException | None) -> None:
        try:
            self._reporter.close(error)
        finally:
            self.fit_hooks.remove()

    def _build(self, model: Model, task: Task, make_plain: Callable[[], Any]) -> StepFunction:
        over_iterator: StepFunction | None = None

        def function(state: State, iterator: Any) -> Any:
            nonlocal over_iterator
            self._is_stopping = False
            if over_iterator is None:
                with _holding(model, task, state):
                    with self._core.contained("the run's first step and setting are not known"):
                        self.fit_hooks.start_counting()
                        self._reporter.setting = describe_keras(self._models, self.fit_hooks.optimizers)
                    with self._core.reading("this model cannot be watched"):
                        one_step = self._batch_step(model, task, make_plain)
                        over_iterator = internals.step_over_iterator(model, one_step, task == "predict")
                    if over_iterator is None:
                        over_iterator = make_plain()
            return over_iterator(state, iterator)

        return function

    def _batch_step(self, model: Model, task: Task, make_plain: Callable[[], Any]) -> StepFunction:
        reporter, hooks, guard = self._reporter, self.fit_hooks, self._core.guard
        given: list[Any] = []
        split = _split_of(task)
        watched, prepare = self._watched(model, task, make_plain, given)
        logs: Any = {}

        def one_step(state: State, data: Any) -> tuple[Any, State]:
            nonlocal logs
            if self._is_stopping:  # The rest of `steps_per_execution`.
                return jax.tree.map(lambda rows: rows[:0], logs) if task == "predict" else logs, state
            try:
                prepare()
                at = hooks.next_batch(split)
                reporter.occasion = Occasion(*at, lambda part, batch: hooks.locate(part, split, at, batch))
                given[:] = [data]
                earlier, (logs, state, stand_ins) = logs, watched(state, data)
                # The device has put the metrics' results back. Only for other entries must the host wait.
                if stand_ins is not None and len(stand_ins) < len(logs) and reporter.was_dropped():
                    with _holding(model, task, state):
                        logs = logs_without_step(model, logs, earlier)
                # Callbacks must not run on after a harmful step.
                self._is_stopping = reporter.land() if guard.halts else reporter.settle_call()
                if self._is_stopping:
                    hooks.stop()
            except BaseException:
                internals.give_back(model, variables_of(model, task), jax.tree.leaves(state))
                hooks.fail()
                raise
            finally:
                given.clear()
            return logs, state

        return one_step

    def _watched(
        self, model: Model, task: Task, make_plain: Callable[[], Any], given: Sequence[Any]
    ) -> tuple[StepFunction, Callable[[], bool]]:
        """Its third result is what a dropped step logs. `given` holds the batch during a call."""
        bare_step, shardings = internals.bare_step(model, make_plain)
        is_compiled = bool(model.jit_compile and not model.run_eagerly)
        is_guarded = task == "train" and self._core.guard.is_on

        def step(state: State, data: Any) -> tuple[Any, State, Any]:
            with marking(self._models, model, data):
                logs, next_state = bare_step(state, data)
            if not (is_guarded and isinstance(logs, dict)):
                return logs, next_state, None
            with _holding(model, task, state):
                before = model.get_metrics_result()
            return logs, next_state, {name: before[name] for name in logs if name in before}

        step.__name__ = "_".join((task, "step"))
        knowledge = Knowledge(
            ((0, 1),),
            _split_of(task),
            amend=lambda ports, leaves: name_ports(ports, self._models, model, task, given[0], is_compiled),
        )
        compiled = jax.jit(step, donate_argnums=0, out_shardings=shardings and (*shardings, None))
        return watched_step(self._reporter, compiled if is_compiled else step, knowledge)


def _split_of(task: Task) -> Split:
    return "train" if task == "train" else "validation"


def _holding(model: Model, task: Task, state: State) -> keras.StatelessScope:
    """Inside `fit` the variables are empty, and their values are in the state."""
    return keras.StatelessScope(list(zip(variables_of(model, task), jax.tree.leaves(state), strict=False)))
