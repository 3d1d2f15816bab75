"""Reads back what the summary ops wrote."""

from pathlib import Path

import numpy as np
import tensorflow as tf

import tb_nanplugin
from tb_nanplugin._records import model
from tb_nanplugin._records.codec import decode
from tb_nanplugin._records.read.files import read_entries, read_runs

NAN, INF = float("nan"), float("inf")


def only_run(logdir):
    tf.summary.flush()
    (run,) = tb_nanplugin.report(logdir).runs
    assert run.damage == []
    return run


def blame(logdir):
    origin = only_run(logdir).origin
    return origin.step, origin.tensor, origin.device


def records(logdir, kind):
    tf.summary.flush()
    decoded = (decode(entry.point) for entry in read_entries(str(logdir), ".") if entry.point)
    return [record for record in decoded if isinstance(record, kind)]


def logged_names(logdir):
    return [tensor.name for catalogue in records(logdir, model.Catalogue) for tensor in catalogue.tensors]


def spells(logdir):
    """By tensor name."""
    (run,) = read_runs(str(logdir))
    return {spell.tensor.name: spell for stream in run.streams for spell in stream.spells.values()}


def stock_values(logdir):
    """(step, value) for all that is not the plugin's."""
    tf.summary.flush()
    files = sorted(Path(logdir).glob("*tfevents*"))
    events = [event for file in files for event in tf.compat.v1.train.summary_iterator(str(file))]
    return [(e.step, value) for e in events for value in e.summary.value if not value.tag.startswith("_nan/")]


def histograms(logdir):
    return {value.tag: tf.make_ndarray(value.tensor) for _, value in stock_values(logdir)}


def planted(shape, index, value=NAN, dtype=np.float32):
    array = np.ones(shape, dtype)
    array[index] = value
    return array
