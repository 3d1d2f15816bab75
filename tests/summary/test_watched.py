"""Inside a watched step the ops are probes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tb_nanplugin import summary
from tests.summary.logdirs import stock_values


def train(logdir, op, jit_compile, compiled=True):
    """The logged scores go bad at step 2, and spoil the weights."""
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD()

    def step(x):
        with tf.GradientTape() as tape:
            scores = model(x) * tf.math.log(x[:, :1])
            op("scores", scores)
            loss = tf.reduce_mean(scores)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights, strict=True))
        return loss

    with tb_nanplugin.watch(logdir, model, optimizer) as watcher:
        watched = watcher.wrap(tf.function(step, jit_compile=jit_compile) if compiled else step)
        for number in range(4):
            watched(tf.constant(np.full((3, 2), -1 if number == 2 else 2, np.float32)))
    (run,) = tb_nanplugin.report(logdir).runs
    return run.origin.step, run.origin.watched_tensor, run.origin.watched_phase


def is_about_summaries(warning):
    return "summary." in warning


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("op", [summary.nonfinite, summary.histogram])
def test_it_needs_no_writer_and_no_step(op, jit_compile, tmp_path, warnings_said):
    assert train(tmp_path, op, jit_compile) == (2, "scores", "forward")
    assert not any(map(is_about_summaries, warnings_said()))


def test_the_histogram_is_written_once_a_step_and_nothing_else_is(writer, tmp_path, tmp_path_factory, warnings_said):
    with writer.as_default(step=0):
        assert train(tmp_path_factory.mktemp("run"), summary.histogram, False) == (2, "scores", "forward")
    assert [value.tag for _, value in stock_values(tmp_path)] == ["scores"] * 4
    assert b"_nan/" not in next(tmp_path.iterdir()).read_bytes()
    assert not any(map(is_about_summaries, warnings_said()))


def test_under_xla_one_warning_says_that_the_histogram_is_missing(writer, tmp_path_factory, warnings_said):
    with writer.as_default(step=0):
        assert train(tmp_path_factory.mktemp("run"), summary.histogram, True) == (2, "scores", "forward")
    (warning,) = filter(is_about_summaries, warnings_said())
    assert "cannot write its histogram" in warning
