"""All that the summary op needs of TensorFlow's private API. tests/summary/test_internals.py fails when it moves."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import summary_op_util, summary_ops_v2
from tensorflow.python.summary import summary as summary_v1


def default_writer() -> Any | None:
    """There is no public getter."""
    return summary_ops_v2._summary_state.writer


def writer_resource(writer: Any) -> tf.Tensor:
    """The public way to write goes to the thread's default writer, and only from replica 0."""
    return writer._resource


def recording_condition() -> Any:
    """What `record_if` says, as a bool or a tensor. `should_record_summaries` adds: and this is replica 0."""
    condition = summary_ops_v2._summary_state.is_recording
    condition = condition() if callable(condition) else condition
    return True if condition is None else condition


def is_tracing_for_xla() -> bool:
    """No public function tells whether the function being traced, or one around it, has `jit_compile=True`."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def list_as_v2_summary(tensor: tf.Tensor) -> None:
    """Makes `all_v2_summary_ops` return it, which is how a session runs the summaries of a TF2 writer."""
    tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys._SUMMARY_COLLECTION, tensor)


def v1_summary_scope(name: str, family: str | None) -> AbstractContextManager[tuple[str, str]]:
    """Yields a tag and a scope. A drop-in must clean, prefix and number its tags exactly as the stock op does."""
    return summary_op_util.summary_scope(name, family)


def v1_forwards_to_v2() -> bool:
    """Whether a stock TF1 op would now call its TF2 twin: under a TF2 writer, with a global step."""
    return summary_v1._should_invoke_v2_op()


def v1_forwarded_step() -> Any:
    """The default step, or else the global one."""
    return summary_v1._get_step_for_v2()


def intercept_v1_events(handle: Callable[[Any, Any, Any, Callable[[Any], None]], None]) -> None:
    """From now on each `FileWriter` calls `handle(writer, event, step, write)` where it would have written the event.

    Only there do a TF1 summary, its step and its writer meet, and there is no hook. The public `add_summary` would not
    do: in `writer.add_summary(session.run(op(...)))` it is looked up before the first op is made.
    """
    add_event = tf.compat.v1.summary.FileWriter._add_event

    def intercepted(writer: Any, event: Any, step: Any) -> None:
        handle(writer, event, step, lambda event: add_event(writer, event, step))

    tf.compat.v1.summary.FileWriter._add_event = intercepted
