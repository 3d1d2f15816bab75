"""Gets a summary into a TF2 writer: eagerly, from a `tf.function`, or from a session."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.histogram.metadata import create_summary_metadata

from tb_nanplugin._adapters.tensorflow.summary import internals
from tb_nanplugin._adapters.tensorflow.summary.histogram import bucket_rows, finite_values
from tb_nanplugin._adapters.tensorflow.summary.values import Screened
from tb_nanplugin._records.model import Measurement
from tb_nanplugin._watch.summaries.place import LoggedPlace
from tb_nanplugin._watch.summaries.streams import LoggedStream, report_fault, stream_of

_built = itertools.count()


def log_tensor(writer: Any, subject: LoggedPlace, screened: Screened, step: Any) -> tf.Operation | None:
    """Records one tensor. In a graph, returns the op that does it."""
    resource = internals.writer_resource(writer)
    if tf.executing_eagerly():
        _log_eagerly(resource, stream_of(writer), subject, screened, step)
        return None
    log = _log_in_session if tf.is_symbolic_tensor(resource) else _log_in_function
    return log(resource, stream_of(writer), subject, screened, step)


def _log_eagerly(
    resource: tf.Tensor, stream: LoggedStream, subject: LoggedPlace, screened: Screened, step: Any
) -> None:
    try:
        write_durably = functools.partial(_write_durably, resource)
        summary, event_step = stream.add(subject, int(step), screened.measure_eagerly(), write_durably)
        if summary:
            _write(resource, summary, event_step)
    except Exception as error:
        report_fault(subject.name, error)


def _log_in_function(
    resource: tf.Tensor, stream: LoggedStream, subject: LoggedPlace, screened: Screened, step: Any
) -> tf.Operation:
    # TensorFlow keeps a host function for good, and it must keep neither the stream nor the file open.
    live_stream, live_resource = weakref.proxy(stream), weakref.ref(resource)

    def add(number: int, seen: Measurement) -> tuple[bytes, int]:
        return live_stream.add(subject, number, seen, functools.partial(_write_durably, live_resource()))

    # A function runs the users of one resource in program order, which is the order that the verdict goes by.
    return _write(resource, *_on_host(add, subject, screened, step, after=[tf.identity(resource)]))


def _log_in_session(
    resource: tf.Tensor, stream: LoggedStream, subject: LoggedPlace, screened: Screened, step: Any
) -> tf.Operation:
    """A session runs ops in any order, and its writer is out of the host function's reach."""
    add = functools.partial(stream.add_unordered, subject, next(_built))
    with tf.control_dependencies([_write(resource, *_on_host(add, subject, screened, step, after=[]))]):
        return _flush(resource)


def _on_host(
    add: Callable[[int, Measurement], tuple[bytes, int]],
    subject: LoggedPlace,
    screened: Screened,
    step: tf.Tensor,
    after: list[tf.Tensor],
) -> list[tf.Tensor]:
    """Calls `add` with the step and the measurement when the graph runs, and gives its results as tensors."""
    inputs, measure = screened.for_host()

    def host_function(number: np.ndarray, *arrays: np.ndarray) -> tuple[bytes, np.int64]:
        try:
            summary, event_step = add(int(number), measure(*arrays))
        except Exception as error:
            report_fault(subject.name, error)
            summary, event_step = b"", int(number)
        return summary, np.int64(event_step)

    with tf.device("cpu:0"), tf.control_dependencies(after):
        return tf.numpy_function(host_function, [step, *inputs], [tf.string, tf.int64])


def _write(resource: tf.Tensor, summary: Any, step: Any) -> tf.Operation | None:
    with tf.device("cpu:0"):
        return tf.raw_ops.WriteRawProtoSummary(writer=resource, step=step, tensor=summary)


def _write_durably(resource: tf.Tensor, summary: bytes, step: int) -> None:
    _write(resource, summary, step)
    _flush(resource)


def _flush(resource: tf.Tensor) -> tf.Operation | None:
    with tf.device("cpu:0"):
        return tf.raw_ops.FlushSummaryWriter(writer=resource)


def write_histogram(
    writer: Any, tag: str, tensor: Any, step: Any, buckets: Any, description: str | None
) -> tf.Operation | None:
    metadata = create_summary_metadata(display_name=None, description=description).SerializeToString()
    with tf.device("cpu:0"):
        rows = bucket_rows(finite_values(tensor), buckets)
        resource = internals.writer_resource(writer)
        return tf.raw_ops.WriteSummary(writer=resource, step=step, tensor=rows, tag=tag, summary_metadata=metadata)
