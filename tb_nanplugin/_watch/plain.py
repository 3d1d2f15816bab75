"""A user's values as plain data for a record: hparams, notes and settings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tb_nanplugin._records.model import Scalar

_MAX_TEXT = 500
_MAX_ITEMS = 4096


def plain_scalar(value: Any) -> Scalar:
    if getattr(value, "shape", None) == ():
        value = _to_list(value)
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return str(value)[:_MAX_TEXT]


def plain_note(value: Any) -> Scalar | tuple[Scalar, ...]:
    """Keeps a sequence item by item, so that the rows at fault can be looked up in it."""
    if len(getattr(value, "shape", ())):
        value = _to_list(value[:_MAX_ITEMS])
    if isinstance(value, list | tuple | range):
        return tuple(plain_scalar(item) for item in value[:_MAX_ITEMS])
    return plain_scalar(value)


def plain_mapping(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Scalar]:
    """Flattens nested mappings to dotted keys. A key may be an `HParam` of TensorBoard's."""
    flat: dict[str, Scalar] = {}
    for key, value in values.items():
        name = f"{prefix}{getattr(key, 'name', key)}"
        flat |= plain_mapping(value, f"{name}.") if isinstance(value, Mapping) else {name: plain_scalar(value)}
    return flat


def _to_list(array: Any) -> Any:
    return (array if hasattr(array, "tolist") else np.asarray(array)).tolist()
