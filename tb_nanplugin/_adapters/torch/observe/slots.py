"""Tells when an update of Adam, SGD or their like cannot fail, which spares reading its slots and copying them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import is_
from typing import Any, NamedTuple

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import are_given
from tb_nanplugin._adapters.torch.optimizers import Optimizer
from tb_nanplugin._adapters.torch.screen.reduction import Screening

READ_EVERY = 16
"""Updates between two readings that only serve the magnitudes."""

_AVERAGING = (torch.optim.Adam, torch.optim.AdamW)
_SLOTS = dict.fromkeys(_AVERAGING, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")) | {
    torch.optim.SGD: ("momentum_buffer",),
    torch.optim.RMSprop: ("square_avg", "momentum_buffer"),
    torch.optim.Adagrad: ("sum",),
    torch.optim.Adamax: ("exp_avg", "exp_inf"),
    torch.optim.NAdam: ("exp_avg", "exp_avg_sq"),
    torch.optim.RAdam: ("exp_avg", "exp_avg_sq"),
}
_WIDE = (torch.float32, torch.bfloat16, torch.float64)
TAME = 1e12
"""The square of such a gradient is far from 3e38, even after a thousand micro-batches."""
_RANGES = {"lr": (0, 1e3), "weight_decay": (0, 1e3), "eps": (1e-16, 1e3), "momentum": (0, 1), "dampening": (0, 1)}
_RANGES |= {"alpha": (0, 1 - 1e-6), "lr_decay": (0, 1e3), "momentum_decay": (0, 1)}
_RANGES |= {"centered": (0, 0)}  # The variance may then round to below zero.


class _Stamps(NamedTuple):
    """Slots, and how often each has been written."""

    slots: list[torch.Tensor]
    versions: list[int]

    def are_like(self, other: _Stamps) -> bool:
        return self.versions == other.versions and all(map(is_, self.slots, other.slots))


@dataclass
class _History:
    """The history of one optimizer's slots."""

    stamps: _Stamps
    is_untouched: bool = False
    """Nobody has written to them between the last update and the one under way."""
    updates: int = 0
    read_at: int | None = None


class SlotSchedule:
    """The schedule knows that Adam's slots average the gradients and their squares.

    They cannot go bad unless a gradient is huge, somebody else writes to them, or the weights go bad in the same
    update, and each of these leads to a reading.
    """

    def __init__(self) -> None:
        self.clean_at: int | None = None
        """After a reading that was only due: the step of the one before it."""
        self._histories: weakref.WeakKeyDictionary[Optimizer, _History] = weakref.WeakKeyDictionary()

    def before_update(self, optimizer: Optimizer) -> None:
        if type(optimizer) in _SLOTS:
            stamps = self._stamps(optimizer)
            history = self._histories.setdefault(optimizer, _History(stamps))
            history.is_untouched = stamps.are_like(history.stamps)

    def cannot_fail(self, optimizer: Optimizer, gradients: Sequence[Screening], largest_weight: float) -> bool:
        """Before the update, for the gradients that it will get."""
        history = self._histories.get(optimizer)
        if not (history and history.is_untouched and are_tame(gradients) and largest_weight < TAME):
            return False
        return not internals.has_step_hooks(optimizer) and all(map(_is_ordinary_group, optimizer.param_groups))

    def can_wait(self, optimizer: Optimizer, gradients_were_tame: bool, is_sure: bool, step: int) -> bool:
        """After the update: whether the slots may stay unread. `is_sure`: it was known that it could not fail."""
        if (history := self._histories.get(optimizer)) is None:
            return False
        slots = history.stamps.slots
        history.stamps = _Stamps(slots, internals.versions(slots)) if is_sure else self._stamps(optimizer)
        history.updates += 1
        is_averaged = type(optimizer) in _AVERAGING and history.is_untouched and gradients_were_tame
        safe = is_sure or (is_averaged and history.updates > 2)
        if safe and history.updates % READ_EVERY:
            return True
        # If they are safe, only a write that PyTorch did not count can show now, and it may be an old one.
        self.clean_at, history.read_at = history.read_at if safe else None, step
        return False

    def of(self, optimizer: Optimizer) -> list[torch.Tensor]:
        """As of its last update."""
        return self._histories[optimizer].stamps.slots

    def _stamps(self, optimizer: Optimizer) -> _Stamps:
        tables = list(optimizer.state.values())
        found = list(chain.from_iterable(map(dict.get, tables, repeat(key)) for key in _SLOTS[type(optimizer)]))
        slots = list(compress(found, are_given(found)))
        return _Stamps(slots, internals.versions(slots))


def are_tame(gradients: Iterable[Screening]) -> bool:
    return not [reading for reading in gradients if not (reading.magnitude < TAME and reading.dtype in _WIDE)]


def _is_ordinary_group(group: dict[str, Any]) -> bool:
    """A rate in a tensor would cost a transfer to look at."""
    ranges = [(group[key], *limits) for key, limits in _RANGES.items() if key in group]
    ranges += [(beta, 0, 1 - 1e-6) for beta in group.get("betas", ())]
    return all(isinstance(value, int | float) and low <= value <= high for value, low, high in ranges)
