"""Shows where the first harmful NaN or Inf of a training run came from. Importing it imports no framework."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tb_nanplugin._adapters.keras import nodes as _nodes

if TYPE_CHECKING:
    from tb_nanplugin import summary
    from tb_nanplugin._adapters.keras.callback import NanCallback
    from tb_nanplugin._diagnosis.error import NonFiniteError
    from tb_nanplugin._surfaces.report import report
    from tb_nanplugin._watch.capsules.loading import load_capsule
    from tb_nanplugin._watch.explain.call import explain
    from tb_nanplugin._watch.probes import probe
    from tb_nanplugin._watch.watcher import watch

__all__ = ["NanCallback", "NonFiniteError", "explain", "load_capsule", "probe", "report", "summary", "watch"]

_HOMES = {
    "NanCallback": "_adapters.keras.callback",
    "NonFiniteError": "_diagnosis.error",
    "explain": "_watch.explain.call",
    "load_capsule": "_watch.capsules.loading",
    "probe": "_watch.probes",
    "report": "_surfaces.report",
    "watch": "_watch.watcher",
}

_nodes.note_builders()  # A model is built before anything here is called.


def __getattr__(name: str) -> Any:
    if name == "summary":
        return importlib.import_module(f"{__name__}.summary")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
