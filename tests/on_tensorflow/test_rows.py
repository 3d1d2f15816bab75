"""A row is a row of the user's batch, or is not named."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tb_nanplugin._adapters.tensorflow.steps import StepReporter
from tests.on_tensorflow.support import BATCH, Log, all_finite, mirrored, prices, run_in, values_of, watched_fit


def test_a_last_batch_that_the_replicas_share_unevenly(tmp_path):
    with mirrored(2).scope():
        model = keras.Sequential([keras.Input((4,)), Log(name="log"), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
    x, y = (array[: BATCH + 5] for array in prices(zero_at=[1], row=4))
    origin = watched_fit(tmp_path, model, x, y).origin
    assert (origin.device, origin.batch_rows, origin.examples) == ("CPU:1", [4], [BATCH + 4])


def test_micro_batches_inside_one_call(tmp_path):
    model = keras.Sequential([keras.Input((4,)), Log(name="log"), keras.layers.Dense(1)])

    def step(x):
        for half in tf.split(x, 2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(half))
            tape.gradient(loss, model.trainable_weights)

    with tb_nanplugin.watch(tmp_path, model) as watcher:
        watcher.wrap(step)(prices(steps=1, zero_at=[0], row=6)[0])
    origin = run_in(tmp_path).origin
    assert (origin.tensor, origin.micro_batch, origin.rows, origin.batch_rows) == ("log", 2, [2], None)


def test_a_huge_sparse_input_is_never_made_dense(tmp_path):
    """It has as many stored values as rows, and the bad one's index is not its row."""
    weight = tf.Variable(1.0, name="weight")
    optimizer = keras.optimizers.SGD()

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x.values) * weight
        optimizer.apply([tape.gradient(loss, weight)], [weight])

    x = tf.SparseTensor([[0, 5], [0, 1 << 39], [1, 7]], [1.0, np.nan, 2.0], [3, 1 << 40])
    with tb_nanplugin.watch(tmp_path, optimizer=optimizer, capsule=True) as watcher:
        watcher.wrap(step)(x)
    origin = run_in(tmp_path).origin
    assert (origin.tensor, origin.counts.nan, origin.rows, origin.replay) == ("x", 1, None, "reproduced")
    with np.load(tmp_path / origin.capsule) as capsule:
        assert capsule["batch/x/indices"].tolist() == x.indices.numpy().tolist()
        assert capsule["batch/x/dense_shape"].tolist() == [3, 1 << 40]


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_steps_per_execution_stays_in_force_on_replicas(tmp_path, monkeypatch, on_nan):
    with mirrored(2).scope():
        model = keras.Sequential([keras.Input((4,)), Log(name="log"), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False, steps_per_execution=4)
    steps_of_calls, run = [], StepReporter.run

    def counting(*args):
        steps_of_calls.append((ran := run(*args)).steps)
        return ran

    monkeypatch.setattr(StepReporter, "run", counting)
    origin = watched_fit(tmp_path, model, *prices(steps=8, zero_at=[6], row=7), on_nan=on_nan).origin
    assert (origin.step, origin.device, origin.batch_rows, origin.op) == (6, "CPU:1", [7], "Log")
    assert steps_of_calls == [4, 3, 1]
    assert all_finite(values_of(model)) == (on_nan == "skip")
