"""`TPUStrategy` traces a step once for all replicas. No TPU is needed to trace it, and the CPU runs the rest."""

from types import SimpleNamespace

import keras
import pytest
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.observe.observer import StepObserver
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._watch.attach import open_core
from tb_nanplugin._watch.options import Options
from tests.on_tensorflow.support import Log, all_finite, mirrored, place, prices, values_of, watched_fit
from tests.on_tensorflow.test_loops import step_of

CORES = 2


class TwoCores(tf.distribute.cluster_resolver.SimpleClusterResolver):
    def get_tpu_system_metadata(self):
        devices = [SimpleNamespace(name=f"/job:localhost/replica:0/task:0/device:TPU:{core}") for core in range(CORES)]
        return tf.tpu.experimental.TPUSystemMetadata(CORES, 1, CORES, None, devices)


def build():
    model = keras.Sequential([keras.Input((4,)), Log(name="log"), keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=False)
    return model


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_each_core_writes_readings_of_its_own(tmp_path, on_nan):
    strategy = tf.distribute.TPUStrategy(TwoCores(tf.train.ClusterSpec({})))
    with strategy.scope():
        step = step_of(model := build())
    variables = Variables(core := open_core(Options(tmp_path, on_nan)), [model], [model.optimizer])
    observer = StepObserver(Watched(variables, 1, compiled=True), variables.coordinator)

    @tf.function(autograph=False)
    def function(x, y):
        return observer.coordinate(lambda: strategy.run(step, (x, y)))

    graph = function.get_concrete_function(*map(tf.constant, prices(steps=1))).graph
    core.close(interrupted=True)

    replicated = [op for op in graph.get_operations() if "_tpu_replicate" in op.node_def.attr]
    handles = [op.inputs[0] for op in replicated if op.type == "AssignVariableOp"]
    assert any(op.type == "L2Loss" for op in replicated)
    assert {handle.op.type for handle in handles} == {"TPUReplicatedInput"}  # No variable is one core's alone.
    rows = [handle.op for handle in handles if "tb_nanplugin" in handle.name]
    assert rows and not any(op.get_attr("is_mirrored_variable") for op in rows)
    assert variables.labels == ["TPU:0", "TPU:1"]


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_the_host_tells_the_cores_apart(tmp_path, monkeypatch, on_nan):
    monkeypatch.setattr("tb_nanplugin._adapters.tensorflow.observe.replicas.traces_once", lambda strategy: True)
    with mirrored(2).scope():
        model = build()
    origin = watched_fit(tmp_path, model, *prices(steps=4, zero_at=[2], row=6), on_nan=on_nan).origin
    assert (*place(origin), origin.devices, origin.batch_rows) == (2, "forward", "log", "CPU:1", ["CPU:1"], [6])
    assert (origin.replay, all_finite(values_of(model))) == ("unavailable", on_nan == "skip")
