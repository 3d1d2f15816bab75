"""The op and the line of a birth, wherever in the step it happens."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_nanplugin
from tb_nanplugin import NanCallback
from tests.on_tensorflow.support import BATCH, all_finite, fit, mirrored, price_model, prices, run_in, watched_fit


def causes(run):
    return [advice.cause for advice in run.advice]


def linear(optimizer="sgd", loss="mse", outputs=1, **options):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(outputs, name="line")], name="net")
    model.compile(optimizer, loss, **{"jit_compile": False, **options})
    return model


def one_step(logdir, step, *args, model=None, **options):
    with tb_nanplugin.watch(logdir, model or linear(), **options) as watcher:
        watcher.wrap(step)(*args)
    return run_in(logdir)


def gradient_of(model, loss_of):
    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step


class Signs(keras.optimizers.Optimizer):
    def update_step(self, gradient, variable, learning_rate):
        gradient = tf.convert_to_tensor(gradient)
        self.assign_sub(variable, learning_rate * gradient / tf.abs(gradient))


def without_a_feature(step=2):
    x, y = prices(steps=4)
    x[step * BATCH : (step + 1) * BATCH, 3] = 0.0
    return x, y


@pytest.mark.parametrize(
    ("replicas", "on_nan", "options"),
    [
        (1, "continue", {"jit_compile": True}),
        (1, "skip", {"run_eagerly": True}),
        (2, "continue", {"run_eagerly": True}),
    ],
    ids=["xla", "guarded", "replicas"],
)
def test_an_optimizer_of_the_users_own(tmp_path, replicas, on_nan, options):
    with (mirrored(2) if replicas > 1 else tf.distribute.get_strategy()).scope():
        model = linear(Signs(0.01), **options)
    run = watched_fit(tmp_path, model, *without_a_feature(), on_nan=on_nan)
    origin = run.origin
    assert (origin.step, origin.phase, origin.tensor, origin.op) == (2, "update", "line/kernel", "RealDiv")
    assert "gradient / tf.abs(gradient)" in origin.source.code
    assert (causes(run), origin.first_index) == (["zero_gradient"], [3, 0])
    assert any("reconstruct" in fact for fact in run.facts) == (on_nan == "continue")


def test_a_sparse_gradient_is_kept_for_the_update(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(3, 1, name="table")])
    model.compile(Signs(0.01), "mse", jit_compile=False)
    run = watched_fit(tmp_path, model, np.arange(BATCH) % 2, np.ones((BATCH, 1)))
    assert (run.origin.tensor, run.origin.first_index, causes(run)) == ("table/embeddings", [2, 0], ["zero_gradient"])


def test_the_slot_that_went_first_is_named(tmp_path):
    class Scaled(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            momentum = self.momentums[self._get_variable_index(variable)]
            self.assign(momentum, tf.math.log(tf.abs(gradient)))
            self.assign_sub(variable, learning_rate * momentum)

    run = watched_fit(tmp_path, linear(Scaled(1e-3, momentum=0.5), run_eagerly=True), *without_a_feature())
    assert (run.origin.tensor, run.origin.op) == ("line/kernel", "Log")
    assert any("line/kernel/momentum" in fact for fact in run.facts)


def test_an_update_that_is_written_by_hand(tmp_path):
    model = linear()

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        gradient = tape.gradient(loss, kernel := model.weights[0])
        kernel.assign_sub(gradient / tf.norm(gradient))

    run = one_step(tmp_path, step, tf.zeros((BATCH, 4)), model=model)
    assert (run.origin.phase, run.origin.tensor, causes(run)) == ("update", "line/kernel", ["zero_gradient"])
    assert "tf.norm" in run.origin.source.code


def test_a_first_update_that_spoils_the_second_pass(tmp_path):
    model, second = linear(Signs(0.01)), keras.optimizers.SGD()
    scale = tf.Variable(1.0, name="scale")

    def step(x):
        gradient_of(model, lambda x: tf.reduce_sum(model(x)))(x)
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_sum(model(x))
        second.apply([tape.gradient(loss, scale)], [scale])

    origin = one_step(tmp_path, step, tf.zeros((BATCH, 4)), model=model).origin
    assert (origin.phase, origin.tensor, origin.op) == ("update", "line/kernel", "RealDiv")


def test_a_rate_that_a_callback_has_set(tmp_path):
    def schedule(epoch, rate):
        return float("nan") if epoch else rate

    callbacks = keras.callbacks.LearningRateScheduler(schedule), NanCallback(tmp_path, on_nan="stop")
    fit(model := price_model(run_eagerly=True), *prices(steps=2), *callbacks, epochs=2)
    run = run_in(tmp_path)
    assert (run.origin.step, run.origin.tensor, causes(run)) == (2, "learning_rate", ["bad_learning_rate"])
    assert (run.origin.source.function, all_finite(model.get_weights())) == ("schedule", True)


def test_the_line_in_a_custom_gradient_and_its_layer(tmp_path):
    @tf.custom_gradient
    def spike(h):
        def derivative(upstream):
            return upstream / (h - h)

        return tf.sign(h), derivative

    model = keras.Sequential([keras.Input((4,)), layers.Dense(1), layers.Lambda(spike, (1,), name="spike")])
    model.compile("sgd", "mse", run_eagerly=True)
    origin = watched_fit(tmp_path, model, *prices(steps=1)).origin
    assert (origin.phase, origin.tensor, origin.op) == ("backward", "spike", "RealDiv")
    assert origin.source.code == "return upstream / (h - h)"


def test_a_second_derivative_is_that_of_the_op_that_was_written(tmp_path):
    model = linear()

    def loss_of(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                u = model(x) * x**1.5
            slope = inner.gradient(u, x)
        return tf.reduce_mean(outer.gradient(slope, x) ** 2)

    run = one_step(tmp_path, gradient_of(model, loss_of), tf.zeros((2, 4)), model=model)
    assert (run.origin.phase, causes(run)) == ("backward", ["infinite_derivative"])
    assert any("in the derivative of Pow" in fact for fact in run.facts)
    assert run.origin.source.code == "u = model(x) * x**1.5"


def test_a_step_with_a_jacobian_can_be_replayed(tmp_path):
    model = linear()

    def loss_of(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            u = model(x)
        return tf.math.log(tf.reduce_sum(0 * tape.batch_jacobian(u, x)))

    assert one_step(tmp_path, gradient_of(model, loss_of), tf.ones((2, 4)), model=model).origin.op == "Log"


@pytest.mark.parametrize("replay", [True, False])
def test_a_bare_op_of_a_functional_model(tmp_path, replay):
    inputs = keras.Input((4,))
    logarithm, line = keras.ops.log(inputs), inspect.currentframe().f_lineno
    model = keras.Model(inputs, layers.Dense(1)(logarithm))
    model.compile("sgd", "mse", jit_compile=False)
    origin = watched_fit(tmp_path, model, *prices(steps=2, zero_at=[1]), replay=replay).origin
    assert (origin.tensor, origin.phase) == (model.operations[1].name, "forward")
    assert (origin.source and (origin.source.file, origin.source.line)) == ((__file__, line) if replay else None)


def test_a_built_in_layer_has_the_line_that_made_it(tmp_path):
    model = keras.Sequential([keras.Input((4,))])
    model.add(layers.Rescaling(1e38, name="grow"))
    model.add(layers.Dense(1))
    model.compile("sgd", "mse", run_eagerly=True)
    origin = watched_fit(tmp_path, model, *prices(steps=1)).origin
    assert (origin.tensor, origin.source.code) == ("grow", 'model.add(layers.Rescaling(1e38, name="grow"))')
    assert origin.library_source.file.endswith("rescaling.py")


@pytest.mark.parametrize(("form", "replay"), [("xla", True), ("python", True), ("graph", False)])
def test_a_fault_that_depends_on_what_was_drawn(tmp_path, form, replay):
    model, levels = linear(), tf.constant([1.0] * 19 + [-1e-8])

    def loss_of(x):
        level = tf.gather(levels, tf.random.uniform([tf.shape(x)[0], 1], 0, 20, tf.int32))
        noisy = tf.sqrt(level) * x + tf.random.normal(tf.shape(x))
        return tf.reduce_mean(model(noisy))

    tf.random.set_seed(0)
    step = gradient_of(model, loss_of)
    step = step if form == "python" else tf.function(step, [tf.TensorSpec([None, 4])], jit_compile=form == "xla")
    with tb_nanplugin.watch(tmp_path, model, replay=replay, on_nan="stop", capsule=replay) as watcher:
        watched = watcher.wrap(step)
        for _ in range(500):
            watched(tf.ones((2, 4)))
    origin = run_in(tmp_path).origin
    assert (origin.tensor, origin.op) == ("loss", "Sqrt" if replay else None)
    if replay:
        capsule = tb_nanplugin.load_capsule(tmp_path)
        capsule.restore(model)
        again = tb_nanplugin.explain(loss_of, *capsule.args).origin
        assert (again.source, again.rows) == (origin.source, origin.rows)


def test_a_label_out_of_range_under_xla(tmp_path):
    def run(name, labels):
        model = linear(loss=keras.losses.SparseCategoricalCrossentropy(True), outputs=3, jit_compile=name == "bad")
        return watched_fit(tmp_path / name, model, prices(steps=1)[0], labels)

    bad = run("bad", labels := np.array([0, 1, 2, 0, 1, 3, 2, 0]))
    assert (bad.origin.phase, bad.origin.op, bad.origin.rows) == ("loss", "SparseSoftmaxCrossEntropyWithLogits", [5])
    assert (causes(bad), any("label value of 3" in fact for fact in bad.facts)) == (["label_out_of_range"], True)
    assert run("mended", np.minimum(labels, 2)).status == "finite"


def test_a_teacher_that_was_not_listed(tmp_path):
    model, teacher = linear(), price_model()
    teacher.name = "teacher"

    def loss_of(x):
        return tf.reduce_mean((model(x) - tf.stop_gradient(teacher(x))) ** 2)

    origin = one_step(tmp_path, gradient_of(model, loss_of), tf.zeros((2, 4)), model=model).origin
    assert (origin.tensor, origin.phase, origin.op) == ("teacher/log", "forward", "Log")


def test_statistics_that_were_adapted_on_bad_data(tmp_path):
    def run(name, data):
        (norm := layers.Normalization()).adapt(data)
        model = keras.Sequential([keras.Input((4,)), norm, layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        return watched_fit(tmp_path / name, model, *prices(steps=1))

    data = prices(steps=1)[0]
    data[3, 1] = np.nan
    (advice,) = run("bad", data).advice
    assert (advice.cause, "NaN in feature 1" in advice.text) == ("adapted_on_bad_data", True)
    assert run("mended", np.nan_to_num(data)).status == "finite"


def mean_of_none(h, fixed):
    chosen = tf.boolean_mask(h, h > 1e9)
    return tf.reduce_sum(h) if fixed and not tf.size(chosen) else tf.reduce_mean(chosen)


def deviation_of_none(h, fixed):
    return tf.reduce_sum(h) if fixed else keras.ops.std(h[:0])


def no_factor(h, fixed):
    return tf.reduce_sum(tf.linalg.cholesky(0 * h[:2] * h[:2, 0] + 1.0 + (1e-4 if fixed else -1e-6) * tf.eye(2)))


@pytest.mark.parametrize(
    ("loss", "cause"),
    [(mean_of_none, "too_few_elements"), (deviation_of_none, "too_few_elements"), (no_factor, "failed_cholesky")],
)
def test_the_advice_and_its_remedy(tmp_path, loss, cause):
    def run(fixed):
        model = linear()
        step = gradient_of(model, lambda x: loss(model(x), fixed))
        return one_step(tmp_path / str(fixed), step, tf.ones((2, 4)), model=model)

    assert (causes(run(fixed=False)), run(fixed=True).status) == ([cause], "finite")
