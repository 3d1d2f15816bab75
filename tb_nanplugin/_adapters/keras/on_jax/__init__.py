"""Watches Keras on the JAX backend: its stateless steps go through the JAX adapter, under Keras's own names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from tb_nanplugin._adapters.jax.observe.wrapping import Knowledge, watched_step
from tb_nanplugin._adapters.jax.steps import StepReporter
from tb_nanplugin._adapters.keras.fit import FitHooks, describe_keras
from tb_nanplugin._adapters.keras.on_jax import internals
from tb_nanplugin._adapters.keras.on_jax.names import marking, name_ports, variables_of
from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.session import Session


def attach(session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> KerasJaxAdapter:
    return KerasJaxAdapter(session, models, optimizers)


class KerasJaxAdapter:
    def __init__(self, session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> None:
        if internals.uses_nnx():
            raise NotImplementedError("Keras's NNX mode is not supported; unset KERAS_NNX_ENABLED")
        self._session, self._models = session, models
        self._pipeline = StepReporter(session)
        self._is_stopping = False
        self.fit_hooks = FitHooks(session, models, optimizers, self._build)

    def wrap(self, step: Callable[..., Any], state: Any) -> Callable[..., Any]:
        raise TypeError("to wrap a JAX step of your own, give watch no model: call watch(logdir)")

    def close(self, error: BaseException | None = None) -> None:
        try:
            self._pipeline.close()
        finally:
            self.fit_hooks.remove()

    def _build(self, model: Any, split: Split, make_plain: Callable[[], Any]) -> Callable[..., Any]:
        over_iterator: Callable[..., Any] | None = None

        def function(state: Any, iterator: Any) -> Any:
            nonlocal over_iterator
            self._is_stopping = False
            if over_iterator is None:
                # Inside `fit` the variables are empty, and their values are in the state.
                with keras.StatelessScope(list(zip(variables_of(model, split), jax.tree.leaves(state), strict=False))):
                    with self._session.contained("this model cannot be watched"):
                        step = self._watched_step(model, split, make_plain)
                        over_iterator = internals.step_over_iterator(model, step)
                    if over_iterator is None:
                        over_iterator = make_plain()
                    with self._session.contained("the run's first step and setting are not known"):
                        self.fit_hooks.start_counting()
                        self._pipeline.setting = describe_keras(self._models, self.fit_hooks.optimizers)
            return over_iterator(state, iterator)

        return function

    def _watched_step(self, model: Any, split: Split, make_plain: Callable[[], Any]) -> Callable[..., Any]:
        bare_step, out_shardings = internals.bare_step(model, make_plain)
        is_compiled = bool(model.jit_compile and not model.run_eagerly)
        given: list[Any] = []

        def step(state: Any, data: Any) -> Any:
            with marking(self._models, model):
                return bare_step(state, data)

        step.__name__ = "train_step" if split == "train" else "test_step"
        knowledge = Knowledge(
            ((0, 1),),
            lambda learns: split,
            lambda ports, leaves: name_ports(ports, self._models, model, split, given[0], is_compiled),
        )
        watched, prepare = watched_step(
            self._pipeline,
            jax.jit(step, donate_argnums=0, out_shardings=out_shardings) if is_compiled else step,
            knowledge,
        )
        last_logs: list[Any] = [{}]

        def one_step(state: Any, data: Any) -> Any:
            if self._is_stopping:  # The rest of `steps_per_execution`.
                return last_logs[0], state
            try:
                prepare()
                self._pipeline.position = self.fit_hooks.next_batch(split)
                given[:] = [data]
                last_logs[0], state = watched(state, data)
                # Callbacks must not run on after a harmful step, so here the host does wait.
                self._is_stopping = self._pipeline.guard == "latch" and self._pipeline.land()
                if self._is_stopping:
                    self.fit_hooks.stop()
            except BaseException:
                internals.give_back(model, variables_of(model, split), jax.tree.leaves(state))
                self.fit_hooks.fail()
                raise
            finally:
                given.clear()
            return last_logs[0], state

        return one_step
