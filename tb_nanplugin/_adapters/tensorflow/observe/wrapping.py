"""`wrap`, for a hand-written step function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.fit import FitHooks
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import bound_arguments
from tb_nanplugin._adapters.tensorflow.observe.dispatch import DirectCalls
from tb_nanplugin._adapters.tensorflow.observe.observer import StepObserver
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.replay.sandbox import StepCall
from tb_nanplugin._adapters.tensorflow.steps import Ran, StepReporter
from tb_nanplugin._watch.protocol import StepFunction


def wrap_step(variables: Variables, fit: FitHooks, step: StepFunction) -> StepFunction:
    is_function = isinstance(step, internals.Function)
    body = step.python_function if isinstance(step, internals.Function) else step
    reporter = StepReporter(variables, fit, internals.is_compiled(step))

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
