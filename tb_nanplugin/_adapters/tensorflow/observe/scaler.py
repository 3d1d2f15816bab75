"""Keras's loss scaler, which skips a step with bad gradients by itself."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Optimizer
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.screen.reduction import holds_nonfinite, stored_values


def scales_loss(optimizer: Optimizer) -> bool:
    """Another wrapper, such as Lookahead, may have an `inner_optimizer` too."""
    is_scaler = any("LossScaleOptimizer" in cls.__name__ for cls in type(optimizer).__mro__)
    return is_scaler and getattr(optimizer, "dynamic", True)


def with_shared_overflow(gradients: list[Any]) -> list[Any]:
    """Bad on every replica if they are on any. The scaler goes by the first alone, and would apply another's."""
    context = tf.distribute.get_replica_context()
    index = next((index for index, gradient in enumerate(gradients) if gradient is not None), None)
    if context.num_replicas_in_sync == 1 or index is None:
        return gradients
    gradient, values = gradients[index], stored_values(gradients[index])
    overflows = _on_any_replica(context, holds_nonfinite(gradients))
    spoiled = tf.where(overflows, tf.constant(float("nan"), values.dtype), values)
    if isinstance(gradient, tf.IndexedSlices):
        spoiled = tf.IndexedSlices(spoiled, gradient.indices, gradient.dense_shape)
    return [*gradients[:index], spoiled, *gradients[index + 1 :]]


def _on_any_replica(context: tf.distribute.ReplicaContext, flag: tf.Tensor) -> tf.Tensor:
    count = tf.cast(flag, tf.float32)
    if internals.tracing_for_xla() or context.num_replicas_in_sync > len(context.strategy.extended.worker_devices):
        return context.all_reduce("SUM", count) > 0

    # Each new strategy numbers its collectives from the same start, and TensorFlow holds a number to its first shape.
    # One more of ours would therefore break a later strategy in the process, as in a notebook.
    def merge(strategy: tf.distribute.Strategy, count: Any) -> tf.Tensor:
        return tf.add_n(list(strategy.experimental_local_results(count))) > 0

    return context.merge_call(internals.unconverted(merge), args=(count,))
