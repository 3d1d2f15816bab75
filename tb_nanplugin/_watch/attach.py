"""Opens the core for an attempt, and finds the adapter that serves a model or a step function."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tb_nanplugin._watch.frameworks import package_of
from tb_nanplugin._watch.log import describe_error
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.protocol import Adapter, Core, StepFunction
from tb_nanplugin._watch.session import Session
from tb_nanplugin._watch.versions import UnsupportedVersionError, too_old

Attached = TypeVar("Attached")

_UNWATCHED = "this model cannot be watched"

before_attaching: list[Callable[[], None]] = []
"""Through these `tb-nanplugin run` makes way for a program that watches by itself."""


class _NoAdapter:
    """This stands in for the adapter that an unsupported release has refused."""

    def wrap(self, step: StepFunction, state: Any) -> StepFunction:
        return step

    def close(self, error: BaseException | None) -> None:
        pass


def open_core(options: Options) -> Session:
    """For a trainer's callback, which begins and ends its attempts itself."""
    return Session(options)


def attach_to_models(core: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> Adapter:
    """With no model, the optimizers' own tensors are watched."""
    package, libraries = _home_of([*models, *optimizers][0], is_model=bool(models))
    return _attach(core, libraries, functools.partial(_make, package, core, models, optimizers)) or _NoAdapter()


def attach_to_step(core: Session, step: StepFunction) -> Adapter:
    if type(step).__module__.startswith("tensorflow") or "jax" not in sys.modules:
        raise TypeError(
            "wrap got a step function, but watch got no model. In TensorFlow call watch(logdir, model, optimizer), "
            "or watch(logdir, session) for a TF1 graph; only JAX needs no model"
        )
    return _attach(core, ["jax"], functools.partial(_make, "jax", core, (), ())) or _NoAdapter()


def attach_for_callback(
    core: Session, model: Any, make: Callable[[], Attached] | None = None, trainer: Sequence[str] = ()
) -> Attached | None:
    """None if there can be no adapter, which must not end the training. `trainer` names the trainer's package.

    Without `make`, it is the adapter that `watch` would give the model.
    """
    try:
        package, libraries = _home_of(model, is_model=True)
        return _attach(core, [*libraries, *trainer], make or functools.partial(_make, package, core, [model], []))
    except UnsupportedVersionError:
        core.close(interrupted=True)
        raise
    except Exception as error:
        core.narrow(f"{_UNWATCHED}, and on_nan does not protect it ({describe_error(error)})", _UNWATCHED)
        with core.reading(_UNWATCHED):
            raise
    return None


def _home_of(given: Any, is_model: bool) -> tuple[str, list[str]]:
    """The package of its adapter, and the libraries that this builds on."""
    if (package := package_of(given)) and package != "jax":
        bases = {cls.__module__.partition(".")[0] for cls in type(given).__mro__}
        return package, [package.removeprefix("keras.on_"), *(bases & {"keras", "tf_keras"})]
    if not is_model:
        raise TypeError(
            f"watch got a {type(given).__name__} as its optimizer, and no model; give one of PyTorch or Keras. "
            "In JAX give neither, and wrap the step function"
        )
    raise TypeError(
        f"watch got a {type(given).__name__} as its model; give a Keras model, a tf.Module or a torch.nn.Module. "
        "In JAX give no model, and wrap the step function"
    )


def _attach(core: Session, libraries: Sequence[str], make: Callable[[], Attached]) -> Attached | None:
    """A release that is too old is tried all the same, but only where nothing relies on `on_nan`."""
    for listener in before_attaching:
        listener()
    if (unsupported := too_old(libraries)) is None:
        return make()
    if core.guard.is_on:
        raise UnsupportedVersionError(
            f'{unsupported}. With this one on_nan="{core.options.on_nan}" might do nothing; leave it out to only record'
        )
    core.excuse_faults(f"{unsupported}. With this one, steps may go unwatched")
    with core.reading(_UNWATCHED):
        return make()
    return None


def _make(package: str, core: Core, models: Sequence[Any], optimizers: Sequence[Any]) -> Any:
    return importlib.import_module(f"tb_nanplugin._adapters.{package}").attach(core, models, optimizers)
