"""The op behaves as a `tf.summary` op does, and blames the right step, tensor and device."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from tb_nanplugin import summary
from tb_nanplugin._records import model
from tb_nanplugin._watch.recording.recorder import Recorder
from tb_nanplugin._watch.summaries.streams import stream_of
from tests.summary.logdirs import (
    INF,
    NAN,
    blame,
    histograms,
    logged_names,
    only_run,
    planted,
    records,
    spells,
    stock_values,
)

each_op = pytest.mark.parametrize("op", [summary.nonfinite, summary.histogram])


def steps(count):
    return tf.unstack(tf.range(count, dtype=tf.int64))


@each_op
def test_the_first_offender_is_the_earliest_logged_in_its_step(op, run, writer, tmp_path):
    @run
    def step(number, x):
        op("input", x, number)
        op("z_log", tf.math.log(x), number)
        return op("a_product", tf.math.log(x) * 0, number)

    for number in steps(6):
        assert step(number, tf.constant(planted((3, 4), (1, 2), 0 if number >= 4 else 2)))

    result = only_run(tmp_path)
    origin = result.origin
    assert (result.status, *blame(tmp_path)) == ("failed", 4, "z_log", "CPU:0")
    assert (origin.kind, origin.counts, origin.dtype) == ("-inf", model.Counts(neginf=1), "float32")
    assert (origin.shape, origin.first_index, origin.step_range) == ([3, 4], [1, 2], [4, 4])
    assert result.attempts[0].last_step == result.incidents[0].last_step == 5


def test_a_slow_tensor_under_record_if_keeps_its_place_in_the_order(writer, tmp_path):
    @tf.function
    def step(number, x):
        with tf.summary.record_if(number >= 0):
            summary.nonfinite("slow", x @ x @ x, number)
        summary.nonfinite("quick", x[0, 0], number)

    step(tf.constant(0), tf.fill([600, 600], NAN))
    assert blame(tmp_path) == (0, "slow", "CPU:0")


def test_steps_in_a_compiled_loop(writer, tmp_path):
    @tf.function
    def train():
        for number in tf.range(20):
            summary.nonfinite("x", 1 / tf.cast(number - 13, tf.float32), number)

    train()
    origin = only_run(tmp_path).origin
    assert (only_run(tmp_path).status, origin.step, origin.kind) == ("recovered", 13, "+inf")


def test_a_healthy_run_is_finite(run, writer, tmp_path):
    step = run(lambda number: summary.nonfinite("x", tf.fill([10], -3.0), number))
    for number in steps(3):
        step(number)
    assert only_run(tmp_path).status == "finite"
    assert [reading.magnitude for reading in records(tmp_path, model.Reading)] == pytest.approx([3, 3, 3])


@each_op
def test_expected_kinds_are_harmless_and_others_are_not(op, run, writer, tmp_path):
    step = run(lambda number, x: op("mask", x, number, expected=("-inf",)))
    step(tf.constant(0), tf.constant([0, -INF]))
    assert only_run(tmp_path).status == "benign"
    step(tf.constant(1), tf.constant([NAN, -INF]))
    assert (blame(tmp_path), only_run(tmp_path).origin.kind) == ((1, "mask", "CPU:0"), "nan")


@each_op
def test_without_a_writer_it_does_nothing(op, run):
    assert not run(lambda: op("x", [NAN]))()


@each_op
def test_the_default_step_may_be_a_variable(op, run, writer, tmp_path):
    counter = tf.Variable(40, dtype=tf.int64)
    step = run(lambda x: op("x", x))
    with writer.as_default(step=counter):
        step(tf.constant(1.0))
        counter.assign_add(10)
        step(tf.constant(NAN))
    assert (blame(tmp_path), only_run(tmp_path).origin.step_range) == ((50, "x", "CPU:0"), [41, 50])


@pytest.mark.parametrize("step", [7, np.int32(7), np.array([7]), tf.constant(7), tf.Variable(7, dtype=tf.int64)])
def test_any_whole_number_is_a_step(step, run, writer, tmp_path):
    run(lambda: summary.histogram("x", NAN, step))()
    assert blame(tmp_path)[0] == stock_values(tmp_path)[0][0] == 7


@each_op
def test_record_if(op, run, writer, tmp_path):
    @run
    def step(number):
        with tf.summary.record_if(lambda: number % 5 == 0):
            return op("x", tf.sqrt(tf.cast(6 - number, tf.float32)), number)

    assert [bool(step(number)) for number in steps(11)] == [number % 5 == 0 for number in range(11)]
    assert only_run(tmp_path).origin.step_range == [6, 10]
    with tf.summary.record_if(False):
        assert not run(lambda: op("never", NAN))()
    assert logged_names(tmp_path) == ["x"]


def test_names_are_the_tags_of_a_stock_summary(run, writer, tmp_path):
    @run
    def step():
        with tf.name_scope("block"):
            summary.histogram("größe <b>:0", [NAN], 0, description="*why*")
            tf.summary.histogram("größe <b>:0", [1.0], 0, description="*why*")

    step()
    (_, ours), (_, stock) = stock_values(tmp_path)
    assert blame(tmp_path)[1] == ours.tag == stock.tag == "block/größe <b>:0"
    assert ours.metadata == stock.metadata


def test_the_description_is_in_the_metadata(writer, tmp_path):
    summary.nonfinite("x", [1.0], 0, "what x is")
    writer.flush()
    (file,) = tmp_path.iterdir()
    values = [value for event in tf.compat.v1.train.summary_iterator(str(file)) for value in event.summary.value]
    assert [value.metadata.summary_description for value in values].count("what x is") == 1


@each_op
def test_every_replica_records_with_its_own_device(op, run, strategy, writer, tmp_path):
    def replica(number):
        with tf.name_scope("block"):
            second = tf.distribute.get_replica_context().replica_id_in_sync_group == 1
            op("x", tf.where(second & (number >= 2), [1, NAN], [1.0, 2.0]), number)

    step = run(lambda number: strategy.run(replica, (number,)))
    for number in steps(4):
        step(number)
    assert (blame(tmp_path), only_run(tmp_path).origin.devices) == ((2, "block/x", "CPU:1"), ["CPU:1"])
    assert logged_names(tmp_path) == ["block/x", "block/x"]
    assert [number for number, _ in stock_values(tmp_path)] == ([0, 1, 2, 3] if op is summary.histogram else [])


def test_replicas_that_tie_are_listed_together(run, strategy, writer, tmp_path):
    with strategy.scope():
        weight = tf.Variable([INF])
    run(lambda: strategy.run(lambda: summary.nonfinite("weight", weight, 0)))()
    assert only_run(tmp_path).origin.devices == ["CPU:0", "CPU:1"]


def test_a_per_replica_value_is_logged_part_by_part(strategy, writer, tmp_path):
    @tf.function(jit_compile=True)
    def compiled(x):
        return 1 / x

    numbers = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(1.0 - context.replica_id_in_sync_group)
    )
    result = tf.function(lambda: strategy.run(lambda x: compiled(x), (numbers,)))()
    with strategy.scope():
        summary.nonfinite("x", result, 3)
    assert blame(tmp_path) == (3, "x", "CPU:1")


def test_outside_a_strategy_the_device_is_the_tensors(run, writer, tmp_path):
    with tf.device("CPU:1"):
        variable = tf.Variable([NAN])

    @run
    def step(x):
        with tf.device("CPU:1"):
            y = x + 1
        summary.nonfinite("variable", variable, 0)
        summary.nonfinite("y", y, 0)
        summary.nonfinite("x", x, 0)

    step(tf.constant(1.0))
    devices = [tensor.device for catalogue in records(tmp_path, model.Catalogue) for tensor in catalogue.tensors]
    assert devices == ["CPU:1", "CPU:1", "CPU:0"]


@each_op
def test_gradients_pass_it_by(op, writer, tmp_path):
    @tf.function
    def cube(x, number):
        with tf.summary.record_if(number >= 0):
            op("x", x, number)
        op("again", x, number)
        return x**3

    x = tf.constant([2.0])
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = cube(x, tf.constant(0))
        slope = inner.gradient(y, x)
    assert (slope.numpy(), outer.gradient(slope, x).numpy()) == (12, 12)
    assert len(records(tmp_path, model.Reading)) == 2


@each_op
def test_under_xla_one_warning_gives_the_remedy(op, writer, tmp_path, warnings_said):
    @tf.function(jit_compile=True)
    def step(x):
        op("first", x, 0)
        return x + 1, op("second", x, 0)

    for size in (1, 2):
        y, recorded = step(tf.ones(size))
        assert y.numpy().tolist() == [2] * size and not recorded
    (warning,) = warnings_said()
    assert "'first'" in warning and "jit_compile=True" in warning and "wrap" in warning
    assert histograms(tmp_path) == {}


def test_a_function_that_was_traced_before_cannot_tell_that_xla_calls_it(writer):
    """The documented gap: it fails loudly, as a stock summary does."""
    inner = tf.function(lambda x: summary.nonfinite("x", x, 0))
    inner(tf.ones(1))
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        tf.function(lambda x: inner(x), jit_compile=True)(tf.ones(1))


def test_threads_may_share_a_writer(writer, tmp_path):
    def work(name):
        with writer.as_default():
            step = tf.function(lambda number, x: summary.nonfinite(name, x, number))
            barrier.wait()
            for number in steps(30):
                step(number, tf.constant(NAN if number >= 20 - int(name) else 1.0))

    barrier = threading.Barrier(4)
    threads = [threading.Thread(target=work, args=(str(number),)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert blame(tmp_path) == (17, "3", "CPU:0")
    assert len(records(tmp_path, model.Reading)) == 120


def test_a_traced_function_does_not_keep_the_stream_alive(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        tf.function(lambda: summary.nonfinite("x", 1.0, 0))()
    stream = weakref.ref(stream_of(writer))
    del writer
    gc.collect()
    assert stream() is None


def test_a_fault_of_ours_is_one_warning(run, writer, monkeypatch, warnings_said):
    monkeypatch.setattr(Recorder, "add_logged", lambda *_: 1 / 0)
    step = run(lambda: summary.nonfinite("x", 1.0, 0))
    step(), step()
    (warning,) = warnings_said()
    assert "'x'" in warning and "ZeroDivisionError" in warning


@each_op
@pytest.mark.parametrize(
    "data",
    [
        "text",
        tf.constant(["a"]),
        keras.Input([1]),
        tf.constant([1], tf.qint8),
        tf.TensorArray(tf.float32, 1),
        None,
        {"a": 1.0},
        object(),
        [[1.0], [1.0, 2.0]],
        tf.ragged.constant([["a"], []]),
        len,
    ],
    ids=lambda data: type(data).__name__,
)
def test_what_holds_no_numbers_gets_a_type_error_that_names_the_summary(op, data):
    with pytest.raises(TypeError, match=r"summary\.\w+\('logits'\) got a .* expected"):
        op("logits", data, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": tf.ones(2), "step": 0}, TypeError, "first argument is a name"),
        ({}, ValueError, "has no step"),
        ({"step": [1, 2]}, ValueError, r"shape \(2,\)"),
        ({"step": "one"}, TypeError, "step="),
        ({"step": 0, "expected": "inf"}, ValueError, "expected="),
        ({"step": 0, "buckets": 2.5}, TypeError, "buckets="),
        ({"step": 0, "description": 3}, TypeError, "description="),
    ],
)
def test_bad_arguments(arguments, error, message, writer):
    with pytest.raises(error, match=message):
        summary.histogram(**{"name": "x", "data": 1.0} | arguments)


def test_in_a_keras_layer_and_an_input_pipeline(writer, tmp_path):
    class Logging(keras.layers.Dense):
        def call(self, x):
            summary.histogram("kernel", self.kernel, optimizer.iterations)
            return super().call(x)

    def logged(number, x):
        summary.nonfinite("batch", x, number)
        return x, x

    optimizer = keras.optimizers.SGD()
    model = keras.Sequential([keras.Input([1]), Logging(1)])
    model.compile(optimizer, "mse", jit_compile=False)
    model.fit(tf.data.Dataset.from_tensor_slices(planted((5, 2, 1), 2)).enumerate().map(logged), verbose=0)
    first, second = sorted(spells(tmp_path).values(), key=lambda spell: spell.step)
    assert (first.step, first.tensor.name, second.step) == (2, "batch", 3) and second.tensor.name.endswith("/kernel")
