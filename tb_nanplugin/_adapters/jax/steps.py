"""Dispatches watched steps without waiting for them, and hands each to the session once its readings are there."""

from __future__ import annotations

import atexit
import contextlib
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tb_nanplugin._adapters.jax.observe.flight import Flight, Position, Retrace, split_readings
from tb_nanplugin._adapters.jax.observe.placement import on_host
from tb_nanplugin._adapters.jax.observe.program import DROPPED, READINGS, Guard, Program
from tb_nanplugin._adapters.jax.replay.replayer import obstacle_to_replay
from tb_nanplugin._adapters.jax.replay.tape import Tape
from tb_nanplugin._adapters.jax.setting import describe_program
from tb_nanplugin._diagnosis.error import NonFiniteError
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Measurement, Role
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.session import Session

MAX_STEPS_IN_FLIGHT = 8

_GUARDS: dict[str, Guard] = {"continue": None, "skip": "skip", "stop": "latch", "raise": "latch"}


class StepReporter:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.guard = _GUARDS[session.options.on_nan]
        self.position: Position = (None, None)
        """Of the next step, where a caller knows it."""
        self.setting: dict[str, Any] = {}
        """What a caller knows better than the step's graph."""
        self.is_closed = False
        self._flights: deque[Flight] = deque()
        self._tape = Tape()
        self._obstacles: dict[Program, str | None] = {}
        self._weights: dict[str, float] = {}
        self._introduced: set[str] = set()
        self._latches: dict[tuple[Any, ...], Any] = {}
        self._latest: tuple[Program, Sequence[Any]] | None = None
        self._is_alone = jax.process_count() == 1
        if not self._is_alone:
            session.rank = jax.process_index()
        atexit.register(self._close_at_exit)

    def known_variables(self, leaves: Sequence[Any]) -> dict[int, tuple[str, Role]]:
        """The names and roles of those that are variables of the last training step, which has screened them."""
        if self._latest is None:
            return {}
        program, results = self._latest
        taps = {id(_alive(results[tap.output])): tap for tap in program.variables if tap.output is not None}
        return {i: (tap.name, tap.role) for i, leaf in enumerate(leaves) if (tap := taps.get(id(leaf)))}

    def introduce(self, program: Program, leaves: Sequence[Any], is_compiled: bool) -> None:
        """TapedCall it before a new program's first step."""
        session, plan = self.session, program.plan
        sizes = [plan.graph.avals[plan.graph.inputs[index]].dtype.itemsize for index in plan.ports.carried.values()]
        shapes = [program.placement.local_shape(index) for index in plan.ports.carried.values()]
        obstacle = obstacle_to_replay(program) if session.options.replay is not False else "it is turned off"
        if obstacle and session.options.replay is not False:
            session.warn_once(f"there will be no replay: {obstacle}")
        elif not session.arms_replay(
            sum(size * int(np.prod(shape)) for size, shape in zip(sizes, shapes, strict=True))
        ):
            obstacle = obstacle or "a copy of the state is over the memory budget"
        self._obstacles[program] = obstacle
        if plan.split == "validation":
            return
        if self.guard and not program.guard:
            session.warn_once("no state was found among this step's results, so a harmful update cannot be kept out")
        if not self._introduced:
            with session.contained("the run's setting could not be recorded"):
                session.describe(describe_program(program, leaves) | {"compiled": is_compiled} | self.setting)
        names = {tap.name for tap in program.variables}
        is_new = not names <= self._introduced
        self._introduced |= names | {""}
        if names and (is_new or program.guard):
            readings = program.read_variables(leaves)
            if is_new:
                self._observe_initial(program, leaves, readings)

    def prepare(self) -> bool:
        """TapedCall it before each step, while the state is still the caller's. Returns whether to stop."""
        if self._tape.is_full:  # All land first, so that there are never two copies of the state.
            return self.land_all()
        return self.guard is not None and self.land(MAX_STEPS_IN_FLIGHT - 1)

    def dispatch(self, program: Program, leaves: Sequence[Any], retrace: Retrace | None = None) -> Sequence[Any]:
        """The step's own flat results."""
        devices = tuple(program.placement.devices)
        if program.guard == "latch":
            latch = self._latches.get(devices)
            leaves = [*leaves, program.placement.replicate(np.False_) if latch is None else latch]
        recording: Any = self._obstacles[program] or "the step's arguments could not be kept"
        if not self._obstacles[program]:
            with self.session.contained("a step could not be kept for a replay"):
                recording = self._tape, self._tape.record(program, leaves)
        results = program.run(*leaves)
        if program.guard == "latch":
            self._latches[devices] = results[DROPPED]
        with self.session.contained("a step could not be watched"):
            if not isinstance(recording, str) and not retrace:
                self._tape.add_results(recording[1], results)
            self._flights.append(Flight(self.session, program, leaves, results, recording, self.position, retrace))
        if program.plan.split == "train":
            self.session.step += 1
            self._latest = (
                program,
                results if self.guard else [result is not None and weakref.ref(result) for result in results],
            )
        if self.guard is None:  # Nothing can raise, so the host may as well work while the device does.
            self.land(MAX_STEPS_IN_FLIGHT)
        return results[:READINGS]

    def land_all(self) -> bool:
        """Waits for all steps, and lets go of what was kept to run them again. Returns whether to stop."""
        try:
            return self.land()
        finally:
            self._tape = Tape()

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        self.is_closed = True
        try:
            self.land_all()
        finally:
            self._latest = None
            self._obstacles.clear()

    def _close_at_exit(self) -> None:
        with contextlib.suppress(NonFiniteError):
            self.close()

    def land(self, most: int = 0) -> bool:
        """Observes the steps that are done, and waits until at most so many are left. Returns whether to stop."""
        flights = self._flights
        # Processes must all leave at the same step, so there the wait alone decides.
        while flights and (len(flights) > most or (self._is_alone and flights[0].has_landed)):
            flight, stops = flights.popleft(), False
            try:
                with self.session.contained("a step could not be read"), jax.transfer_guard("allow"):
                    stops = self.session.observe(flight.to_step(self._weights), flight.replay)
            except NonFiniteError as error:
                if self._latest:
                    error.state = self._latest[0].plan.ports.state_of(self._latest[1])
                self._abandon(flight)
                raise
            if stops:
                self._abandon(flight)
                return True
            if not flight.has_rerun:
                self._tape.rest()
        return False

    def _abandon(self, last: Flight) -> None:
        """The latch has kept the later steps from changing anything, so they do not count."""
        if last.program.guard == "latch":
            self.session.step = last.number + 1
        self._flights.clear()
        self._latches.clear()
        self._tape = Tape()

    def _observe_initial(self, program: Program, leaves: Sequence[Any], readings: Any) -> None:
        taps, placement = program.variables, program.placement
        magnitudes, kinds = split_readings(readings)
        self._weights |= {tap.name: magnitude for tap, magnitude in zip(taps, magnitudes[0], strict=True)}

        def look(position: int) -> Measurement:
            tap, device = taps[position % len(taps)], placement.names[position // len(taps)]
            return measure(on_host(placement.part_of(leaves[tap.like or 0], tap, device)))

        bad = kinds.ravel() if kinds.any() else None
        self.session.observe_initial(Step(self.session.step, program.layout_of(taps), magnitudes.ravel(), bad, look))


def _alive(result: Any) -> Any:
    return result() if isinstance(result, weakref.ref) else result
