"""Each of these fails when a private part of TensorFlow that the summary op uses has moved."""

import pytest
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.summary import internals
from tb_nanplugin.summary._loading import unconverted


def test_no_default_writer():
    assert internals.default_writer() is None


def test_the_default_writer_and_its_resource(writer):
    assert internals.default_writer() is writer
    assert internals.writer_resource(writer).dtype == tf.resource


def test_the_recording_condition_is_the_same_on_every_replica(strategy):
    assert internals.recording_condition() is True
    seen = []
    with tf.summary.record_if(lambda: 5):
        strategy.run(lambda: seen.append(internals.recording_condition()))
    assert seen == [5, 5]


def test_xla_is_seen_through_nested_functions():
    seen = []

    def trace(jit_compile):
        inner = tf.function(lambda: seen.append(internals.is_tracing_for_xla()))
        tf.function(lambda: inner(), jit_compile=jit_compile).get_concrete_function()

    trace(True), trace(False)
    assert [*seen, internals.is_tracing_for_xla()] == [True, False, False]


def test_the_list_of_v2_summaries():
    with tf.Graph().as_default():
        internals.list_as_v2_summary(marker := tf.constant(True))
        assert tf.compat.v1.summary.all_v2_summary_ops() == [marker]


def test_v1_tags():
    with tf.Graph().as_default(), internals.v1_summary_scope("a b", "family") as names:
        assert names == ("family/family/a_b", "family/a_b/")


def test_forwarding_from_v1(writer):
    with writer.as_default(step=4):
        assert (internals.v1_forwards_to_v2(), internals.v1_forwarded_step()) == (True, 4)


def test_the_events_of_a_v1_writer_can_be_intercepted(tmp_path, monkeypatch):
    file_writer, seen = tf.compat.v1.summary.FileWriter, []
    monkeypatch.setattr(file_writer, "_add_event", file_writer._add_event)  # So that it is put back.
    internals.intercept_v1_events(lambda writer, event, step, write: seen.append((writer, step)))
    with tf.Graph().as_default(), file_writer(tmp_path) as writer:
        writer.add_summary(b"", 5)
    assert seen == [(writer, 5)]


def test_autograph_leaves_a_marked_function_alone():
    @unconverted
    def branch(x):
        return 1 if x else 2

    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(lambda x: branch(x))(tf.constant(True))
