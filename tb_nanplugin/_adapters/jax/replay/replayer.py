"""Runs a step again to find the op that made its harmful value."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import jax

from tb_nanplugin._adapters.jax.capsules import contents_of
from tb_nanplugin._adapters.jax.internals import Array, Stack, line_of
from tb_nanplugin._adapters.jax.observe.plan import Tap
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.replay.search import GraphSearch
from tb_nanplugin._adapters.jax.replay.tape import Recording
from tb_nanplugin._records.model import BatchPart, Spell
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, Rerun, StepContents
from tb_nanplugin._watch.replay.source import Frame

Retrace = Callable[[Sequence[Array]], tuple[Program, Sequence[Array]]]
"""For a step that is watched only from outside: from a call's arguments, the step's real program and its arguments."""


def obstacle_to_replay(program: Program) -> str | None:
    if any(device.process_index != jax.process_index() for device in program.placement.devices):
        return "the step spans several processes, and a replay would have to join their collectives"
    if any(node.op == "io_callback" and node.results for node in program.plan.graph.nodes.values()):
        return "the step takes values from an io_callback, which must not be called twice"
    if any(isinstance(constant, jax.Ref) for constant in program.plan.graph.jaxpr.consts):
        return "the step uses a mutable array, which a replay would change"
    return None


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Turns off the user's own checks, which would take our look at a bad value for a fault."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        yield


class StepReplayer:
    """The replayer of one step implements `Replayer`. Use it only while `undisturbed`."""

    def __init__(
        self,
        program: Program,
        recording: Recording | str,
        bad: Sequence[Tap],
        retrace: Retrace | None,
        locate: Callable[[BatchPart], BatchPart],
        callers: Stack,
    ) -> None:
        """`bad` is what was bad when the step ran, and `locate` finds a part's rows in the user's arrays."""
        self._program, self._recording, self._bad = program, recording, bad
        self._retrace, self._locate, self._callers = retrace, locate, callers

    def rerun(self, inquiry: Inquiry) -> Rerun:
        program, leaves, harmed = self._program, self._arguments(), self._harmed(inquiry)
        values, doubt = {tap.value for tap in harmed}, None
        if self._retrace:
            program, leaves = self._retrace(leaves)
            values = {program.plan.graph.outputs[tap.output] for tap in harmed if tap.output is not None}
            doubt = "its Python code ran again, and may have done something else"
        are_results = bool(harmed) and set(harmed) <= set(self._program.plan.results)
        rerun = GraphSearch(inquiry, program, leaves, values, self._locate, are_results).run()
        callers = [Frame(code.co_filename, line_of(code, offset), code.co_name) for code, offset in self._callers]
        return replace(rerun, doubt=None if rerun.birth else doubt, callers=callers)

    def contents(self, spell: Spell) -> StepContents:
        plan = self._program.plan
        leaves = self._arguments()[: plan.ports.arity]
        return plan.ports.contents(leaves) if plan.ports.contents else contents_of(plan, leaves)

    def _arguments(self) -> Sequence[Array]:
        if isinstance(self._recording, str):
            raise CannotReplayError(self._recording)
        return self._recording.arguments()

    def _harmed(self, inquiry: Inquiry) -> list[Tap]:
        """A variable that does not follow from the spell's tensor may have been bad for long."""
        plan = self._program.plan
        taps = [tap for tap in self._bad if inquiry.traces(tap.role)]
        if not inquiry.spell.raised and (results := [tap for tap in taps if tap in plan.results]):
            return results
        reached = plan.graph.descendants([plan.anchor(plan.taps[inquiry.spell.tensor.order])])
        return [tap for tap in taps if tap.value in reached or tap.role == "loss"] or taps
