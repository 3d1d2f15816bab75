"""The examples in docs/summary.md."""

import numpy as np
import tensorflow as tf

import tb_nanplugin
from tests.manual import examples, run

EAGER, TF1, _ = examples("summary.md")


def origin():
    (found,) = tb_nanplugin.report("logs").runs
    return found.origin.step, found.origin.tensor


def test_the_op(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(EAGER, tf=tf, logits=tf.constant([1, np.nan]), mask=tf.constant([0, -np.inf]), step=7)
    assert origin() == (7, "logits")


def test_a_tf1_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session, v1.summary.FileWriter("logs") as writer:
        logits = v1.placeholder(tf.float32, [2])
        given = {"session": session, "writer": writer, "weights": tf.ones(3), "logits": logits}
        run(TF1, **given, tf=tf, summary=tb_nanplugin.summary, feed={logits: [1, np.inf]}, step=7)
    assert origin() == (7, "logits")
