"""Shows a listener the calls that make up a step. The classes are patched only while some thread listens, which
for a compiled step means only while it is traced."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._watch import probes
from tb_nanplugin._watch.patching import patched

Proceed = Callable[..., Any]

_WRITES = re.compile(rf"assign(_add|_sub)?|(batch_)?scatter_\w+|{internals.SLICE_ASSIGNMENT}")
_DRAWS = (
    "random_uniform", "random_uniform_int", "random_standard_normal", "truncated_normal", "random_gamma", "multinomial",
    "parameterized_truncated_normal", "random_poisson_v2", "random_shuffle",
)  # fmt: skip
"""The ops behind `tf.random`, whose state is in no variable."""


class Listener:
    """A listener hears the calls on one thread.

    Each method that takes `proceed` gets the hooked method bound to its object, the object, and the call's arguments.
    """

    def on_call(self, proceed: Proceed, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return proceed(*args, **kwargs)

    on_layer = on_build = on_loss = on_scale_loss = on_gradient = on_apply = on_call
    on_function = on_strategy_run = on_reduce = on_next_batch = on_call
    on_operation = on_call
    """For a bare op in a functional model."""
    on_draw = on_call
    """In place of an object, it gets the name of the random op."""

    def add_loss(self, loss: Any) -> None:
        """This is the batch's own loss."""

    def on_metric(self, metric: Any) -> None:
        """It is about to be updated."""

    def on_variable(self, variable: tf.Variable) -> tf.Variable:
        """It is about to be used. Returns the one to use."""
        return variable

    def on_write(self, variable: tf.Variable) -> None:
        """It is about to be written by one of its own methods."""

    def on_probe(self, name: str, value: Any, expected: int) -> None:
        """The user has marked this value."""


class _Listening(threading.local):
    """The listener of each thread."""

    listener: Listener | None = None


_thread = _Listening()
_lock = threading.Lock()
_patches = contextlib.ExitStack()
_listeners = 0
_call_function = internals.Function.__call__


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """On this thread alone."""
    global _listeners
    with _lock:
        if not _listeners:
            _install()
        _listeners += 1
    previous, _thread.listener = _thread.listener, listener
    try:
        yield
    finally:
        _thread.listener = previous
        with _lock:
            _listeners -= 1
            if not _listeners:
                _patches.close()


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """Lets the calls in the block pass unseen."""
    previous, _thread.listener = _thread.listener, None
    try:
        yield
    finally:
        _thread.listener = previous


def current_listener() -> Listener | None:
    return _thread.listener


def unhooked_call(function: internals.Function) -> Callable[..., Any]:
    """A call of it that the listener does not hear of, though it hears of the calls inside."""
    return functools.partial(_call_function, function)


def _install() -> None:
    hooked: list[tuple[type, str, str]] = [
        (tf.GradientTape, "gradient", "on_gradient"),
        (internals.Function, "__call__", "on_function"),
    ]
    for strategy in _with_subclasses(internals.StrategyBase):  # `TPUStrategy` has a `run` of its own.
        hooked += [
            (strategy, "run", "on_strategy_run"),
            *((strategy, name, "on_reduce") for name in ("reduce", "gather")),
        ]
    for iterator in tf.data.Iterator.__subclasses__():
        hooked += [(iterator, name, "on_next_batch") for name in ("__next__", "get_next", "get_next_as_optional")]
    for name, update, scale in (("keras", "apply", "scale_loss"), ("tf_keras", "apply_gradients", "get_scaled_loss")):
        if keras := sys.modules.get(name):
            hooked += [
                (keras.layers.Layer, "__call__", "on_layer"),
                (keras.layers.Layer, internals.BUILD_METHOD, "on_build"),
                (keras.losses.Loss, "__call__", "on_loss"),
            ]
            for optimizer in _optimizer_classes(keras):
                hooked += [(optimizer, update, "on_apply"), (optimizer, scale, "on_scale_loss")]
            _patches.enter_context(patched(keras.metrics.Metric, "__getattribute__", _metric_attribute))
    if (keras := sys.modules.get("keras")) and hasattr(keras, "Operation"):
        _patches.enter_context(patched(keras.Operation, "__call__", _for_bare_ops(keras)))
    for name in _DRAWS:
        _patches.enter_context(patched(internals.gen_random_ops, name, _heard_draw(name)))
    for owner, method, event in dict.fromkeys(hooked):
        if method in vars(owner):
            _patches.enter_context(patched(owner, method, _diverted(vars(owner)[method], event)))
    for owner in dict.fromkeys(base for kind in _with_subclasses(tf.Variable) for base in kind.__mro__):
        for method, hook in _write_hooks(owner):
            _patches.enter_context(patched(owner, method, hook))
    _patches.enter_context(internals.diverting_variables(_variable_to_use))
    probes.receivers.append(_receive_probe)
    _patches.callback(probes.receivers.remove, _receive_probe)


def _optimizer_classes(keras: Any) -> list[type]:
    """The roots and all below them, since any may define the method anew."""
    roots = [keras.optimizers.Optimizer]
    if keras.__name__ == "tf_keras":
        roots.append(keras.optimizers.legacy.Optimizer)
    return [kind for root in roots for kind in (*root.__mro__, *_with_subclasses(root))]


def _with_subclasses(root: type) -> list[type]:
    subclasses: list[type] = root.__subclasses__()
    return [root, *(kind for subclass in subclasses for kind in _with_subclasses(subclass))]


@functools.cache
def _write_hooks(owner: type) -> list[tuple[str, Callable[..., Any]]]:
    def announced(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method, updated=())
        def hook(variable: tf.Variable, /, *args: Any, **kwargs: Any) -> Any:
            if (listener := _thread.listener) is not None and internals.is_complete(variable):
                listener.on_write(variable)
            return method(variable, *args, **kwargs)

        return internals.unconverted(hook)

    return [(name, announced(method)) for name, method in vars(owner).items() if _WRITES.fullmatch(name)]


def _diverted(method: Callable[..., Any], event: str) -> Callable[..., Any]:
    @functools.wraps(method, updated=())
    def hook(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (listener := _thread.listener) is None:
            return method(owner, *args, **kwargs)
        return getattr(listener, event)(functools.partial(method, owner), owner, *args, **kwargs)

    return internals.unconverted(hook)


def _for_bare_ops(keras: Any) -> Callable[..., Any]:
    """A layer's call passes through the same method."""
    plain = keras.Operation.__call__
    heard = _diverted(plain, "on_operation")

    def hook(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (plain if isinstance(operation, keras.Layer) else heard)(operation, *args, **kwargs)

    return internals.unconverted(hook)


def _heard_draw(name: str) -> Callable[..., Any]:
    draw = getattr(internals.gen_random_ops, name)
    return functools.partial(_diverted(lambda _, *args, **kwargs: draw(*args, **kwargs), "on_draw"), name)


def _metric_attribute(metric: Any, name: str) -> Any:
    # Every metric defines `update_state` for itself, so there is no one method to hook.
    if name in ("update_state", "reset_state") and (listener := _thread.listener) and internals.is_metric_made(metric):
        listener.on_metric(metric)
    return object.__getattribute__(metric, name)


def _variable_to_use(variable: tf.Variable) -> tf.Variable:
    if (listener := _thread.listener) is None or not internals.is_complete(variable):
        return variable
    with unheard():
        return listener.on_variable(variable)


def _receive_probe(name: str, value: Any, expected: int) -> Any:
    if (listener := _thread.listener) is None:
        return None
    listener.on_probe(name, value, expected)
    return value


def gradient_call(target: Any, sources: Any, *_: Any, **__: Any) -> tuple[Any, list[Any]]:
    """The arguments of `tape.gradient` that matter."""
    return target, tf.nest.flatten(sources)
