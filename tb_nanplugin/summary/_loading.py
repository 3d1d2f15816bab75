"""Puts off importing a framework until it is needed."""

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
            "tb_nanplugin.summary needs TensorFlow, which is not installed. Install it. In PyTorch use "
            "summary.SummaryWriter, and log arrays of any other framework with "
            "tb_nanplugin.watch(logdir).record(name, array)",
            name=error.name,
        ) from error


def load_torch_writer() -> type:
    try:
        return importlib.import_module("tb_nanplugin._adapters.torch.summary.writer").SummaryWriter
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            "summary.SummaryWriter needs PyTorch, which is not installed. Install it. In TensorFlow use "
            "summary.histogram",
            name=error.name,
        ) from error


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph out, with the private mark of `do_not_convert`, which cannot be had without TensorFlow."""
    vars(function)["autograph_info__"] = None
    return function
