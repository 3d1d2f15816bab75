"""A step that has been dispatched, and whose readings may still be on their way."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from tb_nanplugin._adapters.jax.internals import Array, present_stack
from tb_nanplugin._adapters.jax.observe.graph import Node
from tb_nanplugin._adapters.jax.observe.placement import is_consumed, shards_of
from tb_nanplugin._adapters.jax.observe.plan import Tap
from tb_nanplugin._adapters.jax.observe.program import DROPPED, LEFT, READINGS, Program
from tb_nanplugin._adapters.jax.observe.variables import Standstill, split_readings
from tb_nanplugin._adapters.jax.replay.replayer import Retrace, StepReplayer
from tb_nanplugin._adapters.jax.replay.tape import Recording
from tb_nanplugin._adapters.jax.screen.reduction import KINDS, TURN
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import BatchPart, Measurement, Update
from tb_nanplugin._records.step import Step

_SMALL_RESULT = 1 << 16


@dataclass(frozen=True)
class Occasion:
    """What a trainer knows about one call of the step."""

    epoch: int | None = None
    batch: int | None = None
    locate: Callable[[BatchPart, Sequence[Array] | None], BatchPart] | None = None
    """Finds a part's rows in the user's arrays. It takes the batch's leaves, if they are still held."""


class Flight:
    """A flight holds one step's readings on the device, and what it takes to look at its values afterwards."""

    def __init__(
        self,
        number: int,
        program: Program,
        leaves: Sequence[Array],
        results: Sequence[Array],
        recording: Recording | str,
        occasion: Occasion,
        retrace: Retrace | None = None,
    ) -> None:
        """`recording` is where the step can be run again from, or else why it cannot."""
        self.number, self.program = number, program
        self.raised: str | None = None
        self._callers = present_stack()
        self._recording, self._occasion, self._retrace = recording, occasion, retrace
        self._readings, self._left, self._dropped = results[READINGS], results[LEFT], results[DROPPED]
        self._readings.copy_to_host_async()
        self._rows = np.empty(0)
        self._kinds_as_given: np.ndarray | None = None
        self._batch: dict[int, Array] = {}
        if isinstance(recording, str):  # A loader may fill the same buffer again.
            given = program.plan.ports.batch
            self._batch = {i: leaves[i].copy() if isinstance(leaves[i], np.ndarray) else leaves[i] for i in given}
        # Weakly where it is large, or the steps in flight would each keep a state alive.
        self._results = {
            index: results[index] if results[index].size <= _SMALL_RESULT else weakref.ref(results[index])
            for index in program.passing_results
        }

    @property
    def has_landed(self) -> bool:
        return self._readings.is_ready()

    @property
    def has_rerun(self) -> bool:
        return isinstance(self._recording, Recording) and self._recording.was_used

    @property
    def is_dropped(self) -> bool:
        """Waits for the step."""
        return self._dropped is not None and bool(self._dropped)

    def return_nothing(self, leaves: Sequence[Array]) -> None:
        """An exception took the place of the results, so the caller is left with the state among these arguments."""
        self._dropped = None
        if self.program.variables:
            self._kinds_as_given = split_readings(self.program.read_variables(self.program.variables, leaves))[1]

    def to_step(self, standstill: Standstill) -> Step:
        """Waits for the readings."""
        program, plan = self.program, self.program.plan
        self._rows = program.placement.rows(self._readings)
        magnitudes, kinds = split_readings(self._rows)
        update: Update = "dropped" if self.is_dropped else "applied"
        step = Step(self.number, program.layout, magnitudes.ravel(), split=plan.split, update=update)
        step.epoch, step.batch, step.raised = self._occasion.epoch, self._occasion.batch, self.raised
        step.results = program.results
        if kinds.any():
            step.kinds, step.left_kinds = kinds.ravel(), self._left_kinds(kinds)
            step.measure, step.part = self._measure, self._part
            step.is_constant = lambda position: plan.is_constant(self._place(position)[0])
            step.turn = self._turn if plan.derivatives.training_scans else step.turn
            has_bad_gradient = any(tap.role == "gradient" for tap in self._bad_taps())
            if step.left_kinds is None and has_bad_gradient and standstill.is_shown_by(step, program.learning):
                step.update = "scaler_skipped"
        if step.left_kinds is None:
            standstill.note(step)
        return step

    def replayer(self) -> StepReplayer:
        """Call it after `to_step`."""
        return StepReplayer(
            self.program, self._recording, self._bad_taps(), self._retrace, self._located, self._callers
        )

    def _left_kinds(self, kinds: np.ndarray) -> np.ndarray | None:
        program, left = self.program, kinds.copy()
        if self._kinds_as_given is not None:
            left[:, [program.orders[tap] for tap in program.variables]] = self._kinds_as_given
        elif program.guard and self.is_dropped:
            left[:, program.guard.reread] = program.placement.rows(self._left)
        else:
            return None
        return left.ravel()

    def _bad_taps(self) -> list[Tap]:
        return [self.program.plan.taps[index] for index in np.flatnonzero(self._rows[..., KINDS].any(0))]

    def _place(self, position: int) -> tuple[Tap, str]:
        taps = self.program.plan.taps
        return taps[position % len(taps)], self.program.placement.names[position // len(taps)]

    def _part(self, position: int) -> BatchPart:
        tap, device = self._place(position)
        window = self.program.placement.window_of(tap, device)
        return self._located(self.program.batch_axes.part_of(tap.value, device, window, self._turns(position)))

    def _turns(self, position: int) -> dict[Node, int]:
        """In which turn of each training scan around it a tap first was bad."""
        turns, count = {}, int(self._rows[..., TURN].flat[position])
        for scan in self.program.plan.derivatives.scans_around(self._place(position)[0].value):
            count, turns[scan] = divmod(count, scan.eqn.params["length"])
        return turns

    def _turn(self, position: int) -> float:
        """Twice the training scans that have ended, and for one that is under way 1 and the share that has run."""
        plan, (tap, _) = self.program.plan, self._place(position)
        ended = sum(scan.results[0] <= tap.value for scan in plan.derivatives.training_scans if not scan.is_in_loop)
        if turns := self._turns(position):
            return (
                2 * ended + 1 + self._rows[..., TURN].flat[position] / math.prod(s.eqn.params["length"] for s in turns)
            )
        share = self._share_before_bad_loss(tap) if ended and tap.role == "loss" else None
        return 2 * ended if share is None else 2 * ended - 1 + share

    def _share_before_bad_loss(self, tap: Tap) -> float | None:
        """Of the turns whose losses a scan has stacked."""
        losses = self._results.get(tap.output) if tap.output is not None else None
        if not isinstance(losses, jax.Array) or losses.is_deleted() or not losses.is_fully_addressable:
            return None
        axes = self.program.batch_axes.turn_axes(tap.value)
        is_finite = np.isfinite(np.asarray(losses)).all(tuple(set(range(losses.ndim)).difference(axes)))
        return float(np.argmin(is_finite)) / is_finite.size if axes else None

    def _located(self, part: BatchPart) -> BatchPart:
        if self._occasion.locate is None:
            return part
        leaves = [self._argument(index) for index in self.program.plan.ports.batch]
        return self._occasion.locate(part, None if any(leaf is None for leaf in leaves) else leaves)

    def _measure(self, position: int) -> Measurement | None:
        part = self._on_device(*self._place(position))
        return seen if part is not None and (seen := measure(np.asarray(part))).counts.total else None

    def _on_device(self, tap: Tap, device: str) -> Array | None:
        """What the tap's screen saw there."""
        if tap.like is not None and (tap.input is not None or tap.output in self.program.frozen):
            value = self._argument(tap.like)
        elif tap.output is not None:
            value = self._result(tap.output)
        elif isinstance(self._recording, str):
            return None
        else:
            whole, stacked = self._recording.revealed(tap)
            if tap.value not in whole:
                return np.asarray(shards_of(stacked[tap.value])[device])[0]
            value = whole[tap.value]
        if value is None or (part := self.program.placement.part_of(value, tap, device)) is None:
            return None
        return np.asarray(part)[0] if self.program.plan.ports.has_device_axis and np.shape(part)[:1] == (1,) else part

    def _argument(self, index: int) -> Array | None:
        if isinstance(self._recording, str):
            return _unless_consumed(self._batch.get(index))
        kept = self._recording.call.kept(index)
        return self._recording.arguments()[index] if kept is None else kept

    def _result(self, index: int) -> Array | None:
        value = self._results.get(index)
        value = _unless_consumed(value() if isinstance(value, weakref.ref) else value)
        if isinstance(self._recording, str):
            return value
        if self.program.guard and self.is_dropped and index in self.program.guard.replaced:
            return self.program.unguarded_results(self._recording.arguments())[index]
        return self._recording.results()[index] if value is None else value


def _unless_consumed(value: Array | None) -> Array | None:
    return None if is_consumed(value) else value
