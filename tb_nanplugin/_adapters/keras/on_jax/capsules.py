"""Implements `Restorer` for Keras on JAX."""

from __future__ import annotations

from tb_nanplugin._adapters.jax.capsules import may_build, tensor
from tb_nanplugin._adapters.keras.capsules import restore_variables as restore

__all__ = ["may_build", "restore", "tensor"]
