import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tb_nanplugin import NanCallback, NonFiniteError
from tests.on_tensorflow import faults
from tests.on_tensorflow.support import (
    BATCH,
    all_finite,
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


@pytest.fixture(scope="module")
def after_five_steps():
    keras.utils.set_random_seed(0)
    fit(model := full_model(), *(array[: 5 * BATCH] for array in prices()))
    return values_of(model)


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 4}], ids=str)
def test_stop_ends_normally_with_nothing_spoiled(tmp_path, after_five_steps, options):
    ended, model = [], full_model(**options)
    observer = keras.callbacks.LambdaCallback(on_train_end=ended.append)
    fit(model, *prices(zero_at=[5]), NanCallback(tmp_path, on_nan="stop"), observer, epochs=2)
    assert_identical(values_of(model), after_five_steps)
    assert len(ended) == 1
    assert np.isfinite(ended[0]["loss"])
    assert (run_in(tmp_path).status, run_in(tmp_path).attempts[0].ended) == ("failed", "stopped")


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"run_eagerly": True}], ids=str)
def test_raise_comes_at_once_with_the_record_on_disk(tmp_path, options):
    seen, model = [], price_model(**options)
    observer = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(batch), on_train_end=lambda logs: seen.append(logs)
    )
    with pytest.raises(NonFiniteError, match=r"first -Inf at step 5 in log(.|\n)*tf\.math\.log(.|\n)*help:") as raised:
        fit(model, *prices(zero_at=[5]), observer, NanCallback(tmp_path, on_nan="raise"))
    assert sorted(seen) == [0, 1, 2, 3, 4]
    assert raised.value.origin == run_in(tmp_path).origin
    assert all_finite(values_of(model))
    assert "make_train_function" not in vars(model)


def test_a_resume_through_a_backup_counts_on(tmp_path):
    def callbacks():
        return keras.callbacks.BackupAndRestore(tmp_path / "backup"), NanCallback(tmp_path / "run", on_nan="raise")

    def batches(zero_at):
        x, y = prices(steps=12, zero_at=zero_at)
        return ((x[start : start + BATCH], y[start : start + BATCH]) for start in range(0, len(x), BATCH))

    options = {"epochs": 3, "steps_per_epoch": 4, "batch_size": None}
    with pytest.raises(NonFiniteError):
        fit(price_model(), batches(zero_at=[6]), None, *callbacks(), **options)
    fit(price_model(), batches(zero_at=[]), None, *reversed(callbacks()), **options)
    run = run_in(tmp_path / "run")
    assert [(attempt.first_step, attempt.last_step) for attempt in run.attempts] == [(0, 6), (4, 11)]
    assert (run.status, run.incidents[0].abandoned) == ("finite", True)


def test_stop_warns_beside_a_backup(tmp_path, said):
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    fit(price_model(), *prices(steps=1), NanCallback(tmp_path / "run", on_nan="stop"), backup)
    assert len(said('Use on_nan="raise"')) == 1


def _plain_model(**options):
    """With no random stream, so that a skipped batch is the same as one left out."""
    keras.utils.set_random_seed(0)
    model = full_model(**options)
    model.get_layer("drop").rate = 0.0
    return model


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 3}], ids=str)
def test_skip_is_as_if_the_batch_had_not_come(tmp_path, said, options):
    x, y = prices(zero_at=[3, 4, 9])
    run = watched_fit(tmp_path, skipping := _plain_model(**options), x, y, on_nan="skip")
    kept = ~np.isin(np.arange(len(x)) // BATCH, [3, 4, 9])
    fit(reference := _plain_model(), x[kept], y[kept])
    assert_identical(values_of(skipping), values_of(reference))
    assert (run.status, run.origin.step, run.incidents[0].recurrences, len(said("first"))) == ("recovered", 3, 1, 1)


def test_skip_acts_on_all_replicas_alike(tmp_path):
    with mirrored(2).scope():
        model = full_model()
    run = watched_fit(tmp_path, model, *prices(zero_at=[3], row=6), on_nan="skip")
    assert (run.status, run.origin.device, int(model.optimizer.iterations.numpy())) == ("recovered", "CPU:1", 9)
    for variable in model.weights:
        first, second = (copy.numpy() for copy in variable.value.values)
        assert all_finite([first, second])
        assert (first == second).all() or not variable.trainable  # Each replica keeps its own running statistics.


def test_skip_gives_up(tmp_path):
    with pytest.raises(NonFiniteError, match="gave up after 20 dropped steps in a row; first -Inf at step 2"):
        watched_fit(tmp_path, price_model(), *prices(steps=30, zero_at=range(2, 30)), on_nan="skip")
    assert run_in(tmp_path).attempts[0].last_step == 21


@pytest.mark.parametrize("fault", [faults.poisoned_statistics, faults.nan_in_the_data, faults.distance_of_zero])
def test_a_fault_under_a_finite_loss_is_kept_out_too(tmp_path, fault):
    model, x, y = fault(fixed=False)
    run = watched_fit(tmp_path, model, x, y, on_nan="skip")
    assert (run.status, run.origin.replay) == ("recovered", "reproduced")
    assert all_finite(values_of(model))


@pytest.mark.parametrize(
    ("replicas", "scaled", "options"),
    [(1, False, {"jit_compile": True}), (2, False, {}), (1, False, {"steps_per_execution": 3}), (1, True, {})],
    ids=str,
)
def test_a_fault_born_in_the_update_is_kept_out(tmp_path, replicas, scaled, options):
    """The optimizer's rate is infinite in its third update, which it never gets past."""

    class Spike(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return tf.where(step == 2, np.inf, 0.01)

    def build():
        keras.utils.set_random_seed(0)
        with mirrored(2).scope() if replicas > 1 else contextlib.nullcontext():
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="line")])
            optimizer = keras.optimizers.SGD(Spike(), momentum=0.5)
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
            model.compile(optimizer, "mse", **{"jit_compile": False, **options})
        return model

    x, y = prices(steps=4)
    origin = watched_fit(tmp_path, model := build(), x, y, on_nan="skip").origin
    fit(reference := build(), x[: 2 * BATCH], y[: 2 * BATCH])
    assert (origin.step, origin.phase, origin.tensor) == (2, "update", "learning_rate")
    assert int(model.optimizer.iterations.numpy()) == 2
    assert all_finite(values_of(model))
    for weight, expected in zip(model.weights, reference.weights, strict=True):
        for copy in getattr(weight.value, "values", [weight.value]):
            np.testing.assert_allclose(copy.numpy(), expected.numpy(), rtol=1e-6)


def test_a_broken_metric_stops_nothing(tmp_path):
    run = watched_fit(tmp_path, *faults.metric_zero_by_zero(fixed=False), on_nan="raise")
    assert (run.origin.phase, run.attempts[0].last_step) == ("metric", 7)


def test_stop_leaves_a_loop_of_the_users_own(tmp_path):
    model, (x, y), done = price_model(), prices(zero_at=[2]), 0
    with tb_nanplugin.watch(tmp_path, model, on_nan="stop"):
        for start in range(0, len(x), BATCH):
            model.train_on_batch(x[start : start + BATCH], y[start : start + BATCH])
            done += 1
    assert done == 2


def test_dead_weights_get_a_rare_reminder(tmp_path, said):
    watched_fit(tmp_path, price_model(), *prices(steps=250, zero_at=[1]))
    assert len(said("NaN or Inf in the weights")) == 1
