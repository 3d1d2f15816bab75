"""Lets one traced loop read any of a group's tensors a slab at a time, so that counting takes little memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.screen.reduction import stored_values

SLAB_ELEMENTS = 1 << 17

Stored = tuple[tuple[tf.DType, ...], list[tf.Tensor], tf.Tensor]
"""The first three fields of `Slabs`."""


def flatten(value: Any) -> tf.Tensor:
    """The elements as float32, each of the kind that it was."""
    values = tf.reshape(stored_values(value), [-1])
    if values.dtype.is_complex:
        real, imaginary = tf.math.real(values), tf.math.imag(values)
        decisive = tf.math.is_nan(imaginary) | (tf.math.is_inf(imaginary) & ~tf.math.is_nan(real) & ~(real == np.inf))
        values = tf.where(decisive, imaginary, real)
    if values.dtype == tf.float64:
        values = tf.where(tf.math.is_finite(values), tf.clip_by_value(values, tf.float32.min, tf.float32.max), values)
    return tf.cast(values, tf.float32)


@dataclass
class Slabs:
    """The slabs of some tensors, which `store` has made into a fixed number of arguments."""

    dtypes: Sequence[tf.DType]
    stores: Sequence[tf.Tensor]
    """One for each dtype."""
    places: tf.Tensor
    """For each tensor its store, and where it lies in that."""
    sizes: tf.Tensor

    def fold(self, index: tf.Tensor, size: tf.Tensor, add: Callable[..., Any], initial: Sequence[Any]) -> Any:
        """Calls `add(values, start, *so_far)` on the first `size` elements of a tensor. Zeros may pad a slab."""
        store, place = tf.unstack(tf.gather(self.places, index), 2)

        def next_slab(start: tf.Tensor, *so_far: tf.Tensor) -> list[tf.Tensor]:
            length = tf.minimum(size - start, SLAB_ELEMENTS)
            return [start + length, *add(*self._read(store, place, start, length), *so_far)]

        return tf.while_loop(lambda start, *_: start < size, next_slab, [0, *initial], parallel_iterations=1)[1:]

    def _read(self, store: tf.Tensor, place: tf.Tensor, start: tf.Tensor, length: tf.Tensor) -> tuple[Any, Any]:
        """A slab as float32, and the index in the tensor at which it starts."""
        raise NotImplementedError


class Listed(Slabs):
    """These tensors are in lists, which copy nothing."""

    SPEC = tf.TensorSpec([], tf.variant)

    @staticmethod
    def store(values: Sequence[tf.Tensor]) -> Stored:
        dtypes = tuple(sorted({tensor.dtype for tensor in values}, key=lambda dtype: dtype.name))
        stores = [
            tf.raw_ops.EmptyTensorList(element_shape=[-1], max_num_elements=-1, element_dtype=dtype) for dtype in dtypes
        ]
        places, lengths, flat = [], [0] * len(dtypes), tf.constant([-1])
        for tensor in values:
            store = dtypes.index(tensor.dtype)
            stores[store] = tf.raw_ops.TensorListPushBack(input_handle=stores[store], tensor=tf.reshape(tensor, flat))
            places.append((store, lengths[store]))
            lengths[store] += 1
        return dtypes, stores, tf.constant(places)

    def _read(self, store: tf.Tensor, place: tf.Tensor, start: tf.Tensor, length: tf.Tensor) -> tuple[Any, Any]:
        def read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
            whole = tf.raw_ops.TensorListGetItem(
                input_handle=handle, index=place, element_shape=[-1], element_dtype=dtype
            )
            return flatten(tf.slice(whole, [start], [length]))

        readers = [functools.partial(read, *each) for each in zip(self.stores, self.dtypes, strict=True)]
        return tf.switch_case(store, readers) if readers[1:] else readers[0](), start


class EndToEnd(Slabs):
    """These tensors are copied into one, since XLA has no list of tensors with different shapes."""

    SPEC = tf.TensorSpec([None], tf.float32)

    @staticmethod
    def store(values: Sequence[tf.Tensor]) -> Stored:
        starts = tf.cumsum([tf.size(tensor) for tensor in values], exclusive=True)
        return (tf.float32,), [tf.concat([*map(flatten, values)], 0)], tf.stack([0 * starts, starts], 1)

    def _read(self, store: tf.Tensor, place: tf.Tensor, start: tf.Tensor, length: tf.Tensor) -> tuple[Any, Any]:
        # XLA takes slices of one length only, so the last may begin early.
        elements, fixed = self.stores[0], tf.minimum(tf.reduce_max(self.sizes), SLAB_ELEMENTS)
        begin = tf.minimum(place + start, tf.size(elements) - fixed)
        offsets = tf.range(fixed) + (begin - place - start)
        is_own = (offsets >= 0) & (offsets < length)
        return tf.where(is_own, tf.slice(elements, [begin], [fixed]), 0.0), begin - place
