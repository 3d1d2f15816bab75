"""What an adapter is, and which one serves a model or a step function."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tb_nanplugin._watch.session import Session


class Adapter(Protocol):
    """Turns one framework's steps into `Step`s for a session. Made by its package's `attach`."""

    def wrap(self, step: Callable[..., Any], state: tuple[int, int] | None) -> Callable[..., Any]: ...

    def close(self) -> None:
        """Hands over the steps that it still holds, and leaves everything as it was. May be called twice."""


def attach_to_models(session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> Adapter:
    packages = {cls.__module__.partition(".")[0] for cls in type(models[0]).__mro__}
    if "keras" in packages:
        backend = sys.modules["keras"].backend.backend()
        return _attach("tensorflow" if backend == "tensorflow" else f"keras.on_{backend}", session, models, optimizers)
    if packages & {"tensorflow", "tf_keras"}:
        return _attach("tensorflow", session, models, optimizers)
    if "torch" in packages:
        return _attach("torch", session, models, optimizers)
    raise TypeError(
        f"watch got a {type(models[0]).__name__} as its model; give a Keras model, a tf.Module or a torch.nn.Module. "
        "In JAX give no model, and wrap the step function"
    )


def attach_to_step(session: Session, step: Callable[..., Any]) -> Adapter:
    if type(step).__module__.startswith("tensorflow") or "jax" not in sys.modules:
        raise TypeError(
            "wrap got a step function, but watch got no model. In TensorFlow call watch(logdir, model, optimizer); "
            "only JAX does without"
        )
    return _attach("jax", session, (), ())


def _attach(package: str, session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> Adapter:
    return importlib.import_module(f"tb_nanplugin._adapters.{package}").attach(session, models, optimizers)
