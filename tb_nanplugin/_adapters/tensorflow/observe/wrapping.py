"""`wrap`, for a hand-written step function, and the like for a model that a loop calls eagerly."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.fit import FitHooks
from tb_nanplugin._adapters.keras.internals import Model
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import bound_arguments
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.dispatch import DirectCalls
from tb_nanplugin._adapters.tensorflow.observe.observer import StepObserver
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.replay.sandbox import StepCall
from tb_nanplugin._adapters.tensorflow.steps import Ran, StepReporter
from tb_nanplugin._watch.patching import patched
from tb_nanplugin._watch.protocol import StepFunction


def wrap_step(variables: Variables, fit: FitHooks, step: StepFunction, name: str | None = None) -> StepFunction:
    is_function = isinstance(step, internals.Function)
    body = step.python_function if isinstance(step, internals.Function) else step
    reporter = StepReporter(variables, fit, name or _name_of(body), internals.is_compiled(step))

    def watch_body(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reporter.watched.traces += not tf.executing_eagerly()
        observer = StepObserver(reporter.watched, variables.coordinator)
        call = functools.partial(function, *args, **kwargs)
        if variables.strategy:
            result = observer.coordinate(call)
        else:
            result = observer.run(call, bound_arguments(body, args, kwargs), outermost=True)
        variables.advance_ticks()
        return result

    twin = (
        internals.twin_of(step, watch_body) if is_function else lambda *args, **kwargs: watch_body(step, args, kwargs)
    )

    direct = DirectCalls(twin) if is_function else twin

    @functools.wraps(body, updated=())
    def watched_step(*args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or (
            tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        ):
            variables.core.narrow(
                "a wrapped step is called inside a tf.function or strategy.run, where it is not watched; "
                "wrap the outermost function instead"
            )
            return step(*args, **kwargs)
        call = StepCall(body, args, kwargs, functools.partial(bound_arguments, body), is_function)
        return reporter.run(
            call,
            lambda: Ran(twin(*args, **kwargs) if kwargs else direct(*args), call),
            lambda: step(*args, **kwargs),
        ).result

    return internals.unconverted(watched_step)


def watching_calls(variables: Variables, fit: FitHooks, model: Model) -> contextlib.AbstractContextManager[None]:
    """Makes a step of each eager call of the model that is part of no other, as long as nothing has been trained."""
    plain = model.call
    watched = functools.cache(lambda: wrap_step(variables, fit, plain, model.name))

    @functools.wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_alone = not (variables.is_in_step or variables.has_trained or hooks.current_listener() or fit.progress)
        if is_alone and (may_train := kwargs.get("training") or internals.is_taping()):
            variables.core.narrow(
                "the model is called for training outside a wrapped step, where it is not watched; "
                "pass the step function through watcher.wrap"
            )
        if not is_alone or may_train or not tf.executing_eagerly() or variables.strategy:
            return internals.with_autograph(plain, by_default=False)(*args, **kwargs)
        return watched()(*args, **kwargs)

    return patched(model, "call", internals.unconverted(call))


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", None) or getattr(function, "name", "")
    return name if isinstance(name, str) and name.isidentifier() else "call"
