"""Gives `fit` a `NanCallback`, and puts a watch around the other methods of a Keras model."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from tb_nanplugin._run.lookout import Lookout

_INFERENCE = ("evaluate", "predict", "test_on_batch", "predict_on_batch")


def _callback_class() -> Any:
    """Late, since it imports Keras 3, and the adapter's libraries."""
    return importlib.import_module("tb_nanplugin").NanCallback


def look_out(lookout: Lookout, keras: Any) -> None:
    model_class = keras.Model
    model_class.fit = _with_callback(lookout, model_class.fit)
    for name in ("train_on_batch", *_INFERENCE):
        setattr(model_class, name, _watched(lookout, getattr(model_class, name), model_class))


def _with_callback(lookout: Lookout, fit: Callable[..., Any]) -> Callable[..., Any]:
    position = list(inspect.signature(fit).parameters).index("callbacks") - 1

    @functools.wraps(fit)
    def watched_fit(model: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[position] if len(args) > position else kwargs.get("callbacks")
        listed = _listed(given)
        if any(isinstance(callback, _callback_class()) for callback in listed):
            lookout.make_way()
        if not lookout.is_free:
            return fit(model, *args, **kwargs)
        lookout.stand_down()
        lookout.has_trained = True
        optimizer = getattr(model, "optimizer", None)
        lookout.announce([model], [optimizer] if optimizer else [], "in Keras's fit")
        callback = _callback_class()(**lookout.options)
        with contextlib.ExitStack() as stack:
            stack.enter_context(lookout.occupied())
            if given is not None and hasattr(given, "callbacks"):  # Keras takes a `CallbackList` as it is.
                callback.set_model(model)
                given.callbacks.insert(0, callback)
                stack.callback(given.callbacks.remove, callback)
            elif len(args) > position:
                args = (*args[:position], [callback, *listed], *args[position + 1 :])
            else:
                kwargs["callbacks"] = [callback, *listed]
            return fit(model, *args, **kwargs)

    return watched_fit


def _watched(lookout: Lookout, method: Callable[..., Any], model_class: type) -> Callable[..., Any]:
    trains = method.__name__ not in _INFERENCE

    @functools.wraps(method)
    def watched(model: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(callback, _callback_class()) for callback in _listed(kwargs.get("callbacks"))):
            lookout.make_way()
        # After the training, another attempt would only take the place of its verdict.
        if lookout.is_free and (trains or not lookout.has_trained):
            with lookout.contained():
                _cover(lookout, model, model_class, trains)
        with lookout.occupied():
            return method(model, *args, **kwargs)

    return watched


def _cover(lookout: Lookout, model: Any, model_class: type, trains: bool) -> None:
    """Models that take turns, as in a GAN, are watched together."""
    from tb_nanplugin._run.standing import alive

    lookout.has_trained |= trains
    known = lookout.standing.models if lookout.standing else []
    if any(model is other for other in known):
        return
    others = [other for other in known if isinstance(other, model_class)]
    if trains:
        lookout.stand_down()
        del known, others
        others = [other for other in alive(model_class) if other is not model and getattr(other, "optimizer", None)]
    models = lookout.stand([model, *others], []).models
    lookout.announce(models, [each.optimizer for each in models if trains and getattr(each, "optimizer", None)])


def _listed(callbacks: Any) -> list[Any]:
    callbacks = getattr(callbacks, "callbacks", callbacks)
    if isinstance(callbacks, list | tuple):
        return [callback for each in callbacks for callback in _listed(each)]
    return [] if callbacks is None else [callbacks]
