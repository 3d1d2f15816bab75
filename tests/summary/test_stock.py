"""What `report` makes of the logs of TensorFlow's own writers."""

import keras
import numpy as np
import tensorflow as tf

import tb_nanplugin
from tests.summary.logdirs import INF, NAN


def unwatched(logdir):
    (run,) = tb_nanplugin.report(logdir).unwatched
    return run


def test_scalars_histograms_and_the_managers_checkpoints(tmp_path):
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable(1.0)), tmp_path / "saved", None)
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        for step in range(12):
            tf.summary.scalar("loss", NAN if step >= 6 else 1.0, step)
            tf.summary.text("words", "nan", step)
            for tag, value in {"nan": NAN, "+inf": INF, "-inf": -INF, "fine": 1e38}.items():
                tf.summary.histogram(tag, [1, value if step >= 7 else 2.0], step)
            tf.summary.histogram("empty", tf.zeros(0), step)
            if step % 4 == 0:
                manager.save()
    writer.close()
    run = unwatched(tmp_path)
    expected = [("loss", 6, "nan"), ("nan", 7, None), ("+inf", 7, "+inf"), ("-inf", 7, "-inf")]
    assert [(series.tag, series.step, series.kind) for series in run.series] == expected
    assert (run.verdict, run.checkpoint) == ("loss is NaN from step 6", str(tmp_path / "saved" / "ckpt-2"))
    assert ".wrap(step)" in run.next_time


def test_a_tf1_writer(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session, v1.summary.FileWriter(tmp_path) as writer:
        v1.summary.scalar("loss", loss := v1.placeholder(tf.float32, []))
        v1.summary.histogram("empty", tf.zeros(0))
        merged = v1.summary.merge_all()
        for step, value in enumerate([1, INF, NAN]):
            writer.add_summary(session.run(merged, {loss: value}), step)
    run = unwatched(tmp_path)
    assert (run.verdict, run.facts) == ("loss is +Inf from step 1, and NaN at the end", [])


def test_keras_counts_epochs_and_saves_before_it_logs(tmp_path):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse")
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda n, _: n == 2 and model.set_weights([np.full((2, 1), NAN)])
        ),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch:02d}.weights.h5", save_weights_only=True),
        keras.callbacks.TensorBoard(tmp_path, histogram_freq=1, write_graph=False),
    ]
    data = np.ones((4, 2)), np.ones(4)
    model.fit(*data, epochs=4, validation_data=data, callbacks=callbacks, verbose=0)
    run = unwatched(tmp_path)
    assert (run.run, run.verdict) == (".", "epoch_loss is NaN from step 2")
    assert (run.checkpoint, run.next_time) == (
        str(tmp_path / "02.weights.h5"),
        f'tb_nanplugin.NanCallback("{tmp_path}")',
    )
