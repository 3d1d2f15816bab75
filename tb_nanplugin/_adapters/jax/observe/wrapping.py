"""Watched stand-ins for a step function: from inside where it is jitted, and otherwise from outside."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tb_nanplugin._adapters.jax import internals
from tb_nanplugin._adapters.jax.internals import Array, JitOptions
from tb_nanplugin._adapters.jax.names import (
    Argument,
    Ports,
    StateError,
    StatePairs,
    find_ports,
    leaves_of,
    list_arguments,
    rebuilder,
)
from tb_nanplugin._adapters.jax.observe.derivatives import Derivatives
from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._adapters.jax.observe.marks import is_inexact
from tb_nanplugin._adapters.jax.observe.placement import copy_of, on_host
from tb_nanplugin._adapters.jax.observe.plan import Plan
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.replay.replayer import undisturbed
from tb_nanplugin._adapters.jax.steps import StepReporter
from tb_nanplugin._records.model import Role, Split
from tb_nanplugin._watch.protocol import StepFunction, describe_error

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]

_UNWATCHED = "a step could not be watched"


@dataclass
class Knowledge:
    """What a caller knows about a step that its graph does not tell."""

    state: StatePairs = ()
    split: Callable[[bool], Split] = lambda learns: "train"
    """Takes whether the step computes a gradient."""
    amend: Callable[[Ports, Sequence[Any]], None] = lambda ports, leaves: None


class _KeptCall(NamedTuple):
    """A call's arguments, as they were before it."""

    leaves: list[Array]
    structure: object
    arguments: list[Argument]
    rebuild: Callable[[Sequence[Array]], Any]
    known: Mapping[int, tuple[str, Role]]


class UncompiledStep:
    """A step that is watched from outside runs as it is, since a trace would repeat none of its Python."""

    def __init__(self, reporter: StepReporter, step: StepFunction, knowledge: Knowledge) -> None:
        self._reporter, self._step, self._knowledge = reporter, step, knowledge
        self._programs: dict[object, Program] = {}
        self._consumed: list[int] | None = None
        self._split: Split = knowledge.split(True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [leaf for leaf in jax.tree.leaves((args, kwargs)) if _is_array(leaf)]
        call = None
        with self._reporter.core.reading(_UNWATCHED):
            call = self._keep(args, kwargs, given)
        try:
            output = self._step(*args, **kwargs)
        except Exception as error:
            if call:
                self._report_exception(call, error)
            raise
        self._consumed = [i for i, leaf in enumerate(given) if isinstance(leaf, jax.Array) and leaf.is_deleted()]
        if call and self._knowledge.state and not self._programs:  # A wrong `state=` is the user's to hear of.
            find_ports(call.arguments, leaves_of(output, _is_number), self._knowledge.state, None)
        if call:
            with self._reporter.core.reading(_UNWATCHED):
                return self._report(call, output)
        self._reporter.core.steps.take(self._split)
        return output

    def _keep(self, args: Args, kwargs: Kwargs, given: Sequence[Array]) -> _KeptCall:
        # Only a first call shows which arguments a `jit` inside the step consumes.
        doomed = range(len(given)) if self._consumed is None else set(self._consumed)
        return _KeptCall(
            [copy_of(leaf) if index in doomed else leaf for index, leaf in enumerate(given)],
            jax.tree.structure((args, kwargs)),
            list_arguments(self._step, args, kwargs, _is_array),
            rebuilder((args, kwargs), _is_array),
            self._reporter.known_variables(given),
        )

    def _report(self, call: _KeptCall, output: Any, is_returned: bool = True) -> Any:
        """Returns the output that the caller is to get."""
        own = [leaf for leaf in jax.tree.leaves(output) if _is_number(leaf)]
        leaves = call.leaves + own
        key = call.structure, jax.tree.structure(output), tuple(map(_form, leaves))
        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = self._outside_view(call, output, own)
        self._split = program.plan.split
        with undisturbed():
            results = self._reporter.dispatch(program, leaves, functools.partial(self._trace, program, call.rebuild))
        if not is_returned:
            self._reporter.last_returned_nothing(leaves)
        if program.guard is None:
            return output
        kept = [results[index] if index in program.guard.replaced else leaf for index, leaf in enumerate(own)]
        return rebuilder(output, _is_number)(kept)

    def _report_exception(self, call: _KeptCall, error: Exception) -> None:
        """JAX's own checks can be turned off, so that the step runs through. Of another only the arguments are seen."""
        core, number = self._reporter.core, self._reporter.core.steps.current
        with core.reading("a step that raised an exception could not be read in full", number), undisturbed():
            if isinstance(error, FloatingPointError):
                args, kwargs = call.rebuild([*map(copy_of, call.leaves)])
                self._report(call, self._step(*args, **kwargs), is_returned=False)
            else:
                self._report(call, None, is_returned=False)
                raise RuntimeError(describe_error(error))
        self._reporter.end_with(error)

    def _trace(
        self, outside: Program, rebuild: Callable[[Sequence[Array]], Any], leaves: Sequence[Array]
    ) -> tuple[Program, Sequence[Array]]:
        def flat(*operands: Array) -> list[Array]:
            args, kwargs = rebuild(operands)
            return [leaf for leaf in jax.tree.leaves(self._step(*args, **kwargs)) if _is_number(leaf)]

        flat.__name__ = getattr(self._step, "__name__", "step")
        leaves = leaves[: outside.plan.ports.arity]
        graph = Graph(jax.make_jaxpr(flat)(*leaves))
        plan = Plan(graph, Derivatives(graph), outside.plan.ports.without_results(), outside.plan.split)
        return Program(plan, JitOptions(), leaves, None, is_compiled=False), leaves

    def _outside_view(self, call: _KeptCall, output: Any, own: Sequence[Array]) -> Program:
        """A program that takes the step's arguments and then its results, and returns the results."""
        leaves, arity, knowledge = [*call.leaves, *own], len(call.leaves), self._knowledge
        ports = find_ports(call.arguments, leaves_of(output, _is_number), knowledge.state if own else (), None)
        _complete(ports, call.known, knowledge, leaves)
        ports.inputs += ports.outputs
        ports.unchanged = {index for index, source in ports.carried.items() if _is_same(own[index], leaves[source])}
        graph = Graph(jax.make_jaxpr(lambda *operands: operands[arity:])(*leaves))
        plan = Plan(graph, Derivatives(graph), ports, knowledge.split(bool(ports.carried)) if own else self._split)
        if not all(
            np.isfinite(on_host(own[tap.output])).all()
            for tap in plan.taps
            if tap.role == "loss" and tap.output is not None
        ):
            ports.unchanged.clear()  # A weight that is NaN all over comes back the same, though it was written.
        program = Program(plan, JitOptions(), leaves, self._reporter.core.guard, is_compiled=False)
        self._reporter.introduce(program, leaves)
        return program


class CompiledStep:
    """A step that is a `jax.jit` has one program for each form of its arguments."""

    def __init__(self, reporter: StepReporter, step: Any, knowledge: Knowledge) -> None:
        self._reporter, self._step, self._knowledge = reporter, step, knowledge
        self._static_positions, self._static_names = internals.static_arguments(step) or ((), ())
        self._variants: list[tuple[object, Program | None, Any]] = []
        self._outside = UncompiledStep(reporter, step, knowledge)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dynamic, statics = self._separate(args, kwargs)
        leaves, structure = jax.tree.flatten(dynamic)
        try:
            key = structure, statics, internals.trace_context(), list(map(_form, leaves))
        except TypeError:  # JAX says best what is wrong with the arguments.
            return self._step(*args, **kwargs)
        # Comparing is quicker than hashing, since most parts are the same objects as a step before.
        for known, program, results in reversed(self._variants):
            if known == key:
                if program is None:
                    return self._outside(*args, **kwargs)
                return results.unflatten(self._reporter.dispatch(program, leaves))
        traced = self._step.trace(*args, **kwargs)
        try:
            program = self._compile(traced, dynamic, leaves)
            flat = self._reporter.dispatch(program, leaves)
        except StateError:
            raise
        except Exception as error:
            if error is self._reporter.noted_error or any(
                isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves
            ):
                raise
            output = self._outside(*args, **kwargs)  # If the fault is the step's own, this raises it.
            self._reporter.core.narrow(
                f"only the arguments and results of this step are watched ({describe_error(error)})", "outside"
            )
            self._variants.append((key, None, None))
            return output
        self._variants.append((key, program, traced.out_tree))
        return traced.out_tree.unflatten(flat)

    def _separate(self, args: Args, kwargs: Kwargs) -> tuple[tuple[Args, Kwargs], list[tuple[object, ...]]]:
        if not self._static_positions and not self._static_names:
            return (args, kwargs), []
        positions = {at % len(args) for at in self._static_positions if -len(args) <= at < len(args)}
        statics = [*((at, args[at]) for at in positions), *((n, kwargs[n]) for n in self._static_names if n in kwargs)]
        args = tuple(None if at in positions else value for at, value in enumerate(args))
        kwargs = {name: value for name, value in kwargs.items() if name not in self._static_names}
        return (args, kwargs), [(place, type(value), value) for place, value in statics]

    def _compile(self, traced: Any, dynamic: tuple[Args, Kwargs], leaves: Sequence[Any]) -> Program:
        options = internals.jit_options(traced)
        graph = Graph(traced.jaxpr)
        derivatives = Derivatives(graph)
        arguments = list_arguments(self._step, *dynamic, _is_any)
        results = leaves_of(traced.out_info, _is_any)
        ports = find_ports(arguments, results, self._knowledge.state, (graph, derivatives))
        _complete(ports, self._reporter.known_variables(leaves), self._knowledge, leaves)
        plan = Plan(graph, derivatives, ports, self._knowledge.split(bool(derivatives.gradients)))
        program = Program(plan, options, leaves, self._reporter.core.guard, is_compiled=True)
        self._reporter.introduce(program, leaves)
        return program


def watched_step(
    reporter: StepReporter, step: Callable[..., Any], knowledge: Knowledge
) -> tuple[Any, Callable[[], bool]]:
    """The stand-in, and what to call before each of its steps to learn whether to stop."""
    if internals.static_arguments(step) is None:
        reporter.core.narrow(
            "this step is not compiled as a whole, so its gradients, probes and layers are looked at only in a replay"
        )
        # Such a step's arguments are all kept as they are, so no more than one may be in flight.
        return UncompiledStep(reporter, step, knowledge), reporter.land_all
    return CompiledStep(reporter, step, knowledge), reporter.prepare


def _complete(ports: Ports, known: Mapping[int, Any], knowledge: Knowledge, leaves: Sequence[Any]) -> None:
    for index, (name, role) in known.items():
        if index not in ports.carried.values():
            ports.inputs[index], ports.input_roles[index] = name, role
    knowledge.amend(ports, leaves)


def _is_same(result: Array, argument: Array) -> bool:
    is_comparable = is_inexact(result) and getattr(result, "is_fully_addressable", True)
    return result is argument or bool(is_comparable and jnp.array_equal(result, argument, equal_nan=True))


def _form(leaf: Any) -> tuple[Any, Any]:
    """What makes `jit` compile anew."""
    return getattr(leaf, "aval", None) or jax.typeof(leaf), getattr(leaf, "sharding", None) or _default_sharding()


@functools.cache
def _default_sharding() -> Any:
    return jax.device_put(0, jax.local_devices()[0]).sharding


def _is_any(leaf: Any) -> bool:
    return True


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufcV")


def _is_number(leaf: Any) -> bool:
    return _is_array(leaf) or isinstance(leaf, float | np.floating)
