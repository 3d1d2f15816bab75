"""Structures of tensors as JSON. Reading one imports nothing, and runs no code of the classes that it names."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tb_nanplugin._watch.capsules.contents import Fields, Stored

MANIFEST_KEY = "manifest"


class StructureWriter:
    """The writer turns structures into JSON, whose tensors are keys that `store` gives out."""

    def __init__(self, store: Callable[[Any, str | None], str]) -> None:
        self.unsaved: list[str] = []
        """The classes of the objects that it has left out."""
        self._store = store

    def write(self, value: Any) -> Any:
        if isinstance(value, Stored):
            key = self._store(value.value, value.dtype)
            return {"tensor": key, "device": value.device, "requires_grad": value.requires_grad}
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.type.__module__ == "ml_dtypes":  # Only the framework is sure to have that package.
                return self.write(Stored(value))
            return {"array": self._store(value, None), "is_scalar": isinstance(value, np.generic)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [self.write(item) for item in value]
        if isinstance(value, tuple) and not hasattr(value, "_fields"):
            return {"tuple": self.write(list(value))}
        if isinstance(value, Mapping):
            return {"dict": [self.write([key, item]) for key, item in value.items()]}
        if (fields := _fields_of(value)) is None:
            self.unsaved.append(type(value).__name__)
            return None
        return {
            "class": [fields.cls.__module__, fields.cls.__qualname__],
            "is_tuple": issubclass(fields.cls, tuple),
            "fields": {name: self.write(item) for name, item in fields.values.items()},
        }


@dataclasses.dataclass(frozen=True)
class StructureReader:
    """The reader rebuilds what `StructureWriter` wrote. An object whose class is not imported becomes a dict."""

    arrays: Mapping[str, np.ndarray]
    dtypes: Mapping[str, str]
    tensor: Callable[[Stored], Any]
    may_build: Callable[[type], bool]

    def read(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.read(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            value, dtype = self.arrays[node["tensor"]].copy(), self.dtypes.get(node["tensor"])
            return self.tensor(Stored(value, node["device"], node["requires_grad"], dtype))
        if "array" in node:
            return self.arrays[node["array"]][()] if node["is_scalar"] else self.arrays[node["array"]].copy()
        if "tuple" in node:
            return tuple(self.read(node["tuple"]))
        if "dict" in node:
            return dict(self.read(node["dict"]))
        return self._object(node, {name: self.read(item) for name, item in node["fields"].items()})

    def _object(self, node: dict[str, Any], fields: dict[str, Any]) -> Any:
        cls: Any = _imported_class(*node["class"])
        if node["is_tuple"]:
            if not (cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(fields)):
                return collections.namedtuple(node["class"][1].rpartition(".")[2], fields)(**fields)
            return tuple.__new__(cls, fields.values())
        if not cls or hasattr(cls, "__del__") or not (dataclasses.is_dataclass(cls) or self.may_build(cls)):
            return fields
        instance: Any = object.__new__(cls)
        for name, item in fields.items():
            object.__setattr__(instance, name, item)
        return instance


def _fields_of(value: Any) -> Fields | None:
    if isinstance(value, Fields):
        return value
    if isinstance(value, tuple):
        return Fields(type(value), value._asdict())  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return Fields(type(value), {each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    return None


def _imported_class(module: str, name: str) -> type | None:
    """Through `vars`, since a lazy module imports what it is asked for."""
    found = functools.reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), name.split("."), sys.modules.get(module)
    )
    return found if isinstance(found, type) else None
