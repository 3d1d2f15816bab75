"""Names for the tensors that a step is given, and that it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._records.model import BatchPart


def bound_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def keras_arguments(data: Any) -> dict[str, Any]:
    if isinstance(data, tuple | list) and 1 <= len(data) <= 3:
        return dict(zip(("x", "y", "sample_weight"), data, strict=False))
    return {"x": data}


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The arrays and tensors in a nest, with paths such as `x/left`."""
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        parts = list((value if isinstance(value, Mapping) else value._asdict()).items())
    elif isinstance(value, list | tuple):
        parts = list(enumerate(value))
    else:
        if is_data(value):
            yield name, value
        return
    for key, part in parts:
        yield from named_leaves(f"{name}/{key}" if name else str(key), part)


def is_data(value: Any) -> bool:
    if isinstance(value, tf.distribute.DistributedValues | tf.Variable):
        return False
    return isinstance(value, np.ndarray | tf.Tensor | tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices)


def is_float_data(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fc"
    return is_data(value) and (value.dtype.is_floating or value.dtype.is_complex)


def is_shared_out(nest: Any) -> bool:
    """Whether any of it is a value of which each replica has its own."""
    leaves = tf.nest.flatten(nest)
    return any(isinstance(leaf, tf.distribute.DistributedValues) and not hasattr(leaf, "assign") for leaf in leaves)


def rows_of(arguments: Mapping[str, Any]) -> Any:
    """The length of the batch, or 0."""
    for _, value in named_leaves("", arguments):
        if not isinstance(value, tf.IndexedSlices) and tf.TensorShape(value.shape).rank:
            if value.shape[0] is not None:
                return value.shape[0]
            return value.nrows() if isinstance(value, tf.RaggedTensor) else tf.shape(value)[0]
    return 0


def positions_of(arguments: Mapping[str, Any]) -> int | None:
    """The length of the batch's sequences, if its first array is of token ids or has a sequence of features."""
    first = next((value for _, value in named_leaves("", arguments) if len(value.shape)), None)
    if not isinstance(first, np.ndarray | tf.Tensor):
        return None
    return first.shape[1] if len(first.shape) == (3 if is_float_data(first) else 2) else None


def batch_part(arguments: Mapping[str, Any]) -> BatchPart:
    """For a call that is given all of its batch."""
    rows = int(rows_of(arguments))
    return BatchPart(rows, 0, rows, positions=positions_of(arguments)) if rows else BatchPart()
