"""Watched stand-ins for a step function: from inside where it is jitted, and otherwise from outside."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tb_nanplugin._adapters.jax import internals
from tb_nanplugin._adapters.jax.names import (
    StateError,
    find_ports,
    leaves_of,
    list_arguments,
)
from tb_nanplugin._adapters.jax.observe.calls import Args, Knowledge, Kwargs, form_of
from tb_nanplugin._adapters.jax.observe.derivatives import Derivatives
from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._adapters.jax.observe.outside import UncompiledStep
from tb_nanplugin._adapters.jax.observe.placement import is_consumed
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.observe.tracing import trace_with_lines
from tb_nanplugin._adapters.jax.steps import StepReporter
from tb_nanplugin._watch.protocol import describe_error

Statics = list[tuple[Any, type, Any]]
"""Each with its position or its keyword, and its type."""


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
            key = structure, statics, internals.trace_context(), list(map(form_of, leaves))
        except TypeError:  # JAX says best what is wrong with the arguments.
            return self._step(*args, **kwargs)
        # Comparing is quicker than hashing, since most parts are the same objects as a step before.
        for index, (known, program, results) in enumerate(self._variants):
            if known == key:
                del self._variants[index]
                self._variants.insert(0, (key, program, results))
                if program is None:
                    return self._outside(*args, **kwargs)
                return results.unflatten(self._reporter.dispatch(program, leaves))
        traced = self._trace(args, kwargs)
        try:
            program = self._compile(traced, dynamic, statics, leaves)
            flat = self._reporter.dispatch(program, leaves)
        except StateError:
            raise
        except Exception as error:
            if error is self._reporter.noted_error or any(map(is_consumed, leaves)):
                raise
            output = self._outside(*args, **kwargs)  # If the fault is the step's own, this raises it.
            self._reporter.core.narrow(
                f"only the arguments and results of this step are watched ({describe_error(error)})", "outside"
            )
            self._variants.insert(0, (key, None, None))
            return output
        self._variants.insert(0, (key, program, results := internals.result_tree(traced)))
        return results.unflatten(flat)

    def _trace(self, args: Args, kwargs: Kwargs) -> Any:
        with contextlib.suppress(Exception):  # If the fault is the step's own, it comes again below.
            return trace_with_lines(lambda: self._step.trace(*args, **kwargs), lambda traced: traced.jaxpr)
        return self._step.trace(*args, **kwargs)

    def _separate(self, args: Args, kwargs: Kwargs) -> tuple[tuple[Args, Kwargs], Statics]:
        if not self._static_positions and not self._static_names:
            return (args, kwargs), []
        positions = {at % len(args) for at in self._static_positions if -len(args) <= at < len(args)}
        statics = [*((at, args[at]) for at in positions), *((n, kwargs[n]) for n in self._static_names if n in kwargs)]
        args = tuple(None if at in positions else value for at, value in enumerate(args))
        kwargs = {name: value for name, value in kwargs.items() if name not in self._static_names}
        return (args, kwargs), [(place, type(value), value) for place, value in statics]

    def _compile(self, traced: Any, dynamic: tuple[Args, Kwargs], statics: Statics, leaves: Sequence[Any]) -> Program:
        options = internals.jit_options(traced)
        graph = Graph(traced.jaxpr)
        derivatives = Derivatives(graph)
        arguments = list_arguments(self._step, *dynamic, _is_any)
        results = leaves_of(traced.out_info, _is_any)
        ports = find_ports(arguments, results, self._knowledge.state, (graph, derivatives))
        ports.call_of = functools.partial(_call_of, jax.tree.structure(dynamic), statics)
        self._knowledge.complete(ports, self._reporter.known_variables(leaves), leaves)
        plan = self._knowledge.plan(graph, derivatives, ports, bool(derivatives.gradients))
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


def _call_of(structure: Any, statics: Statics, leaves: Sequence[Any]) -> tuple[Args, Kwargs]:
    args, kwargs = structure.unflatten(leaves)
    given = {place: value for place, _, value in statics}
    named = {place: value for place, value in given.items() if isinstance(place, str)}
    return tuple(given.get(at, value) for at, value in enumerate(args)), kwargs | named


def _is_any(leaf: Any) -> bool:
    return True
