"""Dispatches watched steps without waiting for them, and hands each to the core once its readings are there."""

from __future__ import annotations

import atexit
import contextlib
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import jax

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.observe.flight import Flight, Occasion
from tb_nanplugin._adapters.jax.observe.placement import is_consumed
from tb_nanplugin._adapters.jax.observe.program import DROPPED, READINGS, Program
from tb_nanplugin._adapters.jax.observe.variables import Standstill, initial_step
from tb_nanplugin._adapters.jax.replay.replayer import Retrace, obstacle_to_replay, undisturbed
from tb_nanplugin._adapters.jax.replay.tape import NO_MEMORY, Recording, Tape
from tb_nanplugin._adapters.jax.setting import describe_program
from tb_nanplugin._records.model import Role
from tb_nanplugin._watch.protocol import Core, NonFiniteError, TrainingSetting, describe_error

MAX_STEPS_IN_FLIGHT = 8

_ANY_STEP = Occasion()
_NO_STATE = "the weights were not found among this step's results, so they are not read after it"


class StepReporter:
    """The reporter of one watcher serves all its wrapped steps, in the order in which they are called."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.occasion: Occasion | None = None
        """Of the next step, if a trainer counts them."""
        self.setting = TrainingSetting()
        """What a trainer knows better than the step's graph."""
        self.noted_error: BaseException | None = None
        """The last exception that was put down to a step."""
        self._flights: deque[Flight] = deque()
        self._tape = Tape()
        self._refusals: dict[Program, str | None] = {}
        self._standstill = Standstill()
        self._introduced: set[str] = set()
        self._has_trained = False
        self._latches: dict[tuple[jax.Device, ...], Array] = {}
        self._latest: tuple[Program, Sequence[Array]] | None = None
        self._is_alone = jax.process_count() == 1
        if not self._is_alone:
            core.join(jax.process_index(), jax.process_count())
        atexit.register(self._close_at_exit)

    def known_variables(self, leaves: Sequence[Array]) -> dict[int, tuple[str, Role]]:
        """The names and roles of those that are variables of the last training step, which has screened them."""
        if self._latest is None:
            return {}
        program, results = self._latest
        taps = {id(_alive(results[tap.output])): tap for tap in program.variables if tap.output is not None}
        return {i: (tap.name, tap.role) for i, leaf in enumerate(leaves) if (tap := taps.get(id(leaf)))}

    def introduce(self, program: Program, leaves: Sequence[Array]) -> None:
        """Call it before a new program's first step."""
        core = self.core
        self._refusals[program] = core.replays.refusal(program.state_bytes, obstacle_to_replay(program))
        trains = program.plan.split == "train"
        if self._has_trained and not trains:
            return
        if trains and not program.plan.has_state and program.plan.ports.outputs:
            core.narrow(_NO_STATE + (", and on_nan cannot prevent a harmful update" if core.guard.is_on else ""))
        if not self._has_trained:
            with core.contained("the run's setting could not be recorded"):
                known = {key: value for key, value in vars(self.setting).items() if value is not None}
                core.describe(replace(describe_program(program, leaves), **known))
        self._has_trained |= trains
        taps = program.variables if trains else program.plan.given_variables()
        if not (names := {tap.name for tap in taps}) <= self._introduced:
            with undisturbed():
                step = initial_step(core.steps.current, program, taps, leaves)
                self._introduced |= names
                self._standstill.note(step, is_initial=True)
                core.observe_initial(step)

    def settle_call(self) -> bool:
        """Where nothing is trained, a call's verdict is there when it returns. Returns whether to stop."""
        return not self._has_trained and self.land()

    def prepare(self) -> bool:
        """Call it before each step, while the state is still the caller's. Returns whether to stop."""
        if self._tape.is_full:  # All land first, so that there are never two copies of the state.
            return self.land_all()
        if not (self.core.guard.is_on and self._flights):
            return False
        # No step may follow a harmful one, and only a latch sees to that on the device.
        must_wait = self.core.guard.halts and not self._flights[-1].program.latches
        return self.land(0 if must_wait else MAX_STEPS_IN_FLIGHT - 1)

    def dispatch(self, program: Program, leaves: Sequence[Array], retrace: Retrace | None = None) -> Sequence[Array]:
        """Returns the step's own flat results."""
        core, devices = self.core, tuple(program.placement.devices)
        if program.latches:
            latch = self._latches.get(devices)
            leaves = [*leaves, program.open_latch if latch is None else latch]
        occasion = self._next_occasion(program)
        results, recording = self._run(program, leaves, occasion)
        if program.latches:
            self._latches[devices] = results[DROPPED]
        if program.plan.split == "train":
            held = results if core.guard.is_on else [result is not None and weakref.ref(result) for result in results]
            self._latest = program, held
        number = core.steps.take(program.plan.split)
        with core.reading("a step could not be watched", number):
            if isinstance(recording, Recording) and not retrace:
                self._tape.add_results(recording.call, results)
            self._flights.append(Flight(number, program, leaves, results, recording, occasion, retrace))
        if not core.guard.is_on:  # Nothing can raise, so the host may as well work while the device does.
            self.land(MAX_STEPS_IN_FLIGHT, spared=1)
        if program.plan.split == "validation" and self._has_trained:
            core.await_validation()
        return results[:READINGS]

    def last_returned_nothing(self, leaves: Sequence[Array]) -> None:
        """The caller has got an exception for the step that was just dispatched with these arguments."""
        self._flights[-1].return_nothing(leaves)
        self._latest = None
        self._latches.clear()

    def was_dropped(self) -> bool:
        """Waits for the last step that was dispatched."""
        return bool(self._flights) and self._flights[-1].is_dropped

    def land(self, most: int = 0, spared: int = 0) -> bool:
        """Observes the steps that are done, and waits until at most so many are left. Returns whether to stop.

        The newest are `spared` while the caller may still look at their results, and raise an exception over them.
        """
        flights = self._flights
        # Processes must all leave at the same step, so there the wait alone decides.
        while len(flights) > most or (self._is_alone and len(flights) > spared and flights[0].has_landed):
            flight = flights.popleft()
            try:
                stops = self._observe(flight)
            except NonFiniteError as error:
                if self._latest:
                    error.state = self._latest[0].plan.ports.state_of(self._latest[1])
                self._halt_at(flight)
                raise
            if stops:
                self._halt_at(flight)
                return True
        return False

    def land_all(self) -> bool:
        """Waits for all steps, and lets go of what was kept to run them again. Returns whether to stop."""
        try:
            return self.land()
        finally:
            self._tape.restart()

    def end_with(self, error: BaseException | None) -> None:
        """Lands all steps, and puts an exception of the user's down to the last. It goes before one of ours."""
        if not isinstance(error, Exception) or isinstance(error, NonFiniteError) or error is self.noted_error:
            self.land_all()
            return
        self.noted_error = error
        if self._flights:
            self._flights[-1].raised = describe_error(error)
        with contextlib.suppress(NonFiniteError):
            self.land_all()

    def close(self, error: BaseException | None) -> None:
        atexit.unregister(self._close_at_exit)
        try:
            self.end_with(error)
        finally:
            self._latest = self.noted_error = None
            self._refusals.clear()

    def _close_at_exit(self) -> None:
        # In a script this is the exception that ends it. At a prompt it may be long past.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        with contextlib.suppress(NonFiniteError):
            self.close(error)

    def _next_occasion(self, program: Program) -> Occasion:
        if self.occasion or program.plan.split == "train":
            return self.occasion or _ANY_STEP
        return Occasion(batch=self.core.steps.count_call())

    def _run(
        self, program: Program, leaves: Sequence[Array], occasion: Occasion
    ) -> tuple[Sequence[Array], Recording | str]:
        recording = self._record(program, leaves)
        try:
            return program.run(*leaves), recording
        except Exception as error:
            if isinstance(recording, str) or "RESOURCE_EXHAUSTED" not in str(error) or any(map(is_consumed, leaves)):
                self._report_exception(error, program, leaves, recording, occasion)
                raise
        self._tape.discard()
        self._refusals = dict.fromkeys(self._refusals, self.core.replays.refusal(0, NO_MEMORY))
        return self._run(program, leaves, occasion)

    def _record(self, program: Program, leaves: Sequence[Array]) -> Recording | str:
        """Where the step can be run again from, or else why it cannot."""
        if refusal := self._refusals[program]:
            return refusal
        with self.core.contained("a step could not be kept for a replay"):
            return Recording(self._tape, self._tape.record(program, leaves))
        return "the step's arguments could not be kept"

    def _report_exception(
        self,
        error: Exception,
        program: Program,
        leaves: Sequence[Array],
        recording: Recording | str,
        occasion: Occasion,
    ) -> None:
        """A check or a callback may have raised it over a NaN. Without them the step runs through, and can be read."""
        if not isinstance(error, FloatingPointError) and not program.speaks:
            return
        number = self.core.steps.take(program.plan.split)
        with self.core.reading("a step that raised an exception could not be read", number), undisturbed():
            if isinstance(recording, Recording):
                leaves = recording.arguments()
            self._flights.append(Flight(number, program, leaves, program.run_again(leaves), recording, occasion))
            self.last_returned_nothing(leaves)
        self.end_with(error)

    def _observe(self, flight: Flight) -> bool:
        stops = False
        with self.core.reading("a step could not be read", flight.number):
            with jax.transfer_guard_device_to_host("allow"):
                step = flight.to_step(self._standstill)
            if step.kinds is None:
                stops = self.core.observe(step)
            else:
                with undisturbed():
                    stops = self.core.observe(step, flight.replayer())
        if not flight.has_rerun:
            self._tape.rest()
        return stops

    def _halt_at(self, last: Flight) -> None:
        if last.program.latches and last.is_dropped:  # The later steps have changed nothing, so they do not count.
            self.core.steps.give_back(last.number)
            self._flights.clear()
        while self._flights:
            with contextlib.suppress(NonFiniteError):
                self._observe(self._flights.popleft())
        self._latches.clear()
        self._tape.restart()


def _alive(result: Array) -> Array:
    return result() if isinstance(result, weakref.ref) else result
