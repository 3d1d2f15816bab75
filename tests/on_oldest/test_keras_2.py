"""Keras 2 models, through `tf_keras`, with the same callback."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

from tb_nanplugin import NanCallback, NonFiniteError
from tests.on_tensorflow.support import (
    BATCH,
    all_finite,
    assert_identical,
    fit,
    mirrored,
    place,
    prices,
    run_in,
    watched_fit,
)


class Log(layers.Layer):
    def call(self, values):
        if tf.size(values) > 0:  # Keras 2 converts this with AutoGraph, and must still do so.
            values = values * 1.0
        return tf.math.log(values)


def build(optimizer="adam", **options):
    tf_keras.utils.set_random_seed(0)
    stack = [Log(name="log"), layers.Dense(8, name="hidden"), layers.BatchNormalization(), layers.Dense(1)]
    model = tf_keras.Sequential([tf_keras.Input((4,)), *stack])
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 4}], ids=str
)
def test_the_step_the_layer_and_the_op(tmp_path, options):
    run = watched_fit(tmp_path, build(**options), *prices(zero_at=[6]))
    assert (*place(run.origin), run.origin.op, run.origin.rows) == (6, "forward", "log", "CPU:0", "Log", [5])
    assert (run.attempts[0].last_step, set(run.incidents[0].reached)) == (
        9,
        {"loss", "weight", "slot", "state", "metric"},
    )


def test_training_is_bit_identical_and_validation_is_watched(tmp_path):
    options = {"epochs": 2, "validation_data": prices(steps=2, zero_at=[1])}
    fit(plain := build(), *prices(), **options)
    fit(watched := build(), *prices(), NanCallback(tmp_path), **options)
    assert_identical(watched.get_weights(), plain.get_weights())
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.split, origin.op) == (10, "validation", "Log")


@pytest.mark.parametrize("optimizer", [tf_keras.optimizers.Adam, tf_keras.optimizers.legacy.Adam])
def test_raise_keeps_the_fault_out(tmp_path, optimizer):
    model = build(optimizer())
    with pytest.raises(NonFiniteError, match="step 3 in log"):
        watched_fit(tmp_path, model, *prices(zero_at=[3]), on_nan="raise")
    assert all_finite(model.get_weights())
    assert np.isfinite(fit(model, *prices()).history["loss"][0])


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_two_replicas(tmp_path, on_nan):
    with mirrored(2).scope():
        model = build()
    origin = watched_fit(tmp_path, model, *prices(zero_at=[3], row=6), on_nan=on_nan).origin
    assert (*place(origin), origin.op) == (3, "forward", "log", "CPU:1", "Log")
    assert all_finite(model.get_weights()) == (on_nan == "skip")


def test_an_eager_first_step_is_undone_with_the_slots_that_it_made(tmp_path):
    model = build(tf_keras.optimizers.legacy.Adam(), run_eagerly=True)
    run = watched_fit(tmp_path, model, *prices(steps=2, zero_at=[0]), on_nan="skip")
    assert (run.status, int(model.optimizer.iterations)) == ("recovered", 1)
    assert all_finite([*model.get_weights(), *model.optimizer.get_weights()])


def test_a_loss_scalers_skips_are_benign(tmp_path):
    tf_keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        assert watched_fit(tmp_path, build(), *prices(), on_nan="raise").status == "benign"
    finally:
        tf_keras.mixed_precision.set_global_policy("float32")


def test_predict_names_the_line_that_built_the_layer(tmp_path):
    inputs = tf_keras.Input((4,))
    model = tf_keras.Model(inputs, tf.math.log(inputs))
    model.compile(steps_per_execution=2)
    x = prices(steps=3, zero_at=[1])[0]
    outputs = model.predict(x, BATCH, verbose=0, callbacks=[NanCallback(tmp_path)])
    origin = run_in(tmp_path).origin
    assert (outputs.shape, origin.batch, origin.op, origin.examples) == (x.shape, 2, "Log", [BATCH + 5])
    assert origin.source.code == "model = tf_keras.Model(inputs, tf.math.log(inputs))"


def test_a_birth_in_a_fused_update(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input((4,)), layers.Dense(1, name="line")])
    model.compile(tf_keras.optimizers.legacy.Adam(epsilon=1e-50), "mse")
    origin = watched_fit(tmp_path, model, np.zeros((BATCH, 4), "float32"), np.ones((BATCH, 1))).origin
    assert (origin.tensor, origin.phase, origin.op) == ("line/kernel", "update", "ResourceApplyAdam")
