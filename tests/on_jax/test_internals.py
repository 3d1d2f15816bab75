"""Fails when a private part of JAX or Flax moves."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

from tb_nanplugin._adapters.jax import internals
from tests.on_jax.toys import line_of, on_host_devices, take_root


@on_host_devices
def test_the_options_of_a_jit():
    sharding, options = jax.device_put(0, jax.devices()[1]).sharding, {"xla_embed_ir_in_executable": True}
    step = jax.jit(
        lambda a, n, b: (a, b),
        static_argnums=1,
        donate_argnums=2,
        out_shardings=(None, sharding),
        compiler_options=options,
    )
    assert internals.static_arguments(step) == ((1,), ("n",))
    assert internals.static_arguments(take_root) is None
    assert internals.jit_options(step.trace(1.0, 2, (3.0, 4.0))) == (
        (1, 2),
        (None,) * 3,
        (None, sharding, sharding),
        options,
    )


@on_host_devices
def test_the_options_of_a_pmap():
    step = internals.pmap_as_jit(jax.pmap(lambda a, n, b: a + b, static_broadcasted_argnums=1, donate_argnums=2))
    assert internals.jit_options(step.trace(np.ones(4), 2, np.ones(4))).donated == (1,)


def test_the_jit_inside_nnx():
    assert internals.static_arguments(internals.nnx_inner_jit(nnx.jit(take_root))) == ((), ())


def test_the_context_of_a_trace():
    outside = internals.trace_context()
    with jax.default_matmul_precision("highest"):
        assert internals.trace_context() != outside
    assert (internals.is_tracing(), jax.jit(internals.is_tracing)()) == (False, True)


def test_a_derivative_bears_the_scope_and_the_call_site_of_its_op():
    eqns = jax.make_jaxpr(jax.grad(jax.named_scope("layer")(take_root)))(1.0).eqns
    assert [internals.scopes_and_transforms(eqns[index]) for index in (0, -1)] == [
        (["layer"], ["jvp"]),
        (["layer"], ["transpose", "jvp"]),
    ]
    assert len({internals.call_site_of(eqn) for eqn in eqns}) == 1
    frame = next(frame for frame in internals.stack_of(eqns[-1]) if frame[0] is take_root.__code__)
    assert internals.line_of(*frame) == line_of(take_root, "jnp.sqrt")


@on_host_devices
def test_the_values_inside_an_eager_shard_map():
    seen, mesh = [], jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    look = jax.shard_map(
        lambda part: seen.append(internals.concrete_array(part)),
        mesh=mesh,
        in_specs=PartitionSpec("data"),
        out_specs=None,
    )
    look(jnp.arange(8))
    np.testing.assert_array_equal(seen[0], np.arange(8).reshape(4, 2))
