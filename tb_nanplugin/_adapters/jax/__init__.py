"""Watches JAX step functions.

A step is traced once (`observe/graph`), its values get names and roles (`names`, `observe/plan`), and it is compiled
again with a screen on each and, where `on_nan` asks for one, a `guard` (`observe/program`). `steps` hands the readings
to the core a few steps late, and `replay/tape` keeps what it takes to run a step again.
"""

from __future__ import annotations

from collections.abc import Sequence

from tb_nanplugin._watch.protocol import Adapter, Core


def attach(core: Core, models: Sequence[object], optimizers: Sequence[object]) -> Adapter:
    # Late, since `probe` imports this package wherever JAX is loaded, and needs only `marks`.
    from tb_nanplugin._adapters.jax.adapter import JaxAdapter

    return JaxAdapter(core)
