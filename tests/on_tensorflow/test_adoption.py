"""Whatever really changes the weights is watched, and undone with a dropped step."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tests.on_tensorflow.support import BATCH, all_finite, assert_identical, mirrored, prices, run_in

STEPS, BAD = 4, 2


class Line(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(np.full((4, 1), 0.1, "float32"), name="kernel")

    def loss(self, x, y):
        return tf.reduce_mean(tf.square(tf.math.log(x) @ self.kernel - y))

    def gradient(self, x, y):
        with tf.GradientTape() as tape:
            loss = self.loss(x, y)
        return tape.gradient(loss, self.kernel)


class Lookahead(keras.optimizers.SGD):
    """It lists neither its inner optimizer's variables nor its slow weight."""

    def __init__(self, kernel):
        super().__init__()
        hidden = keras.optimizers.Adam(), tf.Variable(kernel, trainable=False, name="slow")
        self.hidden = lambda: hidden

    def apply(self, gradients, weights):
        inner, slow = self.hidden()
        inner.apply(gradients, weights)
        weights[0].assign(slow.assign_add(0.5 * (weights[0] - slow)))


def by_hand(line):
    momentum = tf.Variable(tf.zeros((4, 1)), name="momentum")

    def step(x, y):
        momentum.assign(0.9 * momentum + line.gradient(x, y))
        line.kernel.assign_sub(0.01 * momentum)

    return step, lambda: [momentum]


def unlisted_optimizer(line):
    optimizer = keras.optimizers.Adam()
    return lambda x, y: optimizer.apply([line.gradient(x, y)], [line.kernel]), lambda: optimizer.variables


def wrapper(line):
    optimizer = Lookahead(line.kernel)
    inner, slow = optimizer.hidden()
    return lambda x, y: optimizer.apply([line.gradient(x, y)], [line.kernel]), lambda: [slow, *inner.variables]


def without_a_gradient(line):
    def step(x, y):
        line.kernel[0].assign(line.kernel[0] - 1e-3 * line.loss(x, y))

    return step, list


def inside_a_branch(line):
    step, others = by_hand(line)
    return lambda x, y: tf.cond(tf.size(x) > 0, lambda: step(x, y), lambda: None), others


def batches(bad):
    x, y = prices(STEPS, zero_at=[bad])
    return [(tf.constant(x[at : at + BATCH]), tf.constant(y[at : at + BATCH])) for at in range(0, len(x), BATCH)]


def values(variables):
    return [np.array(variable.numpy()) for variable in variables]


def graph(step):
    return tf.function(step, autograph=False)


def eager(step):
    return step


@pytest.mark.parametrize(
    ("make", "form", "bad"),
    [
        (by_hand, graph, BAD),
        (by_hand, eager, BAD),
        (unlisted_optimizer, graph, 0),
        (unlisted_optimizer, eager, 0),
        (wrapper, graph, BAD),
        (wrapper, eager, 0),
        (without_a_gradient, graph, BAD),
        (inside_a_branch, graph, BAD),
    ],
)
def test_a_skipped_step_leaves_what_a_run_without_it_does(tmp_path, make, form, bad):
    step, others = make(line := Line())
    with tb_nanplugin.watch(tmp_path, line, on_nan="skip") as watcher:
        step = watcher.wrap(form(step))
        for batch in batches(bad):
            step(*batch)
    plain, its_others = make(twin := Line())
    plain = form(plain)
    for batch in batches(bad)[:bad] + batches(bad)[bad + 1 :]:
        plain(*batch)
    assert_identical(values([line.kernel, *others()]), values([twin.kernel, *its_others()]))
    run = run_in(tmp_path)
    assert (run.status, run.origin.step, run.origin.split, run.limits) == ("recovered", bad, "train", [])


def test_plain_variables_with_an_optimizer_and_no_model(tmp_path):
    line, optimizer = Line(), keras.optimizers.Adam()
    with tb_nanplugin.watch(tmp_path, optimizer=optimizer, on_nan="skip", capsule=True) as watcher:
        step = watcher.wrap(graph(lambda x, y: optimizer.apply([line.gradient(x, y)], [line.kernel])))
        for batch in batches(BAD):
            step(*batch)
    run = run_in(tmp_path)
    assert (run.status, run.origin.step, run.origin.op, run.setting["optimizer"]) == ("recovered", BAD, "Log", "Adam")
    assert all_finite(values([line.kernel, *optimizer.variables]))
    assert "weights/kernel" in np.load(tmp_path / run.origin.capsule)


def test_gradients_that_are_accumulated_over_several_calls(tmp_path):
    line, optimizer, total = Line(), keras.optimizers.SGD(), tf.Variable(tf.zeros((4, 1)), name="total")

    def apply():
        optimizer.apply([total.value()], [line.kernel])
        total.assign(tf.zeros_like(total))

    with tb_nanplugin.watch(tmp_path, line, optimizer, on_nan="skip") as watcher:
        accumulate = watcher.wrap(graph(lambda x, y: total.assign_add(line.gradient(x, y))))
        for batch in batches(BAD):
            accumulate(*batch)
        watcher.wrap(graph(apply))()
    good = sum(Line().gradient(*batch) for number, batch in enumerate(batches(BAD)) if number != BAD)
    np.testing.assert_allclose(line.kernel.numpy(), 0.1 - 0.01 * good, rtol=1e-6)
    assert (run_in(tmp_path).status, run_in(tmp_path).origin.step) == ("recovered", BAD)


def test_an_optimizer_that_was_put_aside_does_not_keep_the_run_failed(tmp_path):
    line, optimizers = Line(), [keras.optimizers.Adam()]
    with tb_nanplugin.watch(tmp_path, line, optimizers[0]) as watcher:
        step = watcher.wrap(lambda x, y: optimizers[-1].apply([line.gradient(x, y)], [line.kernel]))
        for batch in batches(1):
            step(*batch)
            if not all_finite(values([line.kernel])):
                line.kernel.assign(Line().kernel)
                optimizers.append(keras.optimizers.Adam())
    assert (run_in(tmp_path).status, run_in(tmp_path).origin.step) == ("recovered", 1)


def test_an_update_outside_the_replicas_is_undone_on_all(tmp_path):
    strategy = mirrored(2)
    with strategy.scope():
        line = Line()

    def step(x, y, rate):
        line.kernel.assign_sub(rate * strategy.reduce("SUM", strategy.run(line.gradient, (x, y)), None))

    with tb_nanplugin.watch(tmp_path, line, on_nan="stop") as watcher:
        watcher.wrap(graph(step))(*batches(BAD)[0], tf.constant(np.inf))
    assert (run_in(tmp_path).origin.tensor, run_in(tmp_path).origin.phase) == ("kernel", "update")
    assert_identical(values(line.kernel.values), values([Line().kernel] * 2))


def test_a_step_that_is_watched_only_from_outside_is_undone_too(tmp_path, monkeypatch, expects_faults):
    def uncompilable(values):
        return (
            tf.numpy_function(lambda: np.float32(0), [], tf.float32) if tf.inside_function() else tf.nn.l2_loss(values)
        )

    monkeypatch.setattr("tb_nanplugin._adapters.tensorflow.screen.groups.screen", uncompilable)
    step, others = by_hand(line := Line())
    with tb_nanplugin.watch(tmp_path, line, on_nan="skip") as watcher:
        step = watcher.wrap(tf.function(step, jit_compile=True))
        for batch in batches(BAD):
            step(*batch)
    run = run_in(tmp_path)
    assert (run.status, run.origin.step, all_finite(values([line.kernel, *others()]))) == ("recovered", BAD, True)
    assert "only the inputs, results and variables" in run.limits[0]
