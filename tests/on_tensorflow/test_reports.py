"""A fault from a public bug report, rewritten in small. It gets its op, its line and a remedy, and the remedy works."""

import keras
import numpy as np
import tensorflow as tf

from tests.on_tensorflow.support import BATCH, watched_fit


def test_a_loss_on_the_angle_of_a_complex_zero(tmp_path):
    """NEGU93/cvnn#12."""
    x = np.random.default_rng(0).uniform(1, 2, (4 * BATCH, 4)).astype("float32")
    x[2 * BATCH + 5] = 0

    def train(epsilon):
        def loss(y, prediction):
            return tf.square(tf.math.angle(tf.complex(prediction[:, 0] + epsilon, prediction[:, 1])) - y)

        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, use_bias=False)])
        model.compile("sgd", loss, jit_compile=False)
        return watched_fit(tmp_path / str(epsilon), model, x, x[:, 0] + 1)

    run = train(epsilon=0)
    origin = run.origin
    assert (origin.step, origin.phase, origin.rows) == (2, "backward", [5])
    assert "tf.math.angle(" in origin.source.code
    assert [advice.cause for advice in run.advice] == ["infinite_derivative"]
    assert train(epsilon=1e-12).origin is None
