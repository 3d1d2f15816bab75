"""What an adapter hands over for each step. Held in memory only."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tb_nanplugin._records.model import BatchPart, Measurement, Split, Tensor, Update


@dataclass(frozen=True, eq=False)
class Layout:
    """The tensors of a step, on all local devices. Reuse one for every step that has the same tensors."""

    tensors: Sequence[Tensor]
    feeds: Callable[[], Mapping[int, Collection[int]]] | None = None
    """For each position, the positions that its value is computed from directly. Called only on harm.

    A position that is left out may come from any earlier one.
    """

    @cached_property
    def has_loss_or_metric(self) -> bool:
        return any(tensor.role in ("loss", "metric") for tensor in self.tensors)


@dataclass
class Step:
    """One step's readings, position by position of its layout."""

    number: int
    layout: Layout
    magnitudes: np.ndarray
    """NaN where it is not known."""
    kinds: np.ndarray | None = None
    """uint8 bits of the kinds that each tensor surely holds. None if all are finite."""
    measure: Callable[[int], Measurement | None] = lambda position: None
    """The exact look at a bad tensor, where one can be had. Called for few, only while the step is observed, and
    after the verdict is on disk. It may raise."""
    split: Split = "train"
    update: Update = "applied"
    epoch: int | None = None
    batch: int | None = None
    """Like `epoch`, counted from 1 as a progress bar does."""
    results: Collection[int] = ()
    """The positions of what a call returned, if no loss has followed."""
    batch_size: int | None = None
    """Rows on each device."""
    slots_clean_at: int | None = None
    """The last step known to have left the optimizer's slots finite, where they are not screened at every step."""
    received: bool = False
    """The harm came from another worker, through a collective."""
    in_full: bool = True
    """False for a tripwire: the inputs, the probes, the loss, the gradients and the variables, but no inner output."""
    left_kinds: np.ndarray | None = None
    """For a dropped step whose variables were read before they were put back: `kinds`, with the variables and the
    metrics as they were read again afterwards. Without it, `kinds` is what the step has left."""
    raised: str | None = None
    """The exception that ended the step before its time, as `describe_error` gives it."""
    part: Callable[[int], BatchPart | None] = lambda position: None
    """The part of the batch behind a bad tensor. Called like `measure`."""
    turn: Callable[[int], float] = lambda position: 0
    """Where a `scan` makes several updates in one step: how far into them a tensor first was bad. Lower is earlier."""
    is_constant: Callable[[int], bool] = lambda position: False
    """Whether a variable is known not to be written by the step. Asked only of those that began with a NaN."""

    @property
    def hides_result(self) -> bool:
        """Whether it is a call that ended with nothing by which it could be judged."""
        return self.split == "validation" and not (self.results or self.raised or self.layout.has_loss_or_metric)

    def bad_positions(self) -> dict[int, int]:
        """The kinds at each position that has any."""
        if self.kinds is None:
            return {}
        positions = np.flatnonzero(self.kinds)
        return dict(zip(positions.tolist(), self.kinds[positions].tolist(), strict=True))
