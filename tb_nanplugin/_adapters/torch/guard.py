"""The mechanics of keeping a step from the variables: withholding its update, and undoing what it has done."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

import torch

from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Fate
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.optimizers import Optimizer, updated_by
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.screen.reduction import Screening
from tb_nanplugin._adapters.torch.snapshot import Buffers, UpdateCopy
from tb_nanplugin._adapters.torch.tensors import extremes_of, is_inexact, is_ordinary, reducible, tensors_in
from tb_nanplugin._records.model import VARIABLE_ROLES, Update
from tb_nanplugin._watch.protocol import Core, describe_error


class HiddenGradients:
    """Hiding its gradients is the cheap way to withhold an update: optimizers pass over a weight that has none."""

    def __init__(self) -> None:
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []

    def hide(self, optimizer: Optimizer) -> None:
        self._hidden += [(weight, weight.grad) for weight in updated_by(optimizer) if weight.grad is not None]
        for weight, _ in self._hidden:
            weight.grad = None

    def reveal(self) -> None:
        while self._hidden:
            weight, gradient = self._hidden.pop()
            weight.grad = gradient


class UpdateGuard:
    """The guard applies the core's rule to a step's rounds, with all ranks. Its methods take the rounds so far."""

    def __init__(self, core: Core, variables: Variables, ranks: Ranks) -> None:
        self._core, self._variables, self._ranks = core, variables, ranks
        self._spare: Buffers = {}
        self._can_copy = True

    def is_harmed(self, rounds: Sequence[Round]) -> bool:
        forbidden = self._core.guard.forbidden
        return any(r.kinds & forbidden(r.place.name, r.place.role) for each in rounds for r in each.ledger.bad())

    def judge_before(self, rounds: Sequence[Round], gradients: Sequence[Screening], may_fail: bool) -> bool:
        """With the gradients that the update will get. Returns whether it may fail on any rank."""
        round_, forbidden = rounds[-1], self._core.guard.forbidden
        harmed = self.is_harmed([round_])
        is_own = harmed or any(reading.place.role == "gradient" for each in rounds for reading in each.ledger.bad())
        spoiled = [each for each in gradients if each.kinds and each.kinds & forbidden(each.place.name, "weight")]
        drops, born_somewhere, may_fail = self._ranks.any(harmed or bool(spoiled), is_own, may_fail)
        if drops:
            round_.drop(is_received=not is_own and (born_somewhere or not spoiled))
            if not born_somewhere:
                round_.ledger.extend(spoiled)
        return may_fail

    def hold(self, round_: Round, take: Callable[[UpdateCopy], None]) -> None:
        """Adds to the round's copy of what its update changes."""
        if not self._can_copy:
            return
        copy = round_.protection.copy or UpdateCopy(self._spare)
        try:
            take(copy)
            round_.protect(copy)
        except (RuntimeError, MemoryError) as error:
            self._can_copy, self._spare = False, {}
            round_.protect(None)
            self._core.narrow(
                "on_nan cannot undo an update, since the weights and slots could not be copied "
                f"({describe_error(error)}). It still withholds one whose loss or gradients are bad"
            )

    def judge_after(self, rounds: Sequence[Round], together: bool) -> None:
        """When the last round's readings have been fetched. Undoes the step if it is dropped."""
        harmed, can_undo = self.is_harmed(rounds), all(map(_can_undo, rounds))
        if can_undo and not is_dropped(rounds) and (self._ranks.any(harmed)[0] if together else harmed):
            rounds[-1].drop(is_received=not harmed)
        if is_dropped(rounds):
            self.undo(rounds)
        if not can_undo and (harmed or is_dropped(rounds)):
            self._core.narrow("on_nan could not undo a harmful step, since no copy was held from before its update")

    def undo(self, rounds: Sequence[Round]) -> None:
        variables = self._variables
        bad = [reading for each in rounds for reading in each.ledger.bad() if reading.place.role in VARIABLE_ROLES]
        variables.screen.keep(bad)
        with self._core.contained("a dropped step could not be undone"):
            for round_ in reversed(rounds):
                variables.state_copier.restore(round_.kept.state or {})
                _restore_attributes(round_)
                if round_.protection.copy:
                    round_.protection.copy.put_back()
                    round_.meet(Fate.UNDONE)
        rounds[-1].note_left(variables.read_all())

    def release(self, rounds: Sequence[Round]) -> None:
        """The step has ended. The next one fills its buffers, if it needs any."""
        self._spare = {}
        for round_ in rounds:
            self._spare |= round_.protection.copy.buffers if round_.protection.copy else {}


def is_dropped(rounds: Sequence[Round]) -> bool:
    return any(round_.protection.is_dropped for round_ in rounds)


def left_by(rounds: Sequence[Round]) -> Sequence[Screening] | None:
    """The variables after the last undo."""
    return next((each.protection.left for each in reversed(rounds) if each.protection.left is not None), None)


def update_of(rounds: Sequence[Round], variables: Variables) -> Update:
    """What became of a step's update, as far as that was seen."""
    fates = {round_.fate for round_ in rounds}
    if is_dropped(rounds) and Fate.APPLIED not in fates:
        weights = (reading for reading in left_by(rounds) or () if reading.place.role == "weight")
        was_ours = not fates.isdisjoint((Fate.WITHHELD, Fate.UNDONE))
        if was_ours or not (any(map(_may_have_updated, rounds)) or any(map(variables.is_new, weights))):
            return "dropped"
    return "scaler_skipped" if Fate.SCALER_SKIPPED in fates else "applied"


def _can_undo(round_: Round) -> bool:
    return round_.fate is not Fate.APPLIED or round_.protection.copy is not None


def _may_have_updated(round_: Round) -> bool:
    """Out of our sight: the loop had gradients, and no reason to give them up."""
    return round_.fate is Fate.UNSEEN and round_.gradients is not None and not round_.gradients.tested


def _restore_attributes(round_: Round) -> None:
    """Such as an RNN's hidden state. A sound one stays, since others that are no tensors may have changed with it."""
    calls = [call for part in round_.micro_batches for call in part.calls]
    for saved in (call.attributes for call in reversed(calls) if call.attributes):
        for own, before in zip(saved.namespaces, saved.bindings, strict=True):
            for key, value in before.items():
                if own.get(key, value) is not value and _is_spoiled(own[key]):
                    own[key] = value
        for root, cells in saved.cells:
            if _is_spoiled(root.namespace.get(root.key)):
                for cell in cells:
                    cell.undo_change()


def _is_spoiled(value: object) -> bool:
    """-Inf does not count: it is a mask that has been cached."""
    tensors = tensors_in(list(value) if isinstance(value, deque) else value)
    parts = (reducible(tensor.detach()) for tensor in tensors if is_ordinary(tensor) and is_inexact(tensor))
    return not all(extremes_of(part)[1] < torch.inf for part in parts if part.numel())
