"""`summary.nonfinite` and `summary.histogram`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.summary import internals, places
from tb_nanplugin._adapters.tensorflow.summary.histogram import as_bucket_count
from tb_nanplugin._adapters.tensorflow.summary.values import Screened, as_tensor
from tb_nanplugin._adapters.tensorflow.summary.writing import log_tensor, write_histogram
from tb_nanplugin._records.kinds import parse_expected
from tb_nanplugin._watch import probes
from tb_nanplugin._watch.summaries.place import LoggedPlace
from tb_nanplugin._watch.summaries.streams import warn_once

_XLA_REMEDY = (
    "Watch the step, with tb_nanplugin.NanCallback or `watcher.wrap(step)`, and it is recorded inside the compiled "
    "code. Or return the tensor from the function and log it outside."
)


@dataclass(frozen=True)
class SummaryCall:
    """The checked arguments that all the summary ops share."""

    caller: str
    name: str
    expected: int
    copies: list[tuple[Any, str]]
    """The tensor and its device; several for a per-replica value."""

    @classmethod
    def check(cls, op: str, name: str, data: Any, expected: str | Iterable[str]) -> SummaryCall:
        probes.check_name(name, op)
        caller = f"{op}({name!r})"
        if isinstance(data, tf.distribute.DistributedValues) and not isinstance(data, tf.Variable):
            parts, devices = data.values, places.replica_devices(len(data.values))
        else:
            parts, devices = [data], [places.device_of(data)]
        copies = [(as_tensor(part, caller), device) for part, device in zip(parts, devices, strict=True)]
        return cls(caller, name, parse_expected(expected), copies)

    def subject(self, tag: str, tensor: Any, device: str, description: str | None = None) -> LoggedPlace:
        return LoggedPlace(places.without_replica(tag), device, tensor.dtype.name, self.expected, description)

    def offer_as_probe(self) -> bool:
        """Whether a watched step took it."""
        taken = [
            any(receiver(self.name, tensor, self.expected) is not None for receiver in reversed(probes.receivers))
            for tensor, _ in self.copies
        ]
        return all(taken)

    def warn_of_xla(self, probed: bool) -> None:
        if probed:
            warn_once(
                "histogram under XLA",
                f"{self.caller} is watched for NaN and Inf, but XLA cannot write its histogram. For the histogram, "
                "return the tensor from the compiled function and log it outside.",
            )
        else:
            message = f"{self.caller} records nothing under jit_compile=True, since XLA cannot write summaries."
            warn_once("summary under XLA", f"{message} {_XLA_REMEDY}")


def nonfinite(name: str, data: Any, step: Any, description: str | None, expected: str | Iterable[str]) -> tf.Tensor:
    return summarize(SummaryCall.check("summary.nonfinite", name, data, expected), step, description, buckets=None)


def histogram(
    name: str, data: Any, step: Any, buckets: Any, description: str | None, expected: str | Iterable[str]
) -> tf.Tensor:
    call = SummaryCall.check("summary.histogram", name, data, expected)
    return summarize(call, step, description, as_bucket_count(buckets, call.caller))


def summarize(call: SummaryCall, step: Any, description: str | None, buckets: Any, tag: str | None = None) -> tf.Tensor:
    """Logs to the default writer, with a histogram unless `buckets` is None."""
    if description is not None and not isinstance(description, str):
        raise TypeError(f"{call.caller}: description= got a {type(description).__name__}; give a string")
    probed, writer = call.offer_as_probe(), internals.default_writer()
    if probed and (buckets is None or writer is None):
        return tf.constant(True)
    if internals.is_tracing_for_xla():
        call.warn_of_xla(probed)
        return tf.constant(probed)
    if writer is None:
        return tf.constant(False)
    condition = internals.recording_condition()
    known = tf.get_static_value(condition) if tf.is_tensor(condition) else condition
    if known is not None and not known:
        return tf.constant(probed)
    tag, step = tag or places.scoped_name(call.name), _as_step(step, call.caller)
    subjects = [] if probed else [(call.subject(tag, *copy, description), copy[0]) for copy in call.copies]

    def record() -> tf.Tensor:
        writes = [log_tensor(writer, subject, Screened.of(tensor), step) for subject, tensor in subjects]
        if buckets is not None and not places.replica_id():
            writes.append(write_histogram(writer, tag, call.copies[0][0], step, buckets, description))
        with tf.control_dependencies([write for write in writes if write is not None]):
            return tf.constant(True)

    if tf.executing_eagerly():
        return record()
    with tf.name_scope("nonfinite_summary"):
        recorded = tf.cond(condition, record, lambda: tf.constant(probed)) if known is None else record()
    internals.list_as_v2_summary(recorded)
    return recorded


def _as_step(step: Any, caller: str) -> Any:
    step = tf.summary.experimental.get_step() if step is None else step
    if step is None:
        raise ValueError(f"{caller} has no step; pass step=, or set one with tf.summary.experimental.set_step")
    if isinstance(step, int):
        return step if tf.executing_eagerly() else tf.constant(step, tf.int64)
    tensor = as_tensor(step, f"{caller}: step=")
    if tensor.shape.num_elements() not in (1, None):
        raise ValueError(f"{caller}: step= got a tensor of shape {tensor.shape}; give one whole number")
    return tf.cast(tensor if tensor.shape.rank == 0 else tf.reshape(tensor, []), tf.int64)
