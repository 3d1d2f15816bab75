"""A step that has been dispatched, and whose readings may still be on their way."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tb_nanplugin._adapters.jax.observe.placement import on_host, shards_of
from tb_nanplugin._adapters.jax.observe.plan import VARIABLE_ROLES, Tap
from tb_nanplugin._adapters.jax.observe.program import DROPPED, READINGS, Program
from tb_nanplugin._adapters.jax.replay.replayer import replay_step
from tb_nanplugin._adapters.jax.replay.tape import Tape, TapedCall
from tb_nanplugin._adapters.jax.screen.reduction import KINDS, MAGNITUDE
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Measurement, Replay, Spell, Update
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.session import Session

_SMALL_RESULT = 1 << 16

Position = tuple[int | None, int | None]
"""An epoch and a batch, as a progress bar counts them."""

Retrace = Callable[[Sequence[Any]], tuple[Program, Sequence[Any]]]
"""For a step that is watched only from outside: from a call's arguments, the step's real program and its arguments."""


def split_readings(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The magnitudes and the kinds, as devices × taps."""
    return rows[..., MAGNITUDE].astype(np.float64), rows[..., KINDS].astype(np.uint8)


class Flight:
    def __init__(
        self,
        session: Session,
        program: Program,
        leaves: Sequence[Any],
        results: Sequence[Any],
        recording: tuple[Tape, TapedCall] | str,
        position: Position,
        retrace: Retrace | None,
    ) -> None:
        """`recording` is where the step can be run again from, or else why it cannot."""
        self.program, self.number = program, session.step
        self.has_rerun = False
        self._session, self._recording, self._position, self._retrace = session, recording, position, retrace
        self._readings, self._dropped = results[READINGS], results[DROPPED]
        self._readings.copy_to_host_async()
        self._kinds = np.empty(0, np.uint8)
        self._revealed: tuple[dict[int, Any], dict[int, Any]] | None = None
        # Weakly where it is large, or the steps in flight would each keep a state alive.
        self._at_hand: dict[Tap, Any] = {}
        for tap in program.plan.taps:
            if tap.input is not None and isinstance(recording, str):
                leaf = leaves[tap.input]
                self._at_hand[tap] = leaf.copy() if isinstance(leaf, np.ndarray) else leaf
            elif tap.output is not None and tap.role not in VARIABLE_ROLES:
                result = results[tap.output]
                self._at_hand[tap] = result if result.size <= _SMALL_RESULT else weakref.ref(result)

    @property
    def has_landed(self) -> bool:
        return self._readings.is_ready()

    def to_step(self, weights_before: dict[str, float]) -> Step:
        """Waits for the readings. Keeps `weights_before`, the magnitudes by name, up to date."""
        plan = self.program.plan
        magnitudes, kinds = split_readings(self.program.placement.rows(self._readings))
        update: Update = "dropped" if self._dropped is not None and bool(self._dropped) else "applied"
        weights = {plan.taps[index].name: magnitudes[0, index] for index in plan.weights}
        if is_bad := kinds.any():
            bad = {tap.role for tap in self._bad_taps(kinds)}
            if update == "dropped" and bad & {"loss", "gradient"}:
                # The variables were read before the guard put the old ones back.
                unseen = [tap.output in plan.ports.carried for tap in plan.taps]
                kinds[:, unseen] = 0
            elif update == "applied" and "gradient" in bad and weights and weights.items() <= weights_before.items():
                update = "scaler_skipped"
        if update != "dropped":
            weights_before.update(weights)
        self._kinds = kinds
        return Step(
            self.number,
            self.program.layout,
            magnitudes.ravel(),
            kinds.ravel() if is_bad else None,
            self._measure,
            plan.split,
            update,
            *self._position,
            self.program.batch_size,
        )

    def replay(self, spell: Spell) -> Replay:
        if isinstance(self._recording, str):
            return Replay("unavailable", self._recording)
        tape, call = self._recording
        self.has_rerun = True
        program = self.program
        leaves: Sequence[Any] = tape.arguments(call)
        # The first that was harmed: a variable that comes after it may have been bad for long.
        harmed = [tap for tap in self._bad_taps(self._kinds) if tap.role in spell.reached]
        harmed = [tap for tap in harmed if tap.role == "loss"] or self._downstream(spell, harmed)
        if self._retrace:
            program, leaves = self._retrace(leaves)
            outputs = program.plan.graph.outputs
            harmed = [Tap(tap.name, tap.role, outputs[tap.output]) for tap in harmed if tap.output is not None]
        return replay_step(self._session, spell, program, leaves, harmed)

    def _bad_taps(self, kinds: np.ndarray) -> list[Tap]:
        return [self.program.plan.taps[index] for index in np.flatnonzero(kinds.any(0))]

    def _downstream(self, spell: Spell, taps: list[Tap]) -> list[Tap]:
        plan = self.program.plan
        reached = plan.graph.descendants([plan.anchor(plan.taps[spell.tensor.order])])
        return [tap for tap in taps if tap.value in reached] or taps

    def _measure(self, position: int) -> Measurement | None:
        taps, placement = self.program.plan.taps, self.program.placement
        tap, device = taps[position % len(taps)], placement.names[position // len(taps)]
        with self._session.contained("the counts and the mask of a bad tensor could not be taken"):
            if (part := self._part(tap, device)) is not None and (seen := measure(on_host(part))).counts.total:
                return seen
        return None

    def _part(self, tap: Tap, device: str) -> Any:
        value = self._at_hand.get(tap)
        value = value() if isinstance(value, weakref.ref) else value
        if value is None or getattr(value, "is_deleted", bool)():
            if isinstance(self._recording, str):
                return None
            value, is_stacked = self._recover(tap, *self._recording)
            if is_stacked:
                return np.asarray(shards_of(value)[device])[0]
        part = self.program.placement.part_of(value, tap, device)
        return np.asarray(part)[0] if self.program.plan.ports.has_device_axis and np.shape(part)[:1] == (1,) else part

    def _recover(self, tap: Tap, tape: Tape, call: TapedCall) -> tuple[Any, bool]:
        """The tap's value, and whether it comes with a row for each device."""
        if tap.input is not None and (kept := call.kept(tap.input)) is not None:
            return kept, False
        self.has_rerun = True
        if tap.input is not None:
            return tape.arguments(call)[tap.input], False
        if tap.output is not None:
            return tape.results(call)[tap.output], False
        whole, stacked = self._revealed = self._revealed or self.program.reveal(tape.arguments(call))
        return (whole[tap.value], False) if tap.value in whole else (stacked[tap.value], True)
