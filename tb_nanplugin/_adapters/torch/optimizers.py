"""Sees through the wrappers around an optimizer."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch.optim import Optimizer

from tb_nanplugin._adapters.torch.deepspeed import zero_in


def optimizers_in(given: Any) -> list[Optimizer]:
    """What the user lists may be a wrapper, such as Accelerate's, Lightning's or a Lookahead of their own."""
    if zero := zero_in(given):
        return [zero]
    if isinstance(given, Optimizer) and not isinstance(getattr(given, "optimizer", None), Optimizer):
        return [given]
    if inner := _held_by(given):
        return [found for each in inner for found in optimizers_in(each)]
    if hasattr(given, "param_groups") or callable(getattr(given, "step", None)):
        return [given]  # It runs no hooks, so it is watched as an update by hand.
    raise TypeError(f"watch got a {type(given).__name__} as its optimizer; give a torch.optim.Optimizer")


def family(optimizer: Optimizer) -> list[Optimizer]:
    """It, and those that it leaves a part of the work to."""
    members = [optimizer]
    for member in members:
        members += [inner for inner in _held_by(member) if inner not in members]
    return members


def states_of(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """Each by weight. A wrapper may share its optimizer's."""
    states = (getattr(member, "state", None) for member in family(optimizer))
    return list({id(state): state for state in states if isinstance(state, dict)}.values())


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return getattr(optimizer, "param_groups", [])


def updated_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in groups_of(optimizer) for weight in group["params"]]


def share_weights(one: Optimizer, other: Optimizer) -> bool:
    return not set(map(id, updated_by(one))).isdisjoint(map(id, updated_by(other)))


def is_stock(optimizer: Optimizer) -> bool:
    """Whether it is known to leave alone a weight that has no gradient."""
    return type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


def is_bad_rate(rate: Any) -> bool:
    """Or a list of them."""
    if isinstance(rate, list | tuple):
        return any(map(is_bad_rate, rate))
    is_number = isinstance(rate, numbers.Real) or (isinstance(rate, torch.Tensor) and rate.numel() == 1)
    return is_number and not math.isfinite(rate)


def updates_so_far(optimizer: Optimizer) -> int:
    """Adam and its kin count them, and their `state_dict` carries the count through a checkpoint."""
    slots = (slots for state in states_of(optimizer) for slots in state.values())
    return int(max((each["step"] for each in slots if isinstance(each, dict) and "step" in each), default=0))


def _held_by(wrapper: Any) -> list[Optimizer]:
    if isinstance(inner := getattr(wrapper, "optimizer", None), Optimizer):
        return [inner]
    values = getattr(wrapper, "__dict__", {}).values()
    items = (item for value in values for item in (value if type(value) in (list, tuple) else (value,)))
    return [item for item in items if isinstance(item, Optimizer)]
