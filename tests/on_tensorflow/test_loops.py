"""Hand-written loops, with `watch` and `wrap`."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tests.on_tensorflow.support import BATCH, all_finite, mirrored, place, price_model, prices, run_in, values_of


def step_of(model):
    model.optimizer.build(model.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 1.0)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return loss

    return step


def batches(*args, **kwargs):
    return tf.data.Dataset.from_tensor_slices(prices(*args, **kwargs)).batch(BATCH)


def around(inner):
    return lambda x, y: inner(x, y)


FORMS = {
    "python": lambda step: step,
    "graph": tf.function,
    "xla": tf.function(jit_compile=True),
    "python around a graph": lambda step: around(tf.function(step)),
    "graph around xla": lambda step: tf.function(around(tf.function(step, jit_compile=True))),
    "with a signature": tf.function(input_signature=[tf.TensorSpec([None, 4]), tf.TensorSpec(None)]),
}


@pytest.mark.parametrize(
    ("form", "on_nan"),
    [*((form, "continue") for form in FORMS), *((form, "skip") for form in FORMS if form != "xla")],
)
def test_every_form_of_step(tmp_path, form, on_nan):
    model = price_model()
    plain = FORMS[form](step_of(model))
    plain(*prices(steps=1))  # A trace from before the watching must not be reused.
    with tb_nanplugin.watch(tmp_path, model, model.optimizer, on_nan=on_nan) as watcher:
        step = watcher.wrap(plain)
        losses = [step(*batch) for batch in batches(zero_at=[4])]
    plain(*prices(steps=1))
    run = run_in(tmp_path)
    assert (*place(run.origin), run.origin.op, run.attempts[0].last_step) == (5, "forward", "log", "CPU:0", "Log", 10)
    assert all_finite(values_of(model)) == np.isfinite(losses[-1]) == (on_nan == "skip")


def test_a_step_with_no_gradient_is_validation_and_its_metrics_are_watched(tmp_path):
    model, mean = price_model(), keras.metrics.Mean(name="spread")

    @tf.function
    def validate(x, y):
        mean.update_state(1 / (y - y))
        return keras.losses.MeanSquaredError()(y, model(x))

    with tb_nanplugin.watch(tmp_path, model, model.optimizer) as watcher:
        train, validate = watcher.wrap(tf.function(step_of(model))), watcher.wrap(validate)
        for batch in batches(steps=3):
            train(*batch)
        validate(*prices(steps=1))
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.split, origin.phase, origin.tensor) == (3, "validation", "metric", "spread/total")


def test_an_update_inside_a_branch(tmp_path):
    model = price_model()
    train = step_of(model)

    @tf.function
    def step(x, y, trains):
        if trains:
            train(x, y)

    with tb_nanplugin.watch(tmp_path, model, model.optimizer) as watcher:
        step = watcher.wrap(step)
        for number, batch in enumerate(batches(zero_at=[3, 6])):
            step(*batch, tf.constant(number % 2 == 0))
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.split, origin.tensor, origin.op) == (6, "train", "log", "Log")


@pytest.mark.parametrize("inner", [lambda step: step, tf.function], ids=["python", "graph"])
@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_replicas(tmp_path, inner, on_nan):
    strategy = mirrored(2)
    with strategy.scope():
        model = price_model()
        replica_step = inner(step_of(model))

    @tf.function
    def step(batch):
        return strategy.reduce("SUM", strategy.run(replica_step, args=batch), None)

    with tb_nanplugin.watch(tmp_path, model, model.optimizer, on_nan=on_nan) as watcher:
        step = watcher.wrap(step)
        for batch in strategy.experimental_distribute_dataset(batches(zero_at=[4], row=7)):
            step(batch)
    origin = run_in(tmp_path).origin
    assert (*place(origin), origin.op, origin.rows) == (4, "forward", "log", "CPU:1", "Log", [3])
    assert all_finite(values_of(model)) == (on_nan == "skip")


def test_a_step_that_draws_its_own_batch_loses_none_to_a_replay(tmp_path):
    model = price_model()
    train, iterator = step_of(model), iter(batches(zero_at=[4]))
    with tb_nanplugin.watch(tmp_path, model, model.optimizer) as watcher:
        step = watcher.wrap(tf.function(lambda iterator: train(*next(iterator))))
        for _ in range(10):
            step(iterator)
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.tensor, origin.replay) == (4, "log", "unavailable")


def test_a_plain_module_with_sparse_gradients_and_no_optimizer(tmp_path):
    class Table(tf.Module):
        def __init__(self):
            self.rows = tf.Variable([[1.0], [4.0], [0.0]], name="rows")

    table = Table()

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(tf.gather(table.rows, ids)))
        gradient = tape.gradient(loss, table.rows)
        table.rows.scatter_sub(tf.IndexedSlices(0.01 * gradient.values, gradient.indices))

    with tb_nanplugin.watch(tmp_path, table, initial_step=100) as watcher:
        step = watcher.wrap(step)
        for ids in ([0], [1], [2]):
            step(tf.constant(ids))
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.phase, origin.watched_tensor, origin.op) == (102, "backward", "rows", "SqrtGrad")


@pytest.mark.parametrize(("spoiled", "birth"), [(False, ("loss", "Log")), (True, ("kernel", None))])
def test_a_replay_of_bare_variables_sees_them_as_they_were(tmp_path, spoiled, birth):
    module, optimizer = tf.Module(), keras.optimizers.SGD()
    module.kernel = tf.Variable(np.ones((4, 1), "float32"), name="kernel")

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.raw_ops.MatMul(a=x, b=module.kernel) * tf.math.log(tf.reduce_min(x)))
        optimizer.apply([tape.gradient(loss, module.kernel)], [module.kernel])

    with tb_nanplugin.watch(tmp_path, module, optimizer) as watcher:
        step = watcher.wrap(step)
        for number, batch in enumerate(batches(zero_at=[] if spoiled else [3])):
            if spoiled and number == 3:
                module.kernel.assign(module.kernel * np.nan)
            step(*batch)
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.tensor, origin.op) == (3, *birth)


def test_a_step_without_a_model_is_refused(tmp_path):
    with tb_nanplugin.watch(tmp_path) as watcher, pytest.raises(TypeError, match=r"watch\(logdir, model, optimizer\)"):
        watcher.wrap(tf.function(lambda: 0))


def test_two_real_workers(tmp_path):
    """TensorFlow's workers listen on every interface, so they get a network of their own."""
    command = ["unshare", "-rn", sys.executable, "-m", "tests.on_tensorflow.workers", str(tmp_path)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=400, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
    runs = {run.run: run for run in tb_nanplugin.report(tmp_path).runs}
    assert {name: run.status for name, run in runs.items()} == {
        "continue": "failed",
        "skip": "recovered",
        "raise": "failed",
    }
    for run in runs.values():
        assert (*place(run.origin), run.origin.op) == (4, "forward", "log", "worker1/CPU:0", "Log")
        assert (len(run.incidents), len(run.attempts)) == (1, 1)
    outcomes = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert outcomes == [{"continue": [10, False], "skip": [10, True], "raise": [4, True]}] * 2
