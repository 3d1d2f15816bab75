"""The models whose steps the Keras benchmark times, each with one batch."""

from __future__ import annotations

import keras
import numpy as np
from keras import layers

Workload = tuple[keras.Model, np.ndarray, np.ndarray]


def mlp() -> Workload:
    hidden = [layers.Dense(1024, activation="relu") for _ in range(3)]
    model = keras.Sequential([keras.Input((1024,)), *hidden, layers.Dense(10)])
    return model, _normal(256, 1024), _labels(10, 256)


def cnn() -> Workload:
    model = keras.Sequential([keras.Input((32, 32, 3))])
    for filters in (32, 64, 128):
        for layer in (layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()):
            model.add(layer)
        model.add(layers.MaxPooling2D() if filters < 128 else layers.GlobalAveragePooling2D())
    model.add(layers.Dense(10))
    return model, _normal(32, 32, 32, 3), _labels(10, 32)


def transformer() -> Workload:
    tokens = keras.Input((64,), dtype="int32")
    h = layers.Embedding(1000, 256)(tokens)
    for _ in range(3):
        h = layers.LayerNormalization()(h + layers.MultiHeadAttention(4, 64)(h, h))
        h = layers.LayerNormalization()(h + layers.Dense(256)(layers.Dense(1024, activation="gelu")(h)))
    return keras.Model(tokens, layers.Dense(1000)(h)), _labels(1000, 16, 64), _labels(1000, 16, 64)


def tiny() -> Workload:
    model = keras.Sequential([keras.Input((16,)), layers.Dense(16, activation="relu"), layers.Dense(10)])
    return model, _normal(32, 16), _labels(10, 32)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _labels(classes: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(classes, size=shape, dtype=np.int32)
