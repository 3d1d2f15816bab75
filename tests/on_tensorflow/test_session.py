"""`watch` on the session of a TF1 graph."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tests.on_tensorflow.support import all_finite, assert_identical, run_in

v1 = tf.compat.v1
STEP, ROW = 3, 1


def take_log(h):
    return tf.math.log(h)


def take_root(h):
    return tf.sqrt(h)


def build(function, optimizer=None, use_resource=True):
    with tf.Graph().as_default() as graph:
        v1.set_random_seed(0)
        x = v1.placeholder(tf.float32, [None, 2], "x")
        kernel = v1.get_variable("kernel", initializer=np.ones((2, 1), "float32"), use_resource=use_resource)
        with tf.name_scope("middle"):
            result = function(tf.abs(x @ kernel))
        loss = tf.reduce_mean(result) + tf.reduce_sum(kernel**2)
        optimizer = optimizer() if optimizer else v1.train.MomentumOptimizer(0.01, 0.5)
        train = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        start = v1.global_variables_initializer()
    return SimpleNamespace(**locals())


def batches(value=0.0, columns=slice(None)):
    data = np.ones((6, 2, 2), "float32")
    data[STEP, ROW, columns] = value
    return data


def train(logdir, model, data, **options):
    with v1.Session(graph=model.graph) as session:
        with tb_nanplugin.watch(logdir, session, **options):
            session.run(model.start)
            for batch in data:
                assert session.run({"train": model.train}, {model.x: batch}) == {"train": None}
        assert "run" not in vars(session)
        return run_in(logdir), session.run(model.graph.get_collection("variables"))


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize(
    ("function", "phase", "op"), [(take_log, "forward", "Log"), (take_root, "backward", "SqrtGrad")]
)
def test_the_op_and_the_line_that_built_it(tmp_path, function, phase, op, use_resource):
    run, _ = train(tmp_path, build(function, use_resource=use_resource), batches())
    origin = run.origin
    assert (run.status, origin.step, origin.tensor, origin.phase, origin.op) == ("failed", STEP, "middle", phase, op)
    assert (origin.source.function, origin.rows) == (function.__name__, [ROW])


def test_a_bad_feed_is_an_input(tmp_path):
    origin = train(tmp_path, build(take_log), batches(np.nan, 1))[0].origin
    assert (origin.tensor, origin.phase, origin.rows, origin.columns) == ("x", "input", [ROW], [1])


def test_a_skipped_step_and_its_replay_leave_nothing(tmp_path):
    run, values = train(tmp_path / "skip", build(take_log), batches(), on_nan="skip")
    healthy, expected = train(tmp_path / "plain", build(take_log), np.delete(batches(), STEP, 0), replay=False)
    assert (run.status, run.origin.op, healthy.status) == ("recovered", "Log", "finite")
    assert_identical(values, expected)


def test_a_birth_in_the_update(tmp_path):
    model = build(lambda h: -h, lambda: v1.train.RMSPropOptimizer(0.01, decay=0.0, epsilon=0.0))
    run, values = train(tmp_path, model, 2 * np.ones((2, 2, 2), "float32"), on_nan="stop")
    origin = run.origin
    assert (origin.step, origin.tensor, origin.phase, origin.op) == (0, "kernel", "update", "ResourceApplyRMSProp")
    assert all_finite(values)


def test_a_bad_learning_rate(tmp_path):
    def optimizer():
        step = tf.cast(v1.train.get_or_create_global_step(), tf.float32)
        return v1.train.GradientDescentOptimizer(0.01 * tf.sqrt(STEP - 0.5 - step))

    origin = train(tmp_path, build(tf.identity, optimizer), batches(1.0))[0].origin
    assert (origin.step, origin.tensor, origin.op, origin.source.function) == (
        STEP,
        "learning_rate",
        "Sqrt",
        "optimizer",
    )


def test_the_draws_of_the_failing_step_are_kept(tmp_path):
    model = build(lambda h: h * tf.sqrt(tf.random.uniform(tf.shape(h)) - 0.02))
    assert train(tmp_path, model, np.ones((500, 2, 2), "float32"), on_nan="stop")[0].origin.op == "Sqrt"


def test_a_monitored_session_and_a_run_with_no_loss(tmp_path):
    model = build(take_log)
    with model.graph.as_default(), v1.train.MonitoredSession() as session, tb_nanplugin.watch(tmp_path, session):
        for batch in batches():
            session.run(model.result, {model.x: batch})
        assert model.graph.finalized
    origin = run_in(tmp_path).origin
    assert (origin.batch, origin.inference, origin.op) == (STEP + 1, True, "Log")
