"""The stages of a round, and the small records that it is made of."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tb_nanplugin._adapters.torch.replay.tape import Given, Result, TapedCall
from tb_nanplugin._adapters.torch.replay.update import UpdateCall
from tb_nanplugin._adapters.torch.screen.reduction import Screening
from tb_nanplugin._adapters.torch.snapshot import UpdateCopy

Seat = int
"""An optimizer's index in the inventory. One that is rebuilt takes the seat of the old one."""


class Stage(enum.Enum):
    """The stage that a round has come to. Under accumulation it goes back to `FORWARD` for each micro-batch."""

    EMPTY = enum.auto()
    FORWARD = enum.auto()
    TESTED = enum.auto()
    """The loop has asked whether a result of the pass is finite, so it may give the batch up."""
    BACKWARD = enum.auto()
    CHECKED = enum.auto()
    """Nothing has been computed since the look before an optimizer's update."""
    WRITING = enum.auto()
    """The loop's own code is changing the weights."""


class Depth(enum.Enum):
    """The depth to which a round is read."""

    UNDECIDED = enum.auto()
    """No pass of it has run."""
    TRIPWIRE = enum.auto()
    TRIPPED = enum.auto()
    """The tripwire has found something, and a second pass has not shown it."""
    REREAD = enum.auto()
    """A second pass has shown it. What follows is read in full."""
    FULL = enum.auto()


class Fate(enum.Enum):
    """The fate of a round's update."""

    UNSEEN = enum.auto()
    """None has been seen."""
    APPLIED = enum.auto()
    SCALER_SKIPPED = enum.auto()
    WITHHELD = enum.auto()
    UNDONE = enum.auto()


@dataclass
class Objective:
    """An objective is a loss, and the backward pass from it if there was one."""

    losses: list[tuple[Given | Result, Screening]]
    backward: TapedCall | None = None
    gradients: list[Screening] = field(default_factory=list)
    hides_graph: bool = False
    """Part of it was computed where the tape could not see."""

    @property
    def is_bad(self) -> bool:
        return any(reading.kinds for _, reading in self.losses) or any(reading.kinds for reading in self.gradients)


@dataclass(frozen=True)
class WaitingGradients:
    """These gradients wait for an update. The fields say what the loop has done with them since the backward pass."""

    witness: torch.Tensor | None
    """A weight that holds one of them, until the loop throws them away. None after `autograd.grad`."""
    tested: bool = False
    used: bool = False
    altered: bool = False
    """Code other than PyTorch's may have changed them."""
    written: bool = False
    """Any code may have changed them, or the state."""
    zeroed: bool = False

    @property
    def discarded(self) -> bool:
        return self.witness is not None and (self.zeroed or self.witness.grad is None)


@dataclass(frozen=True)
class Scaling:
    """The loss scaler's part in a round."""

    loss: Objective | None = None
    """Read before the scaler multiplied it, and waiting for its backward pass."""
    overflows: tuple[tuple[Seat | None, torch.Tensor], ...] = ()
    """For each optimizer whose gradients it has unscaled, the tensor that says whether they were bad."""


@dataclass(frozen=True)
class Protection:
    """The guard's part in a round."""

    is_dropped: bool = False
    """The step must not take effect."""
    is_received: bool = False
    """The harm came from another rank."""
    copy: UpdateCopy | None = None
    """Of what the update changes."""
    left: Sequence[Screening] | None = None
    """The variables as they were read after the undo."""


@dataclass(frozen=True)
class Kept:
    """These copies are kept for a replay, and the state also for an undo."""

    state: Mapping[str, torch.Tensor] | None = None
    """By name, from before the first pass."""
    recent_state: Mapping[str, torch.Tensor] | None = None
    """From before the first pass that has not been let go."""
    variables: UpdateCopy | None = None
    """The weights and the slots from before the update."""
    update: UpdateCall | None = None
    """Of one that may fail."""
    is_replayed: bool = False
    """The replay has run already, before the update."""


class Crash(NamedTuple):
    """The exception that ended a round."""

    error: str
    culprit: Result | None
    """The bad value that the raising code was given, where it was made outside the modules."""
