"""Which adapter's package serves a model, a tensor or a function. Nothing here imports a framework."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

_PACKAGES = {
    "tensorflow": "tensorflow",
    "tf_keras": "tensorflow",
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "flax": "jax",
    "equinox": "jax",
}
_ADAPTERS = {"tensorflow", "torch", "jax", "keras.on_jax", "keras.on_torch"}
_DEPTH = 4


def adapter_module(package: str, name: str) -> ModuleType:
    if package not in _ADAPTERS:
        raise ValueError(f"there is no adapter for {package!r}; upgrade tb_nanplugin")
    return importlib.import_module(f"tb_nanplugin._adapters.{package}.{name}")


def package_of(thing: Any) -> str | None:
    """For a framework's own object, module or function."""
    if isinstance(thing, ModuleType):
        modules = [thing.__name__]
    elif inspect.isroutine(thing):
        modules = [getattr(thing, "__module__", None) or "", type(thing).__module__]
    else:
        modules = [cls.__module__ for cls in type(thing).__mro__]
    roots = [module.partition(".")[0] for module in modules]
    if "keras" in roots:
        backend = sys.modules["keras"].backend.backend()
        return "tensorflow" if backend == "tensorflow" else f"keras.on_{backend}"
    return next((_PACKAGES[root] for root in roots if root in _PACKAGES), None)


def package_for(*things: Any) -> str | None:
    """Of the first of a framework's objects that these are, hold or name. Else of the only one that is imported."""
    found = list(dict.fromkeys(filter(None, map(package_of, nearest_first(things)))))
    if not found:
        imported = [package for package in ("tensorflow", "torch", "jax") if package in sys.modules]
        return imported[0] if len(imported) == 1 else None
    # Keras's layers have names and variables that its backend's adapter does not know.
    return next((package for package in found if package == f"keras.on_{found[0]}"), found[0])


def nearest_first(things: tuple[Any, ...]) -> Iterator[Any]:
    """These, and what they hold or name, as far as the first of a framework's own objects."""
    level = list(things)
    for _ in range(_DEPTH):
        yield from level
        level = [inner for thing in level for inner in _held_by(thing)]


def _held_by(thing: Any) -> list[Any]:
    if package_of(thing):  # A compiled function is the framework's, and its code the user's.
        return [own["__wrapped__"]] if "__wrapped__" in (own := getattr(thing, "__dict__", {})) else []
    if isinstance(thing, Mapping | list | tuple):
        return list(thing.values() if isinstance(thing, Mapping) else thing)[:64]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if inspect.ismethod(thing):
        return [thing.__self__, thing.__func__]
    if inspect.isfunction(thing):
        named = inspect.getclosurevars(thing)
        return [*named.nonlocals.values(), *named.globals.values()]
    return [] if isinstance(thing, ModuleType | type) else list(getattr(thing, "__dict__", {}).values())[:64]
