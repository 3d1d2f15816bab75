"""Names the layer that an op runs in, for the tracer."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from tb_nanplugin._adapters.keras import internals
from tb_nanplugin._adapters.keras.names import Inventory
from tb_nanplugin._adapters.torch.replay import tracer
from tb_nanplugin._records.model import Phase

PLUMBING = (
    *tracer.PLUMBING,
    "keras/src/backend/torch/layer.py",
    "keras/src/backend/torch/ops/",
    *(f"keras/src/backend/torch/{name}.py" for name in ("core", "linalg", "math", "nn", "numpy", "random", "rnn")),
    "keras/src/backend/common/",
    "keras/src/ops/",
    "keras/src/utils/traceback_utils.py",
)


def owner_of(inventory: Inventory, modules: Sequence[nn.Module], op: str) -> tuple[str, Phase] | None:
    """An `Owner`. It goes by the stack: a layer casts its input before it runs as a module, and a bare op is none."""
    running = list(internals.layers_being_called() if op else reversed(modules))
    name = next(filter(None, map(inventory.name_of, running)), None)
    if name is None and op:  # A model that is not watched, such as a teacher.
        name = "/".join(layer.name for layer in reversed(running) if isinstance(layer, nn.Module))
    return (name, "forward") if name else None
