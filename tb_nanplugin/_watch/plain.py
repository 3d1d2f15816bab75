"""A user's values as plain data for a record: hparams, notes and settings. No value can make these raise."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tb_nanplugin._records.model import Scalar
from tb_nanplugin._records.settings import without_secrets

_MAX_TEXT = 500
_MAX_ITEMS = 4096


def plain_scalar(value: Any) -> Scalar:
    try:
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
    except Exception:  # A tensor with no data, or a `__str__` of the user's.
        return _placeholder(value)


def plain_note(value: Any) -> Scalar | tuple[Scalar, ...]:
    """Keeps a sequence item by item, so that the rows at fault can be looked up in it."""
    try:
        if len(getattr(value, "shape", ())):
            value = _to_list(value[:_MAX_ITEMS])
    except Exception:
        return _placeholder(value)
    if isinstance(value, list | tuple | range):
        return tuple(plain_scalar(item) for item in value[:_MAX_ITEMS])
    return plain_scalar(value)


def plain_hparams(hparams: Any) -> dict[str, Scalar]:
    """Flattened to dotted keys, with the values of credentials hidden."""
    return without_secrets(dict(_flatten(hparams, "", ()))) if hparams is not None else {}


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Of a mapping, a dataclass or an `argparse.Namespace`. None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        declared = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return declared if isinstance(value, type) else declared | getattr(value, "__dict__", {})
    return None


def _flatten(value: Any, name: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Scalar]]:
    if id(value) in parents:
        yield name, _placeholder(value)
        return
    try:
        fields = fields_of(value)
        if isinstance(value, list | tuple) and any(fields_of(item) is not None for item in value):
            fields = dict(enumerate(value))  # As text, it would show the secrets inside.
        # A key may be an `HParam` of TensorBoard's.
        items = None if fields is None else [(str(getattr(key, "name", key)), fields[key]) for key in fields]
    except Exception:  # A configuration that resolves its values lazily.
        yield name or "hparams", _placeholder(value)
        return
    if items is None:
        yield name, plain_scalar(value)
    for key, item in items or ():
        yield from _flatten(item, f"{name}.{key}" if name else key, (*parents, id(value)))


def _placeholder(value: Any) -> str:
    return f"<{type(value).__name__}>"


def _to_list(array: Any) -> Any:
    return (array if hasattr(array, "tolist") else np.asarray(array)).tolist()
