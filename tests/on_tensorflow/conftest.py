import gc
import logging
import os
import random

import numpy as np
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import tensorflow as tf

# Real replicas on one CPU. It must be set before TensorFlow's first op.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)

pytest.register_assert_rewrite("tests.on_tensorflow.support")


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.mixed_precision.set_global_policy("float32")
    # These seed Keras's initializers. TensorFlow's own seed would empty its cache of kernels, at 0.4 s a test.
    random.seed(0)
    np.random.seed(0)
    gc.freeze()  # TensorFlow takes longer to free a model's graphs than most tests take to run.


@pytest.fixture(autouse=True)
def no_contained_faults(request, caplog):
    """The watcher swallows its own faults, so a test would not see them otherwise."""
    caplog.set_level(logging.DEBUG, "tb_nanplugin")
    yield
    records = [record for record in caplog.get_records("call") if record.name == "tb_nanplugin"]
    faults = [record for record in records if record.exc_info or "does not run with" in record.getMessage()]
    if "expects_faults" not in request.fixturenames:
        assert not faults, logging.Formatter().format(faults[0])


@pytest.fixture
def expects_faults():
    pass


@pytest.fixture
def said(caplog):
    """The lines that the watcher has logged so far and that hold some text."""
    return lambda text="": [
        record.getMessage()
        for record in caplog.records
        if record.name == "tb_nanplugin" and record.levelno >= logging.INFO and text in record.getMessage()
    ]
