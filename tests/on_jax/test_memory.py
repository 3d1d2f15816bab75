"""What the watcher holds beside the step's own arrays."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tb_nanplugin
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.replay import tape
from tb_nanplugin._watch.replay import policy
from tests.on_jax.toys import assert_same, batches, place, plain_step, report, step_with, take_log, unwatched, weights

AT_THE_LOG = ("take_log", "forward", "log")
FROZEN = (4, 1031)


def alive(shape):
    return sum(array.shape == shape for array in jax.live_arrays())


@pytest.mark.parametrize("donated", [(), (0,)])
def test_frozen_weights_are_not_copied_and_cost_no_replay(logdir, monkeypatch, donated):
    monkeypatch.setattr(policy, "BUDGET_BYTES", 1000)
    counts, run_again = [], Program.run_again

    def counting(program, *arguments):
        results = run_again(program, *arguments)
        counts.append(alive(FROZEN))
        return results

    monkeypatch.setattr(Program, "run_again", counting)

    @functools.partial(jax.jit, donate_argnums=donated)
    def step(state, batch):
        params, loss = plain_step(lambda hidden: take_log(hidden) * state["base"].mean())(state["params"], batch)
        return state | {"params": params}, loss

    gc.collect()
    with tb_nanplugin.watch(logdir) as watcher:
        watched, state = watcher.wrap(step), {"params": weights(), "base": jnp.ones(FROZEN)}
        for batch in batches(4, at=3):
            state, _ = watched(state, batch)
            counts.append(alive(FROZEN))
    assert place(report(logdir)) == (3, *AT_THE_LOG)
    assert len(counts) > 4 and set(counts) == {1}


def test_of_large_batches_only_one_is_held(logdir):
    shape, counts = (3, 1 << 19), []
    step = jax.jit(lambda state, x: (state + take_log(x.min()), x.mean()))
    with tb_nanplugin.watch(logdir) as watcher:
        watched, state = watcher.wrap(step), jnp.ones(2)
        for fill in (4.0, 3.0, 2.0, 1.0, 0.0):
            state, _ = watched(state, jnp.full(shape, fill))
            counts.append(alive(shape))
    assert (max(counts), *place(report(logdir))) == (1, 4, *AT_THE_LOG)


def test_a_large_argument_that_comes_again_is_no_batch(logdir, monkeypatch):
    restarts, restart = [], tape.Tape.restart
    monkeypatch.setattr(tape.Tape, "restart", lambda self: restarts.append(restart(self)))
    with tb_nanplugin.watch(logdir) as watcher:
        watched = watcher.wrap(jax.jit(lambda state, table: (state + table[:2], state.sum())))
        state, table = jnp.ones(2), jnp.ones(1 << 22)
        for _ in range(10):
            state, _ = watched(state, table)
        assert len(restarts) == 2


def test_a_step_that_finds_no_memory_gets_that_of_the_replay(logdir, monkeypatch):
    step, compile_step, calls = step_with(take_log, donate_argnums=0), Program._compile, iter(range(100))

    def failing_once(program, is_rerun):
        run = compile_step(program, is_rerun)

        def limited(*leaves):
            if next(calls) == 2:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            return run(*leaves)

        return limited

    monkeypatch.setattr(Program, "_compile", failing_once)
    with tb_nanplugin.watch(logdir, on_nan="skip") as watcher:
        watched, state = watcher.wrap(step, state=(0, 0)), weights()
        for batch in batches(at=5):
            state, _ = watched(state, batch)
    origin = report(logdir).origin
    assert (origin.step, origin.replay, origin.replay_reason) == (5, "unavailable", tape.NO_MEMORY)
    assert_same(state, unwatched(step, weights(), batches(5)))


def test_a_large_probe_is_counted_without_the_others(train, monkeypatch):
    revealed, reveal = [], Program.reveal
    monkeypatch.setattr(Program, "reveal", lambda *given: revealed.append(reveal(*given)) or revealed[-1])

    def spread(hidden):
        wide = take_log(hidden)[..., None] + np.zeros(1 << 16, np.float32)
        return tb_nanplugin.probe("second", 2 * tb_nanplugin.probe("first", wide)).mean(-1)

    run, _ = train(step_with(spread), weights(), batches(1, at=0))
    assert (run.origin.watched_tensor, run.origin.rows) == ("first", [5])
    assert max(sum(value.ndim == 3 for value in whole.values()) for whole, _ in revealed) == 1
