"""Keeps a harmful step's update out, on the device and on all replicas alike."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.hooks import OptimizerCall
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.replay.snapshots import when
from tb_nanplugin._adapters.tensorflow.screen.reduction import screen, stored_values


def scales_loss(optimizer: Any) -> bool:
    """Whether it skips steps with bad gradients by itself."""
    return hasattr(optimizer, "inner_optimizer") and getattr(optimizer, "dynamic", True)


def holds_nonfinite(tensors: Sequence[Any], nan_only: bool = False) -> tf.Tensor:
    """Exact, and no dearer than the screen where the answer is no. The compiler shares that with the recording."""
    values = [stored_values(tensor) for tensor in tensors if tensor is not None]
    if not values:
        return tf.constant(False)
    total = tf.add_n([tf.cast(screen(tensor), tf.float32) for tensor in values])
    if nan_only:
        return tf.math.is_nan(total)

    def look() -> tf.Tensor:
        # Less itself, every finite value is zero, and every other NaN.
        return tf.math.is_nan(tf.add_n([tf.cast(screen(tensor - tensor), tf.float32) for tensor in values]))

    return tf.cond(tf.math.is_finite(total), lambda: tf.constant(False), look)


def apply_unless_harmful(update: OptimizerCall, optimizer: Any, replica: Replica) -> tf.Tensor:
    """Returns whether the update was dropped."""
    _build(optimizer, update.variables)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    bad = holds_nonfinite(
        update.gradients, nan_only=getattr(inner, "clipvalue", None) is not None and inner is optimizer
    )
    harmful = replica.harmed.is_set() if scales_loss(optimizer) else replica.harmed.is_set() | bad
    context, gradients = tf.distribute.get_replica_context(), update.gradients
    if context.num_replicas_in_sync > 1:
        harmful, bad = tf.unstack(_on_any_replica(context, tf.stack([harmful, bad])), 2)
        if scales_loss(optimizer):
            gradients = _spoiled_if(bad, gradients)
    replica.harmed.set_if(harmful)
    replica.dropped.set_if(harmful)
    if not internals.needs_merge_call():
        when(~harmful, lambda: update.apply(gradients))
        return harmful

    def merge(strategy: tf.distribute.Strategy, harmful: Any, gradients: Any) -> None:
        go_on = ~strategy.experimental_local_results(harmful)[0]
        apply = internals.unconverted(lambda gradients: update.apply(gradients))
        when(go_on, lambda: strategy.extended.call_for_each_replica(apply, args=(gradients,)))

    context.merge_call(internals.unconverted(merge), args=(harmful, gradients))
    return harmful


def _on_any_replica(context: tf.distribute.ReplicaContext, flags: tf.Tensor) -> tf.Tensor:
    counts = tf.cast(flags, tf.float32)
    if internals.tracing_for_xla() or context.num_replicas_in_sync > len(context.strategy.extended.worker_devices):
        return context.all_reduce("SUM", counts) > 0

    # Each new strategy numbers its collectives from the same start, and TensorFlow holds a number to its first shape.
    # One more of ours would therefore break a later strategy in the process, as in a notebook.
    def merge(strategy: tf.distribute.Strategy, counts: Any) -> tf.Tensor:
        return tf.add_n(list(strategy.experimental_local_results(counts))) > 0

    return context.merge_call(internals.unconverted(merge), args=(counts,))


def _spoiled_if(condition: tf.Tensor, gradients: list[Any]) -> list[Any]:
    """Keras's loss scaler goes by the first replica alone, and would apply an overflow on another."""
    index = next(index for index, gradient in enumerate(gradients) if gradient is not None)
    gradient = gradients[index]
    values = stored_values(gradient)
    spoiled = tf.where(condition, tf.constant(float("nan"), values.dtype), values)
    if isinstance(gradient, tf.IndexedSlices):
        spoiled = tf.IndexedSlices(spoiled, gradient.indices, gradient.dense_shape)
    return [*gradients[:index], spoiled, *gradients[index + 1 :]]


def _build(optimizer: Any, variables: Sequence[Any]) -> None:
    """As `apply` would: its slots cannot be made inside a branch."""
    if not getattr(optimizer, "built", True):
        with sys.modules["keras"].name_scope(optimizer.name, caller=optimizer):
            optimizer.build(list(variables))
        optimizer.built = True
