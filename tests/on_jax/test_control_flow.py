"""Probes and replays inside JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import tb_nanplugin
from tb_nanplugin._records.model import Findings
from tests.core.helpers import bulk_records
from tests.on_jax.toys import (
    assert_same,
    batches,
    line_of,
    loss_with,
    place,
    step_with,
    take_log,
    take_root,
    unwatched,
    weights,
)


def scanned(function, reverse=False):
    return lambda rows: lax.scan(lambda carry, row: (carry, function(row)), 0.0, rows, reverse=reverse)[1]


def looped(function):
    """`while` has no derivative, so the gradient goes around it."""

    def loop(hidden):
        def turn(carry):
            return carry[0] + 1, lax.cond(carry[0] == 1, function, lambda same: same, carry[1])

        return hidden + lax.while_loop(lambda carry: carry[0] < 3, turn, (0, lax.stop_gradient(hidden)))[1]

    return loop


def looped_unevenly(function):
    def loop(row):
        start = (jnp.int32(row[0] > 1), lax.stop_gradient(row))
        return row + lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, function(c[1])), start)[1]

    return jax.vmap(loop)


def with_custom_derivative(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda hidden: (function(hidden), None), lambda _, slope: (slope,))
    return custom


TRANSFORMS = {
    "plain": lambda function: function,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "scan": scanned,
    "reversed scan in jit": lambda function: jax.jit(scanned(jax.jit(function), reverse=True)),
    "cond": lambda function: lambda hidden: lax.cond(hidden.sum() > 0, function, jnp.tanh, hidden),
    "while": looped,
    "while under vmap": looped_unevenly,
    "checkpoint": jax.checkpoint,
    "custom_vjp": with_custom_derivative,
}
everywhere = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def probed_log(hidden):
    return tb_nanplugin.probe("logs", take_log(hidden))


@everywhere
def test_the_probe_and_the_replay_both_see_inside(train, transform):
    step = step_with(transform(probed_log))
    _, state = train(step, weights(), batches(2))
    assert_same(state, unwatched(step, weights(), batches(2)))
    run, _ = train(step, weights(), batches(4, at=2))
    assert (*place(run), run.origin.watched_tensor) == (2, "take_log", "forward", "log", "logs")
    assert (run.origin.source.line, run.origin.counts.neginf) == (line_of(take_log, "jnp.log"), 6)


@pytest.mark.parametrize("name", ["jit", "scan", "cond", "checkpoint"])
def test_a_backward_birth_inside(train, name):
    run, _ = train(step_with(TRANSFORMS[name](take_root)), weights(), batches(3, at=2))
    assert place(run) == (2, "take_root", "backward", "div")
    assert "in the derivative of sqrt" in run.facts[0]


def test_a_branch_that_is_not_taken_is_not_blamed(train):
    step = step_with(lambda hidden: lax.cond(hidden.min() > 0, probed_log, jnp.tanh, hidden))
    assert train(step, weights(), batches(at=2))[0].status == "finite"


def test_a_library_function_is_blamed_at_the_call_that_failed(train):
    def twice(hidden):
        first = jnp.linalg.norm(hidden + 1, axis=-1, keepdims=True)
        second = jnp.linalg.norm(hidden, axis=-1, keepdims=True)
        return hidden + first + second

    run, _ = train(step_with(twice), weights(), batches(at=1))
    assert (run.origin.phase, run.origin.source.line) == ("backward", line_of(twice, "second ="))


def test_a_birth_beside_a_probe_takes_its_name(train):
    step = step_with(lambda hidden: tb_nanplugin.probe("logs", jnp.log(hidden)))
    assert place(train(step, weights(), batches(at=2))[0]) == (2, "logs", "forward", "log")


def test_a_probe_counts_although_the_step_was_compiled_before(train):
    step = step_with(probed_log)
    step(weights(), batches()[0])
    assert place(train(step, weights(), batches(at=2), replay=False)[0]) == (2, "logs", "forward", None)


@pytest.mark.parametrize("name", ["plain", "scan"])
def test_a_harmless_probe_stays_visible_with_its_mask(train, logdir, name):
    def masked(hidden):
        scores = tb_nanplugin.probe("scores", jnp.where(jnp.arange(6) < 4, hidden, -jnp.inf), expected="-inf")
        return jax.nn.softmax(scores)

    run, _ = train(step_with(TRANSFORMS[name](masked), donate_argnums=0), weights(), batches(3))
    assert (run.status, [(value.tensor, value.reason) for value in run.harmless]) == (
        "benign",
        [("scores", "expected")],
    )
    findings = [each for record in bulk_records(logdir, Findings) for each in record.findings]
    assert [finding.step for finding in findings] == [0, 1, 2]
    assert {finding.measurement.first_index[-1] for finding in findings} == {4}


def test_a_probe_takes_a_pytree_and_leaves_concrete_values_alone():
    array = np.ones(2)
    assert tb_nanplugin.probe("plain", array) is array
    tree = {"count": 1, "mean": jnp.ones(2)}
    assert_same(jax.jit(lambda given: tb_nanplugin.probe("tree", given))(tree), tree)


def test_gradients_accumulated_in_a_scan(train):
    @jax.jit
    def step(params, batch):
        def add(total, part):
            loss, gradients = jax.value_and_grad(loss_with(take_root))(params, part)
            return jax.tree.map(jnp.add, total, gradients), loss

        parts = jax.tree.map(lambda leaf: leaf.reshape(2, 4, *leaf.shape[1:]), batch)
        total, losses = lax.scan(add, jax.tree.map(jnp.zeros_like, params), parts)
        return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, params, total), losses.mean()

    run, _ = train(step, weights(), batches(at=3))
    assert place(run) == (3, "take_root", "backward", "div")
    assert (run.origin.watched_tensor, run.origin.watched_phase) == ("params/w1", "backward")


def test_a_fault_of_the_compiled_step_alone_is_said_to_be_one(train):
    # What XLA gets wrong changes with each release, so this op is miscompiled on purpose.
    miscompiled = Primitive("miscompiled")
    miscompiled.def_abstract_eval(lambda hidden: hidden)
    miscompiled.def_impl(jnp.sign)
    mlir.register_lowering(miscompiled, mlir.lower_fun(lambda hidden: hidden / abs(hidden), multiple_results=False))

    def normalise(hidden):
        return miscompiled.bind(hidden)

    run, _ = train(step_with(lambda hidden: hidden + normalise(lax.stop_gradient(hidden))), weights(), batches(at=2))
    assert (*place(run), run.origin.replay) == (2, "normalise", "forward", None, "differs")
