"""Logs with the summary op, in a process of its own so that the tests need not import TensorFlow."""

import os
import signal
import sys

import numpy as np
import tensorflow as tf

from tb_nanplugin import summary


def log(directory, steps, bad_steps):
    writer = tf.summary.create_file_writer(os.path.join(sys.argv[1], directory))
    with writer.as_default():
        for step in steps:
            values = np.full((3, 4), 1.0 + step, np.float32)
            values[1, 2] = np.nan if step in bad_steps else 0
            tf.summary.scalar("learning_rate", 0.1, step=step)
            summary.histogram("logits", values, step=step)
    return writer


log("op/sampled", range(1500), {737}).close()
log("op/purged", range(20), range(12, 20)).close()
log("op/split/train", range(10), ()).close()
log("op/split/validation", [0, 5, 9], {9}).close()
still_open = log("op/killed", range(8), {7})
os.kill(os.getpid(), signal.SIGKILL)
