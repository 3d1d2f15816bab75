"""Keras on the JAX backend."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import tb_nanplugin
from tests.on_jax.toys import assert_same, causes, is_finite, line_of, on_host_devices, place, report


class Log(layers.Layer):
    def call(self, x):
        return ops.log(x)


class Root(layers.Layer):
    def call(self, x):
        return ops.sqrt(x)


def build(middle=Log, optimizer="adam", dtype=None, **options):
    keras.utils.set_random_seed(0)
    positive = keras.initializers.RandomUniform(0.1, 0.5)
    hidden = layers.Dense(6, use_bias=False, kernel_initializer=positive, name="hidden", dtype=dtype)
    block = keras.Sequential([hidden, middle(name="middle", dtype=dtype)], name="block")
    rest = [layers.BatchNormalization(name="norm"), layers.Dropout(0.1), layers.Dense(1, name="head", dtype=dtype)]
    model = keras.Sequential([keras.Input((4,)), block, *rest])
    model.compile(optimizer, "mse", **{"metrics": ["mae"]} | options)
    return model


def data(at=None, value=0.0, rows=46):
    """Six batches of 8, the last of them ragged. Row 5 of batch `at` is set to `value`."""
    random = np.random.default_rng(0)
    x, y = random.uniform(0.5, 1, (rows, 4)).astype("float32"), random.random((rows, 1), "float32")
    if at is not None:
        x[8 * at + 5] = value
    return x, y


def fit(model, given, *callbacks, **options):
    return model.fit(*given, batch_size=8, shuffle=False, verbose=0, callbacks=list(callbacks), **options)


def values(model):
    return [
        variable.numpy() for variable in (*model.variables, *model.optimizer.variables) if "mae" not in variable.path
    ]


def test_watching_changes_nothing_and_leaves_nothing(logdir):
    plain, watched = build(), build()
    attributes, call = set(vars(watched)), keras.Layer.__call__
    expected = fit(plain, data(), epochs=2, validation_data=data())
    history = fit(watched, data(), tb_nanplugin.NanCallback(logdir), epochs=2, validation_data=data())
    np.testing.assert_allclose(history.history["val_loss"], expected.history["val_loss"], rtol=1e-4)
    assert (set(vars(watched)) - attributes, keras.Layer.__call__) == (set(vars(plain)) - attributes, call)
    run = report(logdir)
    assert (run.status, run.attempts[0].last_step) == ("finite", 11)
    assert (
        run.setting.items() >= {"framework": "jax", "optimizer": "Adam", "learning_rate": 1e-3, "batch_size": 8}.items()
    )
    fit(watched, data(at=1), tb_nanplugin.NanCallback(logdir))
    assert report(logdir).origin.step == 13


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 4}, {"run_eagerly": True}], ids=str)
def test_a_forward_birth(logdir, options):
    fit(build(**options), data(at=2, rows=48), tb_nanplugin.NanCallback(logdir))
    run = report(logdir)
    assert (len(run.incidents), *place(run)) == (1, 2, "block/middle", "forward", "log")
    assert (run.origin.rows, run.origin.batch, run.origin.source.line) == ([5], 3, line_of(Log, "ops.log"))


def test_a_backward_birth_and_the_layer_without_a_replay(logdir):
    fit(build(Root), data(at=2), tb_nanplugin.NanCallback(logdir / "backward"))
    assert place(report(logdir / "backward")) == (2, "block/middle", "backward", "div")
    fit(build(), data(at=2, rows=24), tb_nanplugin.NanCallback(logdir / "forward", replay=False))
    assert place(report(logdir / "forward")) == (2, "block/middle", "forward", None)


def test_bad_validation_data(logdir):
    fit(build(), data(rows=16), tb_nanplugin.NanCallback(logdir), validation_data=data(1, np.nan, 16))
    origin = report(logdir).origin
    assert (origin.step, origin.split, origin.tensor, origin.rows) == (2, "validation", "x", [5])


def test_a_birth_in_the_loss(logdir):
    model = build()
    model.compile("sgd", lambda y, predicted: ops.square(predicted) / y)
    x, y = data(rows=24)
    y[9] = 0
    fit(model, (x, y), tb_nanplugin.NanCallback(logdir))
    assert place(report(logdir)) == (1, "loss", "loss", "div")


def test_poisoned_running_statistics(logdir):
    fit(build(layers.Identity), data(2, 1e20, 32), tb_nanplugin.NanCallback(logdir))
    assert (report(logdir).origin.step, report(logdir).origin.tensor.partition("/")[0]) == (2, "norm")
    assert "running_statistics" in causes(report(logdir))


def test_a_loss_scalers_skips_are_benign(logdir):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**20)
    fit(
        build(Root, optimizer, "mixed_float16"),
        data(rows=48),
        tb_nanplugin.NanCallback(logdir, on_nan="raise"),
        epochs=3,
    )
    assert (report(logdir).status, report(logdir).harmless[0].reason) == ("benign", "loss_scale")


def test_a_mask_reaches_the_next_layer(logdir):
    def masked_model():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [layers.Embedding(9, 4, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        return model

    given = np.tile([[3, 5, 0, 0]], (16, 1)), np.ones((16, 1), "float32")
    expected = fit(masked_model(), given).history["loss"]
    np.testing.assert_allclose(
        fit(masked_model(), given, tb_nanplugin.NanCallback(logdir)).history["loss"], expected, 1e-5
    )
    assert report(logdir).status == "finite"


@pytest.mark.parametrize(("on_nan", "options"), [("stop", {"steps_per_execution": 4}), ("raise", {})], ids=str)
@pytest.mark.parametrize("at", [0, 2])
def test_stop_and_raise_leave_the_model_as_before_the_step(logdir, on_nan, options, at):
    model, raised = build(**options), False
    try:
        fit(model, data(at, rows=48), tb_nanplugin.NanCallback(logdir, on_nan=on_nan), epochs=2)
    except tb_nanplugin.NonFiniteError:
        raised = True
    assert (raised, int(model.optimizer.iterations), is_finite(values(model))) == (on_nan == "raise", at, True)
    assert (report(logdir).status, report(logdir).attempts[0].last_step) == ("failed", at)
    assert "make_train_function" not in vars(model)


def test_skip_around_train_on_batch(logdir):
    model, (x, y) = build(), data(at=1, rows=24)
    with tb_nanplugin.watch(logdir, model, model.optimizer, on_nan="skip"):
        model.train_on_batch(x[:8], y[:8])
        before = model.get_weights()
        model.train_on_batch(x[8:16], y[8:16])
        assert_same(model.get_weights(), before)
        model.train_on_batch(x[16:], y[16:])
    assert (report(logdir).status, *place(report(logdir))) == ("recovered", 1, "block/middle", "forward", "log")


@on_host_devices
def test_data_parallelism_names_the_device(logdir):
    with keras.distribution.DataParallel().scope():
        fit(build(), data(at=2, rows=32), tb_nanplugin.NanCallback(logdir))
    run = report(logdir)
    assert (*place(run), run.origin.devices, run.setting["replicas"]) == (
        2,
        "block/middle",
        "forward",
        "log",
        ["CPU:2"],
        4,
    )
