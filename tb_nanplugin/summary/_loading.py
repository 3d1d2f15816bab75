"""Puts off importing TensorFlow until an op is called."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def load(module: str) -> Any:
    try:
        return importlib.import_module(f"tb_nanplugin._adapters.tensorflow.summary.{module}")
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        raise ModuleNotFoundError(
            "tb_nanplugin.summary needs TensorFlow, which is not installed. Install it, or log arrays of any other "
            "framework with tb_nanplugin.watch(logdir).record(name, array)",
            name=error.name,
        ) from error


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph out, with the private mark of `do_not_convert`, which cannot be had without TensorFlow."""
    vars(function)["autograph_info__"] = None
    return function
