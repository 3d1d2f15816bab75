"""Goes through one program op by op, to the birth of some of its values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.observe.graph import bodies
from tb_nanplugin._adapters.jax.observe.marks import is_inexact
from tb_nanplugin._adapters.jax.observe.plan import Tap
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.replay.sites import PLUMBING, Sites
from tb_nanplugin._adapters.jax.replay.tracer import OpTracer
from tb_nanplugin._adapters.jax.replay.updates import gradient_behind, slot_before
from tb_nanplugin._records.model import LEARNING_RATE, BatchPart, Replay
from tb_nanplugin._watch.protocol import Inquiry, Rerun, UpdateEvidence
from tb_nanplugin._watch.replay.lineage import Site


class GraphSearch:
    """A search goes through one step, as often as it takes to explain the `harmed` values of its graph."""

    def __init__(
        self,
        inquiry: Inquiry,
        program: Program,
        leaves: Sequence[Array],
        harmed: set[int],
        locate: Callable[[BatchPart], BatchPart] = lambda part: part,
        are_results: bool = False,
    ) -> None:
        """Values that `are_results` of a call may hold a mask."""
        self._inquiry, self._program, self._leaves, self._harmed = inquiry, program, leaves, harmed
        self._graph, self._sites, self._locate = program.plan.graph, Sites(program.plan), locate
        self._are_results = are_results
        self._bad_op_by_op: set[int] = set()
        variables = (tap.value for tap in program.plan.taps if tap.role in ("weight", "slot") and tap.value in harmed)
        self._variable = next(variables, None)

    def run(self) -> Rerun:
        tracer, birth = self._step_through()
        self._bad_op_by_op = tracer.bad
        if birth and birth.op == "mul" and tracer.multiplied_by_mask:
            # XLA may never have made this NaN. If the harm needs none, what else explains it is to blame.
            selecting, other = self._step_through(selects=True)
            if other and all(selecting.found[value] for value in self._harmed if tracer.found[value]):
                birth = other
        devices, update = self._program.placement.devices, None
        if (
            birth
            and birth.op
            and birth.phase == "update"
            and birth.name != LEARNING_RATE
            and self._variable is not None
        ):
            update = UpdateEvidence(tracer.kept, slot_before(self._program.plan, self._variable, tracer.bad))
        return Rerun(
            birth,
            compiled=True,
            includes_update=True,
            is_finite_on_cpu=self._is_finite_on_cpu if len(devices) == 1 and devices[0].platform != "cpu" else None,
            locate_compiled=self._locate_compiled,
            update=update,
        )

    def _is_finite_on_cpu(self) -> bool:
        try:
            with jax.default_device(cpu := jax.local_devices(backend="cpu")[0]):
                return self._step_through(device=cpu)[1] is None
        except Exception:  # No CPU backend, an op that it lacks, or too slow: then there is nothing to compare with.
            return False

    def _locate_compiled(self) -> Site | None:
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
        gradient = None if self._variable is None else gradient_behind(self._program.plan, self._variable)
        tracer = OpTracer(
            lineage,
            self._program,
            self._sites,
            self._harmed,
            self._locate,
            keeps=gradient,
            selects=selects,
            device=device,
        )
        tracer.run(self._leaves)
        blame = lineage.blame_result if self._are_results else lineage.blame
        return tracer, blame([held.value for times in tracer.found.values() for held in times if held.value])
