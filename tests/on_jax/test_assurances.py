"""What the watcher says about a JAX step rests on what it read, and it says what it could not read."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import tb_nanplugin
from tb_nanplugin._adapters.jax.guard import StateGuard
from tb_nanplugin._adapters.jax.observe.flight import Flight
from tests.on_jax.test_flax import optax_step
from tests.on_jax.toys import (
    assert_same,
    batches,
    is_finite,
    loss_with,
    place,
    plain_step,
    report,
    step_with,
    take_log,
    take_root,
    unwatched,
    weights,
)

AT_THE_LOG = ("take_log", "forward", "log")


def says(run, text):
    return any(text in fact for fact in run.facts)


def test_a_drop_that_left_the_weights_bad_is_not_said_to_have_saved_them(train, monkeypatch):
    monkeypatch.setattr(StateGuard, "withhold", lambda self, dropped, operands, results: results)
    run, state = train(step_with(take_log), weights(), batches(3, at=2), on_nan="skip", state=(0, 0))
    assert (run.status, is_finite(state), says(run, "reached the weights")) == ("failed", False, True)


def test_a_value_that_was_kept_out_is_counted_as_it_was_computed(train):
    @jax.jit
    def step(params, batch):
        params, loss = plain_step(jnp.tanh)(params, batch)
        return params | {"w2": params["w2"].at[4].divide(jnp.sign(batch["x"].min()))}, loss

    run, _ = train(step, weights(), batches(4, at=2), on_nan="skip", state=(0, 0))
    assert (run.status, run.origin.watched_tensor, run.origin.first_index) == ("recovered", "params/w2", [4])


def test_an_update_too_small_to_show_in_the_weights_is_not_called_skipped(train):
    optimizer = optax.chain(optax.zero_nans(), optax.adam(1e-12))
    run, _ = train(*optax_step(optimizer, take_root), batches(3, at=2))
    assert (run.status, {value.reason for value in run.harmless}) == ("benign", {"absorbed"})


@pytest.mark.parametrize("compile_step", [jax.jit, lambda step: step], ids=["jit", "outside"])
def test_a_constant_nan_in_the_state_is_harmless_and_drops_no_step(train, compile_step):
    def step(state, batch):
        params, loss = plain_step(lambda hidden: hidden * ~jnp.isnan(state["sea"]))(state["params"], batch)
        return state | {"params": params}, loss

    first = {"params": weights(), "sea": jnp.zeros(6).at[2].set(jnp.nan)}
    run, state = train(compile_step(step), first, batches(3), on_nan="skip", state=(0, 0))
    assert (run.status, [value.tensor for value in run.harmless]) == ("benign", ["state/sea"])
    assert_same(state, unwatched(compile_step(step), first, batches(3)))


def test_a_step_that_returns_its_gradients_is_not_said_to_be_dropped(logdir):
    @jax.jit
    def differentiate(key, params, batch):
        return jax.random.split(key)[0], jax.value_and_grad(loss_with(take_log))(params, batch)

    with tb_nanplugin.watch(logdir, on_nan="skip") as watcher:
        step, key, params = watcher.wrap(differentiate, state=(0, 0)), jax.random.key(0), weights()
        for batch in batches(3, at=2):
            key, (_, gradients) = step(key, params, batch)
            params = optax.apply_updates(params, gradients)
    run = report(logdir)
    assert (run.status, says(run, "dropped")) == ("failed", False)
    assert any("on_nan cannot prevent" in limit for limit in run.limits)


def test_what_is_watched_in_part_or_not_at_all_is_in_the_report(logdir):
    with tb_nanplugin.watch(logdir, on_nan="raise") as watcher:
        step = watcher.wrap(plain_step(jnp.tanh))
        step(weights(), batches()[0])
        jax.jit(step)(weights(), batches()[0])
    outside, under_jit = report(logdir).limits
    assert "not compiled as a whole" in outside
    assert "not watched or protected by on_nan" in under_jit


def test_no_training_step_follows_a_harmful_validation(logdir):
    step = step_with(jnp.tanh)
    with tb_nanplugin.watch(logdir, on_nan="stop") as watcher:
        watched, evaluate, state = watcher.wrap(step), watcher.wrap(jax.jit(loss_with(take_log))), weights()
        for batch in batches(at=2):
            state, _ = watched(state, batch)
            evaluate(state, batch)
    assert_same(state, unwatched(step, weights(), batches(3, at=2)))


def test_a_step_that_cannot_be_read_is_missed_under_its_own_number(train, monkeypatch, expects_fault):
    to_step = Flight.to_step
    monkeypatch.setattr(Flight, "to_step", lambda self, *rest: to_step(self, *rest) if self.number != 2 else 1 / 0)
    run, _ = train(step_with(jnp.tanh), weights(), batches())
    assert (run.status, run.attempts[0].missed, run.attempts[0].last_step) == ("unknown", [[2, 2]], 5)


@pytest.mark.parametrize("on_nan", ["continue", "raise"])
@pytest.mark.parametrize("step", [step_with(take_log, donate_argnums=0), plain_step(take_log)], ids=["jit", "outside"])
def test_jax_debug_nans_raises_as_ever_and_the_run_has_failed(train, logdir, step, on_nan):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        train(step, weights(), batches(at=2, value=-1.0), on_nan=on_nan)
    run = report(logdir)
    assert (run.status, *place(run), says(run, "FloatingPointError")) == ("failed", 2, *AT_THE_LOG, True)
    assert not says(run, "it reached the weights")


def test_jax_debug_nans_is_not_set_off_by_the_watcher(train):
    def masked(hidden):
        return jax.nn.softmax(tb_nanplugin.probe("scores", jnp.where(jnp.arange(6) < 4, hidden, -jnp.inf)))

    with jax.debug_nans(True):
        assert train(step_with(masked), weights(), batches(3), on_nan="raise")[0].status == "benign"


def refuse_nan(value):
    if np.isnan(value).any():
        raise ValueError("the actions are not valid")


def act(params, batch):
    """It has no loss, so only the exception tells that the value did harm."""
    return params, {"actions": take_root(batch["x"] @ params["w1"])}


def test_a_check_on_the_host_right_after_the_step(logdir):
    with pytest.raises(ValueError, match="actions"), tb_nanplugin.watch(logdir) as watcher:
        step = watcher.wrap(jax.jit(act), state=(0, 0))
        for batch in batches(at=2, value=-1.0):
            refuse_nan(step(weights(), batch)[1]["actions"])
    assert (report(logdir).status, *place(report(logdir))) == ("failed", 2, "take_root", "forward", "sqrt")


def test_a_check_in_a_callback(train, logdir):
    def checked(params, batch):
        params, results = act(params, batch)
        jax.debug.callback(refuse_nan, results["actions"])
        return params, results

    with pytest.raises(Exception, match="actions"):
        train(jax.jit(checked), weights(), batches(at=2, value=-1.0), state=(0, 0))
        jax.effects_barrier()
    assert (report(logdir).status, *place(report(logdir))) == ("failed", 2, "take_root", "forward", "sqrt")


def test_checkify(logdir):
    checked = jax.jit(checkify.checkify(plain_step(take_log), checkify.float_checks))
    with pytest.raises(checkify.JaxRuntimeError), tb_nanplugin.watch(logdir) as watcher:
        step, state = watcher.wrap(checked), weights()
        for batch in batches(at=2, value=-1.0):
            error, (state, _) = step(state, batch)
            error.throw()
    run = report(logdir)
    assert (run.status, run.origin.step, run.origin.op, says(run, "JaxRuntimeError")) == ("failed", 2, "log", True)


@pytest.mark.parametrize(("value", "status"), [(np.nan, "failed"), (-1.0, "unknown")])
def test_a_check_inside_a_step_that_is_watched_from_outside(train, logdir, expects_fault, value, status):
    def step(params, batch):
        params, loss = plain_step(take_log)(params, batch)
        if np.isnan(loss):
            raise ValueError("the loss is NaN")
        return params, loss

    with pytest.raises(ValueError, match="the loss"):
        train(step, weights(), batches(at=2, value=value))
    assert report(logdir).status == status
