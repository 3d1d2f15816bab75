"""Calls a step's trace directly. Choosing it anew at every call costs a tiny model more than all our screening."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe import hooks

_MAX_SIGNATURES = 64


class DirectCalls(hooks.Listener):
    """These are the calls of a `function` that does nothing but pass its positional arguments to one `tf.function`.

    The first call with each set of shapes goes the usual way, so TensorFlow chooses the very trace it would have.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traces: dict[object, Callable[[list[tf.Tensor]], Any]] = {}
        self._called: tuple[Any, ...] = ()

    def __call__(self, *args: Any) -> Any:
        tensors: list[tf.Tensor] = []
        signature = _signature(args, tensors)
        if signature is None or not tf.executing_eagerly() or tf.config.functions_run_eagerly():
            return self._function(*args)
        if direct := self._traces.get(signature):
            return direct(tensors)
        with hooks.listening(self):
            result = self._function(*args)
        called, self._called = self._called, ()
        if called and called[0].input_signature is None and len(self._traces) < _MAX_SIGNATURES:
            self._traces[signature] = internals.flat_caller(called[0].get_concrete_function(*called[1]))
        return result

    def on_function(self, proceed: hooks.Proceed, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._called = (function, args)
        with hooks.unheard():
            return proceed(*args, **kwargs)


class Inliner(hooks.Listener):
    """The inliner puts the body of the outermost `tf.function` that is called into the caller's graph.

    A function that holds collectives cannot be called inside a loop: TensorFlow leaves their keys unfed.
    """

    def on_function(self, proceed: hooks.Proceed, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with hooks.unheard():
            is_compiled = internals.is_compiled(function)
            return proceed(*args, **kwargs) if is_compiled else internals.call_body(function, args, kwargs)


def _signature(value: Any, tensors: list[tf.Tensor]) -> object:
    """None unless `value` is plain tensors in tuples and dicts. Collects them in the order that `tf.nest` has."""
    if isinstance(value, tf.Tensor):
        tensors.append(value)
        return value.dtype, *value.shape
    if type(value) is tuple:
        parts = tuple(_signature(part, tensors) for part in value)
        return None if any(part is None for part in parts) else parts
    if type(value) is dict:
        keys = tuple(sorted(value))
        values = _signature(tuple(value[key] for key in keys), tensors)
        return None if values is None else ("dict", keys, values)
    return None
