"""Watches JAX step functions.

A step is traced once (`graph`), its values are given names and roles (`ports`, `derivatives`, `plan`), and it is
compiled again with a screen on each (`program`). `pipeline` reads the screens a few steps late, and `tape` keeps what
it takes to run a step again for `replay`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tb_nanplugin._watch.protocol import Adapter
from tb_nanplugin._watch.session import Session


def attach(session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> Adapter:
    # Late, since `probe` imports this package wherever JAX is loaded, and needs only `marks`.
    from tb_nanplugin._adapters.jax.adapter import JaxAdapter

    return JaxAdapter(session)
