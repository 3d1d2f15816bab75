"""Reads a round before its update and after it, and has the guard and the replay's keeper act on what is found."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tb_nanplugin._adapters.torch.guard import UpdateGuard, is_dropped
from tb_nanplugin._adapters.torch.names import place
from tb_nanplugin._adapters.torch.observe.compiled import UNSEEN_IN_COMPILED
from tb_nanplugin._adapters.torch.observe.round import Fate, Round, Stage
from tb_nanplugin._adapters.torch.observe.slots import SlotSchedule, are_tame
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.optimizers import Optimizer, is_stock, updated_by
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.screen.reduction import Screening
from tb_nanplugin._watch.protocol import Core

_FOUND_INF = place("found_inf", "state", "update")


class RoundChecker:
    """The checker's methods take the step's rounds so far, of which the last is the one under way.

    A healthy step costs two transfers: one before its update and one after.
    """

    def __init__(
        self, core: Core, variables: Variables, guard: UpdateGuard, keeper: ReplayKeeper, ranks: Ranks
    ) -> None:
        self._core, self._variables, self._guard, self._keeper, self._ranks = core, variables, guard, keeper, ranks
        self._screen, self._guards = variables.screen, core.guard.is_on
        self._slots = SlotSchedule(self._guards)
        self._unread_slots: list[Optimizer] = []

    def begin_update(self, round_: Round, optimizer: Optimizer) -> None:
        """As `step` is entered: with a closure, before the gradients are there."""
        self._slots.before_update(optimizer)
        if self._guards and not is_stock(optimizer):
            self._guard.hold(round_, lambda copy: copy.hold_optimizer(optimizer))

    def allows_update(self, rounds: Sequence[Round], optimizer: Optimizer, is_last: bool, passes_follow: bool) -> bool:
        """When the gradients are there. `passes_follow`: the step will be looked at again in any case."""
        round_, weights = rounds[-1], updated_by(optimizer)
        # A fused optimizer is called even when the loss scaler wants the step skipped, and is told so.
        found_inf = getattr(optimizer, "found_inf", None)
        overflow = self._screen.read(_FOUND_INF, found_inf) if isinstance(found_inf, torch.Tensor) else None
        has_news = self._read_news(rounds, weights)
        gradients = self._variables.read_gradients(weights) if self._guards else []
        if self._guards or overflow or (has_news and self._keeper.is_armed and not passes_follow):
            self._look(rounds)
        elif has_news and passes_follow:
            self._keeper.keep_weights(round_, optimizer)  # It saves a GAN a third transfer.
        if overflow and overflow.magnitude != 0:
            round_.meet(Fate.SCALER_SKIPPED)
            gradients = []
        if self._guards:
            is_safe = is_last and self._slots.cannot_fail(optimizer, gradients, self._variables.largest_weight)
            may_fail = self._guard.judge_before(rounds, gradients, not is_safe or bool(round_.protection.copy))
            if may_fail and not is_dropped(rounds):
                self._guard.hold(round_, lambda copy: copy.hold_optimizer(optimizer))
        return not is_dropped(rounds)

    def allows_write(self, round_: Round, weights: list[torch.Tensor]) -> bool:
        """Before the loop's own code changes these weights, for its update or after it."""
        if round_.stage is not Stage.WRITING and round_.has_computed:
            everything = [weight for _, weight in self._variables.inventory.weights()]
            self._read_news([round_], everything)
            gradients = self._variables.read_gradients(everything) if self._guards else []
            if self._guards or self._keeper.is_armed:
                self._look([round_])
            if self._guards:
                self._guard.judge_before([round_], gradients, may_fail=True)
        round_.write_by_hand(weights)
        round_.meet(Fate.WITHHELD if round_.protection.is_dropped else Fate.APPLIED)
        if self._guards and not round_.protection.is_dropped:
            self._guard.hold(round_, lambda copy: copy.hold(weights))
        return not round_.protection.is_dropped

    def expect_unseen_update(self, round_: Round) -> None:
        """With no optimizer to hook, the weights may change at any moment after the backward pass."""
        round_.add_to_last_micro_batch(self._variables.read_state())  # It may turn out to be a step of its own.
        if self._keeper.is_armed or self._guards:
            self._look([round_])

    def end_update(self, rounds: Sequence[Round], optimizer: Optimizer) -> None:
        round_ = rounds[-1]
        if round_.fate is not Fate.SCALER_SKIPPED:
            round_.meet(Fate.WITHHELD if is_dropped(rounds) and is_stock(optimizer) else Fate.APPLIED)
        round_.ledger.extend(self._variables.read_weights(round_.updated))
        raw = [reading for each in rounds for objective in each.objectives for reading in objective.gradients]
        is_altered = any(each.gradients and each.gradients.altered for each in rounds)
        is_sure = bool(raw) and are_tame(raw) and not (is_altered or self._ranks.several or round_.protection.copy)
        if self._slots.can_wait(optimizer, is_sure, self._core.steps.current):
            self._unread_slots.append(optimizer)
        else:
            round_.ledger.extend(self._variables.read_slots([optimizer]))
            round_.note_slots_read(self._slots.clean_at)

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
            updated = {weight for each in rounds for weight in each.updated}
            round_.ledger.extend(variables.read_others(updated, not updated or self._is_suspect(rounds)))
        if not (is_last or (self._guards and (is_unchecked or round_.protection.copy or is_dropped(rounds)))):
            return
        self._screen.fetch()
        spoiled = [reading for reading in _bad(rounds) if reading.place.role == "weight"]
        unread, self._unread_slots = self._unread_slots, []
        if spoiled and unread:
            round_.ledger.extend(variables.read_slots(unread))
            self._screen.fetch()
        if is_unchecked and round_.has_computed and self._is_suspect(rounds):
            self._keeper.keep_weights(round_, but_for={r.place.name for r in spoiled if variables.is_new(r)})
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
            round_.ledger.extend(self._variables.read_state())
        round_.check()
        return has_news

    def _look(self, rounds: Sequence[Round]) -> None:
        """Only a step that looks bad pays for a copy of the weights."""
        self._screen.fetch()
        if self._core.replays.saves_capsules or (self._is_suspect(rounds) and not self._variables.dead):
            self._keeper.keep_weights(rounds[-1])

    def _is_suspect(self, rounds: Sequence[Round]) -> bool:
        return any(
            reading.place.role in ("loss", "gradient")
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


def _bad(rounds: Sequence[Round]) -> list[Screening]:
    return [reading for round_ in rounds for reading in round_.ledger.bad()]
