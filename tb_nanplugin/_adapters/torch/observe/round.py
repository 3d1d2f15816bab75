"""All that is gathered during one training step or one validation batch."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from tb_nanplugin._adapters.torch.names import LOSS, place
from tb_nanplugin._adapters.torch.replay.tape import Given, Result, Tape, TapedCall, ancestors
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import Screen, Screening
from tb_nanplugin._records.kinds import NAN

TARGET = place("target", "target", "input")

_MAX_TARGETS = 16
_MAX_SCALARS = 8
_REDUCTIONS = ("mean", "sum", "norm", "loss", "cross_entropy", "kl_div")
_RESCALINGS = ("div", "mul", "neg", "sqrt", "log")


@dataclass
class Objective:
    """A loss, and the backward pass from it if there was one."""

    losses: list[tuple[Given | Result, Screening]]
    updates_before: int
    backward: TapedCall | None = None
    gradients: list[Screening] = field(default_factory=list)


@dataclass(eq=False)
class Round:
    screen: Screen
    tape: Tape
    ledger: Ledger = field(default_factory=Ledger)
    objectives: list[Objective] = field(default_factory=list)
    passes: list[torch.nn.Module] = field(default_factory=list)
    """The modules that the loop called, whose `predictions` are those of the last."""
    predictions: list[Screening] = field(default_factory=list)
    batch_size: int | None = None
    compiled: bool = False

    scalars: dict[Result, torch.Tensor] = field(default_factory=dict)
    """What may be the loss, as long as no backward pass has said which it is."""
    scaled_loss: Objective | None = None
    """Taken from a loss scaler before it multiplied it."""
    awaits_backward: bool = False
    awaits_update: bool = False
    witness: torch.Tensor | None = None
    """A weight that holds a gradient, until the loop throws the gradients away."""
    gradients_handled: bool = False
    """Since the backward pass, code other than PyTorch's may have changed the gradients."""
    zeroed: bool = False
    doubted: bool = False
    """The loop itself has tested a value for NaN, or seen one."""
    scaled: bool = False
    unscaled: bool = False
    """The scaler has looked at the gradients of the last optimizer."""
    may_train: bool = False
    """A pass without gradients may be validation, or a teacher's part in the coming step."""

    updates: int = 0
    checked: bool = False
    """Nothing has been read since the last look before an update."""
    crashed: bool = False
    suspect: bool = False
    dropped: bool = False
    received: bool = False
    scaler_skipped: bool = False
    buffers_before: dict[str, torch.Tensor] | None = None
    weights_before: dict[int, torch.Tensor] = field(default_factory=dict)
    """By the weight's id, from before the first update that had something bad behind it."""
    weights_at_start: dict[int, torch.Tensor] = field(default_factory=dict)
    """Of an optimizer that stepped early in the step, without a look."""
    spoiled_buffers: set[str] = field(default_factory=set)
    unread_slots: list[torch.optim.Optimizer] = field(default_factory=list)
    slots_clean_at: int | None = None
    vetted: list[torch.optim.Optimizer] = field(default_factory=list)
    """Those whose gradients have been looked at."""
    updated: set[int] = field(default_factory=set)

    def note_scalar(self, call: TapedCall, name: str, value: torch.Tensor) -> None:
        """Keeps a reduction of the model's output, and follows it while it is rescaled or added to another."""
        parts = [source for source in call.sources if source in self.scalars]
        if parts:
            if not any(word in name for word in _RESCALINGS) and len(parts) < len(call.sources):
                return  # A running total, most likely.
            for part in parts:
                self.scalars.pop(part, None)
        elif not isinstance(call.target, torch.nn.Module) and not any(word in name for word in _REDUCTIONS):
            return
        if len(self.scalars) < _MAX_SCALARS and (result := self.tape.result_of(value)):
            self.scalars[result] = value.detach()

    def read_losses(self, losses: dict[Given | Result, torch.Tensor]) -> Objective:
        """Enters them in the ledger, after whatever else went into them from outside the model."""
        calls = ancestors(source.call for source in losses if isinstance(source, Result))
        given = (source for call in calls for source in call.sources if isinstance(source, Given))
        for target in list(dict.fromkeys(source for source in given if source.name is None))[:_MAX_TARGETS]:
            self.ledger.add(self.screen.read(TARGET, target.tensor, stays=True))
        objective = Objective([], self.updates)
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
        self.awaits_backward = False

    def withdraw_scaled_loss(self) -> None:
        """It has turned out to be another model's."""
        objective, self.scaled_loss = self.scaled_loss, None
        if objective:
            self.objectives.remove(objective)
            for _, reading in objective.losses:
                self.ledger.stretches[-1].remove(reading)

    def split_off_last_pass(self) -> Round:
        """It has turned out to belong to the next step."""
        later = Round(self.screen, self.tape, passes=self.passes[-1:], batch_size=self.batch_size)
        later.ledger.stretches, self.ledger.stretches[-1] = [self.ledger.stretches[-1]], []
        later.buffers_before, later.compiled, later.scaled = self.buffers_before, self.compiled, self.scaled
        self.scalars = {}
        return later


def blame_crash_on_nan(screen: Screen, ledger: Ledger) -> bool:
    """For a pass that an exception ended. Much of PyTorch raises when given a NaN, so that no loss ever shows it."""
    screen.fetch()
    last = ledger.stretches[-1][-1:]
    if not (last and last[0].kinds & NAN and last[0].place.role in ("input", "output")):
        return False
    ledger.add(screen.repeat(LOSS, last[0]))
    return True
