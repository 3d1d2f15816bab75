"""The PyTorch adapter follows a loop that it does not control.

In `observe`, the `hooks` see module calls and the ops between them, and `updates` stands around the optimizers. From
what they see, `loop` cuts the training into rounds, each of which leads to one update, and `cadence` says which rounds
make a step. `screen` reads the tensors, `guard` withholds or undoes a round's update, `steps` hands each step to the
core, and `replay` runs one again. A healthy step that is like the last goes by `routine`, and spares most of this.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tb_nanplugin._adapters.torch.adapter import TorchAdapter
from tb_nanplugin._watch.protocol import Core


def attach(core: Core, models: Sequence[Any], optimizers: Sequence[Any]) -> TorchAdapter:
    return TorchAdapter(core, models, optimizers)
