"""A round: the passes that lead to one update, or those of one validation batch. Most steps have one round."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

import torch
from torch import nn

from tb_nanplugin._adapters.torch.names import IN_LOSS, LOSS, place
from tb_nanplugin._adapters.torch.observe.micro_batches import MicroBatch
from tb_nanplugin._adapters.torch.observe.round_parts import (
    Crash,
    Depth,
    Fate,
    Kept,
    Objective,
    Protection,
    Scaling,
    Seat,
    Stage,
    WaitingGradients,
)
from tb_nanplugin._adapters.torch.replay.tape import Given, Result, Tape, TapedCall, ancestors
from tb_nanplugin._adapters.torch.replay.trail import is_made_from_finite
from tb_nanplugin._adapters.torch.replay.update import UpdateCall
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import Place, Screen, Screening, Sweep
from tb_nanplugin._adapters.torch.snapshot import UpdateCopy
from tb_nanplugin._records.kinds import NEGINF

TARGET = place("target", "target", "input")

_MAX_TARGETS = 16
_MAX_SCALARS = 8
_REDUCTIONS = ("mean", "sum", "norm", "loss", "cross_entropy", "kl_div")
_RESCALINGS = ("div", "mul", "neg", "sqrt", "log")


class Round:
    """A round gathers readings and taped calls, and moves through the `Stage`s. Only its own methods change it."""

    def __init__(self, screen: Screen, tape: Tape, may_train: bool = False) -> None:
        self.screen, self.tape, self.ledger = screen, tape, Ledger()
        self.stage, self.fate = Stage.EMPTY, Fate.UNSEEN
        self.may_train = may_train
        """Passes without gradients may be validation, or a teacher's part in the coming step."""
        self.micro_batches = [MicroBatch()]
        """One for each of the ledger's stretches."""
        self.objectives: list[Objective] = []
        self.returns: dict[TapedCall | None, list[Screening]] = {}
        """The readings of what each pass has returned. None stands for a pass inside a compiled function."""
        self.call_number: int | None = None
        self.scalars: dict[Result, torch.Tensor] = {}
        """What may be the loss, as long as no backward pass has said which it is."""
        self.gradients: WaitingGradients | None = None
        self.scaling, self.protection, self.kept = Scaling(), Protection(), Kept()
        self.seats: frozenset[Seat] = frozenset()
        """The optimizers that have stepped or been skipped. None has in a round that is updated by hand."""
        self.updated: set[int] = set()
        """The ids of the weights that its update has changed."""
        self.slots_clean_at: int | None = None
        self.crash: Crash | None = None
        self.depth = Depth.UNDECIDED
        self.is_validation = False
        self.glance: list[Screening] | None = None
        """The state after the last backward pass, so that the update needs no wait of its own."""
        self.sound_micro_batches = 0
        """So many, from the first on, are known to have done no harm."""
        self.is_sure = False
        """Its update cannot fail, so nothing waits for the readings of what it leaves."""
        self._computed: list[tuple[Screening, Given]] = []
        """The inputs and targets that have a trail."""

    @property
    def passes(self) -> list[nn.Module]:
        return [module for part in self.micro_batches for module in part.modules]

    @property
    def predictions(self) -> list[Screening]:
        """What the last pass has returned."""
        return next(reversed(self.returns.values()), [])

    @property
    def results(self) -> list[Screening]:
        """What the passes have returned to the loop, other than to feed another pass or a loss."""
        if self.scalars or self.objectives:
            return []
        fed = ancestors(s.call for call in self.returns if call for s in call.sources if isinstance(s, Result))
        return [reading for call, readings in self.returns.items() if call not in fed for reading in readings]

    @property
    def in_full(self) -> bool:
        return self.depth not in (Depth.TRIPWIRE, Depth.TRIPPED)

    @property
    def has_computed(self) -> bool:
        return bool(self.objectives or self.micro_batches[0].modules)

    @property
    def ended_micro_batches(self) -> int:
        return len(self.micro_batches) - (self.stage is not Stage.TESTED)

    @property
    def awaits_backward(self) -> bool:
        return self.stage in (Stage.FORWARD, Stage.TESTED)

    def begins_again_with(self, module: nn.Module) -> bool:
        """Whether a pass of this module opens another micro-batch like the first, and all so far are sound."""
        *ended, current = self.micro_batches
        return 0 < len(ended) == self.sound_micro_batches and not current.modules and ended[0].modules[:1] == [module]

    def begin_pass(self, module: nn.Module, trains: bool) -> None:
        self.micro_batches[-1].modules.append(module)
        if trains:
            self.begin_forward()
        elif self.stage is Stage.CHECKED:
            self.stage = Stage.BACKWARD

    def begin_forward(self) -> None:
        if self.stage is not Stage.TESTED:
            self.stage = Stage.FORWARD

    def end_pass(self, call: TapedCall | None, predictions: list[Screening]) -> None:
        self.returns.pop(None, None)
        self.returns[call] = predictions

    def count_as_call(self, number: int) -> None:
        self.call_number = number

    def keep_first_bad_pass(self) -> None:
        """Its passes have turned out to be calls that nothing was trained on."""
        calls = list(self.returns)
        bad = next((call for call in calls if any(reading.kinds for reading in self.returns[call])), calls[-1])
        self.returns, self.call_number = {bad: self.returns[bad]}, calls.index(bad) + 1
        self.micro_batches[0].calls = [bad] if bad else []
        self.rule_out_training()

    def rule_out_training(self) -> None:
        self.may_train, self.is_validation = False, True

    def read_in_full(self, in_full: bool) -> None:
        self.depth = Depth.FULL if in_full else Depth.TRIPWIRE

    def note_glance(self, glance: list[Screening]) -> None:
        self.glance = glance

    def note_sound(self) -> None:
        self.sound_micro_batches = len(self.micro_batches) - 1
        if self.micro_batches[0].is_let_go:  # The attributes from before this one hold the last one's activations.
            self.micro_batches[-2].forget_attributes()

    def note_sure(self, is_sure: bool) -> None:
        self.is_sure = is_sure

    def trip(self) -> None:
        self.depth = Depth.TRIPPED

    def replace_glimpses(self, outputs: Mapping[TapedCall, list[Screening]]) -> None:
        for part, stretch in zip(self.micro_batches, self.ledger.stretches, strict=True):
            for call in part.glimpses.keys() & outputs.keys():
                _replace(stretch, part.glimpses.pop(call), outputs[call])
                if returned := self.returns.get(call):
                    self.returns[call] = outputs[call][-len(returned) :]

    def note_reread(self, objective: Objective | None, gradients: list[Screening] | None) -> None:
        """From here on it is read in full. Sound micro-batches are dropped, since they would not look alike."""
        self.depth = Depth.REREAD
        for part, stretch in zip(self.micro_batches, self.ledger.stretches, strict=True):
            if part.is_let_go:
                stretch.clear()
        if objective and objective.gradients and gradients is not None:
            swept = [each for r in objective.gradients for each in (r.opened if isinstance(r, Sweep) else [r])]
            for stretch in self.ledger.stretches:
                _replace(stretch, swept, gradients)
            objective.gradients = gradients

    def let_go(self, state: Mapping[str, torch.Tensor] | None, may_be_undone: bool) -> None:
        """Of the micro-batches that have ended. An undo needs the attributes from before the first."""
        calls = [call for part in self.micro_batches[:-1] if not part.is_let_go for call in part.calls]
        ends = [objective.backward for objective in self.objectives[-len(calls) :] if objective.backward]
        self.tape.let_go([*calls, *ends])
        for part in self.micro_batches[:-1]:
            if not (part.is_let_go or (may_be_undone and part is self.micro_batches[0])):
                part.forget_attributes()
            part.is_let_go = True
        self.returns, self.kept = {}, replace(self.kept, recent_state=state)

    def keep_only_readings(self, empty: Tape) -> None:
        """Its step is over, and will be handed over only during the next."""
        self.tape, self.objectives, self.scalars, self.returns, self.kept = empty, [], {}, {}, Kept()
        for part in self.micro_batches:
            part.calls, part.glimpses = [], {}

    def note_test(self, scalar: torch.Tensor | None) -> None:
        """The loop has tested a value for NaN, or seen one. `scalar`: that value, if it may be the loss."""
        if self.awaits_backward:
            self.stage = Stage.TESTED
            if scalar is not None and not self.scalars and (result := self.tape.result_of(scalar)):
                self.scalars[result] = scalar.detach()
        self.note_gradients(tested=True)

    def end_backward(self, witness: torch.Tensor | None) -> None:
        self.gradients = WaitingGradients(witness, tested=self.stage is Stage.TESTED)
        self._end_micro_batch()

    def give_up_micro_batch(self) -> None:
        self.read_scalars()
        self._end_micro_batch()

    def add_to_last_micro_batch(self, readings: Iterable[Screening]) -> None:
        self.ledger.stretches[-2] += readings

    def note_gradients(self, **what_the_loop_did: bool) -> None:
        if self.gradients:
            self.gradients = replace(self.gradients, **what_the_loop_did)

    def scale_loss(self, loss: torch.Tensor) -> None:
        self.scaling = replace(self.scaling, loss=self.read_losses({self.tape.source_of(loss): loss}))

    def withdraw_scaled_loss(self) -> None:
        """It has turned out to be another model's."""
        if objective := self.scaling.loss:
            self.scaling = replace(self.scaling, loss=None)
            self.objectives.remove(objective)
            for _, reading in objective.losses:
                self.ledger.stretches[-1].remove(reading)

    def unscale(self, overflows: Iterable[tuple[Seat | None, torch.Tensor]]) -> None:
        self.scaling = replace(self.scaling, overflows=(*self.scaling.overflows, *overflows))

    def begin_backward(self, roots: Sequence[torch.Tensor], call: TapedCall) -> Objective:
        objective, self.scaling = self.scaling.loss, replace(self.scaling, loss=None)
        if objective is None:
            objective = self.read_losses({self.tape.source_of(root): root for root in roots if root.numel() == 1})
        objective.backward = call
        return objective

    def check(self) -> None:
        self.stage = Stage.CHECKED
        self.note_gradients(tested=False)  # An optimizer has them. If a closure discards them, it gives nothing up.

    def write_by_hand(self, weights: Iterable[torch.Tensor]) -> None:
        self.stage = Stage.WRITING
        self.updated.update(map(id, weights))

    def take_turn(self, seats: Iterable[Seat], weights: Iterable[torch.Tensor] = ()) -> None:
        self.seats |= frozenset(seats)
        self.updated.update(map(id, filter(attrgetter("requires_grad"), weights)))

    def meet(self, fate: Fate) -> None:
        """An update that has once been applied stays so until it is undone."""
        if self.fate is not Fate.APPLIED or fate is Fate.UNDONE:
            self.fate = fate

    def note_slots_read(self, clean_at: int | None) -> None:
        self.slots_clean_at = clean_at

    def end_in(self, crash: Crash) -> None:
        self.crash = crash

    def keep_state(self, copies: Mapping[str, torch.Tensor]) -> None:
        earlier = self.kept.state
        self.kept = replace(self.kept, state=copies if earlier is None else {**copies, **earlier})

    def note_replayed(self) -> None:
        self.kept = replace(self.kept, is_replayed=True)

    def keep_variables(self, copy: UpdateCopy) -> None:
        self.kept = replace(self.kept, variables=copy)

    def keep_update(self, call: UpdateCall) -> None:
        self.kept = replace(self.kept, update=call)

    def protect(self, copy: UpdateCopy | None) -> None:
        self.protection = replace(self.protection, copy=copy)

    def drop(self, is_received: bool) -> None:
        if not self.protection.is_dropped:
            self.protection = replace(self.protection, is_dropped=True, is_received=is_received)

    def receive_harm(self) -> None:
        self.protection = replace(self.protection, is_received=True)

    def note_left(self, readings: Sequence[Screening]) -> None:
        self.protection = replace(self.protection, left=readings)

    def note_scalar(self, call: TapedCall, name: str, value: torch.Tensor) -> None:
        """Keeps a reduction of the model's output, and follows it while it is rescaled or added to another."""
        parts = [source for source in call.sources if source in self.scalars]
        if parts:
            if not any(word in name for word in _RESCALINGS) and len(parts) < len(call.sources):
                return  # A running total, most likely.
            for part in parts:
                self.scalars.pop(part, None)
        elif not isinstance(call.target, nn.Module) and not any(word in name for word in _REDUCTIONS):
            return
        if len(self.scalars) < _MAX_SCALARS and (result := self.tape.result_of(value)):
            self.scalars[result] = value.detach()

    def read_given(self, where: Place, given: Given, stays: bool) -> None:
        if reading := self.screen.read(where, given.tensor, stays=stays):
            self.ledger.add(reading)
            if given.history:
                self._computed.append((reading, given))

    def place_computed(self) -> None:
        """In a harmful step, what the loop has made bad from finite data is no input, unless it may be a mask."""
        if not self._computed or not (self.crash or any(map(_shows_harm, self.ledger.bad()))):
            return
        computed, self._computed = self._computed, []
        for reading, given in computed:
            may_be_mask = reading.kinds == NEGINF and reading.place is not TARGET
            if reading.kinds and not may_be_mask and is_made_from_finite(given):
                reading.place = IN_LOSS if self.objectives else place(reading.place.name, "output", "forward")

    def read_losses(self, losses: dict[Given | Result, torch.Tensor]) -> Objective:
        """Enters them in the ledger, after whatever else went into them from outside the model."""
        calls = ancestors(source.call for source in losses if isinstance(source, Result))
        given = [source for call in calls for source in call.sources if isinstance(source, Given)]
        for target in list(dict.fromkeys(source for source in given if source.name is None))[:_MAX_TARGETS]:
            # One with a history was computed from weights, and did not come from outside.
            if target.is_held and not target.hides_graph:
                self.read_given(TARGET, target, stays=True)
        sources = [*given, *(source for source in losses if isinstance(source, Given))]
        objective = Objective([], hides_graph=any(source.hides_graph for source in sources))
        for source, loss in losses.items():
            if reading := self.screen.read(LOSS, loss):
                self.ledger.add(reading)
                objective.losses.append((source, reading))
        self.objectives.append(objective)
        self.scalars = {}
        return objective

    def read_scalars(self) -> None:
        """For a pass that no backward pass followed."""
        if self.scalars:
            self.read_losses(dict(self.scalars.items()))

    def split_off_last_pass(self) -> Round:
        """It has turned out to belong to the next round."""
        later = Round(self.screen, self.tape)
        later.stage, later.kept, later.depth = self.stage, Kept(self.kept.state), self.depth
        later.micro_batches, self.micro_batches[-1] = self.micro_batches[-1:], MicroBatch()
        later.ledger.stretches, self.ledger.stretches[-1] = self.ledger.stretches[-1:], []
        if self.scaling.loss:
            later.scaling = Scaling(self.objectives.pop())
        self.stage, self.scalars = Stage.BACKWARD, {}
        return later

    def one_by_one(self) -> list[Round]:
        """Its micro-batches have turned out to be rounds of their own. The last is the one under way."""
        rounds = []
        for index, (part, stretch) in enumerate(zip(self.micro_batches, self.ledger.stretches, strict=True)):
            rounds.append(round_ := Round(self.screen, self.tape))
            round_.micro_batches, round_.ledger.stretches = [part], [stretch]
            round_.depth = self.depth
            round_.objectives = self.objectives[index : index + 1]
            if index < len(self.micro_batches) - 1:
                round_.kept = self.kept
                round_.end_backward(None)
                round_.check()
        return rounds

    def _end_micro_batch(self) -> None:
        self.stage = Stage.BACKWARD
        self.ledger.cut()
        self.micro_batches.append(MicroBatch())


def _shows_harm(reading: Screening) -> bool:
    return reading.place.role not in ("input", "target") and (reading.place is LOSS or reading.kinds != NEGINF)


def _replace(stretch: list[Screening], old: list[Screening], new: list[Screening]) -> None:
    """`old` lie side by side, if they are there at all."""
    if old and old[0] in stretch:
        start = stretch.index(old[0])
        stretch[start : start + len(old)] = new
    elif not old:  # A pass that has raised returned nothing, and was the last.
        stretch += new
