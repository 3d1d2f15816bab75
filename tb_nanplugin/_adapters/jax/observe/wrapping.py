"""Watched stand-ins for a step function: from inside where it is jitted, and otherwise from outside."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tb_nanplugin._adapters.jax import internals
from tb_nanplugin._adapters.jax.internals import JitOptions
from tb_nanplugin._adapters.jax.names import (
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
from tb_nanplugin._adapters.jax.observe.plan import Plan
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.replay.tape import copies
from tb_nanplugin._adapters.jax.steps import StepReporter
from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.log import describe_error

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]


@dataclass
class Knowledge:
    """What a caller knows about a step that its graph does not tell."""

    state: StatePairs = ()
    split: Callable[[bool], Split] = lambda learns: "train"
    """Takes whether the step computes a gradient."""
    amend: Callable[[Ports, Sequence[Any]], None] = lambda ports, leaves: None


class UncompiledStep:
    """Any callable. It runs as it is, since a trace would repeat none of its Python; it is traced only to replay."""

    def __init__(self, pipeline: StepReporter, step: Callable[..., Any], knowledge: Knowledge) -> None:
        self._pipeline, self._step, self._knowledge = pipeline, step, knowledge
        self._programs: dict[object, Program] = {}
        self._consumed: list[int] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pipeline = self._pipeline
        given = [leaf for leaf in jax.tree.leaves((args, kwargs)) if _is_array(leaf)]
        before = list(given)
        with pipeline.session.contained("a step's arguments could not be kept"):
            known = pipeline.known_variables(given)
            arguments = list_arguments(self._step, args, kwargs, _is_array)
            rebuild = rebuilder((args, kwargs), _is_array)
            # Only a first call shows which arguments a `jit` inside the step consumes.
            doomed = range(len(given)) if self._consumed is None else [i for i in self._consumed if i < len(given)]
            for index, duplicate in zip(doomed, copies([given[index] for index in doomed]), strict=True):
                before[index] = duplicate
        output = self._step(*args, **kwargs)
        self._consumed = [i for i, leaf in enumerate(given) if isinstance(leaf, jax.Array) and leaf.is_deleted()]
        if self._knowledge.state and not self._programs:  # A wrong `state=` is the user's to hear of.
            find_ports(
                list_arguments(self._step, args, kwargs, _is_array),
                leaves_of(output, _is_number),
                self._knowledge.state,
                None,
            )

        with pipeline.session.contained("this step cannot be watched"):
            leaves = before + [leaf for leaf in jax.tree.leaves(output) if _is_number(leaf)]
            key = jax.tree.structure((args, kwargs, output)), tuple(map(_form, leaves))
            if (program := self._programs.get(key)) is None:
                ports = find_ports(arguments, leaves_of(output, _is_number), self._knowledge.state, None)
                program = self._programs[key] = self._outside_view(ports, known, leaves)
            results = pipeline.dispatch(program, leaves, functools.partial(self._trace, program, rebuild, len(given)))
            if program.guard:
                own = leaves[len(given) :]
                kept = [results[i] if i in program.plan.ports.carried else leaf for i, leaf in enumerate(own)]
                return rebuilder(output, _is_number)(kept)
        return output

    def _trace(
        self, outside: Program, rebuild: Callable[[Sequence[Any]], Any], arity: int, leaves: Sequence[Any]
    ) -> tuple[Program, Sequence[Any]]:
        def flat(*operands: Any) -> list[Any]:
            args, kwargs = rebuild(operands)
            return [leaf for leaf in jax.tree.leaves(self._step(*args, **kwargs)) if _is_number(leaf)]

        flat.__name__ = getattr(self._step, "__name__", "step")
        graph = Graph(jax.make_jaxpr(flat)(*leaves[:arity]))
        plan = Plan(graph, Derivatives(graph), outside.plan.ports.of_first(arity), outside.plan.split)
        return Program(plan, JitOptions(), leaves[:arity], None), leaves[:arity]

    def _outside_view(self, ports: Ports, known: Mapping[int, Any], leaves: Sequence[Any]) -> Program:
        """A program that takes the step's arguments and then its results, and returns the results."""
        arity = len(ports.inputs)
        _complete(ports, known, self._knowledge, leaves)
        split = self._knowledge.split(bool(ports.carried))
        ports.inputs += ports.outputs
        ports.input_roles |= dict.fromkeys(range(arity, len(leaves)), "weight")
        graph = Graph(jax.make_jaxpr(lambda *operands: operands[arity:])(*leaves))
        program = Program(Plan(graph, Derivatives(graph), ports, split), JitOptions(), leaves, self._pipeline.guard)
        program.layout = program.layout_of(program.plan.taps)  # What feeds what is not known.
        self._pipeline.introduce(program, leaves, is_compiled=False)
        return program


class CompiledStep:
    """A `jax.jit`, with one program for each form of its arguments."""

    def __init__(self, pipeline: StepReporter, step: Any, knowledge: Knowledge) -> None:
        self._pipeline, self._step, self._knowledge = pipeline, step, knowledge
        self._static_positions, self._static_names = internals.static_arguments(step) or ((), ())
        self._variants: list[tuple[object, Program | None, Any]] = []
        self._outside = UncompiledStep(pipeline, step, knowledge)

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
                return results.unflatten(self._pipeline.dispatch(program, leaves))
        traced = self._step.trace(*args, **kwargs)
        try:
            program = self._compile(traced, dynamic, leaves)
            flat = self._pipeline.dispatch(program, leaves)
        except StateError:
            raise
        except Exception as error:
            if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
                raise
            output = self._outside(*args, **kwargs)  # If the fault is the step's own, this raises it.
            self._pipeline.session.warn_once(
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
        _complete(ports, self._pipeline.known_variables(leaves), self._knowledge, leaves)
        plan = Plan(graph, derivatives, ports, self._knowledge.split(bool(derivatives.gradients)))
        program = Program(plan, options, leaves, self._pipeline.guard)
        self._pipeline.introduce(program, leaves, is_compiled=True)
        return program


def watched_step(
    pipeline: StepReporter, step: Callable[..., Any], knowledge: Knowledge
) -> tuple[Any, Callable[[], bool]]:
    """The stand-in, and what to call before each of its steps to learn whether to stop."""
    if internals.static_arguments(step) is None:
        pipeline.session.warn_once(
            "this step is not compiled as a whole, so its gradients, probes and layers are looked at only in a replay"
        )
        # Such a step's arguments are all kept as they are, so no more than one may be in flight.
        return UncompiledStep(pipeline, step, knowledge), pipeline.land_all
    return CompiledStep(pipeline, step, knowledge), pipeline.prepare


def _complete(ports: Ports, known: Mapping[int, Any], knowledge: Knowledge, leaves: Sequence[Any]) -> None:
    for index, (name, role) in known.items():
        if index not in ports.carried.values():
            ports.inputs[index], ports.input_roles[index] = name, role
    knowledge.amend(ports, leaves)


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
