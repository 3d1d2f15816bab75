"""The wrapped step behaves as the step did, in every form that it may come in."""

import functools
import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import tb_nanplugin
from tb_nanplugin._adapters.jax.replay.tape import CALLS_PER_COPY
from tb_nanplugin._watch.replay import policy
from tests.on_jax.toys import (
    assert_same,
    batches,
    loss_with,
    place,
    plain_step,
    report,
    step_with,
    take_log,
    unwatched,
    weights,
)

AT_THE_LOG = ("take_log", "forward", "log")


@pytest.mark.parametrize("at", [0, CALLS_PER_COPY - 1, CALLS_PER_COPY, CALLS_PER_COPY + 9])
def test_a_donated_state_is_consumed_and_yet_replayed_exactly(train, logdir, at):
    step, first, given = step_with(take_log, donate_argnums=0), weights(), batches(at + 3, at=at)
    run, _ = train(step, first, given, capsule=True)
    assert first["w1"].is_deleted()
    assert place(run) == (at, *AT_THE_LOG)
    capsule = np.load(logdir / run.origin.capsule, allow_pickle=False)
    assert_same(capsule["weights/params/w1"], unwatched(step, weights(), given[:at])["w1"])
    assert_same(capsule["batch/batch/x"], given[at]["x"])


def test_a_state_changed_between_steps_and_a_reused_buffer_are_replayed_as_they_were(logdir):
    with tb_nanplugin.watch(logdir, capsule=True) as watcher:
        step, state, buffer = watcher.wrap(step_with(take_log, donate_argnums=0)), weights(), batches(1)[0]
        for number, batch in enumerate(batches(at=4)):
            buffer["x"][:] = batch["x"]
            state["w2"] = jnp.full(6, 0.1 * (number + 1))
            state, _ = jax.block_until_ready(step(state, buffer))
            buffer["x"][:] = 1
    run = report(logdir)
    assert place(run) == (4, *AT_THE_LOG)
    assert np.load(logdir / run.origin.capsule)["weights/params/w2"][0] == np.float32(0.5)


def test_two_steps_that_donate_what_the_other_reads(logdir):
    def make(activation):
        def step(own, other, batch):
            return plain_step(lambda hidden: activation(hidden) * other["w2"])(own, batch)

        return jax.jit(step, donate_argnums=0)

    with tb_nanplugin.watch(logdir) as watcher:
        first, second, a, b = watcher.wrap(make(jnp.tanh)), watcher.wrap(make(take_log)), weights(), weights()
        for batch in batches(at=3):
            a, _ = first(a, b, batch)
            b, _ = second(b, a, batch)
    assert place(report(logdir)) == (7, *AT_THE_LOG)


def test_dispatch_does_not_wait_for_the_step(logdir):
    def slow(hidden):
        square = jnp.ones((600, 600) if jax.default_backend() == "cpu" else (8192, 8192)) * seed(hidden)
        return hidden + 0 * jax.lax.fori_loop(0, 20, lambda _, m: jnp.tanh(m @ m), square)[0, 0]

    def seed(hidden):
        return jax.lax.stop_gradient(hidden[0, 0])

    with tb_nanplugin.watch(logdir) as watcher:
        step, state, batch = watcher.wrap(step_with(slow, donate_argnums=0)), weights(), batches()[0]
        state, _ = step(state, batch)
        losses = []
        for _ in range(4):
            state, loss = step(state, batch)
            losses.append(loss)
        assert not losses[-2].is_ready()


@pytest.mark.parametrize("donated", [(), (0,)])
def test_one_copy_of_the_state_is_held_and_none_afterwards(logdir, donated):
    def copies():
        return sum(array.shape == (7, 13) for array in jax.live_arrays())

    step = jax.jit(lambda state, x: (state * x, state.sum()), donate_argnums=donated)
    gc.collect()
    with tb_nanplugin.watch(logdir) as watcher:
        watched, state, most = watcher.wrap(step), jnp.ones((7, 13)), 0
        for _ in range(2 * CALLS_PER_COPY + 5):
            state, _ = watched(state, 1.0)
            most = max(most, copies())
    assert (most, copies()) == (2, 1)


def test_over_the_budget_there_is_no_replay_and_the_start_says_so(train, monkeypatch, caplog):
    monkeypatch.setattr(policy, "BUDGET_BYTES", 100)
    run, _ = train(step_with(take_log), weights(), batches(at=2))
    assert (run.origin.step, run.origin.tensor, run.origin.replay) == (2, "loss", "unavailable")
    assert caplog.text.count("there will be no replay") == 1


def test_static_and_keyword_arguments_and_changing_shapes(logdir):
    traces = []

    @functools.partial(jax.jit, static_argnames="activation", static_argnums=1, donate_argnames="params")
    def step(params, name, *, batch, activation):
        traces.append(name)
        return plain_step(activation)(params, batch)

    with tb_nanplugin.watch(logdir) as watcher:
        watched, state = watcher.wrap(step), weights()
        for number, batch in enumerate(batches(at=[2, 5])):
            ragged = jax.tree.map(lambda leaf: leaf[: 6 + number % 2], batch)  # noqa: B023
            state, _ = watched(state, "any", batch=ragged, activation=jnp.tanh if number < 4 else take_log)
    assert (*place(report(logdir)), len(traces)) == (5, *AT_THE_LOG, 4)


def test_several_carried_arguments_and_a_random_key(logdir):
    def noisy_log(hidden, key):
        return take_log(hidden * jax.random.bernoulli(key, 0.995, hidden.shape))

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(params, momentum, key, batch):
        key, drawn = jax.random.split(key)
        loss, gradients = jax.value_and_grad(loss_with(lambda hidden: noisy_log(hidden, drawn)))(params, batch)
        momentum = jax.tree.map(lambda old, new: 0.9 * old + new, momentum, gradients)
        return loss, key, jax.tree.map(lambda weight, change: weight - 1e-3 * change, params, momentum), momentum

    with pytest.raises(tb_nanplugin.NonFiniteError) as caught, tb_nanplugin.watch(logdir, on_nan="raise") as watcher:
        watched, losses = watcher.wrap(step), []
        params, momentum, key = weights(), jax.tree.map(jnp.zeros_like, weights()), jax.random.key(3)
        for batch in batches(40):
            loss, key, params, momentum = watched(params, momentum, key, batch)
            losses.append(loss)
    assert place(report(logdir)) == (np.argmin(np.isfinite(losses)), *AT_THE_LOG)
    assert_same(caught.value.state[:2], (params, momentum))


def test_a_jitted_method(train):
    class Trainer:
        @functools.partial(jax.jit, static_argnums=0)
        def step(self, params, batch):
            return plain_step(take_log)(params, batch)

    run, _ = train(Trainer().step, weights(), batches(at=2), state=(0, 0))
    assert (*place(run), run.setting["compiled"]) == (2, *AT_THE_LOG, True)


def test_a_partial_of_a_jitted_step(train):
    step = jax.jit(lambda scale, params, batch: plain_step(lambda h: take_log(scale * h))(params, batch))
    run, _ = train(functools.partial(step, 2.0), weights(), batches(at=2), state=(0, 0), on_nan="skip")
    assert (run.status, *place(run)) == ("recovered", 2, *AT_THE_LOG)


@pytest.mark.parametrize("inner", [plain_step(take_log), step_with(take_log, donate_argnums=0)], ids=["eager", "jit"])
def test_a_plain_function_runs_its_python_at_every_step(train, inner):
    calls = []

    def step(params, batch):
        calls.append(isinstance(params["w1"], jax.core.Tracer))
        return inner(params, batch)

    run, _ = train(step, weights(), batches(at=3))
    assert (*place(run), run.setting["compiled"]) == (3, *AT_THE_LOG, False)
    assert (calls.count(False), calls.count(True)) == (6, 1)


def test_a_function_that_cannot_be_traced_keeps_its_verdict(train, expects_fault):
    inner = step_with(take_log)

    def step(params, batch):
        params, loss = inner(params, batch)
        return params, float(loss)

    run, state = train(step, weights(), batches(at=3), on_nan="skip", state=(0, 0))
    assert (run.status, run.origin.step, run.origin.tensor, run.origin.replay) == (
        "recovered",
        3,
        "loss",
        "unavailable",
    )
    assert_same(state, unwatched(inner, weights(), batches()[:3] + batches()[4:]))


def test_a_replay_repeats_no_callback(train):
    seen = []

    def talkative(hidden):
        jax.lax.scan(lambda carry, row: (jax.debug.callback(seen.append, row.sum()), None), None, hidden[:1])
        return take_log(hidden)

    run, _ = train(step_with(talkative, donate_argnums=0), weights(), batches(at=3))
    jax.effects_barrier()
    assert (*place(run), len(seen)) == (3, *AT_THE_LOG, 6)


def test_a_step_that_reads_from_the_host_is_not_run_again(train, caplog):
    count = iter(range(100))

    @jax.jit
    def step(params, batch):
        drawn = io_callback(lambda: np.float32(next(count)), jax.ShapeDtypeStruct((), np.float32))
        return plain_step(lambda hidden: take_log(hidden * (3 - drawn)))(params, batch)

    run, _ = train(step, weights(), batches(4))
    assert (run.origin.step, run.origin.replay, next(count)) == (3, "unavailable", 4)
    assert "there will be no replay" in caplog.text


def test_a_step_with_a_mutable_argument_still_trains(logdir, expects_fault):
    @jax.jit
    def step(total, x):
        total[...] += x
        return jnp.log(x)

    total = jax.new_ref(jnp.float32(0))
    with tb_nanplugin.watch(logdir) as watcher:
        watched = watcher.wrap(step)
        for x in (2.0, 1.0, 0.0):
            watched(total, x)
    assert (total[...], report(logdir).origin.step) == (3.0, 2)


def test_the_steps_own_errors_pass_through(logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        step = watcher.wrap(step_with(jnp.tanh))
        with pytest.raises(KeyError, match="'y'"):
            step(weights(), {"x": np.ones((2, 4), np.float32)})
        with pytest.raises(TypeError, match="abstract array"):
            step(weights(), "text")


def test_under_another_jit_and_after_closing_the_step_is_plain(logdir, caplog):
    step = step_with(jnp.tanh)
    with tb_nanplugin.watch(logdir) as watcher:
        watched = watcher.wrap(step)
        assert_same(jax.jit(watched)(weights(), batches()[0]), step(weights(), batches()[0]))
        assert "wrap the outermost" in caplog.text
        watched(weights(), batches()[0])
    assert_same(watched(weights(), batches()[0]), step(weights(), batches()[0]))
    assert (watched.__name__, report(logdir).attempts[0].last_step) == ("step", 0)
    assert "callback" not in watched.lower(weights(), batches()[0]).as_text()


def test_wrapping_again_in_a_second_watcher(train, logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        step = watcher.wrap(step_with(take_log))
    run, _ = train(step, weights(), batches(at=2))
    assert (*place(run), run.setting["compiled"]) == (2, *AT_THE_LOG, True)


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        (0, TypeError, "give the argument's index"),
        ((0, "params"), TypeError, "give the argument's index"),
        ((2, 0), ValueError, "got no arrays there"),
        ((0, 1), ValueError, r"state=\(0, 0\) would fit"),
    ],
)
def test_a_wrong_state_is_refused(train, state, error, message):
    for step in (step_with(jnp.tanh), plain_step(jnp.tanh)):
        with pytest.raises(error, match=message):
            train(step, weights(), batches(), state=state)


def test_a_watcher_that_is_never_closed_loses_nothing_and_loads_no_other_framework(logdir):
    script = f"""
import sys, jax, jax.numpy as jnp, tb_nanplugin
step = tb_nanplugin.watch({str(logdir)!r}).wrap(jax.jit(lambda state, x: (state + jnp.log(x), x)))
state = jnp.ones(3)
for x in (2.0, 1.0, 0.0):
    state, _ = step(state, x)
assert not {{"tensorflow", "torch", "keras"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (report(logdir).origin.step, report(logdir).origin.op) == (2, "log")
