"""A small regression whose hidden layer goes through any function, and batches with a value planted in one."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tb_nanplugin

on_host_devices = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU's four devices")

ROWS = 8


def weights(dtype=np.float32):
    random = np.random.default_rng(0)
    shapes = {"w1": (4, 6), "w2": (6,)}
    return {name: jnp.asarray(random.uniform(0.1, 0.5, shape), dtype) for name, shape in shapes.items()}


def batches(count=6, at=None, row=5, value=0.0):
    """Inputs are positive, and so is the hidden layer, unless a row is set to `value`."""
    random = np.random.default_rng(1)
    made = [
        {"x": random.uniform(0.5, 1, (ROWS, 4)).astype(np.float32), "y": random.random(ROWS, np.float32)}
        for _ in range(count)
    ]
    for step in np.atleast_1d([] if at is None else at).astype(int):
        made[step]["x"][row] = value
    return made


def loss_with(activation):
    def batch_loss(params, batch):
        return jnp.mean((activation(batch["x"] @ params["w1"]) @ params["w2"] - batch["y"]) ** 2)

    return batch_loss


def plain_step(activation, rate=1e-3):
    def step(params, batch):
        loss, gradients = jax.value_and_grad(loss_with(activation))(params, batch)
        return jax.tree.map(lambda weight, gradient: weight - rate * gradient, params, gradients), loss

    return step


def step_with(activation, rate=1e-3, **options):
    return jax.jit(plain_step(activation, rate), **options)


def take_log(hidden):
    return jnp.log(hidden)


def take_root(hidden):
    return jnp.sqrt(hidden)


def place(run):
    origin = run.origin
    return origin.step, origin.tensor.rpartition(".")[2], origin.phase, origin.op


def causes(run):
    return [advice.cause for advice in run.advice]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def assert_same(tree, other):
    jax.tree.map(np.testing.assert_array_equal, tree, other)


def unwatched(step, state, given):
    for batch in given:
        state, _ = step(state, batch)
    return state


def report(logdir):
    return tb_nanplugin.report(logdir).runs[0]
