"""For each kind of fault, the advice names it, and the run that follows the advice is healthy."""

import jax
import jax.numpy as jnp
import pytest

from tests.on_jax.toys import batches, causes, loss_with, step_with, weights


def masked(fill):
    return lambda hidden: jax.nn.softmax(jnp.where(hidden > 0, hidden, fill))


def squared_in(dtype):
    return lambda hidden: jnp.tanh(jnp.square(hidden.astype(dtype)).astype(jnp.float32) * 0.0 + hidden)


FAULTS = {
    "log_or_division_at_zero": (0.0, jnp.log, lambda h: jnp.log(jnp.maximum(h, 1e-7))),
    "infinite_derivative": (0.0, jnp.sqrt, lambda h: jnp.sqrt(h + 1e-12)),
    "where_trap": (
        0.0,
        lambda h: jnp.where(h > 0, jnp.log(h), 0.0),
        lambda h: jnp.where(h > 0, jnp.log(jnp.where(h > 0, h, 1.0)), 0.0),
    ),
    "outside_domain": (-1.0, jnp.log, lambda h: jnp.log(jnp.clip(h, 1e-3))),
    "exp_overflow": (200.0, lambda h: jnp.log1p(jnp.exp(h)) / 200, lambda h: jax.nn.softplus(h) / 200),
    "float16_range": (400.0, squared_in(jnp.float16), squared_in(jnp.bfloat16)),
    "masked_row": (0.0, masked(-jnp.inf), masked(-1e9)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_in_the_model(train, cause):
    value, faulty, remedied = FAULTS[cause]
    assert causes(train(step_with(faulty), weights(), batches(4, at=2, value=value))[0]) == [cause]
    assert train(step_with(remedied), weights(), batches(4, at=2, value=value))[0].status == "finite"


def test_a_where_that_the_bad_gradient_only_passes_is_no_trap(train):
    step = step_with(lambda hidden: jnp.sqrt(jnp.where(hidden < 9, hidden, 9)))
    assert causes(train(step, weights(), batches(1, at=0))[0]) == ["infinite_derivative"]


def test_a_diverging_learning_rate(train):
    assert causes(train(step_with(lambda h: h, rate=0.5), weights(), batches(20))[0]) == ["diverging_learning_rate"]
    assert train(step_with(lambda h: h, rate=0.01), weights(), batches(20))[0].status == "finite"


def test_an_epsilon_lost_in_float16(train):
    def run_with(epsilon):
        @jax.jit
        def step(params, batch):
            loss, gradients = jax.value_and_grad(loss_with(lambda h: h * (jnp.arange(6) > 0)))(params, batch)
            return jax.tree.map(lambda w, g: w - 1e-3 * g / (jnp.sqrt(g * g) + epsilon), params, gradients), loss

        return train(step, weights(jnp.float16), batches(3))[0]

    run = run_with(1e-8)
    assert (run.origin.step, run.origin.phase, causes(run)) == (0, "update", ["float16_epsilon"])
    assert run_with(1e-3).status == "finite"
