"""Names the layer that an op runs in, also in a model that was not given to `watch`, such as a teacher."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch import nn

from tb_nanplugin._adapters.torch.names import Inventory, paths_in, unwrap
from tb_nanplugin._adapters.torch.replay.tape import in_torch
from tb_nanplugin._records.model import Phase
from tb_nanplugin._watch.replay.source import is_ours

_LOSS_OPS = ("loss", "cross_entropy")


class Owners:
    """This is the tracer's `Owner`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._paths: dict[nn.Module, dict[nn.Module, str]] = {}

    def __call__(self, running: Sequence[nn.Module], op: str) -> tuple[str, Phase | None] | None:
        outputs = self._inventory.outputs
        module = next((module for module in reversed(running) if module in outputs), None)
        is_loss = any(word in op for word in _LOSS_OPS)  # Some models compute their own.
        if module is None:
            path = None if is_loss else self._unlisted(running)
            return (path, "forward") if path else None
        if is_loss:
            return "loss" if module in map(unwrap, self._inventory.models) else outputs[module].name, "loss"
        return outputs[module].name, outputs[module].phase

    def _unlisted(self, running: Sequence[nn.Module]) -> str | None:
        """None if they hold no weights, and are only a part of the loop's arithmetic."""
        if not running:
            return None
        if (model := running[0]) not in self._paths:
            has_weights = next(model.parameters(), None) is not None
            self._paths[model] = paths_in(model, _label(model)) if has_weights else {}
        return next(filter(None, map(self._paths[model].get, reversed(running))), None)


def _label(model: nn.Module) -> str:
    """The user's variable for it, since a reference model has the class of the trained one."""
    names = (name for name, value in _variables(sys._getframe()) if _is_same(value, model) and name != "self")
    return next(names, type(model).__name__)


def _is_same(value: Any, model: nn.Module) -> bool:
    return issubclass(type(value), nn.Module) and unwrap(value) is model


def _variables(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    while frame is not None:
        if not (is_ours(frame.f_code.co_filename) or in_torch(frame.f_code)):
            own = frame.f_locals
            yield from [*own.items(), *getattr(own.get("self"), "__dict__", {}).items(), *frame.f_globals.items()]
        frame = frame.f_back
