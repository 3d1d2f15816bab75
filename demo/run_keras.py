"""Four small Keras runs: one healthy, and three that fail in different ways. Each is watched by one line."""

from __future__ import annotations

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tb_nanplugin

BATCH, STEPS = 16, 120


class LogPrices(layers.Layer):
    def call(self, prices: tf.Tensor) -> tf.Tensor:
        return tf.math.log(prices)


class Attention(layers.Layer):
    """Its softmax is written out by hand, and so lacks the usual subtraction of the maximum."""

    def __init__(self, **kwargs: str) -> None:
        super().__init__(**kwargs)
        self.query, self.key = layers.Dense(8, name="query"), layers.Dense(8, name="key")

    def call(self, days: tf.Tensor, sharpness: tf.Tensor) -> tf.Tensor:
        scores = tf.matmul(self.query(days), self.key(days), transpose_b=True) * sharpness[:, :, None]
        weights = tf.exp(scores)
        return tf.matmul(weights / tf.reduce_sum(weights, -1, keepdims=True), days)


def build_model(optimizer: keras.optimizers.Optimizer) -> keras.Model:
    keras.utils.set_random_seed(0)
    prices, sharpness = keras.Input((12, 6), name="prices"), keras.Input((1,), name="sharpness")
    days = layers.Dense(16, name="embed")(LogPrices(name="log_prices")(prices))
    days = Attention(name="attention")(layers.LayerNormalization(name="norm")(days), sharpness)
    hidden = layers.Dense(32, activation="relu", name="hidden")(layers.Flatten(name="flatten")(days))
    model = keras.Model({"prices": prices, "sharpness": sharpness}, layers.Dense(1, name="head")(hidden))
    model.compile(optimizer, "mse", metrics=["mae"], jit_compile=False)
    return model


def make_data() -> tuple[dict[str, np.ndarray], np.ndarray]:
    prices = np.random.default_rng(0).uniform(0.5, 2, (STEPS * BATCH, 12, 6)).astype("float32")
    return {"prices": prices, "sharpness": np.full((len(prices), 1), 0.05, "float32")}, prices[:, -1, :1].copy()


def fit(logdir: Path, model: keras.Model, x: dict[str, np.ndarray], y: np.ndarray) -> None:
    model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0, callbacks=[tb_nanplugin.NanCallback(logdir)])


def train(logdir: Path) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

    fit(logdir / "baseline", build_model(keras.optimizers.Adam(0.003)), *make_data())

    x, y = make_data()
    x["sharpness"] *= np.repeat(1.12 ** np.arange(STEPS), BATCH)[:, None]  # A temperature that is annealed too far.
    fit(logdir / "annealed-attention", build_model(keras.optimizers.Adam(0.003)), x, y)

    x, y = make_data()
    x["prices"][83 * BATCH + 11, 4, 2] = 0.0  # Rows 8 to 15 of each batch go to the second replica.
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = build_model(keras.optimizers.Adam(0.003))
    fit(logdir / "two-replicas", model, x, y)

    x, y = make_data()
    y[97 * BATCH + 3] = np.nan
    fit(logdir / "missing-label", build_model(keras.optimizers.Adam(0.003)), x, y)
