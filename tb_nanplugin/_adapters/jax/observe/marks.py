"""Marks that name a value in a jaxpr. They survive `grad`, `vmap` and `scan`, and compile to nothing."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tb_nanplugin._records.model import Phase, Role

LAYER_SCOPE = "tb_nanplugin.layer:"
"""Begins the `named_scope` around a Keras layer's call."""
RATE_SCOPE = "tb_nanplugin.learning_rate"
"""The `named_scope` around a Keras optimizer's schedule."""

_PREFIX = "tb_nanplugin:"


class Mark(NamedTuple):
    """What a marked value is called, and what it is to the training."""

    name: str
    role: Role = "output"
    expected: int = 0
    layer_type: str | None = None
    phase: Phase | None = None
    """Where it is not that of the role."""


def mark_probe(name: str, value: Any, expected: int) -> Any:
    return mark(value, Mark(name, expected=expected))


def mark(value: Any, label: Mark) -> Any:
    """`value`, with each of its traced floating-point leaves marked."""
    leaves, structure = jax.tree.flatten(value)
    if not any(map(_is_markable, leaves)):
        return value
    text = _PREFIX + json.dumps(label)
    return structure.unflatten([checkpoint_name(leaf, text) if _is_markable(leaf) else leaf for leaf in leaves])


def read_mark(eqn: Any) -> Mark | None:
    if eqn.primitive.name == "name" and str(text := eqn.params["name"]).startswith(_PREFIX):
        return Mark(*json.loads(text.removeprefix(_PREFIX)))
    return None


def is_inexact(value: Any) -> bool:
    """Whether an array or an abstract value can hold a NaN."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def _is_markable(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and is_inexact(leaf)
