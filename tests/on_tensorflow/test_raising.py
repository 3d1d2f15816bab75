"""A step that a NaN makes raise has failed, and the user's own exception comes through."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tests.on_tensorflow.support import all_finite, fit, prices, run_in
from tests.on_tensorflow.test_adoption import BAD, Line, batches, eager, graph


def train(logdir, form, before_update=tf.identity, after_update=tf.identity, bad=BAD, **options):
    line = Line()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = line.loss(x, y)
            before_update(loss)
        line.kernel.assign_sub(0.01 * tape.gradient(loss, line.kernel))
        after_update(loss)

    with tb_nanplugin.watch(logdir, line, **options) as watcher:
        step = watcher.wrap(form(step))
        with pytest.raises((tf.errors.InvalidArgumentError, AssertionError)):
            for batch in batches(bad):
                step(*batch)
    return line, run_in(logdir)


def check_numerics(loss):
    tf.debugging.check_numerics(loss, "the loss")


def assert_in_graph(loss):
    tf.debugging.assert_less(loss, 1e9)


def assert_in_python(loss):
    assert tf.math.is_finite(loss)


@pytest.mark.parametrize(
    ("form", "check", "bad"),
    [(graph, check_numerics, 0), (graph, assert_in_graph, BAD), (eager, assert_in_python, BAD)],
)
def test_a_value_that_is_made_and_tested_outside_every_layer(tmp_path, form, check, bad):
    _, run = train(tmp_path, form, before_update=check, bad=bad)
    assert (run.status, run.origin.step, run.origin.split, run.origin.op) == ("failed", bad, "train", "Log")


def test_an_update_before_the_exception_is_undone(tmp_path):
    line, run = train(tmp_path, eager, after_update=assert_in_python, on_nan="raise")
    assert (run.status, run.origin.step, all_finite([line.kernel.numpy()])) == ("failed", BAD, True)


def test_an_exception_over_finite_values_is_no_failure(tmp_path):
    _, run = train(tmp_path, graph, before_update=lambda loss: tf.debugging.assert_less(loss, 0.0))
    assert (run.status, run.origin) == ("finite", None)


def test_without_a_replay_a_graph_that_raises_is_a_missed_step(tmp_path, expects_faults):
    _, run = train(tmp_path, graph, before_update=assert_in_graph, replay=False)
    assert run.status != "finite"
    assert run.attempts[0].missed == [[BAD, BAD]]


def test_a_check_inside_several_steps_per_execution(tmp_path):
    root = keras.layers.Lambda(lambda x: tf.debugging.check_numerics(tf.sqrt(x - 0.5), "root"), (4,), name="root")
    model = keras.Sequential([keras.Input((4,)), root, keras.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=4, jit_compile=False)
    with pytest.raises(tf.errors.InvalidArgumentError):
        fit(model, *prices(zero_at=[BAD]), tb_nanplugin.NanCallback(tmp_path))
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.tensor, origin.op, origin.rows) == (BAD, "root", "Sqrt", [5])
    assert np.isfinite(model.get_weights()[0]).all()
