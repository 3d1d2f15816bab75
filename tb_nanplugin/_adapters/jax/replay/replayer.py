"""Finds the op that made a step's harmful value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tb_nanplugin._adapters.jax.observe.graph import bodies
from tb_nanplugin._adapters.jax.observe.marks import is_inexact
from tb_nanplugin._adapters.jax.observe.plan import VARIABLE_ROLES, Tap
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.replay.sites import PLUMBING, Sites
from tb_nanplugin._adapters.jax.replay.tracer import OpTracer
from tb_nanplugin._records.kinds import NAN, NEGINF
from tb_nanplugin._records.measure import element_kinds
from tb_nanplugin._records.model import Replay, Spell
from tb_nanplugin._watch.replay.capsule import with_capsule
from tb_nanplugin._watch.replay.lineage import FINITE_ON_CPU
from tb_nanplugin._watch.replay.source import choose_source
from tb_nanplugin._watch.session import Session


def obstacle_to_replay(program: Program) -> str | None:
    if any(device.process_index != jax.process_index() for device in program.placement.devices):
        return "the step spans several processes, and a replay would have to join their collectives"
    if any(node.op == "io_callback" and node.results for node in program.plan.graph.nodes.values()):
        return "the step takes values from an io_callback, which must not be called twice"
    if any(isinstance(constant, jax.Ref) for constant in program.plan.graph.jaxpr.consts):
        return "the step uses a mutable array, which a replay would change"
    return None


def replay_step(
    session: Session, spell: Spell, program: Program, leaves: Sequence[Any], harmed: Sequence[Tap]
) -> Replay:
    """`leaves` are the step's flat arguments, and `harmed` what was bad when it ran."""
    ports = program.plan.ports
    batch: dict[str, Any] = {}
    weights: dict[str, Any] = {}
    for index, name in enumerate(ports.inputs):
        is_variable = index in ports.carried.values() or ports.input_roles.get(index) in VARIABLE_ROLES
        is_key = jax.dtypes.issubdtype(jax.typeof(leaves[index]).dtype, jax.dtypes.prng_key)
        (weights if is_variable else batch)[name] = jax.random.key_data(leaves[index]) if is_key else leaves[index]
    saved = with_capsule(Replay("unavailable"), session, spell, batch, weights)
    with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        return replace(_Search(spell, program, leaves, harmed, set(weights)).run(), capsule=saved.capsule)


class _Search:
    def __init__(
        self, spell: Spell, program: Program, leaves: Sequence[Any], harmed: Sequence[Tap], variables: set[str]
    ) -> None:
        self._spell, self._program, self._leaves, self._variables = spell, program, leaves, variables
        self._graph, self._sites = program.plan.graph, Sites(program.plan)
        self._harmed = {tap.value for tap in harmed}

    def run(self) -> Replay:
        stepper, replay = self._step_through()
        if replay is None:
            return self._find_in_compiled_step(stepper.bad)
        if replay.op == "mul" and stepper.multiplied_by_mask:
            # XLA may never have made this NaN. If the harm needs none, what else explains it is to blame.
            selecting, other = self._step_through(selects=True)
            if other and all(selecting.found[value] for value in self._harmed if stepper.found[value]):
                replay = other
        devices = self._program.placement.devices
        is_on_one_accelerator = len(devices) == 1 and devices[0].platform != "cpu"
        if is_on_one_accelerator and replay.op and self._is_finite_on_cpu():
            return replace(replay, outcome="differs", reason=FINITE_ON_CPU)
        return replay

    def _step_through(self, **options: Any) -> tuple[OpTracer, Replay | None]:
        stepper, operands = OpTracer(self._graph, self._sites, self._harmed, **options), []
        for index, value in enumerate(self._graph.inputs):
            operands.append(held := stepper.hold(self._program.placement.as_given(index, self._leaves[index])))
            if held.value and held.is_bad:
                site = self._sites.of_input(index)
                stepper.lineage.enter(held.value, site, self._is_known(site.name, held.value.fetch()))
                stepper.note(value, held)
        stepper.run(operands)
        values = [held.value for times in stepper.found.values() for held in times if held.value]
        return stepper, stepper.lineage.blame(values)

    def _is_known(self, name: str, array: np.ndarray) -> bool:
        """Whether an argument is a variable that was bad before this step, or holds infinities that look meant."""
        if name in self._variables:
            return True
        kinds, spell = int(np.bitwise_or.reduce(element_kinds(array), axis=None)), self._spell
        is_suspected = spell.tensor.name == name and (kinds != NEGINF or spell.clean_step is not None)
        return not kinds & NAN and not is_suspected

    def _is_finite_on_cpu(self) -> bool:
        try:
            with jax.default_device(cpu := jax.local_devices(backend="cpu")[0]):
                return self._step_through(device=cpu)[1] is None
        except Exception:  # No CPU backend, an op that it lacks, or too slow: then there is nothing to compare with.
            return False

    def _find_in_compiled_step(self, bad_op_by_op: set[int]) -> Replay:
        """Compiles the step once more, with a screen on all that passes from one function or phase to another."""
        graph, sites = self._graph, self._sites

        def place(value: int) -> object:
            node = graph.makers[value]
            return node and (sites.of(node).name, sites.of(node).phase)

        taps = [
            Tap("", "output", value)
            for value in sorted(graph.ancestors(self._harmed) - bad_op_by_op)
            if (node := graph.makers[value]) and not bodies(node.eqn)
            if is_inexact(graph.avals[value]) and graph.avals[value].size
            if value in self._harmed or any(place(child) != place(value) for child in graph.children[value])
        ]
        kinds = self._program.read_more(taps, self._leaves) if taps else ()
        first = next((graph.makers[tap.value] for tap, bad in zip(taps, kinds, strict=True) if bad), None)
        if first is None:
            return Replay("differs", "the step is finite op by op, and also when compiled with more probes")
        site = sites.of(first)
        return Replay(
            "differs",
            "the step is finite op by op, and fails only when compiled",
            name=site.name or None,
            phase=site.phase,
            source=choose_source(site.frames, PLUMBING),
        )
