"""Histograms of a tensor's finite values, in the two formats that the stock dashboards read."""

from __future__ import annotations

import operator
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.screen.reduction import screen, stored_values

_DEFAULT_BUCKETS = 30
_LARGEST = 1e300
"""Beyond this TensorBoard's own arithmetic on the edges overflows, and blanks the chart as an Inf does."""


def as_bucket_count(buckets: Any, caller: str) -> Any:
    """As for the stock op, a negative count means none."""
    if buckets is None:
        return _DEFAULT_BUCKETS
    if tf.is_tensor(buckets) and buckets.dtype.is_integer and buckets.shape.is_compatible_with([]):
        return tf.maximum(tf.cast(buckets, tf.int32), 0)
    try:
        return max(operator.index(buckets), 0)
    except TypeError:
        raise TypeError(f"{caller}: buckets= got {buckets!r}; give a whole number") from None


def finite_values(tensor: Any) -> tf.Tensor:
    """A float64 vector. Of complex numbers it holds the real parts, as the stock histogram does."""
    values = tf.reshape(tf.stop_gradient(stored_values(tensor)), [-1])

    def whole() -> tf.Tensor:
        return tf.cast(tf.math.real(values) if values.dtype.is_complex else values, tf.float64)

    def sifted() -> tf.Tensor:
        reals = whole()
        finite = tf.math.is_finite(reals)
        if values.dtype.is_complex:
            finite &= tf.math.is_finite(tf.math.imag(values))
        return tf.clip_by_value(tf.boolean_mask(reals, finite), -_LARGEST, _LARGEST)

    return tf.cond(tf.math.is_finite(screen(values)), whole, sifted)


def bucket_rows(values: tf.Tensor, count: Any) -> tf.Tensor:
    """The stock op's rows of (left edge, right edge, count), without its temporary of `count` times the data."""
    size = tf.size(values, tf.int64)
    zero = tf.zeros([], tf.float64)
    low, high = (tf.where(size > 0, extreme(values), zero) for extreme in (tf.reduce_min, tf.reduce_max))
    width = tf.math.divide_no_nan(high - low, tf.cast(count, tf.float64))
    counts = tf.cond(
        width > 0,
        lambda: tf.histogram_fixed_width(values, tf.stack([low, high]), tf.maximum(count, 1), tf.int64),
        lambda: tf.one_hot(count - 1, count, dtype=tf.int64) * size,
    )
    edges = tf.concat([low + width * tf.cast(tf.range(count), tf.float64), [high]], 0)
    return tf.stack([edges[:-1], edges[1:], tf.cast(counts, tf.float64)], axis=1)
