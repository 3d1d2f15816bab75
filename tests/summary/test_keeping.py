"""The first offender survives a kill, a restart and other writers, in a bounded amount of data."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tb_nanplugin import summary
from tb_nanplugin._records import model
from tb_nanplugin._records.read.files import read_entries
from tb_nanplugin._watch.summaries.shortcut import Shortcut
from tests.summary.logdirs import NAN, blame, only_run, records

KILLED = """
import os, signal, sys
import tensorflow as tf
from tb_nanplugin import summary

tf.config.threading.set_inter_op_parallelism_threads(1)  # Writing from a host function must not wait for a thread.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

def log(step):
    summary.histogram("x", tf.sqrt(tf.cast(6 - step, tf.float32)), step)

def on_second_replica(step):
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    summary.nonfinite("x", 1 / tf.cast(8 - step - replica, tf.float32), step)

def blip(step):
    summary.nonfinite("x", 1 / tf.cast(6 - step, tf.float32), step)

ways = {
    "eager": log,
    "function": tf.function(log, autograph=False),
    "replicas": tf.function(lambda step: strategy.run(on_second_replica, (step,)), autograph=False),
    "recovered": tf.function(blip, autograph=False),
}
writers = []
for name, way in ways.items():
    writers.append(tf.summary.create_file_writer(f"{sys.argv[1]}/{name}", max_queue=10**6))
    writers[-1].set_as_default()
    for step in tf.range(8):
        way(step)
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    writers.append(tf.compat.v1.summary.FileWriter(f"{sys.argv[1]}/v1"))
    writers[-1].add_summary(session.run(summary.v1.histogram("x", float("nan"))), 7)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_verdict_survives_sigkill(tmp_path):
    ended = subprocess.run([sys.executable, "-c", KILLED, tmp_path], capture_output=True, text=True, timeout=600)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    found = {run.run: (run.status, run.origin.step, run.origin.device) for run in tb_nanplugin.report(tmp_path).runs}
    assert found == {
        "eager": ("failed", 7, "CPU:0"),
        "function": ("failed", 7, "CPU:0"),
        "replicas": ("failed", 7, "CPU:1"),
        "recovered": ("recovered", 6, "CPU:0"),
        "v1": ("failed", 7, "CPU:0"),
    }


def test_the_first_offender_is_kept_when_the_step_then_raises(writer, tmp_path):
    @tf.function
    def step(x):
        summary.nonfinite("x", x, 3)
        return tf.debugging.check_numerics(x, "x")

    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.constant(NAN))
    assert blame(tmp_path) == (3, "x", "CPU:0")


def test_each_writer_is_an_attempt(tmp_path):
    def attempt(steps, bad):
        with tf.summary.create_file_writer(str(tmp_path)).as_default():
            for step in steps:
                summary.nonfinite("x", NAN if step >= bad else 1.0, step)
        return only_run(tmp_path)

    attempt(range(10), bad=7)
    assert attempt(range(5, 7), bad=99).origin.step == 7
    result = attempt(range(5, 12), bad=99)
    assert (result.status, len(result.attempts), result.incidents[0].origin.step) == ("finite", 3, 7)


def test_writers_that_take_turns_stay_apart(tmp_path):
    writers = {name: tf.summary.create_file_writer(str(tmp_path / name)) for name in ("a", "b")}
    for step in range(6):
        for (name, writer), bad in zip(writers.items(), (4, 2), strict=True):
            with writer.as_default():
                summary.nonfinite(name, NAN if step >= bad else 1.0, step)
    found = {run.run: (run.origin.step, run.origin.tensor) for run in tb_nanplugin.report(tmp_path).runs}
    assert found == {"a": (4, "a"), "b": (2, "b")}


def test_a_run_that_stays_nan_writes_few_masks_and_series(writer, tmp_path):
    @tf.function
    def train(x):
        for step in tf.range(10_000):
            summary.nonfinite("x", x, step)

    train(tf.constant(np.where(np.random.default_rng(0).random(2000) < 0.5, NAN, 1)))
    masks = sum(len(findings.findings) for findings in records(tmp_path, model.Findings))
    assert 0 < masks <= 30
    assert len({entry.tag for entry in read_entries(str(tmp_path), ".")}) < 100
    assert only_run(tmp_path).incidents[0].last_step == 9999


def test_importing_the_ops_imports_no_framework_and_a_call_says_what_is_missing():
    program = """
import sys
from tb_nanplugin import summary
assert callable(summary.v1.histogram) and not {"tensorflow", "keras", "torch", "jax"} & set(sys.modules)
sys.modules["tensorflow"] = None
summary.nonfinite("x", 1.0, 0)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs TensorFlow" in ended.stderr.splitlines()[-1]


@pytest.mark.parametrize("seed", range(10))
def test_the_shortcut_for_healthy_calls_changes_no_verdict(seed, tmp_path, monkeypatch):
    def log(logdir):
        random, step = np.random.default_rng(seed), 20
        with tf.summary.create_file_writer(str(logdir)).as_default():
            for _ in range(400):
                step += int(random.choice([0, 1, 5, -3], p=[0.6, 0.3, 0.07, 0.03]))
                value = random.choice([random.random(), 1e4, NAN, -np.inf], p=[0.96, 0.02, 0.01, 0.01])
                summary.nonfinite(str(random.choice(["a", "b", "c"])), value, step, expected="-inf")
        run = only_run(logdir)
        return run.verdict, run.incidents, run.harmless, [(a.first_step, a.last_step, a.tensors) for a in run.attempts]

    quick = log(tmp_path / "quick")
    monkeypatch.setattr(Shortcut, "take", lambda *_: None)
    assert log(tmp_path / "plain") == quick


def test_steady_growth_is_forecast_before_it_overflows(writer, tmp_path, warnings_said):
    for step in range(15):
        summary.nonfinite("x", tf.constant(2.0**step, tf.float16), step)
    (forecast,) = only_run(tmp_path).forecasts
    assert (forecast.tensor, forecast.overflow_step, len(warnings_said())) == ("x", 16, 1)
