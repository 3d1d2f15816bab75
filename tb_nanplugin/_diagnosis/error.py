"""The exception of `on_nan="raise"`."""

from __future__ import annotations

from typing import Any

from tb_nanplugin._diagnosis.results import Origin


class NonFiniteError(ArithmeticError):
    """A harmful NaN or Inf ended the training. Its record is already on disk.

    Attributes:
        origin: where it was born, with the fields of the report's `origin`. None on a worker that only heard of it.
        state: in JAX, the last finite state; otherwise None.
    """

    __module__ = "tb_nanplugin"

    def __init__(self, message: str, origin: Origin | None = None, state: Any = None) -> None:
        super().__init__(message)
        self.origin = origin
        self.state = state
