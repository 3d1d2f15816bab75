"""What is harmful, and where it was born."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tb_nanplugin
from tests.on_jax.toys import (
    assert_same,
    batches,
    causes,
    line_of,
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


def test_a_healthy_run_is_finite_and_bit_identical(train):
    step = step_with(jnp.tanh)
    run, state = train(step, weights(), batches(60))
    assert (run.status, run.attempts[0].last_step, run.forecasts) == ("finite", 59, [])
    assert_same(state, unwatched(step, weights(), batches(60)))


def test_code_that_was_loaded_by_a_relative_path(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text("import jax.numpy as jnp\ndef squash(hidden):\n    return jnp.log(hidden)\n")
    run, _ = train(step_with(runpy.run_path("model.py")["squash"]), weights(), batches(at=3))
    assert (*place(run), run.origin.source.file) == (3, "squash", "forward", "log", str(tmp_path / "model.py"))


def test_a_forward_birth_has_its_op_line_row_and_operand(train):
    run, _ = train(step_with(take_log), weights(), batches(at=3))
    origin = run.origin
    assert (run.status, *place(run)) == ("failed", 3, "take_log", "forward", "log")
    assert (origin.kind, origin.counts.neginf, origin.shape, origin.first_index) == ("-inf", 6, [8, 6], [5, 0])
    assert origin.device == f"{jax.default_backend().upper()}:0"
    assert (origin.rows, origin.operands, origin.replay) == ([5], ["0.0"], "reproduced")
    assert (origin.source.line, origin.source.function) == (line_of(take_log, "jnp.log"), "take_log")


def test_a_backward_birth_points_at_the_forward_line(train):
    run, _ = train(step_with(take_root), weights(), batches(at=2))
    assert place(run) == (2, "take_root", "backward", "div")
    assert run.origin.source.line == line_of(take_root, "jnp.sqrt")
    assert "in the derivative of sqrt" in run.facts[0]


def test_the_phases_hold_when_the_loss_is_not_returned(train):
    @jax.jit
    def step(params, batch):
        gradients = jax.grad(loss_with(take_log))(params, batch)
        return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, params, gradients), None

    assert place(train(step, weights(), batches(at=1))[0]) == (1, "take_log", "forward", "log")


def test_a_loss_that_is_computed_apart_from_its_gradient(train):
    @jax.jit
    def step(params, batch):
        return plain_step(jnp.tanh)(params, batch)[0], loss_with(take_log)(params, batch)

    run, _ = train(step, weights(), batches(at=1))
    assert (*place(run), run.incidents[0].reached) == (1, "take_log", "forward", "log", ["loss"])


def test_bad_data_is_blamed_with_its_notes(logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        step, state = watcher.wrap(step_with(jnp.tanh)), weights()
        for number, batch in enumerate(batches(12, at=9, value=np.nan)):
            watcher.note(ids=100 * number + np.arange(8))
            state, _ = step(state, batch)
    run = report(logdir)
    assert (*place(run), run.origin.rows) == (9, "batch/x", "input", None, [5])
    assert any("905 (at fault)" in fact for fact in run.facts)
    assert causes(run) == ["bad_input"]


def test_masked_nan_labels_are_harmless_and_hide_no_later_fault(train):
    def batch_loss(params, batch):
        known = ~jnp.isnan(batch["y"])
        errors = take_log(batch["x"] @ params["w1"]) @ params["w2"] - jnp.where(known, batch["y"], 0.0)
        return jnp.mean(known * errors**2)

    @jax.jit
    def step(params, batch):
        loss, gradients = jax.value_and_grad(batch_loss)(params, batch)
        return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, params, gradients), loss

    given = batches(at=4)
    for batch in given:
        batch["y"][1] = np.nan
    run, _ = train(step, weights(), given[:4])
    assert (run.status, [value.tensor for value in run.harmless]) == ("benign", ["batch/y"])
    assert place(train(step, weights(), given)[0]) == (4, "take_log", "forward", "log")


def masked_softmax(hidden):
    return jax.nn.softmax(jnp.where(jnp.arange(6) < 4, hidden, -jnp.inf))


def test_an_earlier_mask_is_not_blamed(train):
    run, _ = train(step_with(lambda hidden: masked_softmax(hidden) + take_log(hidden)), weights(), batches(at=2))
    assert place(run) == (2, "take_log", "forward", "log")


def test_a_product_with_a_mask_that_only_fails_op_by_op_is_not_blamed(train):
    def chosen(hidden):
        logits = jnp.where(jnp.arange(6) < 4, hidden, -jnp.inf)
        return jnp.sum(jax.nn.one_hot(jnp.argmax(hidden[:, :4], -1), 6) * logits, -1, keepdims=True)

    step = step_with(lambda hidden: chosen(hidden) + jnp.sin(take_log(hidden)))
    assert place(train(step, weights(), batches(at=2))[0]) == (2, "take_log", "forward", "log")


def test_a_returned_mask_and_a_buffer_that_starts_infinite_are_harmless(train):
    @jax.jit
    def step(state, batch):
        params, loss = plain_step(jnp.tanh)(state["params"], batch)
        best = state["best"].at[0].min(loss)
        return {"params": params, "best": best}, (loss, jnp.where(batch["x"] > 0.7, 0.0, -jnp.inf))

    first = {"params": weights(), "best": jnp.full(3, jnp.inf)}
    for on_nan in ("continue", "raise"):
        run, state = train(step, first, batches(), on_nan=on_nan)
        assert run.status == "benign"
        assert np.isfinite(state["best"][0])


def test_a_broken_metric_stops_nothing_and_hides_nothing(train):
    @jax.jit
    def step(params, batch):
        params, loss = plain_step(take_log)(params, batch)
        hits = jnp.sum(batch["y"] > 0.5)
        return params, {"loss": loss, "precision": hits / hits}

    given = batches(at=4)
    given[1]["y"][:] = 0
    run, _ = train(step, weights(), given[:4], on_nan="raise")
    assert (run.status, *place(run)) == ("recovered", 1, "precision", "metric", "div")
    run, _ = train(step, weights(), given)
    assert (run.status, *place(run)) == ("failed", 4, "take_log", "forward", "log")


def test_an_auxiliary_number_before_the_loss_is_not_taken_for_it(train):
    def with_ratio(params, batch):
        return loss_with(jnp.tanh)(params, batch), jnp.sum(batch["x"][5]) / jnp.max(batch["x"][5])

    @jax.jit
    def step(params, batch):
        (loss, ratio), _ = jax.value_and_grad(with_ratio, has_aux=True)(params, batch)
        return plain_step(jnp.tanh)(params, batch)[0], (ratio, loss)

    run, _ = train(step, weights(), batches(at=2), on_nan="raise")
    assert (run.status, run.incidents[0].reached) == ("recovered", ["metric"])


def test_a_state_that_is_bad_from_the_start_is_said_to_be(train):
    first = weights() | {"w2": jnp.full(6, jnp.nan)}
    run, _ = train(step_with(jnp.tanh), first, batches(2), initial_step=40)
    assert (run.origin.step, run.origin.tensor, causes(run)) == (40, "params/w2", ["bad_start"])


def test_evaluation_is_validation_and_counts_no_step(logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        step = watcher.wrap(step_with(jnp.tanh, donate_argnums=0))
        evaluate, state = watcher.wrap(jax.jit(loss_with(take_log))), weights()
        for number, batch in enumerate(batches()):
            state, _ = step(state, batch)
            for held_out in batches(2, at=1 if number == 3 else None):
                evaluate(state, held_out)
    run = report(logdir)
    assert (*place(run), run.origin.split) == (4, "take_log", "forward", "log", "validation")
    assert (run.status, run.attempts[0].last_step) == ("recovered", 5)


def test_a_step_that_only_returns_gradients(logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        differentiate, params = watcher.wrap(jax.jit(jax.value_and_grad(loss_with(take_root)))), weights()
        for batch in batches(at=2):
            params = jax.tree.map(lambda weight, slope: weight - 1e-3 * slope, params, differentiate(params, batch)[1])
    run = report(logdir)
    assert (len(run.incidents), *place(run)) == (1, 2, "take_root", "backward", "div")


def test_a_simulation_with_no_gradient(train):
    def diffuse(field, dt):
        return field + take_root(dt) * (jnp.roll(field, 1) - field), field.mean()

    run, _ = train(jax.jit(diffuse), jnp.arange(5.0), [0.1, 0.1, -0.1, 0.1])
    assert (run.status, *place(run)) == ("failed", 2, "take_root", "forward", "sqrt")


def test_without_a_replay_the_pytree_path_is_named(train):
    run, _ = train(step_with(take_root, donate_argnums=0), weights(), batches(at=2), replay=False)
    assert (*place(run), run.origin.replay) == (2, "params/w1", "backward", None, None)
    run, _ = train(step_with(take_root), weights(), batches(at=2, value=np.nan), replay=False)
    assert (*place(run), run.origin.rows) == (2, "batch/x", "input", None, [5])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "complex64"])
def test_other_dtypes(train, dtype):
    def step(state, x):
        return (x.astype(jnp.complex64 if dtype == "complex64" else jnp.float32) * 1).astype(dtype), state.size

    given = [jnp.full(300, 200, dtype)] * 2 + [jnp.full(300, 200, dtype).at[7].set(jnp.nan)]
    run, _ = train(jax.jit(step), given[0], given, state=(0, 0))
    assert (run.origin.step, run.origin.tensor, run.origin.dtype, run.origin.first_index) == (2, "x", dtype, [7])


def test_steady_growth_is_forecast_and_huge_values_are_no_alarm(train):
    @jax.jit
    def step(state, batch):
        params, loss = plain_step(jnp.tanh)(state["params"], batch)
        return {"params": params, "total": state["total"] * 8 + loss}, loss

    first = {"params": weights(), "total": jnp.float32(1)}
    run, _ = train(step, first, batches(40))
    (forecast,) = run.forecasts
    assert (run.status, forecast.tensor) == ("finite", "state/total")
    run, _ = train(step, first, batches(45))
    assert abs(forecast.overflow_step - run.origin.step) <= 1
    assert forecast.step <= run.origin.step - 20
    assert causes(run) == ["runaway_accumulator"]
