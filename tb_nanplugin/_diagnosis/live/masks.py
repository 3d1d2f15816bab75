"""Whether a non-finite value that a step was given is a mask: meant, so that only what misuses it can be blamed."""

from __future__ import annotations

from typing import Literal

from tb_nanplugin._records.kinds import INFINITE, NEGINF
from tb_nanplugin._records.model import Role

Standing = Literal[
    "mask",
    "untried",  # It looks like a mask, and no earlier step tells.
    "new",  # It looks like a mask, but earlier steps had none there.
    "suspect",
]


def looks_like_mask(role: Role, kinds: int) -> bool:
    """By its kinds alone. A label is never one, and a buffer may be a minimum that has not begun."""
    if role in ("input", "output"):
        return kinds == NEGINF
    return role in ("state", "weight", "metric") and not kinds & ~INFINITE


def standing(role: Role, kinds: int, known: int, is_first_step: bool) -> Standing:
    """`known` are the kinds that this place has held before the step, without doing the harm that is in question."""
    if not kinds & ~known and (role not in ("input", "target") or not kinds & ~INFINITE):
        return "mask"
    if role == "weight" or not looks_like_mask(role, kinds):
        return "suspect"
    if role != "input":
        return "mask"
    return "untried" if is_first_step else "new"


def is_used_as_mask(given: Standing, by_pointwise_op: bool, on_whole_row: bool) -> bool:
    """For the op that turned a value which looks like a mask into something else: whether that op is to blame.

    A row with nothing but -Inf breaks a softmax, and a mask that is multiplied breaks the very first step. A matrix
    product, or an op that has met finite values there so far, was given bad data.
    """
    return given == "mask" or on_whole_row or (given == "untried" and by_pointwise_op)
