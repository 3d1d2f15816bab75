"""Shows where the first harmful NaN or Inf of a training run came from. Importing it imports no framework."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tb_nanplugin import summary
    from tb_nanplugin._capture.keras_callback import NanCallback
    from tb_nanplugin._capture.probes import probe
    from tb_nanplugin._capture.watcher import watch
    from tb_nanplugin._diagnosis.error import NonFiniteError
    from tb_nanplugin._surfaces.report import report

__all__ = ["NanCallback", "NonFiniteError", "probe", "report", "summary", "watch"]

_HOMES = {
    "NanCallback": "_capture.keras_callback",
    "NonFiniteError": "_diagnosis.error",
    "probe": "_capture.probes",
    "report": "_surfaces.report",
    "watch": "_capture.watcher",
}


def __getattr__(name: str) -> Any:
    if name == "summary":
        return importlib.import_module(f"{__name__}.summary")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
