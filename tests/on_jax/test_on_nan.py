import jax
import jax.numpy as jnp
import pytest

import tb_nanplugin
from tb_nanplugin._adapters.jax.steps import MAX_STEPS_IN_FLIGHT
from tb_nanplugin._watch.guard import MAX_DROPS_IN_A_ROW
from tests.on_jax.toys import (
    assert_same,
    batches,
    is_finite,
    place,
    plain_step,
    report,
    step_with,
    take_log,
    take_root,
    unwatched,
    weights,
)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("count", [4, 40], ids=["at the last step", "midway"])
def test_raise_carries_the_last_finite_state(train, logdir, count, replay):
    step = step_with(take_log, donate_argnums=0)
    with pytest.raises(tb_nanplugin.NonFiniteError) as caught:
        train(step, weights(), batches(count, at=3), on_nan="raise", replay=replay)
    assert (caught.value.origin.step, report(logdir).status, report(logdir).attempts[0].last_step) == (3, "failed", 3)
    assert_same(caught.value.state, unwatched(step, weights(), batches(3)))


def test_stop_ends_the_block_with_the_state_from_before(logdir):
    step, done = step_with(take_root, donate_argnums=0), 0
    with tb_nanplugin.watch(logdir, on_nan="stop") as watcher:
        watched, state = watcher.wrap(step), weights()
        for batch in batches(40, at=3):
            state, _ = watched(state, batch)
            done += 1
    assert 3 < done <= 3 + MAX_STEPS_IN_FLIGHT
    assert_same(state, unwatched(step, weights(), batches(3)))
    assert (report(logdir).status, *place(report(logdir))) == ("failed", 3, "take_root", "backward", "div")


def test_training_can_go_on_after_the_error_is_caught(logdir):
    with tb_nanplugin.watch(logdir, on_nan="raise") as watcher:
        step, state, errors = watcher.wrap(step_with(take_log, donate_argnums=0)), weights(), []
        for batch in batches(30, at=3):
            try:
                state, _ = step(state, batch)
            except tb_nanplugin.NonFiniteError as error:
                errors.append(jax.device_get(jax.tree.map(jnp.copy, error.state)))
    assert (len(errors), report(logdir).status, is_finite(state)) == (1, "recovered", True)
    assert (state["w1"] != errors[0]["w1"]).any()


def test_skip_trains_as_if_the_bad_batches_were_not_there(train):
    step, given = step_with(take_log, donate_argnums=0), batches(8, at=[2, 5])
    run, state = train(step, weights(), given, on_nan="skip", state=(0, 0))
    assert (run.status, *place(run)) == ("recovered", 2, "take_log", "forward", "log")
    assert_same(state, unwatched(step, weights(), given[:2] + given[3:5] + given[6:]))
    assert any("the step was dropped" in fact for fact in run.facts)


def test_skip_keeps_out_a_fault_that_is_born_in_the_update(train):
    def rescale(weight, batch):
        return weight / jnp.sign(batch["x"].min())

    @jax.jit
    def step(params, batch):
        params, loss = plain_step(jnp.tanh)(params, batch)
        return params | {"w2": rescale(params["w2"], batch)}, loss

    run, state = train(step, weights(), batches(at=2), on_nan="skip", state=(0, 0))
    assert (run.status, *place(run), is_finite(state)) == ("recovered", 2, "rescale", "update", "div", True)
    assert any("the step was dropped" in fact for fact in run.facts)


def test_skip_gives_up(train):
    with pytest.raises(tb_nanplugin.NonFiniteError, match=f"after {MAX_DROPS_IN_A_ROW} dropped") as caught:
        train(step_with(take_log), weights(), batches(40, at=range(40)), on_nan="skip", state=(0, 0))
    assert_same(caught.value.state, weights())


def test_skip_needs_the_state(train):
    with pytest.raises(ValueError, match=r"state=\(0, 0\)"):
        train(step_with(take_log), weights(), batches(), on_nan="skip")
