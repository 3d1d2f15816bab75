"""A user's value on its way from the device to a measurement on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.screen.reduction import screen, screened_rms, stored_values, widen
from tb_nanplugin._adapters.tensorflow.summary import scattered
from tb_nanplugin._records.measure import as_numeric, measure
from tb_nanplugin._records.model import Counts, Measurement
from tb_nanplugin._watch.log import describe_error

_COMPOSITES = (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)


def as_tensor(data: Any, caller: str) -> Any:
    """`data` as a dense or composite tensor of numbers. Raises a TypeError that names `caller` if it is none."""
    wanted = "expected a tensor of numbers, or something that converts to one"
    tensor = data
    if not isinstance(data, (tf.Tensor, *_COMPOSITES)):
        is_plain = not any(tf.is_tensor(leaf) or hasattr(leaf, "__tf_tensor__") for leaf in tf.nest.flatten(data))
        if is_plain:  # TensorFlow would make Python's floats float32, and so turn 1e39 into an Inf.
            array, _ = as_numeric(data, caller)
            data = data if isinstance(data, np.ndarray) and data.dtype != array.dtype else array
        try:
            tensor = tf.convert_to_tensor(data)
        except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
            got = f"{type(data).__name__} that is no tensor ({describe_error(error)})"
            raise TypeError(f"{caller} got a {got}; {wanted}") from error
    dtype = tensor.dtype
    if not (dtype.is_floating or dtype.is_complex or dtype.is_integer or dtype.is_bool):
        raise TypeError(f"{caller} got a tensor of dtype {dtype.name}; {wanted}")
    return tensor


@dataclass(frozen=True)
class Screened:
    """A tensor after the device's share of the work."""

    screen: tf.Tensor
    parts: list[tf.Tensor]
    """The stored values, and what says where they lie."""
    measure_parts: Callable[..., Measurement]

    @classmethod
    def of(cls, tensor: Any) -> Screened:
        values = widen(stored_values(tensor))
        places, measure_parts = _places(tensor)
        return cls(screen(values), [values, *places], measure_parts)

    def measure_eagerly(self) -> Measurement:
        return _measure(float(self.screen), self.parts[0].shape, self.measure_parts, self.parts)

    def for_host(self) -> tuple[list[tf.Tensor], Callable[..., Measurement]]:
        """The inputs for a `numpy_function`, and what makes a measurement of them there.

        Each part goes as a stack of one if the screen tripped, and else as a stack of none, which keeps its shape
        and moves no data. Unlike a `cond`, that adds next to nothing to the time for tracing.
        """
        copies = tf.cast(~tf.math.is_finite(self.screen), tf.int32)
        measure_parts = self.measure_parts  # The host function outlives the graph, and must not hold on to it.

        def measure_stacks(screened: np.ndarray, *stacks: np.ndarray) -> Measurement:
            parts = [stack[0, ...] for stack in stacks if len(stack)]
            return _measure(float(screened), stacks[0].shape[1:], measure_parts, parts)

        return [self.screen, *(tf.expand_dims(part, 0)[:copies] for part in self.parts)], measure_stacks


def _measure(
    screened: float, shape: Sequence[int], measure_parts: Callable[..., Measurement], parts: Sequence[Any]
) -> Measurement:
    if math.isfinite(screened):
        return Measurement(Counts(), tuple(shape), magnitude=screened_rms(screened, math.prod(shape)))
    return measure_parts(*map(np.asarray, parts))


def _places(tensor: Any) -> tuple[list[tf.Tensor], Callable[..., Measurement]]:
    if isinstance(tensor, tf.SparseTensor):
        return [tensor.indices, tensor.dense_shape], scattered.measure_sparse
    if isinstance(tensor, tf.RaggedTensor):
        return list(tensor.nested_row_splits), scattered.measure_ragged
    if isinstance(tensor, tf.IndexedSlices):
        known = [part for part in (tensor.indices, tensor.dense_shape) if part is not None]
        return list(map(tf.convert_to_tensor, known)), scattered.measure_slices
    return [], measure
