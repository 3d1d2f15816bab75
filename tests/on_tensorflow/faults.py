"""Small runs that fail in the usual ways. With `fixed`, each applies the remedy that the verdict advises."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.on_tensorflow.support import BATCH, mirrored


def _data(steps=8, features=4):
    x = np.random.default_rng(1).normal(size=(steps * BATCH, features)).astype("float32")
    return x, x[:, :1] - x[:, 1:2]


def _model(*stack, optimizer="sgd", loss="mse", shape=(4,), **options):
    model = keras.Sequential([keras.Input(shape), *stack], name="net")
    model.compile(optimizer, loss, **{"jit_compile": False, **options})
    return model


def _lambda(function, name):
    return layers.Lambda(function, output_shape=lambda shape: shape, name=name)


def nan_in_the_data(fixed):
    """The `where` turns the NaN into 0, so the loss stays finite over a dead kernel."""
    x, y = _data()
    x[5 * BATCH + 3, 2] = np.nan
    rectify = _lambda(lambda z: tf.where(z > 0, z, 0.0), "rectify")
    model = _model(layers.Dense(8, name="hidden"), rectify, layers.Dense(1, name="head"))
    return model, np.nan_to_num(x) if fixed else x, y


def log_of_zero(fixed):
    x, y = _data()
    x[3 * BATCH + 1, 0] = 0.0
    log = _lambda(lambda v: tf.math.log(tf.maximum(tf.abs(v), 1e-7 if fixed else 0.0)), "log")
    return _model(log, layers.Dense(1)), x, y


def mean_over_no_labels(fixed):
    def labelled_mean(y, predicted):
        labelled = tf.cast(y != 0, tf.float32)
        count = tf.maximum(tf.reduce_sum(labelled), 1e-7) if fixed else tf.reduce_sum(labelled)
        return tf.reduce_sum(tf.square(y - predicted) * labelled) / count

    x, y = _data()
    y[4 * BATCH : 5 * BATCH] = 0.0
    return _model(layers.Dense(1), loss=labelled_mean), x, y


def root_of_a_negative(fixed):
    x, y = _data()
    x = np.abs(x)
    x[2 * BATCH, 1] = -1.0
    root = _lambda(lambda v: tf.sqrt(tf.maximum(v, 0.0) if fixed else v), "root")
    return _model(root, layers.Dense(1)), x, y


def distance_of_zero(fixed):
    def distance(pair):
        return tf.sqrt(tf.reduce_sum(tf.square(pair[0] - pair[1]), -1, keepdims=True) + (1e-12 if fixed else 0.0))

    left, y = _data()
    right = left + 1
    right[4 * BATCH + 3] = left[4 * BATCH + 3]
    inputs, embed = [keras.Input((4,)), keras.Input((4,))], layers.Dense(4, name="embed")
    y[4 * BATCH + 3] = 1.0
    model = keras.Model(inputs, layers.Lambda(distance, (1,), name="distance")([embed(side) for side in inputs]))
    model.compile("sgd", "mse", jit_compile=False)
    return model, [left, right], y


def where_trap(fixed):
    def log_where_positive(v):
        ok = v > 0
        return tf.where(ok, tf.math.log(tf.where(ok, v, 1.0) if fixed else v), 0.0)

    x, y = _data()
    x = np.abs(x) + 0.5
    x[6 * BATCH + 2] = 0.0
    scale = layers.Dense(4, use_bias=False, kernel_initializer="ones")
    return _model(scale, _lambda(log_where_positive, "safe_log"), layers.Dense(1)), x, y


def exp_overflow(fixed):
    x, y = _data()
    x[6 * BATCH + 4] = 200.0
    exp = _lambda(lambda v: tf.exp(tf.minimum(v, 10.0) if fixed else v), "variance")
    return _model(exp, layers.Dense(1)), x, y


def float16_range(fixed):
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, y = _data()
    x[:, 0] = 1200.0 * np.arange(len(x))
    encoder = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, name="proj"), layers.LayerNormalization()], name="encoder"
    )
    return _model(encoder, layers.Dense(1, dtype="float32")), x / 1e4 if fixed else x, y


def fully_masked_row(fixed):
    """Every batch holds harmless -Inf; one row of batch 5 holds nothing else."""
    x, y = _data()
    x = np.abs(x)
    x[:, 3] = x[5 * BATCH + 6] = 0.0
    mask = _lambda(lambda v: tf.where(v == 0, -1e9 if fixed else -np.inf, v), "mask")
    return _model(mask, layers.Softmax(name="attend"), layers.Dense(1)), x, y


def diverging_learning_rate(fixed):
    x, y = _data(steps=16)
    return _model(layers.Dense(1, name="line"), optimizer=keras.optimizers.SGD(1e-5 if fixed else 0.01)), 100 * x, y


def epsilon_lost_in_float16(fixed):
    keras.mixed_precision.set_global_policy("float16")
    x, y = _data()
    x[:BATCH, 3] = 0.0
    adam = keras.optimizers.Adam(0.01, epsilon=1e-3 if fixed else 1e-8)
    return _model(layers.Dense(1, name="line"), optimizer=adam), x, y + 4


def poisoned_statistics(fixed):
    x, y = _data()
    x[4 * BATCH + 5, 0] = 1e20
    return _model(layers.BatchNormalization(name="norm"), layers.Dense(1)), np.clip(x, -9, 9) if fixed else x, y


class _Recall(keras.metrics.Metric):
    def __init__(self, divide):
        super().__init__(name="recall")
        self.divide = divide
        self.hits, self.positives = (self.add_weight((), "zeros", name=name) for name in ("hits", "positives"))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.hits.assign_add(tf.reduce_sum(tf.cast((y_true > 99) & (y_pred > 99), tf.float32)))
        self.positives.assign_add(tf.reduce_sum(tf.cast(y_true > 99, tf.float32)))

    def result(self):
        return self.divide(self.hits, self.positives)


def metric_zero_by_zero(fixed):
    return _model(layers.Dense(1), metrics=[_Recall(tf.math.divide_no_nan if fixed else tf.divide)]), *_data()


def runaway_accumulator(fixed):
    class ErrorSum(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="error_sum")
            shared = keras.Variable(0.0, trainable=False, aggregation="sum", name="total")
            self.total = self.add_variable((), "zeros", name="total") if fixed else shared

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.total.assign_add(tf.reduce_sum(tf.abs(y_true - y_pred)))

        def result(self):
            return self.total

    with mirrored(4).scope():
        line = layers.Dense(1, kernel_initializer="zeros")
        model = _model(line, optimizer=keras.optimizers.SGD(1e-4), metrics=[ErrorSum()])
    return model, np.ones((66 * BATCH, 4), "float32"), np.full((66 * BATCH, 1), 0.5, "float32")


def fails_only_under_xla(fixed):
    """The gradient of a norm at zero is 0 with TensorFlow's own kernel, and NaN under XLA."""
    x, y = _data()
    x[3 * BATCH + 5] = 0.0
    unit = _lambda(lambda h: h / (tf.sqrt(tf.reduce_sum(h * h, -1, keepdims=True)) + 1e-3), "unit")
    return _model(layers.Dense(6, use_bias=False), unit, layers.Dense(1), jit_compile=not fixed), x, y
