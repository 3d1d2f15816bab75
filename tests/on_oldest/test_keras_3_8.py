"""The main job on TensorFlow and TensorBoard 2.18 with Keras 3.8.0."""

import keras
import numpy as np
import pytest
import tensorboard
import tensorflow as tf

from tests.on_tensorflow import faults
from tests.on_tensorflow.support import all_finite, mirrored, place, price_model, prices, values_of, watched_fit


def test_these_are_the_oldest_supported_releases():
    assert (tf.__version__[:5], tensorboard.__version__[:5], keras.__version__) == ("2.18.", "2.18.", "3.8.0")


@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 4}], ids=str
)
def test_the_step_the_layer_and_the_op(tmp_path, options):
    origin = watched_fit(tmp_path, price_model(**options), *prices(zero_at=[6])).origin
    assert (*place(origin), origin.op, origin.rows) == (6, "forward", "log", "CPU:0", "Log", [5])


def test_a_backward_birth(tmp_path):
    origin = watched_fit(tmp_path, *faults.distance_of_zero(fixed=False)).origin
    assert (origin.step, origin.tensor, origin.op) == (4, "distance", "SqrtGrad")


def test_skip_on_two_replicas(tmp_path):
    with mirrored(2).scope():
        model = price_model()
    run = watched_fit(tmp_path, model, *prices(zero_at=[3], row=6), on_nan="skip")
    assert (run.status, run.origin.device) == ("recovered", "CPU:1")
    assert all_finite(values_of(model))


@pytest.mark.filterwarnings("ignore:The model does not have any trainable weights")
def test_the_loss_tracker_that_overflows_by_itself(tmp_path):
    with mirrored(4).scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
        model.compile("sgd", "mae")
    run = watched_fit(tmp_path, model, np.ones((560, 1), "float32"), np.full((560, 1), 0.5, "float32"))
    assert (run.origin.step, run.origin.phase, run.origin.tensor) == (63, "metric", "loss/total")
    assert "only a metric is broken" in run.verdict
