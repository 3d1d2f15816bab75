"""Opens the core for an attempt, and finds the adapter that serves a model or a step function."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.protocol import Adapter, Core, StepFunction
from tb_nanplugin._watch.session import Session


def open_core(options: Options) -> Core:
    """For a trainer's callback, which begins and ends its attempts itself."""
    return Session(options)


def attach_to_models(core: Core, models: Sequence[Any], optimizers: Sequence[Any]) -> Adapter:
    """With no model, the optimizers' own tensors are watched."""
    given = [*models, *optimizers][0]
    packages = {cls.__module__.partition(".")[0] for cls in type(given).__mro__}
    if "keras" in packages:
        backend = sys.modules["keras"].backend.backend()
        return _attach("tensorflow" if backend == "tensorflow" else f"keras.on_{backend}", core, models, optimizers)
    if packages & {"tensorflow", "tf_keras"}:
        return _attach("tensorflow", core, models, optimizers)
    if "torch" in packages:
        return _attach("torch", core, models, optimizers)
    if not models:
        raise TypeError(
            f"watch got a {type(given).__name__} as its optimizer, and no model; give one of PyTorch or Keras. "
            "In JAX give neither, and wrap the step function"
        )
    raise TypeError(
        f"watch got a {type(given).__name__} as its model; give a Keras model, a tf.Module or a torch.nn.Module. "
        "In JAX give no model, and wrap the step function"
    )


def attach_to_step(core: Core, step: StepFunction) -> Adapter:
    if type(step).__module__.startswith("tensorflow") or "jax" not in sys.modules:
        raise TypeError(
            "wrap got a step function, but watch got no model. In TensorFlow call watch(logdir, model, optimizer); "
            "only JAX does without"
        )
    return _attach("jax", core, (), ())


def _attach(package: str, core: Core, models: Sequence[Any], optimizers: Sequence[Any]) -> Adapter:
    return importlib.import_module(f"tb_nanplugin._adapters.{package}").attach(core, models, optimizers)
