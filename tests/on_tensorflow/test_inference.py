"""`predict`, calls with no loss, `explain` and capsules, as far as they are TensorFlow's own."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_nanplugin
from tb_nanplugin import NanCallback, NonFiniteError
from tests.on_tensorflow.support import (
    BATCH,
    Log,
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


@pytest.mark.parametrize(("replicas", "options"), [(1, {"steps_per_execution": 3}), (2, {})], ids=str)
def test_predict_gives_what_it_would_have_and_names_the_example(tmp_path, replicas, options):
    with (mirrored(2) if replicas > 1 else tf.distribute.get_strategy()).scope():
        model = price_model(**options)
    x = prices(steps=5, zero_at=[3])[0][:-2]
    watched = model.predict(x, BATCH, verbose=0, callbacks=[NanCallback(tmp_path)])
    assert_identical([watched], [model.predict(x, BATCH, verbose=0)])
    origin = run_in(tmp_path).origin
    assert (origin.batch, origin.tensor, origin.op, origin.examples) == (4, "log", "Log", [3 * BATCH + 5])
    assert "make_predict_function" not in vars(model)


def test_stop_ends_predict(tmp_path):
    callbacks = [NanCallback(tmp_path, on_nan="stop")]
    outputs = price_model(run_eagerly=True).predict(prices(zero_at=[1])[0], BATCH, verbose=0, callbacks=callbacks)
    assert len(outputs) == 2 * BATCH


def test_a_loop_that_calls_the_model_needs_no_wrap(tmp_path):
    model = keras.Sequential([keras.Input((3, 2)), Log(name="log"), layers.Dense(1)])
    batches = np.ones((3, 2, 3, 2), "float32")
    batches[1, 1, 2, 0] = -1
    with pytest.raises(NonFiniteError), tb_nanplugin.watch(tmp_path, model, on_nan="raise") as watcher:
        for number, batch in enumerate(batches):
            watcher.note(shard=number)
            model(batch)
    run = run_in(tmp_path)
    assert (run.origin.batch, run.origin.op, run.origin.rows, run.origin.position) == (2, "Log", [1], 2)
    assert "noted: shard=1" in run.facts
    assert "call" not in vars(model)


def test_classes_are_judged_by_the_last_layer(tmp_path):
    with tb_nanplugin.watch(tmp_path, model := price_model()) as watcher:
        classify = watcher.wrap(tf.function(lambda x: tf.argmax(model(x), -1)))
        for x in np.split(prices(steps=3, zero_at=[1])[0], 3):
            classify(x)
    run = run_in(tmp_path)
    assert (run.origin.batch, run.origin.op) == (2, "Log") and "last layer" in run.limits[0]


def test_training_outside_a_wrapped_step_narrows_the_all_clear(tmp_path):
    with tb_nanplugin.watch(tmp_path, model := price_model()):
        with tf.GradientTape():
            model(tf.ones((2, 4)))
        model(tf.ones((2, 4)))
    assert "outside a wrapped step" in run_in(tmp_path).limits[0]


def test_a_functions_own_code_bears_its_name_where_there_is_no_loss(tmp_path):
    def score(x):
        return tf.reduce_sum(tf.sqrt(-tf.abs(model(x))))

    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    with tb_nanplugin.watch(tmp_path, model) as watcher:
        watcher.wrap(score)(tf.ones((2, 4)))
    origin = run_in(tmp_path).origin
    assert (origin.tensor, origin.phase, origin.op, origin.inference) == ("score", "forward", "Sqrt", True)


def test_explain_runs_a_compiled_function_compiled_too():
    @tf.function(jit_compile=True)
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            unit = x / (tf.sqrt(tf.reduce_sum(x * x)) + 1e-3)
        return tape.gradient(unit, x)

    assert tb_nanplugin.explain(slope, np.zeros(3, "float32")).origin.replay == "differs"
    assert tb_nanplugin.explain(slope, np.ones(3, "float32")).status == "finite"


def test_explain_takes_arrays_of_float64_as_the_function_would():
    model, x, y = price_model(), np.ones((2, 4)), np.array([[1.0], [np.nan]])
    origin = tb_nanplugin.explain(lambda x, y: tf.reduce_mean(model(x) - y), x, y).origin
    assert (origin.tensor, origin.phase, origin.rows) == ("y", "input", [1])


def test_explain_follows_an_update_and_applies_none():
    model = price_model(keras.optimizers.Adam(epsilon=0.0))
    model.optimizer.build(model.trainable_weights)
    before = values_of(model)
    origin = tb_nanplugin.explain(model.train_step, (np.ones((2, 4), "float32"), np.ones((2, 1), "float32"))).origin
    assert (origin.phase, origin.op) == ("update", "RealDiv")
    assert origin.tensor == "head/kernel"
    assert_identical(values_of(model), before)


def test_explain_finds_the_cause_of_a_failed_check_and_lets_other_errors_pass():
    def checked(x):
        return tf.debugging.check_numerics(tf.math.log(x), "log")

    assert tb_nanplugin.explain(checked, tf.zeros(2)).origin.op == "Log"
    with pytest.raises(tf.errors.InvalidArgumentError):
        tb_nanplugin.explain(lambda x: tf.math.log(x) + tf.ones(3), tf.zeros(2))


def test_a_capsule_puts_back_slots_counts_statistics_and_seeds(tmp_path):
    x, y = prices(steps=3, zero_at=[2])
    keras.utils.set_random_seed(0)
    fit(reference := full_model(run_eagerly=True), x[: 2 * BATCH], y[: 2 * BATCH])
    keras.utils.set_random_seed(0)
    watched_fit(tmp_path, full_model(), x, y, capsule=True)
    capsule, model = tb_nanplugin.load_capsule(tmp_path), full_model()
    capsule.restore(model, model.optimizer)
    for actual, expected in zip(values_of(model), values_of(reference), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=5e-3)
    assert_identical(*([each.get_layer("drop").seed_generator.state.numpy()] for each in (model, reference)))
    assert_identical([capsule.args[0].numpy(), capsule.targets["y"].numpy()], [x[2 * BATCH :], y[2 * BATCH :]])


Pair = collections.namedtuple("Pair", "narrow words")


def test_a_capsule_keeps_the_structure_and_dtypes_of_a_call(tmp_path):
    def serve(batch, pair, factor=1.0):
        return batch["dense"] * factor

    batch = {"dense": tf.constant([np.nan]), "sparse": tf.SparseTensor([[0, 7]], [2.0], [1, 1 << 40])}
    pair = Pair(tf.ones(2, tf.bfloat16), tf.ragged.constant([["a", "bc"], []]))
    with tb_nanplugin.watch(tmp_path, tf.Module(), capsule=True) as watcher:
        watcher.wrap(serve)(batch, pair, factor=2.0)
    capsule = tb_nanplugin.load_capsule(tmp_path)
    np.testing.assert_equal(
        *([part.numpy().tolist() for part in tf.nest.flatten(args, True)] for args in (capsule.args, (batch, pair)))
    )
    assert (capsule.args[1].narrow.dtype, capsule.kwargs, capsule.lacks) == (tf.bfloat16, {"factor": 2.0}, None)
    assert tb_nanplugin.explain(serve, *capsule.args, **capsule.kwargs).origin.tensor == "batch/dense"


def test_a_capsule_says_that_a_birth_in_the_update_has_left_it_no_weights(tmp_path):
    model = price_model(keras.optimizers.Adam(epsilon=0.0), run_eagerly=True)
    watched_fit(tmp_path, model, np.ones((BATCH, 4), "float32"), np.ones((BATCH, 1)), capsule=True)
    assert "overwritten the weights" in tb_nanplugin.load_capsule(tmp_path).lacks
