"""Reads a round before its update and after it, and has the guard and the replay's keeper act on what is found."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from tb_nanplugin._adapters.torch.guard import UpdateGuard, is_dropped
from tb_nanplugin._adapters.torch.names import place
from tb_nanplugin._adapters.torch.observe.compiled import UNSEEN_IN_COMPILED
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Depth, Fate, Stage
from tb_nanplugin._adapters.torch.observe.slots import SlotSchedule, are_tame
from tb_nanplugin._adapters.torch.observe.tripwire import Tripwire
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.optimizers import Optimizer, is_stock, updated_by
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.screen.reduction import Screening
from tb_nanplugin._adapters.torch.steps import StepReporter
from tb_nanplugin._watch.protocol import Core

_FOUND_INF = place("found_inf", "state", "update")


class RoundChecker:
    """The checker's methods take the step's rounds so far, of which the last is the one under way.

    A healthy step that is read in full costs two transfers, one before its update and one after. A tripwire costs one
    after each backward pass. If its update cannot fail, what that leaves comes with the next step's transfer.
    """

    def __init__(
        self,
        core: Core,
        variables: Variables,
        guard: UpdateGuard,
        keeper: ReplayKeeper,
        ranks: Ranks,
        tripwire: Tripwire,
        reporter: StepReporter,
    ) -> None:
        self._core, self._variables, self._guard, self._keeper, self._ranks = core, variables, guard, keeper, ranks
        self._tripwire, self._reporter = tripwire, reporter
        self._screen, self._guards = variables.screen, core.guard.is_on
        self.slots = SlotSchedule()
        self._unread_slots: list[Optimizer] = []

    def look_after_backward(self, rounds: Sequence[Round], accumulates: bool) -> None:
        round_, variables = rounds[-1], self._variables
        if round_.in_full and not accumulates:
            return
        round_.note_glance(state := variables.read_state())
        self._screen.fetch()
        self._tripwire.follow_up(rounds, state)
        if not (self._is_suspect([round_]) or any(map(variables.is_new, state))):
            round_.note_sound()

    def look_back(self, rounds: Sequence[Round]) -> None:
        """At passes that no backward pass has followed."""
        self._screen.fetch()
        self._tripwire.follow_up(rounds)

    def begin_update(self, round_: Round, optimizer: Optimizer) -> None:
        """As `step` is entered: with a closure, before the gradients are there."""
        self.slots.before_update(optimizer)
        if self._guards and not is_stock(optimizer):
            self._guard.hold(round_, lambda copy: copy.hold_optimizer(optimizer))

    def allows_update(self, rounds: Sequence[Round], optimizer: Optimizer, is_last: bool) -> bool:
        """When the gradients are there."""
        round_, weights = rounds[-1], updated_by(optimizer)
        round_.note_sure(self._is_sure(round_, optimizer))
        # A fused optimizer is called even when the loss scaler wants the step skipped, and is told so.
        found_inf = None if round_.is_sure else getattr(optimizer, "found_inf", None)
        overflow = self._screen.read(_FOUND_INF, found_inf) if isinstance(found_inf, torch.Tensor) else None
        has_news = self._read_news(rounds, weights)
        if not round_.is_sure:
            round_.ledger.extend(self._variables.read_rates(optimizer))
            self._keeper.keep_update(round_, optimizer)
        gradients = self._variables.read_gradients(weights) if self._guards and not round_.is_sure else []
        if self._guards or overflow or (has_news and self._keeper.is_armed):
            self._look(rounds)
        if overflow and overflow.magnitude != 0:
            round_.meet(Fate.SCALER_SKIPPED)
            gradients = []
        if self._guards:
            largest = self._variables.largest_weight
            is_safe = is_last and (round_.is_sure or self.slots.cannot_fail(optimizer, gradients, largest))
            may_fail = self._guard.judge_before(rounds, gradients, not is_safe or bool(round_.protection.copy))
            if may_fail and not is_dropped(rounds):
                self._guard.hold(round_, lambda copy: copy.hold_optimizer(optimizer))
        if self._keeper.is_joint and has_news and round_.fate is not Fate.SCALER_SKIPPED:
            self._reporter.replay_together(rounds, self._is_suspect(rounds) and not self._variables.dead)
        self._replay_ahead(rounds)
        return not is_dropped(rounds)

    def allows_write(self, rounds: Sequence[Round], weights: list[torch.Tensor]) -> bool:
        """Before the loop's own code changes these weights, for its update or after it."""
        round_ = rounds[-1]
        if round_.stage is not Stage.WRITING and round_.has_computed:
            everything = [weight for _, weight in self._variables.inventory.weights()]
            self._read_news([round_], everything)
            gradients = self._variables.read_gradients(everything) if self._guards else []
            if self._guards or self._keeper.is_armed:
                self._look(rounds)
            if self._guards:
                self._guard.judge_before([round_], gradients, may_fail=True)
            self._replay_ahead(rounds)
        round_.write_by_hand(weights)
        round_.meet(Fate.WITHHELD if round_.protection.is_dropped else Fate.APPLIED)
        if self._guards and not round_.protection.is_dropped:
            self._guard.hold(round_, lambda copy: copy.hold(weights))
        return not round_.protection.is_dropped

    def expect_unseen_update(self, rounds: Sequence[Round]) -> None:
        """With no optimizer to hook, the weights may change at any moment after the backward pass."""
        rounds[-1].add_to_last_micro_batch(self._variables.read_state())  # It may turn out to be a step of its own.
        if self._keeper.is_armed or self._guards:
            self._look(rounds)
            self._replay_ahead(rounds)

    def end_update(self, rounds: Sequence[Round], optimizer: Optimizer) -> None:
        round_ = rounds[-1]
        if round_.fate is not Fate.SCALER_SKIPPED:
            round_.meet(Fate.WITHHELD if is_dropped(rounds) and is_stock(optimizer) else Fate.APPLIED)
        round_.ledger.extend(self._variables.read_weights(round_.updated))
        if round_.kept.update and len(self._variables.inventory.optimizers) > 1:
            self._screen.fetch()
            if any(r.place.role == "weight" and self._variables.is_new(r) for r in round_.ledger.bad()):
                round_.kept.update.copy_gradients()
        raw = [reading for each in rounds for objective in each.objectives for reading in objective.gradients]
        is_altered = any(each.gradients and each.gradients.altered for each in rounds)
        were_tame = bool(raw) and are_tame(raw) and not (is_altered or self._ranks.several or round_.protection.copy)
        if self.slots.can_wait(optimizer, were_tame, round_.is_sure, self._core.steps.current):
            self._unread_slots.append(optimizer)
        else:
            round_.ledger.extend(self._variables.read_slots([optimizer]))
            round_.note_slots_read(self.slots.clean_at)

    def settle(self, rounds: Sequence[Round], is_last: bool, together: bool) -> None:
        """When a round is over. `is_last`: it may well be the step's last."""
        round_, variables = rounds[-1], self._variables
        is_unchecked = round_.stage not in (Stage.CHECKED, Stage.WRITING)
        if is_unchecked and (round_.stage is not Stage.EMPTY or len(rounds) == 1):
            round_.read_scalars()
            round_.ledger.extend(variables.read_state())
        if round_.stage is Stage.WRITING:
            round_.ledger.extend(variables.read_weights(round_.updated))
        if is_last:
            updated = set[int]().union(*(each.updated for each in rounds))
            round_.ledger.extend(variables.read_others(updated, not updated or self._is_suspect(rounds)))
        is_open = is_unchecked and round_.has_computed
        is_guarded = self._guards and (is_unchecked or round_.protection.copy or is_dropped(rounds))
        if (is_last or is_open or is_guarded) and not self.is_sure_of(rounds):
            self.conclude(rounds, is_open, is_last, together)

    def is_sure_of(self, rounds: Sequence[Round]) -> bool:
        """Whether nothing in this step can have failed, but for a write that PyTorch does not count."""
        busy = [each for each in rounds if each.stage is not Stage.EMPTY or each.seats or each.crash]
        are_sure = all(each.is_sure and not each.protection.copy and each.fate is Fate.APPLIED for each in busy)
        return bool(busy) and are_sure and not self._variables.written

    def conclude(self, rounds: Sequence[Round], is_open: bool, is_last: bool, together: bool) -> None:
        """`is_open`: the last round has computed something that no update has looked at."""
        round_, variables = rounds[-1], self._variables
        self._screen.fetch()
        if is_open:
            self._tripwire.follow_up(rounds)
        spoiled = [reading for reading in _bad(rounds) if reading.place.role == "weight"]
        unread, self._unread_slots = self._unread_slots, []
        if spoiled and unread:
            round_.ledger.extend(variables.read_slots(unread))
            self._screen.fetch()
        if is_open and not is_last:  # Another optimizer's turn is to come.
            self._replay_ahead(rounds)
        if self._guards:
            self._guard.judge_after(rounds, together)
        if self._ranks.several and not (is_dropped(rounds) or variables.dead) and self._came_from_others(rounds):
            round_.receive_harm()

    def _read_news(self, rounds: Sequence[Round], weights: list[torch.Tensor]) -> bool:
        """Returns whether anything has been computed since the last look."""
        round_ = rounds[-1]
        has_news = round_.stage is not Stage.CHECKED and (round_.stage is not Stage.EMPTY or len(rounds) == 1)
        is_unseen = has_news and not any(each.gradients for each in rounds)
        if is_unseen and (unseen := self._variables.read_gradients(weights, phase=None)):
            round_.ledger.extend(unseen)
            round_.tape.spoil("its gradients did not come from a backward pass that could be seen")
            self._core.narrow(
                "the optimizer's gradients come from no backward pass that can be seen, as with torch.func. The "
                "loss is not watched, and there will be no replay",
                UNSEEN_IN_COMPILED,
            )
        if has_news:
            round_.ledger.extend(
                glance if (glance := _current_glance(round_)) is not None else self._variables.read_state()
            )
        round_.check()
        return has_news

    def _look(self, rounds: Sequence[Round]) -> None:
        self.look_back(rounds)
        self._keeper.keep_variables(rounds[-1])

    def _replay_ahead(self, rounds: Sequence[Round]) -> None:
        """When the readings have been fetched, and the weights are about to change or to be put back."""
        stay = is_dropped(rounds) and not any(each.fate is Fate.APPLIED for each in rounds)
        is_done = any(each.kept.is_replayed for each in rounds)
        can_replay_alone = self._keeper.is_armed and not self._keeper.is_joint
        if can_replay_alone and not (stay or is_done or self._variables.dead) and self._is_suspect(rounds):
            self._reporter.replay_ahead(rounds)

    def _is_sure(self, round_: Round, optimizer: Optimizer) -> bool:
        """Whether the readings so far prove that this update leaves the weights and the slots finite."""
        if _current_glance(round_) is None or round_.depth is not Depth.TRIPWIRE or round_.updated:
            return False
        if self._core.schedule.is_harm_open_in("train"):
            return False
        if self._ranks.several and not any(isinstance(module, DistributedDataParallel) for module in round_.passes):
            return False  # The loop reduces the gradients by itself, after we have read them.
        gradients = [reading for objective in round_.objectives for reading in objective.gradients]
        return bool(gradients) and self.slots.cannot_fail(optimizer, gradients, self._variables.largest_weight)

    def _is_suspect(self, rounds: Sequence[Round]) -> bool:
        return any(
            reading.place.role in ("loss", "gradient", "learning_rate")
            or (reading.place.role == "state" and self._variables.is_new(reading))
            for reading in _bad(rounds)
        )

    def _came_from_others(self, rounds: Sequence[Round]) -> bool:
        """Whether this rank's own pass was sound, and the reduced gradients were not."""
        bad, variables = _bad(rounds), self._variables
        if not any(reading.place.role in ("weight", "slot") and variables.is_new(reading) for reading in bad):
            return False
        if any(reading.place.role in ("loss", "gradient") for reading in bad):
            return False
        reduced = variables.read_gradients(weight for _, weight in variables.inventory.weights())
        self._screen.fetch()
        return any(reading.kinds for reading in reduced)


def _current_glance(round_: Round) -> list[Screening] | None:
    """If neither a module nor the loop's own code has written to a tensor since."""
    gradients = round_.gradients
    is_untouched = gradients and gradients.witness is not None and not gradients.written
    return round_.glance if is_untouched and not round_.micro_batches[-1].modules else None


def _bad(rounds: Sequence[Round]) -> list[Screening]:
    return [reading for round_ in rounds for reading in round_.ledger.bad()]
