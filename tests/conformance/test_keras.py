"""What belongs to Keras's `fit`, on each of its backends."""

import gc
import importlib
import weakref

import numpy as np
import pytest

import tb_nanplugin
from tb_nanplugin._adapters.keras import internals
from tests.conformance.checks import place, says
from tests.conformance.differences import FRAMEWORK
from tests.conformance.drivers.base import report

importlib.import_module(f"tests.conformance.drivers.on_{FRAMEWORK}")  # It chooses the backend.
keras = importlib.import_module("keras")

NAN = float("nan")


def arrays(examples=24):
    random = np.random.default_rng(0)
    return random.uniform(1, 2, (examples, 3)), random.uniform(1, 2, (examples, 1))


def compiled(*layers, optimizer="sgd"):
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def fit(model, logdir, x, y=None, beside=(), options=None, **arguments):
    callbacks = [tb_nanplugin.NanCallback(logdir, **options or {}), *beside]
    model.fit(x, y, **{"batch_size": 4, "verbose": 0, "callbacks": callbacks} | arguments)
    return report(logdir)


def test_a_shuffled_example_is_named_among_alike_ones(logdir):
    x, y = np.ones((24, 3), "float32"), np.arange(24)[:, None] % 2
    x[13, 1] = 0
    run = fit(compiled(keras.layers.Lambda(keras.ops.log)), logdir, x, y)
    assert run.origin.examples == [13]
    assert says(run, "example 13 of your data")


def test_a_shuffled_example_that_has_a_twin_is_not_named(logdir):
    x, y = arrays()
    x[[5, 13]], y[[5, 13]] = NAN, 0
    run = fit(compiled(), logdir, x, y)
    assert run.origin.rows and run.origin.examples is None
    assert says(run, "shuffled")


def test_without_shuffling_twins_are_told_apart(logdir):
    x, y = arrays()
    x[[5, 13]], y[[5, 13]] = NAN, 0
    assert fit(compiled(), logdir, x, y, shuffle=False).origin.examples == [5]


def test_examples_in_dicts_of_arrays_with_weights(logdir):
    (x, y), ids, weights = arrays(), np.arange(24)[:, None] % 3, np.ones(24)
    given = {"value": keras.Input((3,)), "id": keras.Input((1,), dtype="int32")}
    embedded = keras.layers.Embedding(3, 3)(given["id"])[:, 0]
    model = keras.Model(given, keras.layers.Dense(1)(given["value"] + embedded))
    model.compile("sgd", "mse")
    x[4], y[4], weights[7] = x[7], y[7], NAN  # Only its weight tells example 7 from example 4.
    origin = fit(model, logdir, {"value": x, "id": ids}, y, sample_weight=weights).origin
    assert (origin.tensor, origin.examples) == ("sample_weight", [7])


def test_a_validation_example_is_counted_in_the_array_that_was_given(tmp_path):
    model, (x, y) = compiled(), arrays()
    x[21] = NAN
    split_off = fit(model, tmp_path / "split", x, y, validation_split=0.25).origin
    given = fit(model, tmp_path / "given", x[:18], y[:18], validation_split=0.25, validation_data=(x[18:], y[18:]))
    model.evaluate(x, y, batch_size=4, verbose=0, callbacks=[tb_nanplugin.NanCallback(tmp_path / "evaluate")])
    assert (split_off.split, split_off.examples) == ("validation", [21])
    assert (given.origin.examples, report(tmp_path / "evaluate").origin.examples) == ([3], [21])


def test_a_generator_has_rows_but_no_examples(logdir):
    x, y = (array.astype("float32") for array in arrays())
    x[13] = NAN
    batches = ((x[start : start + 4], y[start : start + 4]) for start in range(0, 24, 4))
    run = fit(compiled(), logdir, batches, batch_size=None, steps_per_epoch=6)
    assert (run.origin.step, run.origin.rows, run.origin.examples) == (3, [1], None)
    assert not says(run, "shuffled")


@pytest.mark.parametrize("example", [1, 9])
def test_skip_goes_on_beside_terminate_on_nan(logdir, example):
    model, (x, y) = compiled(), arrays(16)
    y[example] = NAN
    run = fit(model, logdir, x, y, [keras.callbacks.TerminateOnNaN()], {"on_nan": "skip"}, epochs=2, shuffle=False)
    assert (run.status, run.attempts[0].last_step, int(model.optimizer.iterations.numpy())) == ("recovered", 7, 6)
    assert np.isfinite(model.history.history["loss"]).all()


@pytest.mark.parametrize(("on_nan", "updates"), [("skip", 5), ("stop", 2)])
def test_a_stateful_lstm_is_put_back(logdir, on_nan, updates):
    lstm = keras.layers.LSTM(2, stateful=True, unroll=True)
    model = keras.Sequential([keras.Input(batch_shape=(4, 2, 2)), lstm, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.ones((24, 2, 2), "float32")
    x[9, 1, 0] = NAN
    run = fit(model, logdir, x, np.ones((24, 1)), options={"on_nan": on_nan, "capsule": True}, shuffle=False)
    assert (place(run), int(model.optimizer.iterations.numpy())) == ((2, "x", "input"), updates)
    assert all(np.isfinite(state.numpy()).all() for state in lstm.states)
    capsule = np.load(logdir / run.origin.capsule)
    model.set_weights([capsule[key] for key in capsule if key.startswith("weights/")])


def test_state_that_a_frozen_layer_writes_is_watched(logdir):
    class Peak(keras.layers.Layer):
        def build(self, shape):
            self.peak = self.add_weight(shape=(), initializer="zeros", trainable=False, name="peak")

        def call(self, x):
            self.peak.assign(keras.ops.exp(keras.ops.max(x)))
            return x

    x, y = arrays(8)
    x[5] = 100
    run = fit(compiled(Peak(name="meter", trainable=False)), logdir, x, y, shuffle=False)
    assert (run.status, place(run)) == ("failed", (1, "meter/peak", "state"))


def test_a_schedule_needs_no_get_config(logdir, warnings):
    class Warmup(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 1e-3 * keras.ops.cast(step + 1, "float32")

    run = fit(compiled(optimizer=keras.optimizers.SGD(Warmup())), logdir, *arrays(8))
    assert (run.status, run.setting["learning_rate"], run.setting["batch_size"]) == ("finite", "Warmup", 4)
    assert not warnings()


def test_a_fit_that_cannot_be_watched_trains_and_says_so(logdir, plant_fault, warnings):
    plant_fault("tb_nanplugin._watch.attach._make")
    run = fit(model := compiled(), logdir, *arrays(8), validation_data=arrays(4))
    assert (run.status, len(run.attempts), int(model.optimizer.iterations.numpy())) == ("unknown", 1, 2)
    assert says(run, "cannot be watched") and len(warnings()) == 1


def test_the_private_api_that_all_backends_use():
    seen = {}

    class Look(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            (call,) = seen["calls"] = internals.LoopCall.all_running()
            assert (call.is_fit, call.model, self in call.callbacks, call.has_ended) == (True, model, True, False)
            assert (len(call.local("x")), len(call.local("val_y")), call.local("shuffle")) == (12, 4, True)
            assert (call.was_given("y"), call.was_given("validation_data")) == (True, False)

    class Inner(keras.layers.Layer):
        def call(self, x):
            seen["layers"] = list(internals.layers_being_called())
            return x

    norm, optimizer = keras.layers.BatchNormalization(), keras.optimizers.SGD(0.5, gradient_accumulation_steps=3)
    model = compiled(inner := Inner(), norm, optimizer=optimizer)
    model.fit(*arrays(16), batch_size=4, validation_split=0.25, verbose=0, callbacks=[Look()])
    assert seen["calls"][0].has_ended and seen["layers"][0] is inner
    assert int(internals.batch_counter(optimizer).numpy()) == 3
    assert float(internals.learning_rate_as_given(optimizer).numpy()) == 0.5
    assert internals.direct_sublayers(model)[-2] is norm
    norm.trainable = False
    assert [internals.was_made_untrainable(norm, each) for each in (norm.gamma, norm.moving_mean)] == [False, True]
    keras.random.normal(())
    assert internals.global_seed_state().shape == (2,)


def test_no_iterator_outlives_the_fit(logdir):
    class Spy(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.iterator = weakref.ref(internals.LoopCall.all_running()[0].local("epoch_iterator"))

    def is_alive_after(callbacks):
        compiled().fit(*arrays(8), validation_data=arrays(4), verbose=0, callbacks=[*callbacks, spy := Spy()])
        return spy.iterator() is not None

    gc.disable()
    try:
        # In some releases Keras keeps it alive by itself.
        assert is_alive_after([tb_nanplugin.NanCallback(logdir)]) == is_alive_after([])
    finally:
        gc.enable()


def test_predict_stops_at_the_bad_batch_and_names_the_line_of_a_bare_op(logdir):
    given = keras.Input((3,))
    logarithm = keras.ops.log(given)
    model, x = keras.Model(given, keras.layers.Dense(1)(logarithm)), arrays()[0]
    model.compile(steps_per_execution=1 if FRAMEWORK == "torch" else 2)  # Older releases refuse more there.
    x[9, 1] = -1
    callback = tb_nanplugin.NanCallback(logdir, on_nan="stop")
    assert len(model.predict(x, batch_size=4, verbose=0, callbacks=[callback])) == 12
    origin = report(logdir).origin
    assert (origin.batch, origin.examples, origin.source.code) == (3, [9], "logarithm = keras.ops.log(given)")
    assert origin.tensor == model.operations[1].name
