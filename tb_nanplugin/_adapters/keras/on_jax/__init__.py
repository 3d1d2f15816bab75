"""Watches Keras on the JAX backend: its stateless steps go through the JAX adapter, under Keras's own names."""

from __future__ import annotations

from collections.abc import Sequence

from tb_nanplugin._adapters.keras.internals import Model, Optimizer
from tb_nanplugin._adapters.keras.on_jax.adapter import KerasJaxAdapter
from tb_nanplugin._watch.protocol import Adapter, Core


def attach(core: Core, models: Sequence[Model], optimizers: Sequence[Optimizer]) -> Adapter:
    return KerasJaxAdapter(core, models, optimizers)
