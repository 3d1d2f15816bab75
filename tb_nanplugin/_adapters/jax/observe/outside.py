"""Watches the arguments and results of a step that cannot be compiled again as a whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tb_nanplugin._adapters.jax.internals import Array, JitOptions
from tb_nanplugin._adapters.jax.names import (
    Argument,
    find_ports,
    is_array,
    is_number,
    leaves_of,
    list_arguments,
    rebuilder,
)
from tb_nanplugin._adapters.jax.observe.calls import Args, Knowledge, Kwargs, form_of
from tb_nanplugin._adapters.jax.observe.derivatives import Derivatives
from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._adapters.jax.observe.marks import is_inexact
from tb_nanplugin._adapters.jax.observe.placement import copy_of, is_consumed, is_finite
from tb_nanplugin._adapters.jax.observe.plan import Plan
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.observe.tracing import trace_with_lines
from tb_nanplugin._adapters.jax.replay.replayer import undisturbed
from tb_nanplugin._adapters.jax.steps import StepReporter
from tb_nanplugin._records.model import Role, Split
from tb_nanplugin._watch.protocol import StepFunction, describe_error

_UNWATCHED = "a step could not be watched"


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
        self._split: Split = knowledge.split or "train"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [leaf for leaf in jax.tree.leaves((args, kwargs)) if is_array(leaf)]
        call = None
        with self._reporter.core.reading(_UNWATCHED):
            call = self._keep(args, kwargs, given)
        try:
            output = self._step(*args, **kwargs)
        except Exception as error:
            if call:
                self._report_exception(call, error)
            raise
        self._consumed = [i for i, leaf in enumerate(given) if is_consumed(leaf)]
        if call and self._knowledge.state and not self._programs:  # A wrong `state=` is the user's to hear of.
            find_ports(call.arguments, leaves_of(output, is_number), self._knowledge.state, None)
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
            list_arguments(self._step, args, kwargs, is_array),
            rebuilder((args, kwargs), is_array),
            self._reporter.known_variables(given),
        )

    def _report(self, call: _KeptCall, output: Any, is_returned: bool = True) -> Any:
        """Returns the output that the caller is to get."""
        own = [leaf for leaf in jax.tree.leaves(output) if is_number(leaf)]
        leaves = call.leaves + own
        key = call.structure, jax.tree.structure(output), tuple(map(form_of, leaves))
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
        return rebuilder(output, is_number)(kept)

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
            return [leaf for leaf in jax.tree.leaves(self._step(*args, **kwargs)) if is_number(leaf)]

        flat.__name__ = getattr(self._step, "__name__", "step")
        leaves = leaves[: outside.plan.ports.arity]
        graph = Graph(trace_with_lines(lambda: jax.make_jaxpr(flat)(*leaves)))
        plan = Plan(graph, Derivatives(graph), outside.plan.ports.without_results(), outside.plan.split)
        return Program(plan, JitOptions(), leaves, None, is_compiled=False), leaves

    def _outside_view(self, call: _KeptCall, output: Any, own: Sequence[Array]) -> Program:
        """A program that takes the step's arguments and then its results, and returns the results."""
        leaves, arity, knowledge = [*call.leaves, *own], len(call.leaves), self._knowledge
        ports = find_ports(call.arguments, leaves_of(output, is_number), knowledge.state if own else (), None)
        ports.call_of = call.rebuild
        knowledge.complete(ports, call.known, leaves)
        ports.inputs += ports.outputs
        ports.unchanged = {index for index, source in ports.carried.items() if _is_same(own[index], leaves[source])}
        graph = Graph(jax.make_jaxpr(lambda *operands: operands[arity:])(*leaves))
        if own:
            writes = any(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(call.rebuild(call.leaves)))
            plan = knowledge.plan(graph, Derivatives(graph), ports, learns=writes or bool(ports.carried))
        else:
            plan = Plan(graph, Derivatives(graph), ports, self._split)
        if not all(is_finite(own[tap.output]) for tap in plan.taps if tap.role == "loss" and tap.output is not None):
            ports.unchanged.clear()  # A weight that is NaN all over comes back the same, though it was written.
        program = Program(plan, JitOptions(), leaves, self._reporter.core.guard, is_compiled=False)
        self._reporter.introduce(program, leaves)
        return program


def _is_same(result: Array, argument: Array) -> bool:
    is_comparable = is_inexact(result) and getattr(result, "is_fully_addressable", True)
    return result is argument or bool(is_comparable and jnp.array_equal(result, argument, equal_nan=True))
