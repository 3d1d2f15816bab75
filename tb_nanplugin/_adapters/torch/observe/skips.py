"""Finds the rounds that end without an update that we see: given up by the loop, skipped by a scaler, or unseen."""

from __future__ import annotations

import torch

from tb_nanplugin._adapters.torch.guard import UpdateGuard
from tb_nanplugin._adapters.torch.names import LOSS, Inventory
from tb_nanplugin._adapters.torch.observe.checks import RoundChecker
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Stage, WaitingGradients
from tb_nanplugin._adapters.torch.observe.turns import Turns
from tb_nanplugin._adapters.torch.optimizers import updated_by
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._records.kinds import NAN
from tb_nanplugin._watch.protocol import Core

_MAX_PASSES = 4096
_MAX_UNLED_MICRO_BATCHES = 64
"""With no optimizer given, gradients that pile up for so long are not being accumulated for an update."""


class SkipFinder:
    """The finder is asked whenever the loop begins something new. Under a trainer it has little to do."""

    def __init__(
        self, core: Core, inventory: Inventory, turns: Turns, checker: RoundChecker, guard: UpdateGuard, ranks: Ranks
    ) -> None:
        self._core, self._inventory, self._turns = core, inventory, turns
        self._checker, self._guard, self._ranks = checker, guard, ranks
        self._never_updates = False

    @property
    def _is_unled(self) -> bool:
        """No optimizer is known, and no update has been seen."""
        return self._turns.infers_steps and not (self._inventory.optimizers or self._turns.cadence.has_seen_update)

    def end_abandoned(self, is_fresh: bool) -> None:
        """Before a pass. `is_fresh`: it takes nothing that the round under way has computed."""
        turns = self._turns
        if not turns.infers_steps or turns.is_stepping:
            return
        turns.end_writes()
        round_ = turns.current
        if skipped := {seat for seat, found_inf in round_.scaling.overflows if found_inf.item()}:
            turns.skip_round(skipped, is_late=True)
        elif is_fresh and round_.stage is Stage.TESTED and _has_bad_result(round_):
            is_whole = not round_.gradients and len(round_.passes) >= turns.cadence.accumulated_passes
            round_.give_up_micro_batch()
            self._checker.look_back(turns.rounds)
            if is_whole:
                turns.give_up_round()
        elif is_fresh and self._discarded_bad_gradients(round_):
            turns.give_up_round()
        elif is_fresh and self._is_unled and round_.gradients:
            self._end_unled(round_, round_.gradients)

    def end_discarded_before_backward(self) -> None:
        """Where `zero_grad` comes after the forward pass, that pass turns out to belong to the next round."""
        round_ = self._turns.current
        if self._turns.is_stepping or not (self._turns.infers_steps and round_.awaits_backward and round_.gradients):
            return
        if self._discarded_bad_gradients(round_):
            self._turns.give_up_round(following=round_.split_off_last_pass())
        elif self._is_unled and round_.gradients.discarded:
            self._end_unseen(following=round_.split_off_last_pass())

    def after_backward(self) -> None:
        if self._is_unled:
            self._checker.expect_unseen_update(self._turns.rounds)

    def after_unscale(self, gradients: list[torch.Tensor], found_inf: torch.Tensor) -> None:
        turns, optimizers = self._turns, self._inventory.optimizers
        if not any(round_.gradients for round_ in turns.rounds):  # They are another model's.
            return
        seats = list(range(len(optimizers)))
        if len(optimizers) > 1:
            unscaled = set(map(id, gradients))
            seats = [seat for seat in seats if any(id(w.grad) in unscaled for w in updated_by(optimizers[seat]))]
        turns.current.unscale([(turns.cadence.latest(seats), found_inf)])

    def after_scale_update(self) -> None:
        round_ = self._turns.current
        if self._turns.infers_steps and round_.scaling.overflows and round_.stage is not Stage.WRITING:
            self._turns.skip_round({seat for seat, _ in round_.scaling.overflows}, is_late=False)

    def end_endless(self) -> None:
        if sum(len(part.modules) for part in self._turns.current.micro_batches) >= _MAX_PASSES:
            self._core.narrow(
                f"the model has run {_MAX_PASSES:,} times without an update of its weights, so steps are miscounted. "
                "Evaluate under torch.no_grad()"
            )
            self._turns.end_step(is_late=True, together=False)

    def end_last(self) -> None:
        """When the watching ends."""
        self._turns.end_writes()
        round_ = self._turns.current
        if round_.gradients and self._is_unled and not round_.crash:
            self._end_one_by_one(round_)
        elif round_.ended_micro_batches > 1 and not (self._turns.cadence.has_seen_update or round_.crash):
            self._core.narrow("no update of the weights was seen, so all passes count as micro-batches of one step")

    def _end_unled(self, round_: Round, gradients: WaitingGradients) -> None:
        must_halt = self._core.guard.halts and self._guard.is_harmed([round_])
        if gradients.witness is None or gradients.discarded:
            self._end_unseen()
        elif must_halt or self._never_updates or round_.ended_micro_batches >= _MAX_UNLED_MICRO_BATCHES:
            self._end_one_by_one(round_)

    def _end_one_by_one(self, round_: Round) -> None:
        self._never_updates = True
        first, *others = round_.one_by_one()
        self._turns.go_on_with(first)
        for following in others[:-1]:
            self._end_unseen(following)
        self._end_unseen(others[-1] if others[-1].has_computed else None)

    def _end_unseen(self, following: Round | None = None) -> None:
        if self._core.guard.is_on:
            self._core.narrow("no update of the weights can be seen, so on_nan cannot prevent one")
        self._turns.end_step(is_late=True, together=False, following=following)

    def _discarded_bad_gradients(self, round_: Round) -> bool:
        """As by `if not isfinite(norm): zero_grad(); continue`. Adversarial training discards sound ones."""
        gradients = round_.gradients
        if not (gradients and gradients.tested and gradients.discarded):
            return False
        round_.screen.fetch()
        return self._ranks.several or any(r.place.role in ("loss", "gradient") for r in round_.ledger.bad())


def _has_bad_result(round_: Round) -> bool:
    readings = [round_.screen.read(LOSS, scalar) for scalar in round_.scalars.values()]
    round_.screen.fetch()
    bad_output = not readings and any(reading.kinds & NAN for reading in round_.predictions)
    return bad_output or any(reading.kinds for reading in readings if reading)
