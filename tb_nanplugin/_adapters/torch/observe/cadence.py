"""Learns in which order the optimizers take their turns, and so which rounds make a step.

A step ends when the optimizers in use have each stepped or been skipped. Where one of them stays away, that shows only
when another comes for its second turn.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence

from torch import nn

from tb_nanplugin._adapters.torch.names import Inventory
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Fate, Seat
from tb_nanplugin._adapters.torch.optimizers import share_weights

_RECENT_STEPS = 32


class Outlook(enum.IntEnum):
    """The outlook says how likely it is that a step has another round to come."""

    COMPLETE = 0
    REMOTE = 1
    POSSIBLE = 2
    LIKELY = 3


class Cadence:
    """The cadence of one loop."""

    def __init__(self, inventory: Inventory) -> None:
        self.has_seen_update = False
        self.writes_follow = False
        """After the last step's update the loop wrote to the weights once more, as to clamp or average them."""
        self.accumulated_passes = 0
        """In the last round that had several micro-batches."""
        self._inventory = inventory
        self._steps = 0
        self._last_turns: dict[Seat, int] = {}
        self._followers: set[Seat] = set()
        """Those that have come after another round in a step."""
        self._passes: dict[Seat, list[nn.Module]] = {}
        """The modules that the loop called for each one's last turn."""

    def outlook(self, rounds: Sequence[Round], coming: Iterable[Seat] = ()) -> Outlook:
        """For a step that has these rounds, once the `coming` optimizers have had their turn in the last."""
        taken = _seats(rounds).union(coming)
        if not self._steps:
            is_open = len(taken) < len(self._inventory.optimizers) or self._inventory.has_unclaimed_weights()
            return Outlook.POSSIBLE if is_open else Outlook.COMPLETE
        outlook = Outlook.POSSIBLE if self._is_newcomer(rounds, rounds[-1].seats.union(coming)) else Outlook.COMPLETE
        for seat in self._absent(taken):
            if (last := self._last_turns.get(seat)) is None:
                # Until one has stepped, the order of the list is all that tells where a step would end.
                outlook = max(outlook, Outlook.REMOTE if taken and seat > max(taken) else Outlook.COMPLETE)
            elif last == self._steps - 1:
                return Outlook.LIKELY
            elif seat in self._followers:
                outlook = max(outlook, Outlook.POSSIBLE if last > self._steps - _RECENT_STEPS else Outlook.REMOTE)
        return outlook

    def steps_ended_by(self, waiting: Sequence[Round], seats: frozenset[Seat]) -> list[Sequence[Round]]:
        """The steps that the waiting rounds turn out to be, now that these optimizers come, or else a hand update."""
        if not waiting:
            return []
        taken = _seats(waiting)
        if not seats:
            return [waiting] if any(each.has_computed and not each.seats for each in waiting) else []
        if seats == waiting[-1].seats and self._is_newcomer(waiting, seats) and not waiting[0].protection.is_dropped:
            return [waiting[:-1], waiting[-1:]] if not waiting[-1].protection.is_dropped else [waiting]
        return [waiting] if seats & taken or self._succeeds(seats, taken) else []

    def seat_for(self, waiting: Sequence[Round], passes: list[nn.Module]) -> Seat | None:
        """The optimizer that a round which the loop gave up was meant for, judged by the modules that it called."""
        alike = [seat for seat, known in self._passes.items() if passes and known[: len(passes)] == passes]
        alike.sort(key=lambda seat: (seat in _seats(waiting), -self._last_turns[seat]))
        return alike[0] if alike else None

    def latest(self, seats: Iterable[Seat]) -> Seat | None:
        return max(seats, key=lambda seat: self._last_turns.get(seat, -1), default=None)

    def note_update(self) -> None:
        self.has_seen_update = True

    def note_write_after_step(self) -> None:
        self.writes_follow = self._steps > 0

    def note_step(self, rounds: Sequence[Round]) -> None:
        for index, round_ in enumerate(rounds):
            for seat in round_.seats:
                self._last_turns[seat] = self._steps
                if round_.fate is not Fate.UNSEEN:
                    self._passes[seat] = round_.passes
                if index:
                    self._followers.add(seat)
            if round_.fate is not Fate.UNSEEN and round_.ended_micro_batches > 1:
                self.accumulated_passes = len(round_.passes) if len(rounds) == 1 else 0
        self.writes_follow = any(each.updated and not (each.has_computed or each.seats) for each in rounds)
        self._steps += 1

    def _absent(self, taken: set[Seat]) -> list[Seat]:
        return [seat for seat in range(len(self._inventory.optimizers)) if seat not in taken]

    def _is_newcomer(self, rounds: Sequence[Round], seats: frozenset[Seat]) -> bool:
        """One that first steps after another has either joined it or taken over from it. The next turn tells."""
        is_new = bool(self._steps and seats) and seats.isdisjoint(self._last_turns)
        return is_new and len(rounds) > 1 and rounds[-1].has_computed

    def _succeeds(self, seats: frozenset[Seat], taken: set[Seat]) -> bool:
        """As L-BFGS succeeds Adam: it comes late, and for the same weights."""
        optimizers, late = self._inventory.optimizers, seats.difference(self._last_turns) if self._steps else ()
        return any(share_weights(optimizers[new], optimizers[old]) for new in late for old in taken)


def _seats(rounds: Sequence[Round]) -> set[Seat]:
    return {seat for round_ in rounds for seat in round_.seats}
