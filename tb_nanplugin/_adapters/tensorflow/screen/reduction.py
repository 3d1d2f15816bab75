"""Screening on the device: one reduction that keeps a NaN or an Inf, and otherwise gives the magnitude."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_WIDE = (tf.float32, tf.float64, tf.complex64, tf.complex128)


def stored_values(value: Any) -> tf.Tensor:
    """The elements that a dense, sparse or ragged tensor, a variable or an `IndexedSlices` holds."""
    if isinstance(value, tf.RaggedTensor):
        return value.flat_values
    if isinstance(value, tf.SparseTensor | tf.IndexedSlices):
        value = value.values
    return tf.convert_to_tensor(value)


def widen(values: tf.Tensor) -> tf.Tensor:
    """`values` with at least float32's range, since a float16 sum of finite values overflows."""
    return values if values.dtype in _WIDE else tf.cast(values, tf.float32)


def screen(values: tf.Tensor) -> tf.Tensor:
    """Half the sum of squares: a float64 scalar for double precision, else float32. It compiles under XLA.

    A result that is not finite is only a suspicion, since squares overflow. Float32 and float64 cost no temporary.
    """
    values = widen(values)
    if values.dtype.is_complex:
        return tf.nn.l2_loss(tf.math.real(values)) + tf.nn.l2_loss(tf.math.imag(values))
    return tf.nn.l2_loss(values)


def is_suspicious(value: Any) -> bool:
    """Whether the screen of an eager tensor trips."""
    return not math.isfinite(screen(stored_values(value)))


def holds_nonfinite(tensors: Sequence[Any]) -> tf.Tensor:
    """Exact, and no dearer than the screen where the answer is no. The compiler shares that with the recording."""
    values = [stored_values(tensor) for tensor in tensors if tensor is not None]
    if not values:
        return tf.constant(False)
    total = tf.add_n([tf.cast(screen(tensor), tf.float32) for tensor in values])

    def look() -> tf.Tensor:
        # Less itself, every finite value is zero, and every other NaN.
        return tf.math.is_nan(tf.add_n([tf.cast(screen(tensor - tensor), tf.float32) for tensor in values]))

    return tf.cond(tf.math.is_finite(total), lambda: tf.constant(False), look)


def screened_rms(screened: float, size: int) -> float:
    """The magnitude of `size` elements whose `screen` is finite."""
    return math.sqrt(screened / size) * math.sqrt(2) if size else 0.0
