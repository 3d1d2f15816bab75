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
from tb_nanplugin._adapters.tensorflow.replay.replayer import StepCall
from tb_nanplugin._adapters.tensorflow.steps import Ran, StepReporter, advance_ticks


def wrap_step(subject: Variables, fit: FitHooks, step: Callable[..., Any]) -> Callable[..., Any]:
    step = getattr(step, "_unwatched", step)
    is_function = isinstance(step, internals.Function)
    body = step.python_function if isinstance(step, internals.Function) else step
    runner = StepReporter(subject, fit, internals.is_compiled(step))

    def watch_body(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runner.watched.traces += not tf.executing_eagerly()
        tracer, call = StepObserver(runner.watched, subject.replicas[0]), functools.partial(function, *args, **kwargs)
        if subject.replicas[0].strategy:
            result = tracer.coordinate(call)
        else:
            result = tracer.run(call, bound_arguments(body, args, kwargs), outermost=True)
        advance_ticks(subject)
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
            subject.session.warn_once(
                "a wrapped step is called inside a tf.function or strategy.run, where it is not watched; "
                "wrap the outermost function instead"
            )
            return step(*args, **kwargs)
        call = StepCall(body, args, kwargs, functools.partial(bound_arguments, body), is_function)
        return runner.run(
            lambda: Ran(twin(*args, **kwargs) if kwargs else direct(*args), call),
            lambda: Ran(step(*args, **kwargs), call),
        ).result

    watched_step._unwatched = step  # type: ignore[attr-defined]
    return internals.unconverted(watched_step)
