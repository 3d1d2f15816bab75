"""Gives the Hugging Face `Trainer` and Lightning's a `NanCallback`, for as long as each call of theirs lasts."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from tb_nanplugin._run.lookout import Lookout


def look_out_in_transformers(lookout: Lookout, module: Any) -> None:
    def watch(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def watched(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            how = f"in {type(trainer).__name__}.{name}"
            with _added(lookout, "huggingface", lambda: trainer.callback_handler.callbacks, name == "train") as added:
                if added:
                    lookout.announce([trainer.model], [], how)
                return method(trainer, *args, **kwargs)

        return watched

    for name in ("train", "evaluate", "predict"):
        setattr(module.Trainer, name, watch(name, getattr(module.Trainer, name)))


def look_out_in_lightning(lookout: Lookout, module: Any) -> None:
    """Of the trainer's methods only the private `_run` is called in each worker that it spawns."""
    run = module.Trainer._run

    @functools.wraps(run)
    def watched(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        task = trainer.state.fn.value
        with _added(lookout, "lightning", lambda: trainer.callbacks, task == "fit") as added:
            if added is None:
                return run(trainer, model, *args, **kwargs)
            lookout.announce([model], [], f"in Lightning's {task}")
            try:
                return run(trainer, model, *args, **kwargs)
            except BaseException as error:  # Lightning tells its callbacks only further out.
                added.on_exception(trainer, model, error)
                raise

    module.Trainer._run = watched


@contextlib.contextmanager
def _added(lookout: Lookout, home: str, callbacks: Callable[[], list[Any]], trains: bool) -> Iterator[Any]:
    """Yields the callback of that module, or None if none is added. `callbacks` gives the trainer's live list."""
    callback_class = importlib.import_module(f"tb_nanplugin.{home}").NanCallback
    if any(isinstance(other, callback_class) for other in callbacks()):
        lookout.make_way()
    # After the training, another attempt would only take the place of its verdict.
    if not lookout.is_free or (lookout.has_trained and not trains):
        yield None
        return
    lookout.stand_down()
    lookout.has_trained |= trains
    callbacks().insert(0, callback := callback_class(**lookout.options))
    try:
        with lookout.occupied():
            yield callback
    finally:
        callbacks()[:] = [other for other in callbacks() if other is not callback]
