import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tb_nanplugin

BATCH = 8


class Log(layers.Layer):
    def call(self, values):
        return tf.math.log(values)


def prices(steps=10, zero_at=(), row=5):
    """Positive features, but for a zero in one row of each batch in `zero_at`."""
    x = np.random.default_rng(0).uniform(1, 9, (steps * BATCH, 4)).astype("float32")
    y = x[:, :1].copy()
    for step in zero_at:
        x[step * BATCH + row, 2] = 0.0
    return x, y


def price_model(optimizer="sgd", **compile_options):
    """Takes the log of its input. A test's time goes into tracing, and this takes a third of `full_model`'s."""
    model = keras.Sequential([keras.Input((4,)), Log(name="log"), layers.Dense(1, name="head")], name="net")
    model.compile(optimizer, "mse", **{"jit_compile": False, **compile_options})
    return model


def full_model(**compile_options):
    """Takes the log of its input too, and has slots, running statistics, a random stream and a metric."""
    model = keras.Sequential(
        [
            keras.Input((4,)),
            Log(name="log"),
            layers.Dense(8, name="hidden"),
            layers.BatchNormalization(name="norm"),
            layers.Dropout(0.25, name="drop"),
            layers.Dense(1, name="head"),
        ],
        name="net",
    )
    model.compile("adam", "mse", metrics=["mae"], **{"jit_compile": False, **compile_options})
    return model


def fit(model, x, y, *callbacks, **options):
    return model.fit(
        x, y, callbacks=list(callbacks), **{"batch_size": BATCH, "shuffle": False, "verbose": 0, **options}
    )


def watched_fit(logdir, model, x, y, **options):
    """Returns the run's report."""
    fit(model, x, y, tb_nanplugin.NanCallback(logdir, **options))
    return run_in(logdir)


def run_in(logdir):
    (run,) = tb_nanplugin.report(logdir).runs
    return run


def place(origin):
    return origin.step, origin.phase, origin.tensor, origin.device


def values_of(model):
    """Weights, state and the optimizer's variables."""
    return [np.array(variable.numpy()) for variable in (*model.weights, *model.optimizer.variables)]


def assert_identical(actual, expected):
    assert [array.tobytes() for array in actual] == [array.tobytes() for array in expected]


def all_finite(arrays):
    return all(np.isfinite(array).all() for array in arrays)


@functools.cache
def mirrored(replicas):
    """A process has room for one strategy's collectives, so only the one with two replicas uses them."""
    reduction = None if replicas == 2 else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(replicas)], reduction)
