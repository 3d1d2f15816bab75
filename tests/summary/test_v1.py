"""Sessions: `summary.v1` with `merge_all` and `FileWriter`, and the TF2 ops with a writer made for a graph."""

import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tb_nanplugin import summary
from tb_nanplugin._records import model
from tests.summary.logdirs import INF, NAN, blame, histograms, only_run, stock_values

v1 = tf.compat.v1
each_op = pytest.mark.parametrize("op", [summary.v1.nonfinite, summary.v1.histogram])


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        yield session


@each_op
def test_the_step_is_the_one_given_to_the_writer(op, session, tmp_path):
    x = v1.placeholder(tf.float32, [None, 2])
    op("x", x)
    with tf.device("CPU:1"), v1.name_scope("layer"):
        op("logits", tf.math.log(x))
    v1.summary.scalar("average", tf.reduce_mean(x))
    merged, writer = v1.summary.merge_all(), v1.summary.FileWriter(tmp_path)
    for step in range(1, 50):
        result = session.run(merged, {x: [[1, 1], [25 - step, 1]]})
        if step % 10 == 0:
            writer.add_summary(result, step)
        if step == 30:  # With no flush: the first offender does not wait for one.
            assert blame(tmp_path) == (30, "layer/logits", "CPU:1")
    writer.close()
    result = only_run(tmp_path)
    origin = result.origin
    assert (origin.step_range, origin.counts, origin.first_index) == ([21, 30], model.Counts(nan=1), [1, 0])
    assert (result.status, result.incidents[0].last_step) == ("failed", 40)
    assert [step for step, value in stock_values(tmp_path) if value.tag == "average"] == [10, 20, 30, 40]


def test_one_op_may_feed_several_writers(session, tmp_path):
    x = v1.placeholder(tf.float32)
    summary.v1.nonfinite("x", x)
    merged = v1.summary.merge_all()
    with v1.summary.FileWriter(tmp_path / "fit") as fit, v1.summary.FileWriter(tmp_path / "test") as test:
        for step in range(5):
            fit.add_summary(session.run(merged, {x: 1}), step)
            test.add_summary(v1.Summary.FromString(session.run(merged, {x: INF if step == 2 else 1})), np.int64(step))
    test, fit = tb_nanplugin.report(tmp_path).runs
    assert (fit.status, test.status, test.origin.step) == ("finite", "recovered", 2)


def test_under_a_monitored_session(tmp_path):
    with tf.Graph().as_default():
        step = v1.train.get_or_create_global_step()
        weight = v1.get_variable("weight", initializer=[1e30])
        summary.v1.histogram("weights", weight)
        train = tf.group(weight.assign(weight * 1000), step.assign_add(1))
        hook = v1.train.SummarySaverHook(1, output_dir=str(tmp_path), summary_op=v1.summary.merge_all())
        with v1.train.MonitoredSession(hooks=[hook]) as session:
            for _ in range(8):
                session.run(train)
    v1.summary.FileWriterCache.clear()
    first_empty = min(step for step, value in stock_values(tmp_path) if value.HasField("histo") and not value.histo.num)
    assert blame(tmp_path) == (first_empty, "weights", "CPU:0")


@pytest.mark.parametrize("holes", [[], [NAN, INF, -INF]])
def test_the_histogram_is_the_stock_one_of_the_finite_values(holes):
    def build(op, values):
        with tf.Graph().as_default(), v1.Session() as session, v1.name_scope("scope"):
            op("a b", tf.constant(values), family="family")
            op("twice", tf.constant(values))
            op("twice", tf.constant(values), ["elsewhere"])
            merged = session.run([v1.summary.merge_all(), v1.summary.merge_all("elsewhere")])
            return [[value for value in v1.Summary.FromString(data).value if value.tag] for data in merged]

    assert build(summary.v1.histogram, [*holes, 1.0, 2.0, 7.5]) == build(v1.summary.histogram, [1.0, 2.0, 7.5])


def test_no_value_kills_the_run(session, tmp_path):
    limit = np.finfo(np.float64).max
    fine = [tf.constant([limit, -limit], tf.float64), tf.zeros([0]), tf.constant(3), tf.constant([6e4] * 9, tf.float16)]
    for number, values in enumerate(fine):
        summary.v1.histogram(f"fine{number}", values)
    summary.v1.histogram("mask", tf.constant([-INF]), expected="-inf")
    summary.v1.histogram("sparse", tf.SparseTensor([[4, 2]], tf.constant([NAN], tf.bfloat16), [5, 5]))
    with v1.summary.FileWriter(tmp_path) as writer:
        writer.add_summary(session.run(v1.summary.merge_all()), 0)
    assert (blame(tmp_path), only_run(tmp_path).origin.first_index) == ((0, "sparse", "CPU:0"), [4, 2])
    assert [value.histo.num for _, value in stock_values(tmp_path)] == [2, 0, 1, 9, 0, 0]


def test_text_gets_a_type_error_that_names_the_summary(session):
    with pytest.raises(TypeError, match=r"summary.v1.histogram\('words'\)"):
        summary.v1.histogram("words", v1.placeholder(tf.string))


def test_every_replica_records(session, tmp_path):
    def replica():
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        summary.v1.histogram("x", 1 / tf.cast(1 - number, tf.float32))

    tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).run(replica)
    with v1.summary.FileWriter(tmp_path) as writer:
        writer.add_summary(session.run(v1.summary.merge_all()), 3)
    assert blame(tmp_path) == (3, "x", "CPU:1")
    assert [value.tag for _, value in stock_values(tmp_path)] == ["x"]


def test_under_a_tf2_writer_it_forwards_as_the_stock_op_does(run, writer, tmp_path):
    with writer.as_default(step=6):
        run(lambda: summary.v1.histogram("ours", [1, NAN], family="family"))()
        run(lambda: v1.summary.histogram("stock", [1.0], family="family"))()
    assert blame(tmp_path) == (6, "family/family/ours", "CPU:0")
    assert list(histograms(tmp_path)) == ["family/family/ours", "family/family/stock"]


def test_tf2_ops_in_a_session_keep_the_order_of_the_graph(session, tmp_path):
    x, step = v1.placeholder(tf.float32), v1.placeholder(tf.int64, [])
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        first, second = summary.histogram("first", x, step), summary.nonfinite("second", x, step)
    assert v1.summary.all_v2_summary_ops() == [first, second]
    session.run(writer.init())
    for number in range(4):
        for op in (second, first):
            session.run(op, {x: NAN if number >= 2 else 1, step: number})
    assert blame(tmp_path) == (2, "first", "CPU:0")
