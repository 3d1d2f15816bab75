"""Branches that are seldom taken. Tracing them for each replica would take longer than tracing the step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals


def seldom(condition: tf.Tensor, action: Callable[..., tf.Tensor], *args: Any, otherwise: Any) -> tf.Tensor:
    """`action(*args)` if `condition` holds. `otherwise` are zeros like its result.

    It must reach all tensors and variables through `args`. It is then traced once for all arguments of that form, and
    made ready to run only when it is first needed.
    """
    leaves = tf.nest.flatten(args)
    is_distributed = any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in leaves)
    if is_distributed or tf.executing_eagerly() or internals.tracing_for_xla():
        return tf.cond(condition, lambda: action(*args), lambda: tf.constant(otherwise))
    # A trace takes a variable only once, however often it is given.
    firsts: dict[int, int] = {}
    aliases = [firsts.setdefault(id(v), at) if isinstance(v, tf.Variable) else None for at, v in enumerate(leaves)]
    traces = _traces_of(action, *aliases, *((leaf.dtype, str(leaf.shape)) for leaf in leaves))
    if not traces:
        with tf.init_scope(), tf.device(None):
            traces += _trace(action, tf.nest.map_structure(_spec_of, args))
    given = [
        leaf if aliases[at] is None else leaf.handle for at, leaf in enumerate(leaves) if aliases[at] in (None, at)
    ]
    return internals.cond_of_traces(condition, traces[0], traces[1], given)


@functools.lru_cache(maxsize=64)
def _traces_of(*form: object) -> list[Any]:
    """The caller fills it, since a key must not keep a variable alive."""
    return []


def _spec_of(leaf: Any) -> Any:
    return leaf if isinstance(leaf, tf.Variable) else tf.TensorSpec(leaf.shape, leaf.dtype)


def _trace(action: Callable[..., tf.Tensor], specs: Any) -> list[Any]:
    def traced(function: Callable[..., tf.Tensor], **options: Any) -> Any:
        return tf.function(function, autograph=False, **options).get_concrete_function(*specs)

    inner = traced(action, experimental_attributes=internals.NOT_INLINED)
    shape, dtype = inner.outputs[0].shape, inner.outputs[0].dtype
    return [traced(lambda *args: inner(*args)), traced(lambda *args: tf.zeros(shape, dtype))]
