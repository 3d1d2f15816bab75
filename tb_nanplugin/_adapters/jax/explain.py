"""`explain` for JAX: a call becomes a program of its own, which the replay's search goes through."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from tb_nanplugin._adapters.jax import internals
from tb_nanplugin._adapters.jax.internals import Array, Jaxpr, JitOptions
from tb_nanplugin._adapters.jax.names import Ports, is_array, is_number, leaves_of, list_arguments, rebuilder
from tb_nanplugin._adapters.jax.observe.derivatives import Derivatives
from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._adapters.jax.observe.marks import is_inexact
from tb_nanplugin._adapters.jax.observe.plan import Plan
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.observe.tracing import trace_with_lines
from tb_nanplugin._adapters.jax.replay.recorder import record_jaxpr
from tb_nanplugin._adapters.jax.replay.replayer import obstacle_to_replay, undisturbed
from tb_nanplugin._adapters.jax.replay.search import GraphSearch
from tb_nanplugin._records.kinds import NEGINF
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Role
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, TracedCall, arrays_held_by

Named = dict[str, Array]


@dataclass
class FlatCall:
    """A call as a function of flat arrays."""

    name: str
    run: Callable[[Sequence[Array]], tuple[Any, Named]]
    """Gives the result, and the state that the call has written."""
    leaves: list[Array]
    names: list[str]
    is_compiled: bool
    roles: dict[int, Role] = field(default_factory=dict)
    has_layers: bool = False


def trace_call(
    inquiry: Inquiry, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> TracedCall:
    return follow_call(inquiry, flat_call(function, args, kwargs))


def flat_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> FlatCall:
    """A function that is a pytree, as a module of NNX or Equinox is, has its arrays under `model`."""
    is_method = inspect.ismethod(function) and any(map(is_array, jax.tree.leaves(function.__self__)))
    owner = function.__self__ if is_method else function  # type: ignore[attr-defined]
    given, rebuild = (owner, args, dict(kwargs)), rebuilder((owner, args, dict(kwargs)), is_array)
    names = ["/".join(("model", *leaf.keys)) for leaf in leaves_of(owner, is_array)]
    arguments = list_arguments(getattr(function, "call", function), args, kwargs, is_array)
    names += ["/".join((argument.name, *leaf.keys)) for argument in arguments for leaf in argument.leaves]

    def run(leaves: Sequence[Array]) -> tuple[Any, Named]:
        own, args, kwargs = copies = rebuild(leaves)
        result = function.__func__(own, *args, **kwargs) if is_method else own(*args, **kwargs)  # type: ignore[attr-defined]
        after = [leaf for leaf in jax.tree.leaves(copies) if is_array(leaf)]
        changed = zip(names, leaves, after, strict=True) if len(after) == len(leaves) else ()
        return result, {name: new for name, old, new in changed if new is not old}

    name = getattr(function, "__name__", type(function).__name__)
    return FlatCall(
        name, run, [leaf for leaf in jax.tree.leaves(given) if is_array(leaf)], names, _is_compiled(function)
    )


def follow_call(inquiry: Inquiry, call: FlatCall) -> TracedCall:
    with undisturbed():
        program, count = _program(call, _results_and_state)
        outputs = range(len(program.plan.graph.outputs))
        found = _search(inquiry, call, program, outputs[:count], "output")
        if _is_harm(found):
            return found
        if (of_gradients := _gradient_program(call, program)) is not None:
            every = range(len(of_gradients.plan.graph.outputs))
            found = replace(_search(inquiry, call, of_gradients, every, "gradient"), has_gradients=True)
        if _is_harm(found) or not outputs[count:]:
            return found
        return replace(_search(inquiry, call, program, outputs[count:], "state"), has_gradients=found.has_gradients)


def _search(inquiry: Inquiry, call: FlatCall, program: Program, outputs: Sequence[int], role: Role) -> TracedCall:
    harmed = {program.plan.graph.outputs[index] for index in outputs}
    rerun = GraphSearch(inquiry, program, call.leaves, harmed, are_results=role != "gradient").run()
    kinds = 0
    if call.is_compiled:
        results = program.unguarded_results(call.leaves)
        for index in (index for index in outputs if is_inexact(results[index])):
            kinds |= measure(np.asarray(results[index])).counts.kinds
        rerun = rerun if kinds else replace(rerun, birth=None)  # XLA may never make that NaN.
    rerun, device = replace(rerun, compiled=call.is_compiled), program.placement.names[0]
    has_numbers = any(is_inexact(program.plan.graph.avals[value]) for value in harmed)
    return TracedCall(rerun, device, role, compiled_kinds=kinds, has_numbers=has_numbers)


def _is_harm(found: TracedCall) -> bool:
    """A -Inf in a result that has no birth op by op is a mask."""
    return bool(found.rerun.birth or found.compiled_kinds & ~(NEGINF if found.reached == "output" else 0))


def _results_and_state(call: FlatCall, leaves: Sequence[Array]) -> tuple[Named, Named]:
    result, written = call.run(leaves)
    return _named(result), written


def _gradient_program(call: FlatCall, forward: Program) -> Program | None:
    """None where there is no scalar, the call is a training step, or JAX cannot take them."""
    plan, graph = forward.plan, forward.plan.graph
    scalars = [
        name
        for name, value in zip(plan.ports.outputs, graph.outputs, strict=True)
        if name.startswith("output") and _is_real(graph.avals[value]) and not graph.avals[value].ndim
    ]
    wanted = [i for i, leaf in enumerate(call.leaves) if _is_real(leaf) and plan.role_of(i) in ("weight", "input")]
    returns_gradients = any(value in plan.derivatives.learned and graph.avals[value].ndim for value in graph.outputs)
    if not scalars or not wanted or returns_gradients:
        return None
    chosen = next((name for name in scalars if "loss" in name), scalars[0])

    def gradients(call: FlatCall, leaves: Sequence[Array]) -> tuple[Named, Named]:
        def scalar(sources: Named) -> Array:
            return _named(call.run([sources.get(str(i), leaf) for i, leaf in enumerate(leaves)])[0])[chosen]

        return jax.grad(scalar)({str(index): leaves[index] for index in wanted}), {}

    try:
        return _program(call, gradients)[0]
    except (ValueError, TypeError, NotImplementedError):  # As through a `while_loop`, a callback or NumPy.
        return None


def _program(
    call: FlatCall, compute: Callable[[FlatCall, Sequence[Array]], tuple[Named, Named]]
) -> tuple[Program, int]:
    """With the number of its results that come before the state."""
    names: list[list[str]] = []

    def flat(*leaves: Array) -> list[Array]:
        results, written = compute(call, leaves)
        names[:] = [*results], [*written]
        return [*results.values(), *written.values()]

    flat.__name__ = call.name
    graph = Graph(_jaxpr_of(flat, call.leaves))
    ports = Ports(list(call.names), [*names[0], *names[1]], len(call.names), has_layers=call.has_layers)
    ports.input_roles = dict(call.roles)
    ports.output_roles = dict.fromkeys(range(len(names[0]), len(ports.outputs)), "state")
    ports.take_weights_by_name()
    program = Program(Plan(graph, Derivatives(graph), ports, "validation"), JitOptions(), call.leaves, None, False)
    if obstacle := obstacle_to_replay(program):
        raise CannotReplayError(obstacle.replace("the step", "it"))
    return program, len(names[0])


def _jaxpr_of(flat: Callable[..., list[Array]], leaves: Sequence[Array]) -> Jaxpr:
    # A new function each time, since `make_jaxpr` would answer from its cache without calling it.
    with contextlib.suppress(Exception):  # If the fault is the function's own, it comes again below.
        return trace_with_lines(lambda: jax.make_jaxpr(functools.wraps(flat)(lambda *args: flat(*args)))(*leaves))
    try:
        return trace_with_lines(lambda: record_jaxpr(flat, leaves))
    except Exception as error:
        if (flax := sys.modules.get("flax.errors")) and isinstance(error, flax.TraceContextError):
            raise CannotReplayError(
                "it writes to a module of NNX that it is not given; pass that as an argument"
            ) from error
        raise


def _named(result: Any) -> Named:
    result = jax.tree.map(lambda leaf: leaf if is_number(leaf) else arrays_held_by(leaf, is_array), result)
    leaves = (leaf for leaf in jax.tree.leaves(result) if is_number(leaf))
    return dict(zip(("/".join(("output", *leaf.keys)) for leaf in leaves_of(result, is_number)), leaves, strict=True))


def _is_real(value: Any) -> bool:
    return is_inexact(value) and not jax.dtypes.issubdtype(value.dtype, np.complexfloating)


def _is_compiled(function: Any) -> bool:
    inner = function.func if isinstance(function, functools.partial) else getattr(function, "__func__", function)
    return internals.static_arguments(inner) is not None or internals.nnx_inner_jit(inner) is not None
