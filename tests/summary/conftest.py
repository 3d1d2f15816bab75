import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest
import tensorflow as tf

from tb_nanplugin._watch.summaries import streams

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture
def writer(tmp_path):
    """The default writer, for `tmp_path`."""
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        yield writer
    writer.close()


@pytest.fixture
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture(params=["eager", "function"])
def run(request):
    """Decorates a function so that it runs eagerly, or as a graph."""
    return tf.function if request.param == "function" else lambda function: function


@pytest.fixture(autouse=True)
def warnings_said(caplog):
    """Takes the warnings so far. One that a test leaves fails it, since a fault of the op's is only a warning."""
    streams._warned.clear()
    taken = []

    def take():
        records = [record for record in caplog.get_records("call") if record.name == "tb_nanplugin"]
        fresh = [record.getMessage() for record in records if record.levelname == "WARNING" and record not in taken]
        taken.extend(records)
        return fresh

    yield take
    assert take() == []
