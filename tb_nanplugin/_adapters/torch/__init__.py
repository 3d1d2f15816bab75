"""The PyTorch adapter: follows a loop that it does not control.

`tap` sees module calls and the code between them, `loop` works out where passes and steps begin and end, `updates`
stands around the optimizers, and `judge` hands each step to the session. A step's readings (`screen`, `ledger`) and
what is needed to run it again (`tape`, `replay`, `tracer`) are kept in a `Round`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tb_nanplugin._adapters.torch.adapter import TorchAdapter
from tb_nanplugin._watch.session import Session


def attach(session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> TorchAdapter:
    return TorchAdapter(session, models, optimizers)
