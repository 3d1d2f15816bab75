"""Inert stand-ins for the NumPy objects in a pickle, which `weights_only` refuses.

They are in many checkpoints: a metric's value, the state of a random generator. Allowing NumPy's own constructors would
let a file build arrays of raw object pointers; these only ever read bytes as numbers.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np


class PickledDtype:
    """This stands in for a pickled `numpy.dtype`."""

    def __init__(self, code: str, *_: object) -> None:
        self._code, self._byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._byte_order = state[1]

    def decode(self, data: Any) -> np.ndarray | None:
        """None for anything but numbers."""
        is_numeric = re.fullmatch(r"[<>=|][biufc]\d+", code := f"{self._byte_order}{self._code}")
        return np.frombuffer(data, code) if is_numeric else None


class PickledArray:
    """This stands in for a pickled `numpy.ndarray`."""

    def __init__(self, *_: object) -> None:
        self.array = np.empty(0, bool)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        if (flat := dtype.decode(data)) is not None:
            self.array = flat.reshape(shape, order="F" if is_fortran else "C")


def _reconstruct(*_: object) -> PickledArray:
    return PickledArray()


def _scalar(dtype: PickledDtype, data: bytes) -> PickledArray:
    scalar = PickledArray()
    scalar.__setstate__((1, (), dtype, False, data))
    return scalar


STAND_INS = [
    (PickledDtype, "numpy.dtype"),
    (PickledArray, "numpy.ndarray"),
    *((_reconstruct, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
"""For `torch.serialization.safe_globals`."""
