"""Spares reading the optimizer's slots, which are twice as large as the weights, while they must be finite."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.observe.round import Round

READ_EVERY = 16
"""Updates between two readings that only serve the magnitudes."""

_AVERAGING = (torch.optim.Adam, torch.optim.AdamW)
_WIDE = (torch.float32, torch.bfloat16, torch.float64)
_SAFE_GRADIENT = 1e12
"""Its square is far from 3e38, even after a thousand micro-batches."""


class SlotSchedule:
    """Adam's slots average the gradients and their squares. They cannot go bad unless a gradient is huge, somebody
    else writes to them, or the weights go bad in the same update, and each of these leads to a reading."""

    def __init__(self) -> None:
        self._updates: Counter[int] = Counter()
        self._stamps: dict[int, list[tuple[int, int]]] = {}
        self._read_at: dict[int, int] = {}
        self._untouched = False

    def before_update(self, optimizer: Any) -> None:
        self._untouched = type(optimizer) in _AVERAGING and _stamps(optimizer) == self._stamps.get(id(optimizer))

    def can_wait(self, optimizer: Any, round_: Round, step: int) -> bool:
        """After the update."""
        if type(optimizer) not in _AVERAGING:
            return False
        self._stamps[id(optimizer)] = _stamps(optimizer)
        count = self._updates[id(optimizer)] = self._updates[id(optimizer)] + 1
        gradients = [reading for objective in round_.objectives for reading in objective.gradients]
        tame = all(reading.magnitude < _SAFE_GRADIENT and reading.dtype in _WIDE for reading in gradients)
        safe = self._untouched and tame and bool(gradients) and not round_.gradients_handled and count > 2
        if safe and count % READ_EVERY:
            return True
        if safe:  # Only a write that PyTorch did not count can show now, and it may be an old one.
            round_.slots_clean_at = self._read_at.get(id(optimizer))
        self._read_at[id(optimizer)] = step
        return False


def _stamps(optimizer: Any) -> list[tuple[int, int]]:
    """Of the averages of squares, which alone can overflow and leave the weights finite."""
    slots = (state.get("exp_avg_sq") for state in optimizer.state.values())
    return [(id(slot), internals.version(slot)) for slot in slots if slot is not None]
