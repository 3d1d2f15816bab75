"""No false alarms, and no harmless value blamed for a real fault."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tb_nanplugin import NanCallback
from tests.on_tensorflow.support import BATCH, Log, fit, place, price_model, prices, run_in, watched_fit


def attention_model(mask_value, **options):
    """Its mask comes before the log in execution order, on another branch."""
    x = keras.Input((4,))
    mask = np.array([0, 0, 0, mask_value], "float32")
    weights = layers.Softmax()(layers.Lambda(lambda v: v + mask, (4,), name="mask")(layers.Dense(4)(x)))
    model = keras.Model(x, layers.Dense(1)(layers.Concatenate()([weights, Log(name="log")(x)])))
    model.compile("sgd", "mse", **{"jit_compile": False, **options})
    return model


def masked_labels(y, predicted):
    known = ~tf.math.is_nan(y)
    return tf.square(tf.where(known, y, 0.0) - predicted) * tf.cast(known, tf.float32)


@pytest.mark.parametrize(("mask_value", "status"), [(-np.inf, "benign"), (np.finfo("float32").min, "finite")])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_mask_is_no_alarm(tmp_path, said, mask_value, status, jit_compile):
    run = watched_fit(tmp_path, attention_model(mask_value, jit_compile=jit_compile), *prices(), on_nan="raise")
    assert (run.status, run.origin, run.forecasts, len(said())) == (status, None, [], 1)


@pytest.mark.parametrize("step", [0, 5])
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
def test_a_mask_is_passed_over_even_without_a_replay(tmp_path, step, options):
    run = watched_fit(tmp_path, attention_model(-np.inf, **options), *prices(zero_at=[step]), replay=False)
    assert place(run.origin) == (step, "forward", "log", "CPU:0")


@pytest.mark.parametrize(("zero_at", "tensor"), [([], None), ([0], "log"), ([6], "log")])
def test_masked_nan_labels_are_never_blamed(tmp_path, zero_at, tensor):
    x, y = prices(zero_at=zero_at)
    y[::3] = np.nan
    model = keras.Sequential([keras.Input((4,)), Log(name="log"), layers.Dense(1)])
    model.compile("sgd", masked_labels, jit_compile=False)
    run = watched_fit(tmp_path, model, x, y)
    assert (run.origin and run.origin.tensor) == tensor
    assert run.status == ("failed" if zero_at else "benign")


class RunningMinimum(layers.Layer):
    def build(self, shape):
        self.lowest = self.add_weight(shape=(2,), initializer=keras.initializers.Constant(np.inf), trainable=False)

    def call(self, x):
        self.lowest.assign(tf.minimum(self.lowest, [tf.reduce_min(x), np.inf]))
        return x


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
def test_a_buffer_that_starts_infinite(tmp_path, options):
    model = keras.Sequential([RunningMinimum(), layers.Dense(1)])
    model.compile("sgd", "mse", **{"jit_compile": False, **options})
    run = watched_fit(tmp_path, model, *prices(), on_nan="raise")
    assert (run.status, [value.reason for value in run.harmless]) == ("benign", ["initial"])


def test_values_whose_squares_overflow_are_finite(tmp_path):
    x, y = prices()
    model = keras.Sequential([keras.Input((4,)), layers.Rescaling(1e30), layers.Rescaling(1e-30), layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    assert watched_fit(tmp_path, model, x, y, on_nan="raise").status == "finite"


@pytest.mark.parametrize("on_nan", ["continue", "raise"])
def test_a_loss_scalers_skips_are_benign_and_count_as_steps(tmp_path, on_nan):
    keras.mixed_precision.set_global_policy("mixed_float16")
    model, callback = price_model(), NanCallback(tmp_path, on_nan=on_nan)
    fit(model, *prices(), callback)
    fit(model, *prices(), callback)
    run = run_in(tmp_path)
    assert int(model.optimizer.iterations.numpy()) < 20
    assert (run.attempts[0].status, run.attempts[0].last_step) == ("benign", 9)
    assert (run.attempts[1].last_step, run.incidents) == (19, [])


def test_a_scale_that_collapses_is_a_failure(tmp_path):
    x, y = prices(steps=40)
    x[4 * BATCH :] = 0.0
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(1, use_bias=False), layers.Lambda(lambda v: tf.sqrt(v * v), (1,), name="root")]
    )
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-4)), "mse", jit_compile=False)
    run = watched_fit(tmp_path, model, x, y)
    assert (run.status, run.origin.step, run.origin.phase, run.origin.tensor) == ("failed", 4, "backward", "root")


def test_gradients_that_the_user_repairs_are_no_alarm(tmp_path):
    class Repairing(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.sqrt(tf.square(self(data[0])) * 0.0))
            gradients = [tf.where(tf.math.is_finite(g), g, 0.0) for g in tape.gradient(loss, self.weights)]
            self.optimizer.apply(gradients, self.weights)
            return {"loss": loss}

    model = Repairing([keras.Input((4,)), layers.Dense(1)])
    model.compile("sgd", jit_compile=False)
    assert watched_fit(tmp_path, model, *prices(), on_nan="raise").status == "benign"
