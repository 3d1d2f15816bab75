"""Calls a function when the program has imported a module, without importing it any earlier."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class _Finder:
    """The finder lets the others find a module, and puts an action behind its loader."""

    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._actions = actions
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._finding or name in sys.modules:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._actions[name])  # type: ignore[assignment]
        return spec


class _Loader:
    """This loader stands in for the real one until the module runs."""

    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)


def after_import(actions: Mapping[str, Action]) -> None:
    """For each module's name, what to do with it. That is done at once for one that is already there."""
    sys.meta_path.insert(0, _Finder(actions))
    for name, action in actions.items():
        if name in sys.modules:
            action(sys.modules[name])
