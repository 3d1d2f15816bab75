"""Births outside the plain forward pass: in derivatives of the user's own, beside the model, and in the update."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tb_nanplugin
from tests.on_jax.toys import batches, causes, is_finite, loss_with, place, plain_step, report, step_with, weights


def says(run, text):
    return any(text in fact for fact in run.facts)


@jax.custom_vjp
def clipped(hidden):
    return jnp.tanh(hidden)


def clipped_backward(hidden, gradient):
    return (gradient / jnp.abs(hidden),)


clipped.defvjp(lambda hidden: (jnp.tanh(hidden), hidden), clipped_backward)


@pytest.mark.parametrize("was_traced", [False, True])
def test_a_custom_backward_has_its_own_line(train, was_traced):
    step, given, call = step_with(jax.jit(lambda h: clipped(h))), batches(2, at=1), jax.custom_vjp.__call__
    if was_traced:
        step.trace(weights(), given[0])
    run = train(step, weights(), given)[0]
    assert (place(run), run.origin.rows) == ((1, "clipped_backward", "backward", "div"), [5])
    assert run.origin.source.code == "return (gradient / jnp.abs(hidden),)"
    assert jax.custom_vjp.__call__ is call


def test_a_second_derivative_leads_to_its_forward_op(train):
    def field(hidden):
        steep = hidden**1.5
        return jnp.tanh(steep).sum()

    run = train(step_with(jax.grad(field)), weights(), batches(2, at=1))[0]
    assert (run.origin.phase, run.origin.source.code) == ("backward", "steep = hidden**1.5")
    assert causes(run) == ["infinite_derivative"] and says(run, "pow")


def test_a_target_that_the_step_computes_is_not_bad_data(train):
    @jax.jit
    def step(params, batch):
        advantage = (batch["y"] - batch["y"].mean()) / batch["y"].std()
        return plain_step(jnp.tanh)(params, {"x": batch["x"], "y": advantage})

    given = batches(2)
    given[1]["y"][:] = 0.5
    run = train(step, weights(), given)[0]
    assert (place(run), run.origin.source.code[:11]) == ((1, "step", "loss", "div"), "advantage =")
    assert run.origin.stack[0].code == "run = train(step, weights(), given)[0]"


def test_the_slot_that_went_first_is_named(train):

    @jax.jit
    def step(state, batch):
        params, size = state
        loss, gradients = jax.value_and_grad(loss_with(jnp.tanh))(params, batch)
        size = jax.tree.map(lambda old, gradient: old + jnp.log(jnp.abs(gradient)), size, gradients)
        return (jax.tree.map(lambda weight, own: weight - 1e-3 * own, params, size), size), loss

    given = batches(1)
    given[0]["x"][:, 2] = 0
    run = train(step, (weights(), weights()), given)[0]
    assert (run.origin.phase, run.origin.op) == ("update", "log")
    assert says(run, "exactly 0") and says(run, "state/1/w1")


def test_a_rate_that_is_passed_in_is_no_input(logdir):
    params = weights()
    with tb_nanplugin.watch(logdir, on_nan="stop") as watcher:
        step = watcher.wrap(jax.jit(lambda params, batch, lr: plain_step(jnp.tanh, lr)(params, batch)))
        for batch, rate in zip(batches(3), [0.1, np.inf, 0.1], strict=True):
            params, _ = step(params, batch, rate)
    run = report(logdir)
    assert (place(run)[:3], causes(run)) == ((1, "learning_rate", "update"), ["bad_learning_rate"])
    assert is_finite(params)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def spectrum(matrix):
    return jnp.linalg.eigh(matrix)[1][0].sum()


ONES, EYE = jnp.ones((3, 3)), jnp.eye(3)
CAUSES = {
    "label_out_of_range": (cross_entropy, (ONES, np.array([0, 3, 1])), (ONES, np.array([0, 2, 1]))),
    "too_few_elements": (lambda x: x.std(ddof=1), (EYE[0, :1],), (EYE[0],)),
    "failed_cholesky": (jnp.linalg.cholesky, (ONES,), (ONES + 1e-4 * EYE,)),
    "equal_eigenvalues": (spectrum, (EYE,), (EYE + jnp.diag(1e-4 * jnp.arange(3)),)),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_in_a_function_of_jax_and_its_remedy(cause):
    function, faulty, remedied = CAUSES[cause]
    found = tb_nanplugin.explain(function, *faulty)
    assert causes(found) == [cause]
    assert cause != "label_out_of_range" or found.origin.rows == [1]
    assert tb_nanplugin.explain(function, *remedied).status == "finite"
