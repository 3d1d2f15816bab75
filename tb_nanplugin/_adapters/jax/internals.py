"""Every use of a private API of JAX or Flax. tests/on_jax/test_internals.py fails when one of them moves."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax._src import config, core, source_info_util
from jax._src.mesh import get_concrete_mesh

from tb_nanplugin._watch.patching import patched
from tb_nanplugin._watch.replay.source import is_ours

JAX_DIRECTORY = os.path.dirname(core.__file__) + os.sep
jaxprs_in_params, Trace, eval_trace = core.jaxprs_in_params, core.Trace, core.eval_trace
"""They come and go in the public modules."""

_PMAP_FILES = (JAX_DIRECTORY + "pmap.py", JAX_DIRECTORY + "shard_map.py")

Array = Any
"""Of JAX or of NumPy, traced or not, or a Python number."""
Equation = Any
Jaxpr = Any
"""A closed one."""
Spec = Any
"""A `PartitionSpec`."""

Stack = tuple[tuple[CodeType, int], ...]
"""Code objects and instruction offsets, from the inside out."""


class JitOptions(NamedTuple):
    """The options of a `jit`, for its flat arguments and results. None leaves a sharding to the compiler."""

    donated: tuple[int, ...] = ()
    in_shardings: tuple[Any, ...] | None = None
    out_shardings: tuple[Any, ...] | None = None
    compiler_options: dict[str, Any] | None = None


def static_arguments(step: Callable[..., Any]) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    """The static positions and names of a `jax.jit`, which it does not publish. None for any other callable."""
    if type(step).__name__ != "PjitFunction":  # `functools.wraps` copies the attribute to plain functions.
        return None
    info = step._jit_info  # type: ignore[attr-defined]
    return info.static_argnums, info.static_argnames


def jit_options(traced: Any) -> JitOptions:
    """An outer `jit` drops these, and `Traced` publishes only the donation."""
    params = traced._params if hasattr(traced, "_params") else traced._lower_callable.keywords  # Early in JAX 0.7.
    if traced.jaxpr.jaxpr.is_high or any(params["in_layouts"]) or any(params["out_layouts"]):
        raise NotImplementedError("the step has explicit layouts or mutable arguments")
    return JitOptions(
        tuple(index for index, donated in enumerate(params["donated_invars"]) if donated),
        tuple(map(as_sharding, params["in_shardings"])),
        tuple(map(as_sharding, params["out_shardings"])),
        dict(params["compiler_options_kvs"]) or None,
    )


def result_tree(traced: Any) -> Any:
    """The structure of a traced function's results, which is public from late in JAX 0.8."""
    return traced.out_tree if hasattr(traced, "out_tree") else traced._out_tree


def current_mesh() -> Any:
    """That of `jax.set_mesh`: empty or None if there is none. It is public from late in JAX 0.8."""
    return get_concrete_mesh()


def bind_again(eqn: Equation, operands: Sequence[Array]) -> Any:
    """Applies an equation's primitive. Before JAX 0.10 the functions that it calls go in front of the operands."""
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    return eqn.primitive.bind(*functions, *operands, **params)


def mapped_axes(eqn: Equation) -> frozenset[Any]:
    """The axes of its mesh that a `shard_map` maps over. The parameter got its name in JAX 0.10."""
    return eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]


def varying_over(value: Array, axes: Sequence[Any]) -> Array:
    """Inside a `shard_map`, the value with a type that varies over all these axes."""
    kind = jax.typeof(value)
    varying = kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma  # Before JAX 0.10.
    if not (missing := tuple(axis for axis in axes if axis not in varying)):
        return value
    return jax.lax.pcast(value, missing, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary(value, missing)


def as_sharding(sharding: Any) -> Any:
    return sharding if isinstance(sharding, jax.sharding.Sharding) else None


def pmap_as_jit(step: Callable[..., Any]) -> Callable[..., Any] | None:
    """A `jax.pmap` is a `jit` inside, but keeps its static and donated arguments in a closure."""
    if type(step).__name__ == "PmapFunction":
        static, donated = step._prepare_pmap.args[3:5]  # type: ignore[attr-defined]
        step = _as_shard_map(step)
    elif inspect.isfunction(step) and step.__code__.co_filename.endswith(_PMAP_FILES) and hasattr(step, "lower"):
        given = inspect.getclosurevars(inspect.getclosurevars(step).nonlocals["infer_params"]).nonlocals
        static, donated = given["static_broadcasted_tuple"], given["donate_tuple"]
    else:
        return None
    if jax.process_count() > 1:
        return None
    dynamic = [index for index in range(len(static) + max(donated, default=0) + 1) if index not in static]
    return jax.jit(step, static_argnums=static, donate_argnums=[dynamic[index] for index in donated])


def _as_shard_map(pmapped: Any) -> Callable[..., Any]:
    """In JAX 0.7 a `pmap` is a primitive of its own. This is the form that later releases give it."""
    out_axes, name = pmapped._prepare_pmap.args[2], pmapped._axis_name
    name = repr(name) if type(name).__name__ == "_TempAxisName" else name

    def spec(axis: int | None) -> Spec:
        return jax.sharding.PartitionSpec(*(() if axis is None else (*[None] * axis, name)))

    def with_axis(axis: int | None, part: Any) -> Any:
        return part if axis is None else jax.tree.map(lambda leaf: jax.lax.expand_dims(leaf, [axis]), part)

    def by_axis(function: Callable[..., Any], *trees: Any) -> Any:
        return jax.tree.map(function, out_axes, *trees, is_leaf=lambda axis: axis is None)

    @functools.wraps(pmapped._fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        call = pmapped._prepare_pmap(args, kwargs)

        def on_device(*parts: Array) -> Any:
            pairs = zip(parts, call.in_axes_flat, strict=True)
            results = call.flat_fun.call_wrapped(
                *(part if axis is None else part.squeeze(axis) for part, axis in pairs)
            )
            return by_axis(with_axis, call.out_tree().unflatten(results))

        devices = call.devices or jax.local_devices(backend=pmapped._backend)[: call.local_axis_size]
        specs = {"in_specs": tuple(map(spec, call.in_axes_flat)), "out_specs": by_axis(spec)}
        return jax.shard_map(on_device, mesh=jax.sharding.Mesh(devices, (name,)), check_vma=False, **specs)(
            *call.flat_args
        )

    return mapped


def nnx_inner_jit(step: Callable[..., Any]) -> Callable[..., Any] | None:
    """`nnx.jit` turns its modules into pytrees for this function, and writes the results back into them."""
    return vars(step).get("jitted_fn") if type(step).__module__.startswith("flax.nnx") else None


def nnx_inner_jit_replaced(step: Any, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """A copy of `step` would not do: its identity is the tag under which Flax tracks the modules."""
    return patched(step, "jitted_fn", replacement)


def trace_context() -> Any:
    """The settings under which `jit` would trace anew, such as the mesh and the matmul precision."""
    return config.trace_context()


def is_tracing() -> bool:
    return not core.trace_state_clean()


def stack_of(eqn: Equation) -> Stack:
    """Where an equation was traced, as far out as the enclosing jaxpr. Only a text of this is public."""
    traceback = eqn.source_info.traceback
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return tuple(frame for frame in frames if not is_ours(frame[0].co_filename))


def present_stack() -> Stack:
    """Without its line numbers, which take long to find."""
    stack, frame = [], sys._getframe(1)
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back  # type: ignore[assignment]
    return tuple(stack)


def jax_code_of(eqn: Equation) -> list[CodeType]:
    """JAX's own functions between an op and whoever asked for it, from the inside out."""
    codes = (code for code, _ in stack_of(eqn))
    return list(itertools.takewhile(lambda code: code.co_filename.startswith(JAX_DIRECTORY), codes))


def bears_line_of_custom_call(eqn: Equation) -> bool:
    """JAX gives all ops of a `custom_vjp`'s backward function the stack of the forward call."""
    return any(code.co_name == "process_custom_vjp_call" for code in jax_code_of(eqn))


@contextlib.contextmanager
def under_own_lines() -> Iterator[None]:
    """The ops of the block take their own stacks. The public `user_context` can only put another in its place."""
    holder = source_info_util._source_info_context
    outer, holder.context = holder.context, source_info_util.SourceInfo(None, holder.context.name_stack)
    try:
        yield
    finally:
        holder.context = outer


def past_cached_traces() -> contextlib.AbstractContextManager[None]:
    """The default device is part of each trace's key, and this is another spelling of it."""
    present = jax.config.jax_default_device
    if isinstance(present, jax.Device):
        return jax.default_device(present.platform)
    return jax.default_device(jax.local_devices(backend=present)[0])


def call_site_of(eqn: Equation) -> Stack:
    """The part of the stack that an op shares with the ops of its derivative: all outside the `bind` that made it."""
    stack = stack_of(eqn)
    binds = [depth for depth, code in enumerate(jax_code_of(eqn)) if code.co_name == "bind"]
    return stack[binds[-1] + 1 :] if binds else stack


@functools.lru_cache(maxsize=4096)
def line_of(code: CodeType, offset: int) -> int:
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), code.co_firstlineno)


def scopes_and_transforms(eqn: Equation) -> tuple[list[str], list[str]]:
    """An equation's `named_scope`s, and the transformations that made it. Their text does not tell them apart."""
    entries = eqn.source_info.name_stack.stack
    scopes = [entry.name for entry in entries if type(entry).__name__ == "Scope"]
    return scopes, [entry.name for entry in entries if type(entry).__name__ == "Transform"]


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many are the carry."""
    if "ft_in" not in eqn.params:  # Before JAX 0.11.
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def concrete_array(value: Array) -> Array:
    """Inside an eager `shard_map`, all devices' values joined on the first axis. Any other value as it is."""
    return value.val if isinstance(value, jax.core.Tracer) else value
