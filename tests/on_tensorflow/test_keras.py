"""Where `NanCallback` must work, and what it must see."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_nanplugin
from tb_nanplugin import NanCallback, summary
from tests.on_tensorflow.support import BATCH, Log, fit, mirrored, place, price_model, prices, run_in, watched_fit

MODES = {
    "graph": {},
    "xla": {"jit_compile": True},
    "eager": {"run_eagerly": True},
    "several steps": {"steps_per_execution": 4},
    "several steps under xla": {"steps_per_execution": 4, "jit_compile": True},
}


@pytest.mark.parametrize(("mode", "replay"), [*((mode, True) for mode in MODES), ("graph", False), ("xla", False)])
def test_the_exact_step_counts_and_rows_in_every_mode(tmp_path, said, mode, replay):
    run = watched_fit(tmp_path, price_model(**MODES[mode]), *prices(zero_at=[6]), replay=replay)
    origin = run.origin
    assert place(origin) == (6, "forward", "log", "CPU:0")
    assert (origin.counts.neginf, origin.counts.total, origin.shape, origin.first_index) == (1, 1, [8, 4], [5, 2])
    assert (origin.rows, origin.batch, origin.op) == ([5], 7, "Log" if replay else None)
    assert (run.status, run.attempts[0].last_step, len(run.incidents)) == ("failed", 9, 1)
    assert [line.split()[1] for line in said()] == ["watching", "first"]


def test_compiled_code_holds_no_host_callback(tmp_path):
    model = price_model(jit_compile=True)
    compiled = []
    with tb_nanplugin.watch(tmp_path, model) as watcher:
        step = watcher.wrap(tf.function(model.train_step, jit_compile=True))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                tf.__internal__.FuncGraph,
                "_create_op_internal",
                _recording(tf.__internal__.FuncGraph._create_op_internal, compiled),
            )
            step(prices(steps=1))
    assert "L2Loss" in compiled
    assert not {"PyFunc", "EagerPyFunc", "PyFuncStateless", "WriteSummary", "PrintV2", "XlaHostCompute"} & set(compiled)


def _recording(create, op_types):
    def record(graph, op_type, *args, **kwargs):
        op_types.append(op_type)
        return create(graph, op_type, *args, **kwargs)

    return record


@pytest.mark.parametrize("mode", ["graph", "xla", "several steps"])
def test_a_ragged_last_batch_of_unknown_length(tmp_path, mode):
    x, y = (array[:-3] for array in prices(steps=6, zero_at=[5], row=1))
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).filter(lambda *_: True).batch(BATCH)
    model = price_model(**MODES[mode])
    model.fit(dataset, epochs=2, shuffle=False, verbose=0, callbacks=[NanCallback(tmp_path, replay=False)])
    run = run_in(tmp_path)
    assert (run.origin.step, run.origin.shape, run.origin.first_index, run.attempts[0].last_step) == (
        5,
        [5, 4],
        [1, 2],
        11,
    )


@pytest.mark.parametrize("which", ["y", "sample_weight"])
def test_targets_and_sample_weights(tmp_path, which):
    x, y = prices()
    weights = np.ones(len(x), "float32")
    {"y": y, "sample_weight": weights}[which][2 * BATCH + 1] = np.nan
    fit(price_model(), x, y, NanCallback(tmp_path), sample_weight=weights)
    assert place(run_in(tmp_path).origin) == (2, "input", which, "CPU:0")


@pytest.mark.parametrize("replay", [True, False])
def test_the_replica_that_made_it_is_named(tmp_path, replay):
    with mirrored(2).scope():
        model = price_model()
    origin = watched_fit(tmp_path, model, *prices(zero_at=[5], row=6), replay=replay).origin
    assert place(origin) == (5, "forward", "log", "CPU:1")
    assert (origin.devices, origin.shape, origin.rows) == (["CPU:1"], [4, 4], [2])
    assert origin.op == ("Log" if replay else None)


def test_validation_that_fails_leaves_training_alone(tmp_path):
    fit(price_model(), *prices(steps=3), NanCallback(tmp_path), validation_data=prices(3, zero_at=[1]), epochs=2)
    run = run_in(tmp_path)
    assert (*place(run.origin), run.origin.split, run.origin.batch) == (3, "forward", "log", "CPU:0", "validation", 2)
    assert (run.origin.op, len(run.incidents), run.incidents[0].last_step) == ("Log", 1, 6)


def test_a_first_validation_over_dead_weights_is_no_new_incident(tmp_path):
    fit(price_model(), *prices(steps=3, zero_at=[1]), NanCallback(tmp_path), validation_data=prices(steps=1))
    assert [incident.origin.step for incident in run_in(tmp_path).incidents] == [1]


def test_evaluate_alone(tmp_path):
    model = price_model()
    fit(model, *prices(steps=2))
    model.evaluate(*prices(zero_at=[4]), batch_size=BATCH, verbose=0, callbacks=[NanCallback(tmp_path)])
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.split, origin.tensor) == (2, "validation", "log")


def test_train_on_batch_under_watch_with_notes(tmp_path):
    model, (x, y) = price_model(), prices(zero_at=[3])
    with tb_nanplugin.watch(tmp_path, model, model.optimizer) as watcher:
        for start in range(0, len(x), BATCH):
            watcher.note(ids=np.arange(start, start + BATCH))
            model.train_on_batch(x[start : start + BATCH], y[start : start + BATCH])
    run = run_in(tmp_path)
    assert place(run.origin) == (3, "forward", "log", "CPU:0")
    assert "noted: ids=29 (at fault)" in run.facts


def test_a_second_fit_counts_on_and_does_not_blame_anew(tmp_path):
    model, callback = price_model(), NanCallback(tmp_path)
    for data in (prices(steps=4), prices(steps=4, zero_at=[1]), prices(steps=4)):
        fit(model, *data, callback)
    run = run_in(tmp_path)
    assert [(attempt.first_step, attempt.last_step) for attempt in run.attempts] == [(0, 3), (4, 7), (8, 11)]
    assert (run.status, run.origin.attempt, run.origin.step, len(run.incidents)) == ("failed", 2, 5, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["nan"]


class Gan(keras.Model):
    def __init__(self):
        super().__init__(name="gan")
        self.generator = keras.Sequential([keras.Input((4,)), layers.Dense(4, name="make")], name="generator")
        self.critic = keras.Sequential([keras.Input((4,)), layers.Dense(1, name="judge")], name="critic")
        self.log = Log(name="log")
        self.generator_optimizer, self.critic_optimizer = keras.optimizers.Adam(), keras.optimizers.SGD()
        self.built = True

    def train_step(self, data):
        x, _ = data
        with tf.GradientTape() as tape:
            critic_loss = tf.reduce_mean(self.critic(self.generator(x)) - self.critic(x))
        self.critic_optimizer.apply(tape.gradient(critic_loss, self.critic.weights), self.critic.weights)
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(self.critic(self.generator(self.log(x))))
        self.generator_optimizer.apply_gradients(
            zip(tape.gradient(loss, self.generator.weights), self.generator.weights, strict=True)
        )
        return {"critic_loss": critic_loss, "generator_loss": loss}


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_a_custom_step_with_two_optimizers(tmp_path, on_nan):
    model = Gan()
    model.compile(jit_compile=False)
    run = watched_fit(tmp_path, model, *prices(zero_at=[4]), on_nan=on_nan)
    assert (*place(run.origin), run.origin.op) == (4, "forward", "log", "CPU:0", "Log")
    assert run.status == {"continue": "failed", "skip": "recovered"}[on_nan]
    assert run.attempts[0].last_step == 9


class Nested(keras.Model):
    """Built only by its first call, with a layer that is shared, one in a loop and one behind a tf.function."""

    def __init__(self):
        super().__init__(name="nested")
        self.shared, self.memory, self.head = layers.Dense(4, name="shared"), layers.LSTM(3), layers.Dense(1)
        self.inner = keras.Sequential([Log(name="log")], name="inner")

    @tf.function
    def features(self, x):
        return self.shared(self.shared(self.inner(x)))

    def call(self, x):
        return self.head(self.memory(self.features(x)[:, None]))


@pytest.mark.parametrize("replay", [True, False])
def test_subclassed_shared_and_nested_layers(tmp_path, replay):
    model = Nested()
    model.shared.build((None, 4))
    model.compile("sgd", "mse", jit_compile=False)
    origin = watched_fit(tmp_path, model, *prices(zero_at=[2]), replay=replay).origin
    assert place(origin) == (2, "forward", "inner/log", "CPU:0")


class Probing(layers.Layer):
    def call(self, x):
        summary.nonfinite("masked", x - np.inf, step=0, expected=("-inf",))
        return tf.tanh(tb_nanplugin.probe("ratio", 1 / x)) * tb_nanplugin.probe("again", 1 / x)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_probes_and_summaries_inside_the_step(tmp_path, mode):
    model = keras.Sequential([keras.Input((4,)), Probing(), layers.Dense(1)])
    model.compile("sgd", "mse", **{"jit_compile": False, **MODES[mode]})
    run = watched_fit(tmp_path, model, *prices(zero_at=[7]))
    assert (*place(run.origin), run.origin.op) == (7, "forward", "again", "CPU:0", "RealDiv")
    assert [(value.tensor, value.reason) for value in run.harmless] == [("masked", "expected")]


def test_a_slot_that_overflows_alone(tmp_path):
    """Adam squares a gradient of 1e20. The weights stay finite, and stop learning. Slots this large are sampled."""
    x, y = prices()
    y[5 * BATCH] = 1e24
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1 << 16, name="wide"), layers.Dense(1, name="head")])
    model.compile("adam", lambda y, predicted: y * predicted, jit_compile=False)
    origin = watched_fit(tmp_path, model, x, y).origin
    assert (origin.step_range, origin.phase, origin.tensor) == ([5, 5], "update", "wide/kernel/velocity")


def test_weights_spoiled_between_steps_are_blamed_and_not_their_layer(tmp_path):
    model = price_model()
    kernel = model.get_layer("head").kernel
    spoil = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kernel.assign(kernel * np.nan))
    fit(model, *prices(steps=3), spoil, NanCallback(tmp_path), epochs=2)
    assert place(run_in(tmp_path).origin) == (3, "update", "head/kernel", "CPU:0")


def test_the_setting_is_recorded(tmp_path):
    model = price_model(keras.optimizers.Adam(0.003))
    run = watched_fit(tmp_path, model, *prices(steps=1), hparams={"depth": 2})
    expected = {
        "optimizer": "Adam",
        "learning_rate": 0.003,
        "batch_size": 8,
        "dtype_policy": "float32",
        "compiled": False,
    }
    assert {key: run.setting[key] for key in expected} == expected
    assert (run.setting["keras"], run.hparams) == (keras.__version__, {"depth": 2})


def test_a_step_that_cannot_hold_the_screening_is_watched_from_outside(tmp_path, said, monkeypatch, expects_faults):
    def uncompilable(values):
        return (
            tf.numpy_function(lambda: np.float32(0), [], tf.float32) if tf.inside_function() else tf.nn.l2_loss(values)
        )

    monkeypatch.setattr("tb_nanplugin._adapters.tensorflow.screen.groups.screen", uncompilable)
    run = watched_fit(tmp_path, price_model(jit_compile=True), *prices(zero_at=[4]))
    assert (run.origin.step, run.attempts[0].last_step) == (4, 9)
    assert len(said("only the inputs, results and variables")) == 1


def test_a_fault_in_the_watcher_does_not_end_training(tmp_path, said, monkeypatch, expects_faults):
    monkeypatch.setattr("tb_nanplugin._adapters.tensorflow.screen.board.Board.read", lambda *_: 1 / 0)
    model = price_model()
    fit(model, *prices(), NanCallback(tmp_path))
    assert int(model.optimizer.iterations.numpy()) == 10
    assert len(said("training goes on")) == 1
