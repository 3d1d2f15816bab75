"""Watching, and replaying, change nothing."""

import gc
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tb_nanplugin import NanCallback
from tests.on_tensorflow.support import (
    BATCH,
    assert_identical,
    fit,
    full_model,
    mirrored,
    price_model,
    prices,
    run_in,
    values_of,
    watched_fit,
)

HOOKED = [
    (keras.layers.Layer, "__call__"),
    (tf.GradientTape, "gradient"),
    (keras.optimizers.Adam, "apply"),
    (keras.metrics.Metric, "__getattribute__"),
]
ORIGINALS = [getattr(*method) for method in HOOKED]


def seeded(build):
    keras.utils.set_random_seed(0)
    return build()


def replicated():
    with mirrored(2).scope():
        return full_model()


@pytest.mark.parametrize(
    "build",
    [full_model, lambda: full_model(run_eagerly=True), lambda: full_model(steps_per_execution=4), replicated],
    ids=["graph", "eager", "several steps", "replicas"],
)
def test_training_is_bit_identical(tmp_path, build):
    data, options = prices(steps=6), {"epochs": 2, "validation_data": prices(steps=2, zero_at=[1])}
    plain_history = fit(plain := seeded(build), *data, **options).history
    for on_nan in ("continue", "skip"):
        history = fit(watched := seeded(build), *data, NanCallback(tmp_path / on_nan, on_nan=on_nan), **options).history
        assert run_in(tmp_path / on_nan).origin.replay == "reproduced"
        assert_identical(values_of(watched), values_of(plain))
        assert history["loss"] == plain_history["loss"]


def test_the_model_saves_the_same_and_is_left_as_it_was(tmp_path):
    def contents(path):
        with zipfile.ZipFile(path) as archive:
            return archive.read("config.json"), len(archive.read("model.weights.h5"))

    model = price_model("adam")
    fit(model, *prices())
    before = dict(vars(model))
    during = keras.callbacks.ModelCheckpoint(tmp_path / "during.keras")
    fit(model, *prices(), NanCallback(tmp_path / "run"), during)
    model.save(tmp_path / "after.keras")
    assert contents(tmp_path / "during.keras") == contents(tmp_path / "after.keras")
    assert {name for name, value in vars(model).items() if before.get(name, name) is not value} == {"history"}
    assert [getattr(*method) for method in HOOKED] == ORIGINALS


def test_the_loop_in_the_graph_holds_no_iterator(tmp_path):
    def alive():
        return sum(issubclass(type(each), tf.data.Iterator) for each in gc.get_objects())

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False, steps_per_execution=2)
    gc.disable()
    try:
        before = alive()
        fit(model, *prices(steps=2), NanCallback(tmp_path), epochs=2)
        assert alive() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("error", "next_fit"),
    [(KeyboardInterrupt, "plain"), (KeyboardInterrupt, "watched"), (RuntimeError, "another model")],
)
def test_an_interrupted_fit_leaves_nothing_behind(tmp_path, error, next_fit):
    def interrupt(epoch, logs):
        raise error

    model = price_model()
    with pytest.raises(error):
        fit(model, *prices(steps=3), keras.callbacks.LambdaCallback(on_epoch_end=interrupt), NanCallback(tmp_path))
    model = price_model() if next_fit == "another model" else model
    fit(model, *prices(steps=2), *[NanCallback(tmp_path)] * (next_fit != "plain"))
    attempts = run_in(tmp_path).attempts
    assert (attempts[0].last_step, attempts[0].ended) == (2, "interrupted")
    assert [attempt.tensors for attempt in attempts[1:]] == [attempts[0].tensors] * (next_fit != "plain")
    assert "make_train_function" not in vars(model)
    assert [path.name for path in tmp_path.iterdir()] == ["nan"]


def test_the_users_own_error_comes_through_as_it_is(tmp_path):
    model = price_model()
    with pytest.raises(ValueError, match=r"incompatible|Invalid input shape"):
        fit(model, np.ones((BATCH, 3), "float32"), np.ones((BATCH, 1)), NanCallback(tmp_path))
    assert [getattr(*method) for method in HOOKED] == ORIGINALS


@pytest.mark.parametrize("traced", [True, False])
def test_a_replay_moves_no_variable_summary_or_random_stream(tmp_path, traced):
    def train(wrap, name):
        model, calls, generator = seeded(full_model), tf.Variable(0), tf.random.Generator.from_seed(1)
        writer = tf.summary.create_file_writer(str(tmp_path / name))

        def step(x):
            calls.assign_add(1)
            noise = tf.stack([generator.normal([]), tf.random.normal([], seed=3), tf.random.uniform([])])
            tf.summary.scalar("noise", noise[0], tf.cast(calls, tf.int64))
            return noise, tf.reduce_mean(model(x, training=True)) / tf.cast(calls - 3, tf.float32)

        with writer.as_default(), tb_nanplugin.watch(tmp_path / "run" / name, model) as watcher:
            step = tf.function(step) if traced else step
            step = watcher.wrap(step) if wrap else step
            noises = [step(x)[0].numpy() for x in np.split(prices(steps=5)[0], 5)]
        writer.close()
        events = sum(1 for _ in tf.data.TFRecordDataset(list(map(str, (tmp_path / name).iterdir()))))
        return [*noises, calls.numpy(), np.array(events), *(variable.numpy() for variable in model.variables)]

    assert_identical(train(True, "watched"), train(False, "plain"))
    origin = run_in(tmp_path / "run" / "watched").origin
    assert (origin.op, origin.operands[1]) == ("RealDiv", "0.0")


def test_a_fault_from_a_random_stream_is_not_laid_on_the_compiler(tmp_path):
    model = price_model()

    @tf.function
    def step(x):
        draw = tf.cond(x[0, 0] > 0, lambda: tf.random.uniform([], seed=5), lambda: 2.0)  # No draw is kept in a branch.
        return tf.reduce_mean(model(x)) + tf.math.log(tf.abs(draw - first))

    tf.random.set_seed(1)
    first = tf.function(lambda: tf.random.uniform([], seed=5))()
    tf.random.set_seed(1)
    with tb_nanplugin.watch(tmp_path, model) as watcher:
        watcher.wrap(step)(prices(steps=1)[0])
    origin = run_in(tmp_path).origin
    assert (origin.replay, origin.tensor) == ("unavailable", "loss")
    assert "random" in origin.replay_reason


def test_over_the_budget_there_is_no_copy_and_the_verdict_stands(tmp_path, said, monkeypatch):
    monkeypatch.setattr("tb_nanplugin._watch.replay.policy.BUDGET_BYTES", 10)
    origin = watched_fit(tmp_path, price_model(), *prices(zero_at=[4])).origin
    assert (origin.tensor, origin.counts.neginf, origin.replay) == ("log", 1, "unavailable")
    assert "budget" in origin.replay_reason
    assert "there will be no replay" in said()[0]


def test_a_replay_has_a_time_limit(tmp_path, monkeypatch, expects_faults):
    monkeypatch.setattr("tb_nanplugin._watch.replay.lineage.REPLAY_SECONDS", 0)
    origin = watched_fit(tmp_path, price_model(), *prices(zero_at=[4])).origin
    assert (origin.tensor, origin.replay) == ("log", "unavailable")
    assert "ran past its limit" in origin.replay_reason


def test_a_capsule_holds_the_batch_and_the_weights_from_before(tmp_path):
    x, y = prices(zero_at=[5])
    fit(reference := seeded(full_model), x[: 5 * BATCH], y[: 5 * BATCH])
    origin = watched_fit(tmp_path, seeded(full_model), x, y, capsule=True).origin
    with np.load(tmp_path / origin.capsule, allow_pickle=False) as capsule:
        assert_identical([capsule["batch/x"]], [x[5 * BATCH : 6 * BATCH]])
        assert_identical([capsule[name] for name in capsule if name.startswith("weights/")], reference.get_weights())
        seeds = [capsule[name] for name in capsule if name.startswith("seeds/")]
    assert_identical(seeds, [reference.get_layer("drop").seed_generator.state.numpy()])


def test_no_data_is_saved_unasked(tmp_path):
    assert watched_fit(tmp_path, price_model(), *prices(zero_at=[5])).origin.capsule is None
    assert not list(tmp_path.rglob("*.npz"))
