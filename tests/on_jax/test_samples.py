"""Which row, member of a `vmap` and turn of a `scan` is at fault. A clean one is never named."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

import tb_nanplugin
from tests.on_jax.toys import ROWS, batches, loss_with, place, plain_step, step_with, take_log, take_root, weights

ROW = 5


def probed_log(hidden):
    return tb_nanplugin.probe("logs", take_log(hidden))


def stacked(shape, at, value=0.0):
    """One batch for each member or turn, of which the one `at` has a bad row."""
    given = batches(np.prod(shape), np.ravel_multi_index(at, shape), ROW, value)
    return jax.tree.map(lambda *leaves: np.stack(leaves).reshape(*shape, *leaves[0].shape), *given)


def copies(shape):
    return jax.tree.map(lambda weight: jnp.broadcast_to(weight, (*shape, *weight.shape)), weights())


def scanned(step):
    return lambda params, given: lax.scan(step, params, given)


def sample(run):
    origin = run.origin
    return origin.member, origin.turn, origin.rows


# The lengths are those of the batch and of the layer where they can be, so that a shape tells nothing.
NESTINGS = {
    "vmap": (jax.vmap, (ROWS,), (ROWS,), (3,), 3, None),
    "vmap of jit": (lambda step: jax.vmap(jax.jit(step)), (6,), (6,), (3,), 3, None),
    "scan": (scanned, (), (ROWS,), (2,), None, 2),
    "vmap of scan": (lambda step: jax.vmap(scanned(step)), (3,), (3, 4), (1, 2), 1, 2),
    "scan of vmap": (lambda step: scanned(jax.vmap(step)), (3,), (4, 3), (2, 1), 1, 2),
    "scan of scan": (lambda step: scanned(scanned(step)), (), (3, 4), (1, 2), None, 6),
    "vmap of vmap": (lambda step: jax.vmap(jax.vmap(step)), (2, 3), (2, 3), (1, 1), 4, None),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_the_member_and_the_turn_are_told_from_the_row(train, nesting):
    transform, members, shape, at, member, turn = NESTINGS[nesting]
    step = jax.jit(transform(plain_step(take_log)))
    run, _ = train(step, copies(members), [stacked(shape, at)])
    assert (*place(run), *sample(run)) == (0, "take_log", "forward", "log", member, turn, [ROW])
    assert (run.origin.batch_rows, run.setting["batch_size"]) == ([ROW], ROWS)
    run, _ = train(step, copies(members), [stacked(shape, at)], replay=False)
    assert (run.origin.tensor, *sample(run)) == ("loss", member, turn, None)
    run, _ = train(step, copies(members), [stacked(shape, at, np.nan)], replay=False)
    assert (run.origin.phase, *sample(run)) == ("input", member, turn, [ROW])


def test_members_that_share_their_batch(train):
    step = jax.jit(jax.vmap(plain_step(take_log), (0, None)))
    first = copies((ROWS,))
    first["w1"] = first["w1"].at[3, 1:].set(0)
    given = batches(1)
    given[0]["x"][ROW, 0] = 0
    assert sample(train(step, first, given)[0]) == (3, None, [ROW])


@pytest.mark.parametrize("summary", [lambda losses: losses, jnp.mean], ids=["stacked", "mean"])
def test_without_a_replay_the_earliest_turn_goes_before_the_order_within_one(train, summary):
    def epoch(activation):
        def run(params, given):
            params, losses = scanned(plain_step(activation))(params, given)
            return params, summary(losses)

        return jax.jit(run)

    def masked_root(hidden):
        return jax.nn.softmax(tb_nanplugin.probe("scores", jnp.where(jnp.arange(6) < 4, take_root(hidden), -jnp.inf)))

    for activation, expected in [
        (masked_root, ("params/w1", "backward")),
        (probed_log, ("logs", "forward")),
        (take_log, ("loss", "loss")),
    ]:
        run, _ = train(epoch(activation), weights(), [stacked((6,), (3,))], replay=False)
        assert (run.origin.tensor, run.origin.phase, run.origin.turn) == (*expected, 3)


def accumulating_step(activation):
    def step(params, batch):
        def add(total, part):
            loss, gradients = jax.value_and_grad(loss_with(activation))(params, part)
            return jax.tree.map(jnp.add, total, gradients), loss

        parts = jax.tree.map(lambda leaf: leaf.reshape(2, 4, *leaf.shape[1:]), batch)
        total, losses = lax.scan(add, jax.tree.map(jnp.zeros_like, params), parts)
        return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, params, total), losses.mean()

    return step


def test_a_scan_that_divides_the_batch_has_micro_batches(train):
    origin = train(jax.jit(accumulating_step(take_root)), weights(), batches(1, at=0))[0].origin
    assert (origin.micro_batch, origin.turn, origin.rows, origin.batch_rows) == (2, None, [1], [ROW])
    origin = train(jax.jit(scanned(accumulating_step(take_log))), weights(), [stacked((3,), (2,))])[0].origin
    assert (origin.micro_batch, origin.turn, origin.rows, origin.batch_rows) == (2, 2, [1], [ROW])


def over_layers(hidden):
    return lax.scan(lambda hidden, scale: (hidden + scale * take_log(hidden) ** 2, None), hidden, jnp.ones(ROWS))[0]


def widened(hidden):
    return jnp.concatenate([hidden, hidden[:, :2]], 1)


@pytest.mark.parametrize(
    ("activation", "rows"),
    [
        (over_layers, [ROW]),
        (jax.vmap(take_log), [ROW]),
        (lambda hidden: take_log(widened(hidden).T).T[:, :6], [ROW]),
        (lambda hidden: take_log(hidden.reshape(-1, 3).reshape(ROWS, 2, 3)).reshape(ROWS, 6), [ROW]),
        (lambda hidden: take_log(hidden[::-1])[::-1], None),
        (lambda hidden: take_log(hidden[jnp.arange(ROWS) * 3 % ROWS]), None),
        (lambda hidden: take_log(jnp.roll(hidden, 1, 0)), None),
        (lambda hidden: lax.map(lambda row: take_log(row)[:6], widened(hidden)), None),
    ],
    ids=["layers", "samples", "transposed", "reshaped", "reversed", "shuffled", "rolled", "one by one"],
)
def test_rows_are_followed_through_the_model_or_not_named(train, activation, rows):
    run, _ = train(step_with(activation), weights(), batches(1, at=0))
    assert (run.origin.op, *sample(run)) == ("log", None, None, rows)


def test_gradients_for_each_sample_make_no_members(train):
    @jax.jit
    def step(params, batch):
        losses, slopes = jax.vmap(jax.value_and_grad(loss_with(take_root)), (None, 0))(params, batch)
        return jax.tree.map(lambda weight, each: weight - 1e-3 * each.mean(0), params, slopes), losses.mean()

    assert sample(train(step, weights(), batches(1, at=0))[0]) == (None, None, [ROW])


def test_a_batch_whose_first_axis_is_time(train):
    def sequence_loss(params, batch):
        def cell(memory, x):
            memory = jnp.tanh(memory + take_log(x @ params["w1"]))
            return memory, memory @ params["w2"]

        return jnp.mean((lax.scan(cell, jnp.zeros((ROWS, 6)), batch["x"])[1] - batch["y"]) ** 2)

    @jax.jit
    def step(params, batch):
        loss, gradients = jax.value_and_grad(sequence_loss)(params, batch)
        return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, params, gradients), loss

    for value in (0.0, np.nan):
        assert sample(train(step, weights(), [stacked((ROWS,), (2,), value)])[0]) == (None, None, [ROW])


def test_an_evaluation_that_scans_its_batches(logdir):
    def evaluate(params, given):
        return {"loss": lax.map(lambda batch: loss_with(take_log)(params, batch), given).mean()}

    with tb_nanplugin.watch(logdir) as watcher:
        step, evaluate = watcher.wrap(step_with(jnp.tanh)), watcher.wrap(jax.jit(evaluate))
        evaluate(step(weights(), batches()[0])[0], stacked((ROWS,), (2,)))
    assert sample(tb_nanplugin.report(logdir).runs[0]) == (None, 2, [ROW])


def test_a_sparse_input_stays_sparse_and_its_entries_are_no_rows(train):
    width = 1 << 20

    @jax.jit
    def step(params, batch):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((batch["x"] @ w - batch["y"]) ** 2))(params)
        return params - 1e-3 * gradient, loss

    # As many entries as rows, so that the one at fault could be taken for row 0. Dense, it would take 16 GiB.
    rows = 1 << 12
    indices = np.stack([np.arange(rows)[::-1], np.arange(rows)], 1)
    x = sparse.BCOO((jnp.ones(rows).at[0].set(jnp.nan), jnp.asarray(indices)), shape=(rows, width))
    run, _ = train(step, jnp.zeros(width), [{"x": x, "y": np.ones(rows, np.float32)}])
    assert (run.status, run.origin.tensor, run.origin.counts.nan, run.origin.rows) == ("failed", "batch/x/0", 1, None)
    assert run.setting["batch_size"] == rows
