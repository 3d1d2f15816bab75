"""What a real `tensorboard` serves of the ops' records, under both of its loaders."""

import math

import numpy as np
import pytest
import tensorflow as tf

from tb_nanplugin import summary
from tests.dashboard.servers import eventually, tensorboard, wait_for_report
from tests.summary.logdirs import INF, NAN

v1 = tf.compat.v1
LIMIT = np.finfo(np.float64).max
VALUES = [[1, 2, 3], [1, 2, NAN], [1, INF, -INF], [NAN], [], [LIMIT, -LIMIT]]
FINITE = [3, 2, 1, 0, 0, 2]


def log_on_replicas(logdir, steps, bad_step):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def replica(step):
        second = tf.distribute.get_replica_context().replica_id_in_sync_group == 1
        summary.nonfinite("input", 1.0, step)
        summary.nonfinite("logits", tf.where(second & (step == bad_step), NAN, 1.0), step)

    train = tf.function(lambda step: strategy.run(replica, (step,)))
    with tf.summary.create_file_writer(str(logdir)).as_default():
        for step in steps:
            train(tf.constant(step))


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    with tf.summary.create_file_writer(str(root / "v2")).as_default():
        for step, values in enumerate(VALUES):
            summary.histogram("x", np.array(values, float), step)
    with tf.Graph().as_default(), v1.Session() as session, v1.summary.FileWriter(root / "v1") as writer:
        summary.v1.histogram("x", x := v1.placeholder(tf.float64))
        for step, values in enumerate(VALUES):
            writer.add_summary(session.run(v1.summary.merge_all(), {x: values}), step)
    log_on_replicas(root / "sampled", range(1200), bad_step=737)
    log_on_replicas(root / "rewritten", range(8), bad_step=7)
    log_on_replicas(root / "rewritten", range(3, 6), bad_step=-1)
    return root


@pytest.fixture(scope="module", params=["true", "false"], ids=["fast loader", "python loader"])
def server(request, logdir):
    with tensorboard("--logdir", logdir, f"--load_fast={request.param}") as running:
        wait_for_report(running, logdir)
        yield running


def test_the_first_offender_survives_sampling_and_a_restart(server):
    origins = {run: server.ask("run", run=run)["verdict"] for run in server.runs()}
    assert origins["sampled"].startswith("first NaN at step 737 in logits on CPU:1")
    assert origins["rewritten"].startswith("first NaN at step 7 in logits on CPU:1")
    assert origins["v1"] == origins["v2"] and origins["v1"].startswith("first NaN at step 1 in x on CPU:0")


def test_the_heat_map_has_the_one_bad_step(server):
    steps, kinds = server.grid("sampled")
    assert [steps[row != 0].tolist() for row in kinds.values()] == [[], [737]]


@pytest.mark.parametrize("run", ["v1", "v2"])
def test_the_stock_tabs_show_the_finite_values(run, server):
    def complete(plugin):
        points = server.json(f"data/plugin/{plugin}/{plugin}", run=run, tag="x")
        assert len(points) == len(VALUES)
        return [rows for _, _, rows in points]

    histograms, distributions = eventually(lambda: complete("histograms")), complete("distributions")
    assert [sum(count for _, _, count in rows) for rows in histograms] == FINITE
    numbers = [number for rows in (*histograms, *distributions) for row in rows for number in row]
    assert all(math.isfinite(float(number)) for number in numbers)
    assert list(server.json("data/plugin/histograms/tags")[run]) == ["x"]
