"""Runs a step again to find the op that made its harmful value."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.observe.graph import bodies
from tb_nanplugin._adapters.jax.observe.marks import is_inexact
from tb_nanplugin._adapters.jax.observe.plan import Tap
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.replay.sites import PLUMBING, Sites
from tb_nanplugin._adapters.jax.replay.tape import Recording
from tb_nanplugin._adapters.jax.replay.tracer import OpTracer
from tb_nanplugin._records.model import VARIABLE_ROLES, BatchPart, Replay, Role, Spell
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, Rerun, SavedVariable, StepContents
from tb_nanplugin._watch.replay.lineage import Site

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
    ) -> None:
        """`bad` is what was bad when the step ran, and `locate` finds a part's rows in the user's arrays."""
        self._program, self._recording, self._bad = program, recording, bad
        self._retrace, self._locate = retrace, locate

    def rerun(self, inquiry: Inquiry) -> Rerun:
        program, leaves, harmed = self._program, self._arguments(), self._harmed(inquiry)
        values, doubt = {tap.value for tap in harmed}, None
        if self._retrace:
            program, leaves = self._retrace(leaves)
            values = {program.plan.graph.outputs[tap.output] for tap in harmed if tap.output is not None}
            doubt = "its Python code ran again, and may have done something else"
        search = _Search(inquiry, program, leaves, values, self._locate)
        devices = program.placement.devices
        is_on_one_accelerator = len(devices) == 1 and devices[0].platform != "cpu"
        birth = search.find_birth()
        return Rerun(
            birth,
            doubt=None if birth else doubt,
            compiled=True,
            includes_update=True,
            is_finite_on_cpu=search.is_finite_on_cpu if is_on_one_accelerator else None,
            locate_compiled=search.locate_compiled,
        )

    def contents(self, spell: Spell) -> StepContents:
        plan, given = self._program.plan, self._arguments()
        leaves = [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in given]
        batch = {plan.ports.inputs[index]: leaves[index] for index in plan.ports.batch}
        if plan.ports.saved_variables:
            return StepContents(batch, plan.ports.saved_variables(leaves))
        variables = [
            SavedVariable(name, "seed" if _is_key(given[index]) else _saved_role(plan.role_of(index)), leaves[index])
            for index, name in enumerate(plan.ports.inputs[: plan.ports.arity])
            if index not in plan.ports.batch
        ]
        return StepContents(batch, variables, is_one_state=True)

    def _arguments(self) -> Sequence[Array]:
        if isinstance(self._recording, str):
            raise CannotReplayError(self._recording)
        return self._recording.arguments()

    def _harmed(self, inquiry: Inquiry) -> list[Tap]:
        """A variable that does not follow from the spell's tensor may have been bad for long."""
        plan = self._program.plan
        taps = [tap for tap in self._bad if inquiry.traces(tap.role)]
        reached = plan.graph.descendants([plan.anchor(plan.taps[inquiry.spell.tensor.order])])
        return [tap for tap in taps if tap.value in reached or tap.role == "loss"] or taps


class _Search:
    """A search goes through one step, as often as it takes to explain the `harmed` values of its graph."""

    def __init__(
        self,
        inquiry: Inquiry,
        program: Program,
        leaves: Sequence[Array],
        harmed: set[int],
        locate: Callable[[BatchPart], BatchPart],
    ) -> None:
        self._inquiry, self._program, self._leaves, self._harmed = inquiry, program, leaves, harmed
        self._graph, self._sites, self._locate = program.plan.graph, Sites(program.plan), locate
        self._bad_op_by_op: set[int] = set()

    def find_birth(self) -> Replay | None:
        tracer, birth = self._step_through()
        self._bad_op_by_op = tracer.bad
        if birth and birth.op == "mul" and tracer.multiplied_by_mask:
            # XLA may never have made this NaN. If the harm needs none, what else explains it is to blame.
            selecting, other = self._step_through(selects=True)
            if other and all(selecting.found[value] for value in self._harmed if tracer.found[value]):
                birth = other
        return birth

    def is_finite_on_cpu(self) -> bool:
        try:
            with jax.default_device(cpu := jax.local_devices(backend="cpu")[0]):
                return self._step_through(device=cpu)[1] is None
        except Exception:  # No CPU backend, an op that it lacks, or too slow: then there is nothing to compare with.
            return False

    def locate_compiled(self) -> Site | None:
        """Compiles the step once more, with a screen on all that passes from one function or phase to another."""
        graph, sites = self._graph, self._sites

        def place(value: int) -> object:
            node = graph.makers[value]
            return node and (sites.of(node).name, sites.of(node).phase)

        taps = [
            Tap("", "output", value)
            for value in sorted(graph.ancestors(self._harmed) - self._bad_op_by_op)
            if (node := graph.makers[value]) and not bodies(node.eqn)
            if is_inexact(graph.avals[value]) and graph.avals[value].size
            if value in self._harmed or any(place(child) != place(value) for child in graph.children[value])
        ]
        kinds = self._program.read_more(taps, self._leaves) if taps else ()
        first = next((graph.makers[tap.value] for tap, bad in zip(taps, kinds, strict=True) if bad), None)
        return sites.of(first) if first else None

    def _step_through(self, selects: bool = False, device: jax.Device | None = None) -> tuple[OpTracer, Replay | None]:
        lineage = self._inquiry.lineage(PLUMBING)
        tracer = OpTracer(
            lineage, self._program, self._sites, self._harmed, self._locate, selects=selects, device=device
        )
        tracer.run(self._leaves)
        return tracer, lineage.blame([held.value for times in tracer.found.values() for held in times if held.value])


def _saved_role(role: Role) -> Role:
    """A loss scale is watched like a gradient, and what an evaluation carries like an output."""
    return role if role in (*VARIABLE_ROLES, "metric") else "state"


def _is_key(leaf: Array) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
