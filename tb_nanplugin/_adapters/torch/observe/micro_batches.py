"""Which part of the user's batch a reading was computed from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch.replay.tape import TapedCall
from tb_nanplugin._adapters.torch.screen.reduction import Screening
from tb_nanplugin._records.model import BatchPart


@dataclass
class MicroBatch:
    """A micro-batch is what the loop computes between two backward passes."""

    modules: list[nn.Module] = field(default_factory=list)
    """Those that the loop called."""
    calls: list[TapedCall] = field(default_factory=list)
    glimpses: dict[TapedCall, list[Screening]] = field(default_factory=dict)
    """For each of them whose inner modules were not read, the readings of its probes and its result."""
    is_let_go: bool = False
    inputs: int = 0
    size: int | None = None
    has_rows: bool = True
    """Whether the first axis of its tensors is known to be the batch's."""
    is_compiled: bool = False

    @property
    def rows(self) -> int | None:
        return self.size if self.has_rows else None

    def forget_attributes(self) -> None:
        for call in self.calls:
            call.attributes = None

    def add_input(self, shape: Sequence[int]) -> None:
        self.inputs += 1
        if self.size is None and shape:
            self.size = shape[0]

    def meet_time_major(self, args: Sequence[Any]) -> None:
        """A module gets (time, batch, feature). Unless the model has transposed its input, so does the model."""
        if not (args and isinstance(args[0], torch.Tensor)):
            return
        shape: Sequence[int] = () if args[0].is_nested else args[0].shape
        if len(shape) < 3:
            self.has_rows = False
        elif shape[1] != self.size or shape[0] == shape[1]:
            self.size, self.has_rows = shape[1], False


def part_of(parts: Sequence[MicroBatch], index: int | None, is_whole_step: bool) -> BatchPart:
    """Of one of a round's micro-batches, or else of the round.

    Only alike ones are parts of one batch. A GAN's passes over real and made samples are not.
    """
    first = parts[0]
    is_accumulated = len(parts) > 1 and all((p.modules, p.inputs) == (first.modules, first.inputs) for p in parts)
    if index is None or index >= len(parts):
        rows = first.rows if len(parts) == 1 else None
        return BatchPart(rows, 0 if rows else None, rows)
    rows = parts[index].rows
    if not (is_accumulated and is_whole_step):
        return BatchPart(rows, 0 if rows else None, rows)
    sizes = [part.rows or 0 for part in parts]
    if not all(sizes):
        return BatchPart(rows, micro_batch=index + 1)
    return BatchPart(rows, sum(sizes[:index]), sum(sizes), index + 1)
