"""The kinds of op that a loop runs outside the modules."""

from __future__ import annotations

import enum
import functools
import re
from typing import Any

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.observe.device_asserts import ASSERTING_OPS
from tb_nanplugin._adapters.torch.observe.hand_writes import is_in_place
from tb_nanplugin._adapters.torch.replay.ambient import is_random

_VIEW_PROPERTIES = frozenset(("T", "mT", "H", "mH", "real", "imag", "data"))
_QUERIES = frozenset(("size", "dim", "numel", "__len__", "is_floating_point", "__bool__", "__hash__"))
_TESTS = frozenset(("isnan", "isinf", "isfinite", "ne", "__ne__", "numpy", "__array__"))
_CONVERSIONS = frozenset(("item", "__float__", "tolist"))
_SIGNS = frozenset(("zero_", internals.ZERO_TOGETHER_OP, internals.UNSCALE_OP, internals.UPDATE_SCALE_OP))
_RESHAPES = re.compile(r"((un)?squeeze|t|transpose|swap\w+|resize\w*|set|as_strided)_")
_CHANGES = re.compile(r".*[^_]_|__i(?!(nt|ndex|nvert|ter)__)\w+__|__set\w+__|register_\w+")


class OpKind(enum.IntEnum):
    """Those up to `CONVERSION` change no tensor, unless a keyword says so."""

    QUERY = enum.auto()
    """It shows nothing of the loop."""
    PLAIN = enum.auto()
    RANDOM = enum.auto()
    ASSERTING = enum.auto()
    TEST = enum.auto()
    """The loop may learn from it whether a value is finite."""
    CONVERSION = enum.auto()
    WRITE = enum.auto()
    """It changes the elements of its first argument, and draws no random number."""
    SIGN = enum.auto()
    """It clears gradients, or is a loss scaler's."""
    ASSIGNMENT = enum.auto()
    BACKWARD = enum.auto()
    GRAD = enum.auto()
    OTHER = enum.auto()


@functools.lru_cache(maxsize=4096)
def kind_of(func: Any) -> OpKind:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return OpKind.PLAIN if getattr(func.__self__, "__name__", "") in _VIEW_PROPERTIES else OpKind.QUERY
    kinds = {
        OpKind.QUERY: name in _QUERIES or name.startswith(internals.PROFILER_OPS),
        OpKind.TEST: name in _TESTS,
        OpKind.CONVERSION: name in _CONVERSIONS,
        OpKind.SIGN: name in _SIGNS,
        OpKind.ASSIGNMENT: name == "__set__",
        OpKind.BACKWARD: func in (torch.Tensor.backward, torch.autograd.backward),
        OpKind.GRAD: func is torch.autograd.grad,
        OpKind.WRITE: is_in_place(name) and not (is_random(name) or _RESHAPES.fullmatch(name)),
        OpKind.OTHER: bool(_CHANGES.fullmatch(name)),
        OpKind.ASSERTING: name in ASSERTING_OPS,
        OpKind.RANDOM: is_random(name),
    }
    return next((kind for kind, applies in kinds.items() if applies), OpKind.PLAIN)
