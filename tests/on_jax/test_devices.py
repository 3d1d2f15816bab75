"""On four host devices."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tb_nanplugin
from tests.on_jax.toys import (
    batches,
    is_finite,
    loss_with,
    place,
    plain_step,
    step_with,
    take_log,
    take_root,
    unwatched,
    weights,
)

MESH = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
set_mesh = jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh  # As JAX 0.7.0 calls it.


def put(tree, *spec, mesh=MESH):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def parts_of(array):
    """Which elements each device holds. In JAX 0.7 a `pmap` has a kind of sharding of its own."""
    numbers = np.arange(array.size).reshape(array.shape)
    return {shard.device: numbers[shard.index].ravel().tolist() for shard in array.addressable_shards}


def probed_log(hidden):
    return tb_nanplugin.probe("logs", take_log(hidden))


def averaged_step(activation):
    def step(params, batch):
        loss, gradients = jax.lax.pmean(jax.value_and_grad(loss_with(activation))(params, batch), "data")
        return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, params, gradients), loss

    return step


def sharded_arguments(activation, given):
    return step_with(activation, donate_argnums=0), put(weights()), put(given, "data"), contextlib.nullcontext()


def declared_shardings(activation, given):
    whole, rows = NamedSharding(MESH, P()), NamedSharding(MESH, P("data"))
    step = step_with(activation, in_shardings=(whole, rows), out_shardings=whole)
    return step, weights(), given, contextlib.nullcontext()


def explicit_mesh(activation, given):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    return step_with(activation), put(weights(), mesh=mesh), put(given, "data", mesh=mesh), set_mesh(mesh)


def shard_map(activation, given):
    step = jax.shard_map(averaged_step(activation), mesh=MESH, in_specs=(P(), P("data")), out_specs=P())
    return jax.jit(step, donate_argnums=0), put(weights()), put(given, "data"), contextlib.nullcontext()


def pmap(activation, given):
    step = jax.pmap(averaged_step(activation), "data", donate_argnums=0)
    first = jax.tree.map(lambda weight: np.stack([weight] * 4), weights())
    return step, first, jax.tree.map(lambda leaf: leaf.reshape(4, 2, *leaf.shape[1:]), given), contextlib.nullcontext()


each_way = pytest.mark.parametrize("way", [sharded_arguments, declared_shardings, explicit_mesh, shard_map, pmap])


@each_way
def test_the_device_that_made_the_value_is_named(train, way):
    step, first, given, context = way(take_log, batches(4, at=2, row=5))
    with context:
        run, _ = train(step, first, given)
    origin = run.origin
    assert (*place(run), origin.devices) == (2, "take_log", "forward", "log", ["CPU:2"])
    assert (origin.shape, origin.rows, run.setting["replicas"], run.setting["batch_size"]) == ([2, 6], [1], 4, 8)


@each_way
def test_a_probe_names_its_device_without_a_replay_and_all_skip_alike(train, way):
    step, first, given, context = way(probed_log, batches(4, at=2, row=7))
    with context:
        run, state = train(step, first, given, replay=False, on_nan="skip", state=(0, 0))
        expected = unwatched(step, way(probed_log, [])[1], given[:2] + given[3:])
    assert (run.status, run.origin.tensor, run.origin.devices) == ("recovered", "logs", ["CPU:3"])
    np.testing.assert_allclose(state["w1"], expected["w1"], rtol=1e-6)
    assert parts_of(state["w1"]) == parts_of(expected["w1"])


@pytest.mark.parametrize("way", [sharded_arguments, shard_map, pmap])
def test_a_backward_birth_and_bad_data_name_their_device(train, way):
    run, _ = train(*way(take_root, batches(3, at=1, row=2))[:3])
    assert (*place(run), run.origin.devices) == (1, "take_root", "backward", "div", ["CPU:1"])
    run, _ = train(*way(take_root, batches(3, at=1, row=7, value=np.nan))[:3], replay=False)
    assert (run.origin.tensor, run.origin.devices, run.origin.rows) == ("batch/x", ["CPU:3"], [1])


@pytest.mark.parametrize("way", [sharded_arguments, explicit_mesh, shard_map])
def test_a_probe_in_a_loop_on_several_devices(train, way):
    def scanned(hidden):
        return jax.lax.scan(lambda carry, column: (carry, probed_log(column)), None, hidden.T)[1].T

    step, first, given, context = way(scanned, batches(3, at=1, row=2))
    with context:
        run, _ = train(step, first, given)
    assert (*place(run), run.origin.watched_tensor, run.origin.devices) == (
        1,
        "take_log",
        "forward",
        "log",
        "logs",
        ["CPU:1"],
    )


def test_sharded_weights_on_a_mesh_of_two_axes(train):
    jax.clear_caches()  # JAX 0.12 confuses the eager ops of two meshes over the same devices.
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    first = {"w1": put(weights()["w1"], None, "model", mesh=mesh), "w2": put(weights()["w2"], "model", mesh=mesh)}

    @functools.partial(jax.jit, donate_argnums=0)
    def step(params, batch):
        params, loss = plain_step(jnp.tanh)(params, batch)
        return params | {"w2": params["w2"] / jnp.where(jnp.arange(6) == 4, jnp.sign(batch["x"].min()), 1)}, loss

    run, _ = train(step, first, put(batches(at=2), "data", mesh=mesh))
    origin = run.origin
    assert (origin.step, origin.watched_tensor, origin.devices) == (2, "params/w2", ["CPU:1", "CPU:3"])
    assert (origin.shape, origin.first_index) == ([3], [1])


def test_a_step_on_another_single_device(train):
    first = jax.device_put(weights(), jax.devices()[3])
    run, state = train(step_with(take_log), first, batches(at=2), on_nan="stop")
    assert (run.origin.devices, run.origin.op, is_finite(state)) == (["CPU:3"], "log", True)
