"""Ends the rounds of the training, and gathers them into steps."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from tb_nanplugin._adapters.torch.guard import is_dropped
from tb_nanplugin._adapters.torch.observe.attention import UNREAD
from tb_nanplugin._adapters.torch.observe.cadence import Cadence, Outlook
from tb_nanplugin._adapters.torch.observe.checks import RoundChecker
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Depth, Fate, Seat, Stage
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.steps import StepCount, StepReporter
from tb_nanplugin._watch.protocol import Core


class Turns:
    """The turns are the `current` round, and those `waiting` for the rest of their step."""

    def __init__(
        self,
        core: Core,
        variables: Variables,
        checker: RoundChecker,
        keeper: ReplayKeeper,
        reporter: StepReporter,
        infers_steps: bool,
    ) -> None:
        self.cadence, self.infers_steps = Cadence(variables.inventory), infers_steps
        self.current = Round(variables.screen, keeper.new_tape())
        self.waiting: list[Round] = []
        self.is_stepping = False
        """Inside an optimizer's `step`, whose closure may run any number of passes."""
        self.plain_step: list[tuple[Any, bool, bool]] = []
        """Of the last step that a routine could repeat: each module, its mode, and whether gradients were on."""
        self._core, self._variables, self._checker, self._keeper = core, variables, checker, keeper
        self._reporter = reporter

    @property
    def rounds(self) -> list[Round]:
        return [*self.waiting, self.current]

    @property
    def outlook(self) -> Outlook:
        """For the waiting rounds."""
        return self.cadence.outlook(self.waiting) if self.waiting else Outlook.COMPLETE

    @property
    def awaits_writes(self) -> bool:
        """Whether the step is open only for what the loop writes to the weights after its update."""
        return self.infers_steps and bool(self.waiting) and self.outlook is Outlook.COMPLETE

    def go_on_with(self, round_: Round) -> None:
        self.current = round_

    def end_steps_before(self, seats: Iterable[Seat]) -> None:
        """These optimizers come for their turn, or with none an update by hand."""
        if self.infers_steps and (steps := self.cadence.steps_ended_by(self.waiting, frozenset(seats))):
            self.waiting = []
            for rounds in steps:
                self._report(rounds, together=True, is_late=True)

    def end_waiting(self) -> None:
        rounds, self.waiting = self.waiting, []
        if rounds:
            self._report(rounds, together=False, is_late=True)

    def end_round(self, is_late: bool, together: bool = True, following: Round | None = None) -> None:
        """`together`: all ranks come here, which cannot be said of a round that the loop gave up."""
        round_, rounds = self.current, self.rounds
        outlook = self.cadence.outlook(rounds) if self.infers_steps else Outlook.LIKELY
        awaits_writes = self.cadence.writes_follow and not is_late and outlook is Outlook.COMPLETE
        self._settle(rounds, outlook is not Outlook.LIKELY and not awaits_writes, together)
        halts = self.infers_steps and self._core.guard.halts and is_dropped(rounds)
        if halts or (outlook is Outlook.COMPLETE and not awaits_writes):
            self._begin([], following)
            self._report(rounds, together, is_late)
            return
        # A GAN's second round goes on from the results of its first.
        self._begin(rounds, following or (Round(round_.screen, round_.tape) if outlook >= Outlook.POSSIBLE else None))
        self.current.unscale(each for each in round_.scaling.overflows if each[0] not in (None, *round_.seats))
        if outlook is not Outlook.LIKELY:  # The next pass will write to the state before it is counted.
            round_.screen.keep(reading for reading in round_.ledger.bad() if reading.place.role == "state")

    def end_step(self, is_late: bool, together: bool = True, following: Round | None = None) -> None:
        """With the current round, whoever may still be expected."""
        if self.infers_steps and self.outlook is not Outlook.LIKELY:
            self.end_waiting()
        rounds = self.rounds
        self._settle(rounds, True, together)
        self._begin([], following)
        self._report(rounds, together, is_late)

    def give_up_round(self, following: Round | None = None) -> None:
        """The loop has left it without an update."""
        seat = self.cadence.seat_for(self.waiting, self.current.passes)
        if seat is None:
            self.end_step(is_late=True, together=False, following=following)
        else:
            self.current.take_turn([seat])
            self.end_steps_before([seat])
            self.end_round(is_late=True, together=False, following=following)

    def skip_round(self, seats: set[Seat | None], is_late: bool) -> None:
        """A loss scaler has skipped these optimizers. None stands for one that has never been seen."""
        known = [seat for seat in seats if seat is not None]
        self.current.meet(Fate.SCALER_SKIPPED)
        self.current.take_turn(known)
        if known:
            self.end_steps_before(known)
            self.end_round(is_late)
        else:
            self.end_step(is_late)

    def end_writes(self) -> None:
        """The loop goes on to something else, so an update by hand is over, and so are the writes after one."""
        if self.infers_steps and (self.current.stage is Stage.WRITING or self.awaits_writes):
            if self.current.has_computed:
                self.end_steps_before(())
            self.end_round(is_late=True)

    def report_variables(self, number: int, slots_clean_at: int | None) -> None:
        """For a routine step, of which nothing else is left. The weights must be as its update left them."""
        variables = self._variables
        round_ = Round(variables.screen, self._keeper.new_tape())
        round_.read_in_full(False)
        round_.take_turn([0], (weight for _, weight in variables.inventory.weights()))
        round_.meet(Fate.APPLIED)
        round_.note_slots_read(slots_clean_at)
        with self._core.reading(UNREAD, number):
            round_.ledger.extend(variables.read_weights(round_.updated))
            round_.ledger.extend(variables.read_slots(variables.inventory.optimizers))
        self._report_late([round_], StepCount(number))

    def _begin(self, waiting: list[Round], following: Round | None) -> None:
        self.waiting, self.is_stepping = waiting, False
        self.current = following or Round(self._variables.screen, self._keeper.new_tape())

    def _settle(self, rounds: Sequence[Round], is_last: bool, together: bool) -> None:
        with self._core.reading(UNREAD):
            self._checker.settle(rounds, is_last, together)

    def _report(self, rounds: Sequence[Round], together: bool, is_late: bool) -> None:
        self.cadence.note_step(rounds)
        guard = self._core.guard
        is_by_hand = not any(each.seats for each in rounds) and any(each.updated for each in rounds)
        if is_by_hand and guard.is_on and not guard.halts:
            self._core.narrow(
                'the loop updates the weights by hand. on_nan="skip" protects them, but nothing else that the '
                "update keeps, such as a momentum of its own"
            )
        try:
            count = self._reporter.count_step(rounds, is_late)
            if self._checker.is_sure_of(rounds):
                self.plain_step = self._calls_if_plain(rounds)
                self._put_off(rounds, count, together)
            else:
                self.plain_step = self.plain_step if rounds[-1].depth is Depth.FULL else []
                self._reporter.report_step(rounds, count, together)
        finally:
            self._variables.written.clear()
            self._keeper.end_step()
            if not is_late:  # Or else the loop has prepared its next batch already.
                self._keeper.trail.end_step()

    def _calls_if_plain(self, rounds: Sequence[Round]) -> list[tuple[Any, bool, bool]]:
        (round_, *others), objectives = rounds, rounds[0].objectives
        if others or not self.infers_steps or self._reporter.votes or round_.scaling.overflows or len(objectives) != 1:
            return []
        calls = [call for call in round_.tape.calls if isinstance(call.target, nn.Module)]
        if not (calls and calls[0] is round_.tape.calls[0] and calls[0].is_pass and calls[0].ambient.grad_enabled):
            return []
        return [(call.target, getattr(call.target, "training", False), call.ambient.grad_enabled) for call in calls]

    def _put_off(self, rounds: Sequence[Round], count: StepCount, together: bool) -> None:
        """What its update has left has been read, and comes to the host with the next step's readings."""
        empty = self._keeper.new_tape()
        for round_ in rounds:
            round_.keep_only_readings(empty)
        self._variables.screen.after_next_fetch(functools.partial(self._report_late, rounds, count))
        if together:
            self._reporter.halt_with_others()

    def _report_late(self, rounds: Sequence[Round], count: StepCount) -> None:
        with self._core.reading(UNREAD, count.number):
            self._checker.conclude(rounds, is_open=False, is_last=True, together=False)
        self._reporter.report_step(rounds, count, together=False)
