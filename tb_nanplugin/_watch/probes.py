"""`probe`: hands a tensor to whichever watched step is running."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tb_nanplugin._records.kinds import parse_expected

T = TypeVar("T")

Receiver = Callable[[str, Any, int], Any]
"""Takes a name, a value and the expected kinds. Returns the value to go on with, or None if it is not its to take."""

receivers: list[Receiver] = []
"""An adapter is listed here while a watched step of its may be running or being traced."""


def probe(name: str, value: T, *, expected: str | Iterable[str] = ()) -> T:
    """Watches one more tensor inside a watched step, and returns it unchanged. Outside one it does nothing.

    Args:
        name: what the verdict and the dashboard call it.
        value: a tensor. In JAX, go on with the returned one, or the probe is optimised away.
        expected: kinds that are harmless here, of "nan", "+inf" and "-inf".
    """
    check_name(name, "probe")
    kinds = parse_expected(expected)
    for receiver in reversed(receivers):
        if (result := receiver(name, value, kinds)) is not None:
            return result
    if "jax" in sys.modules:  # A trace is cached, so the mark must be in it before anyone watches.
        return importlib.import_module("tb_nanplugin._adapters.jax.observe.marks").mark_probe(name, value, kinds)
    return value


# Tells TensorFlow's AutoGraph that there is nothing to convert.
probe.autograph_info__ = None  # type: ignore[attr-defined]


def check_name(name: object, caller: str) -> None:
    if not isinstance(name, str) or not name:
        got = "an empty name" if isinstance(name, str) else f"a {type(name).__name__} as its name"
        raise TypeError(f'{caller} got {got}; the first argument is a name, as in {caller}("scores", scores)')
