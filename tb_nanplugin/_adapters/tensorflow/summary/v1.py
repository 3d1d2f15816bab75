"""`summary.v1.nonfinite` and `summary.v1.histogram`.

A TF1 summary is only a string. Whether it is written, at which step and by which of several writers is decided
afterwards, in `FileWriter.add_summary`. So the op keeps no state: it sends a measurement along as a parcel, which
is taken out of the writer's event and handed to that writer's stream.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.summary import internals, places
from tb_nanplugin._adapters.tensorflow.summary.histogram import as_bucket_count, finite_values
from tb_nanplugin._adapters.tensorflow.summary.ops import SummaryCall, summarize
from tb_nanplugin._adapters.tensorflow.summary.values import Screened
from tb_nanplugin._records import model
from tb_nanplugin._records.codec import decode, encode
from tb_nanplugin._watch.summaries.place import LoggedPlace
from tb_nanplugin._watch.summaries.streams import report_fault, stream_of

_v1 = tf.compat.v1
_PARCEL = "_nan/parcel"


def nonfinite(
    name: str, values: Any, collections: Iterable[str] | None, family: str | None, expected: str | Iterable[str]
) -> tf.Tensor:
    return _summarize(SummaryCall.check("summary.v1.nonfinite", name, values, expected), collections, family, False)


def histogram(
    name: str, values: Any, collections: Iterable[str] | None, family: str | None, expected: str | Iterable[str]
) -> tf.Tensor:
    return _summarize(SummaryCall.check("summary.v1.histogram", name, values, expected), collections, family, True)


def _summarize(
    call: SummaryCall, collections: Iterable[str] | None, family: str | None, with_histogram: bool
) -> tf.Tensor:
    if internals.is_tracing_for_xla() or (internals.default_writer() is not None and internals.v1_forwards_to_v2()):
        buckets = as_bucket_count(None, call.caller) if with_histogram else None
        with internals.v1_summary_scope(call.name, family) as (tag, _):
            summarize(call, internals.v1_forwarded_step(), None, buckets, tag)
        return tf.constant(b"")
    _extend_file_writer()
    with internals.v1_summary_scope(call.name, family) as (tag, scope):
        probed = call.offer_as_probe()
        parts = [] if probed else [_parcel(call.subject(tag, *copy), copy[0]) for copy in call.copies]
        with tf.device("cpu:0"):
            if with_histogram and not places.replica_id():
                # TensorBoard reads the edges of this format as float32.
                finite = tf.clip_by_value(finite_values(call.copies[0][0]), tf.float32.min, tf.float32.max)
                parts.append(tf.raw_ops.HistogramSummary(tag=tag, values=finite))
            summary = tf.raw_ops.MergeSummary(inputs=parts or [b""], name=scope)
    for key in [_v1.GraphKeys.SUMMARIES] if collections is None else collections:
        _v1.add_to_collection(key, summary)
    return summary


def _parcel(subject: LoggedPlace, tensor: Any) -> tf.Tensor:
    inputs, measure = Screened.of(tensor).for_host()
    place = model.Tensor(subject.name, "logged", None, subject.device, subject.dtype, expected=subject.expected)
    catalogue = encode(model.Catalogue(0, (place,)))

    def on_host(*arrays: np.ndarray) -> bytes:
        try:
            findings = encode(model.Findings((model.Finding(0, "train", 0, measure(*arrays)),)))
        except Exception as error:
            report_fault(subject.name, error)
            return b""
        # With no tag, `merge` sees no duplicates; with no metadata, TensorBoard ignores one that gets into a file.
        parcel = _v1.Summary.Value(node_name=_PARCEL, tensor=tf.make_tensor_proto([catalogue, findings]))
        return _v1.Summary(value=[parcel]).SerializeToString()

    with tf.device("cpu:0"):
        return tf.ensure_shape(tf.numpy_function(on_host, inputs, tf.string), [])


@functools.cache
def _extend_file_writer() -> None:
    internals.intercept_v1_events(_write_and_deliver)


def _write_and_deliver(writer: Any, event: Any, step: Any, write: Callable[[Any], None]) -> None:
    values = event.summary.value
    parcels = [value for value in values if value.node_name == _PARCEL]
    if not parcels:
        write(event)
    elif others := [value for value in values if value.node_name != _PARCEL]:
        write(_v1.Event(summary=_v1.Summary(value=others)))
    for parcel in parcels:
        _deliver(writer, parcel, 0 if step is None else int(step))


def _deliver(writer: Any, parcel: Any, step: int) -> None:
    def write(summary: bytes, step: int) -> None:
        # Not `add_summary`, which strips the metadata that tells our later points from the user's.
        writer.add_event(_v1.Event(wall_time=time.time(), step=step, summary=_v1.Summary.FromString(summary)))

    def write_durably(summary: bytes, step: int) -> None:
        write(summary, step)
        writer.flush()

    name = "?"
    try:
        catalogue, findings = map(decode, parcel.tensor.string_val)
        assert isinstance(catalogue, model.Catalogue) and isinstance(findings, model.Findings)
        (tensor,), (finding,) = catalogue.tensors, findings.findings
        name = tensor.name
        subject = LoggedPlace(name, tensor.device, tensor.dtype, tensor.expected)
        rest, event_step = stream_of(writer).add(subject, step, finding.measurement, write_durably)
        if rest:
            write(rest, event_step)
    except Exception as error:
        report_fault(name, error)
