"""`NanCallback` on Keras's torch backend."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import tb_nanplugin
from tests.on_torch.helpers import NAN, TRIGGER, causes, leftovers, place, run_in

MINE = (3, "forward", "mine", "aten.log")


class Mine(layers.Layer):
    def call(self, x):
        return ops.minimum(x, 5.0) + ops.log(1.0 - ops.cast(x[:, :1] == TRIGGER, x.dtype))


class Edge(layers.Layer):
    def call(self, h, x):
        return ops.sqrt(ops.square(h * x[:, :1]))


def build(dropout=0.0, **options):
    keras.utils.set_random_seed(0)
    stack = [Mine(name="mine"), layers.Dense(8, name="first"), layers.BatchNormalization(name="norm")]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dropout(dropout), layers.Dense(1, name="head")])
    model.compile(**{"optimizer": keras.optimizers.Adam(0.01), "loss": "mse", "metrics": ["mae"]} | options)
    return model


def build_edge(**options):
    x = keras.Input((4,))
    model = keras.Model(x, layers.Dense(1)(Edge(name="edge")(layers.Dense(4)(x), x)))
    model.compile("adam", "mse", **options)
    return model


def data(mine_at=None, steps=6):
    generator = np.random.default_rng(0)
    x, y = (generator.standard_normal((8 * steps, width), np.float32) for width in (4, 1))
    if mine_at is not None:
        x[8 * mine_at + 2, 0] = TRIGGER
    return x, y


def fit(logdir, model, x, y, options=None, **arguments):
    callbacks = [tb_nanplugin.NanCallback(logdir, **options or {})] if logdir else []
    history = model.fit(x, y, batch_size=8, shuffle=False, verbose=0, callbacks=callbacks, **arguments)
    return run_in(logdir) if logdir else history


def assert_same_variables(model, twin):
    for mine, theirs in zip(
        *(m.variables + m.optimizer.variables + m.metrics_variables for m in (model, twin)), strict=True
    ):
        np.testing.assert_array_equal(mine.numpy(), theirs.numpy(), mine.path)


def test_a_healthy_fit_is_finite_and_bit_identical(tmp_path, said):
    fit(None, plain := build(0.3), *data(), epochs=2, validation_data=data())
    model = build(0.3)
    before = set(vars(model))
    run = fit(tmp_path, model, *data(), epochs=2, validation_data=data())
    assert (run.status, run.attempts[0].last_step, run.setting["optimizer"], said("")) == ("finite", 11, "Adam", [])
    assert_same_variables(model, plain)
    assert not {"compute_loss", "make_train_function"} & (set(vars(model)) - before)


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_the_layer_op_line_and_row(tmp_path, steps_per_execution):
    origin = fit(tmp_path, build(steps_per_execution=steps_per_execution), *data(mine_at=3)).origin
    assert (place(origin), origin.rows, origin.epoch, origin.batch) == (MINE, [2], 1, 4)
    assert "ops.log" in origin.source.code


def test_a_replay_leaves_no_trace(tmp_path):
    def loss(y, out):
        return ops.square(out - y) + ops.log(ops.abs(y))

    x, y = data()
    y[20] = 0.0
    fit(None, plain := build(0.3, loss=loss), x, y)
    run = fit(tmp_path, model := build(0.3, loss=loss), x, y)
    assert (run.status, place(run.origin)) == ("recovered", (2, "loss", "loss", "aten.log"))
    assert_same_variables(model, plain)


@pytest.mark.parametrize("name", ["x", "y", "sample_weight"])
def test_bad_data(tmp_path, name):
    parts = dict(zip("xy", data(), strict=True)) | {"sample_weight": np.ones(48, np.float32)}
    parts[name][19] = NAN
    origin = fit(tmp_path, build(), **parts).origin
    assert (place(origin), origin.rows) == ((2, "input", name, None), [3])


def test_a_backward_birth(tmp_path):
    x, y = data()
    x[25] = 0.0
    run = fit(tmp_path, build_edge(), x, y)
    assert (place(run.origin), causes(run)) == ((3, "backward", "edge", "SqrtBackward0"), ["infinite_derivative"])


def test_validation_and_evaluate(tmp_path):
    origin = fit(tmp_path / "fit", model := build(), *data(), validation_data=data(mine_at=1)).origin
    assert (origin.step, origin.split, origin.tensor, origin.op) == (6, "validation", "mine", "aten.log")
    model.evaluate(*data(mine_at=1), verbose=0, callbacks=[tb_nanplugin.NanCallback(tmp_path / "evaluate")])
    assert run_in(tmp_path / "evaluate").origin.tensor == "mine"


def test_a_broken_metric_stops_nothing(tmp_path):
    def hit_rate(y, out):
        return ops.sum(ops.cast(y > 9, "float32")) / ops.sum(ops.cast(out > 99, "float32"))

    run = fit(tmp_path, build(metrics=[hit_rate]), *data(), {"on_nan": "raise"})
    assert (run.origin.phase, run.origin.op, run.attempts[0].last_step) == ("metric", "aten.div", 5)
    assert run.origin.operands == ["0.0", "0.0"]


def test_steps_that_the_loss_scaler_skips_are_benign(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = build(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**20))
    finally:
        keras.config.set_dtype_policy("float32")
    run = fit(tmp_path, model, *data(steps=12), {"on_nan": "raise"})
    assert (run.status, {value.reason for value in run.harmless}) == ("benign", {"loss_scale"})


@pytest.mark.parametrize("on_nan", ["stop", "raise", "skip"])
@pytest.mark.parametrize("step", [0, 3])
def test_on_nan(tmp_path, on_nan, step):
    x, y = data(mine_at=step)
    kept = [row for row in range(48) if row < 8 * step or (on_nan == "skip" and row >= 8 * step + 8)]
    model, plain = build(), build()
    with pytest.raises(tb_nanplugin.NonFiniteError) if on_nan == "raise" else torch.enable_grad():
        fit(tmp_path, model, x, y, {"on_nan": on_nan})
    if kept:
        fit(None, plain, x[kept], y[kept])
        assert_same_variables(model, plain)
    for mine, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_array_equal(mine, theirs)
    assert place(run_in(tmp_path).origin) == (step, *MINE[1:])


def test_a_custom_step_with_its_own_loss(tmp_path):
    class Custom(keras.Sequential):
        def train_step(self, batch):
            loss = (self(batch[0]) - batch[1]).square().mean() + batch[1].abs().log().mean()
            self.zero_grad()
            loss.backward()
            with torch.no_grad():
                self.optimizer.apply([weight.value.grad for weight in self.trainable_weights], self.trainable_weights)
            return {}

    model, (x, y) = Custom([keras.Input((4,)), layers.Dense(1)]), data()
    model.compile("sgd")
    y[33] = 0.0
    assert place(fit(tmp_path, model, x, y).origin) == (4, "loss", "loss", "aten.log")


def test_train_on_batch_under_watch_with_a_capsule(tmp_path):
    model, (x, y) = build(), data(mine_at=3)
    with tb_nanplugin.watch(tmp_path, model, capsule=True):
        for start in range(0, 32, 8):
            before = model.get_layer("first").kernel.numpy().copy()
            model.train_on_batch(x[start : start + 8], y[start : start + 8])
    origin = run_in(tmp_path).origin
    capsule = np.load(tmp_path / origin.capsule)
    assert place(origin) == MINE
    assert (capsule["batch/x"] == x[24:32]).all() and (capsule["weights/first/kernel"] == before).all()


def test_a_wrapped_step_function(tmp_path):
    def step(x, y):
        model.zero_grad()
        (model(x, training=True) - y).square().mean().backward()
        with torch.no_grad():
            model.optimizer.apply([weight.value.grad for weight in model.trainable_weights], model.trainable_weights)

    model, (x, y) = build(), map(ops.convert_to_tensor, data(mine_at=3))
    with tb_nanplugin.watch(tmp_path, model, model.optimizer) as watcher:
        step = watcher.wrap(step)
        for batch in zip(x.split(8), y.split(8), strict=True):
            step(*batch)
    assert place(run_in(tmp_path).origin) == MINE


def test_a_compiled_step(tmp_path, monkeypatch, said):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda step, compile=torch.compile: compile(step, backend="aot_eager"))
    x, y = data()
    x[25] = 0.0
    run = fit(tmp_path, model := build_edge(jit_compile=True), x, y, {"on_nan": "skip"})
    assert (run.status, place(run.origin)) == ("recovered", (3, "backward", "edge", "SqrtBackward0"))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert len(said("cannot be seen")) == 1


@pytest.mark.parametrize("message", ["between 0 and 1", "in place of CUDA's device-side assert"])
def test_a_nan_that_makes_the_loss_raise(tmp_path, request, message):
    if "CUDA" in message:
        request.getfixturevalue("as_on_cuda")
    model, (x, y) = build(loss="binary_crossentropy", metrics=None), data(mine_at=3)
    with pytest.raises(RuntimeError, match=message):
        fit(tmp_path, model, x, (y > 0).astype("float32"))
    assert place(run_in(tmp_path).origin) == MINE


def test_a_lost_device_leaves_no_hook_and_the_user_s_own_error(tmp_path, monkeypatch, caplog):
    def unreadable():
        raise RuntimeError("nothing can be read")

    def compute_loss(*args, **kwargs):
        monkeypatch.setattr(model.optimizer._iterations, "numpy", unreadable)
        raise RuntimeError("the device is lost")

    model, x, y = build(), *data()
    fit(None, model, x, y)
    monkeypatch.setattr(model, "compute_loss", compute_loss)
    caplog.set_level("WARNING", "tb_nanplugin")
    with pytest.raises(RuntimeError, match="the device is lost"):
        fit(tmp_path, model, x, y)
    assert not leftovers() and "step count could not be read" in caplog.text
