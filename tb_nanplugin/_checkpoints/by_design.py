"""Tells infinities that are there by design from damage, by a tensor's name and contents.

A checkpoint does not say which is which. These rules lean toward damage: what they excuse is still listed.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from tb_nanplugin._checkpoints.stored import StoredTensor
from tb_nanplugin._checkpoints.tally import Tally

_TRAINED = {"weight", "weights", "kernel", "embeddings", "gamma", "beta", "avg", "momentum", "velocity", "grad"}
_RECORDS = {"best", "worst", "worse", "kth"}
_LOW, _HIGH = {"min", "minimum", "lowest", "lower", "low"}, {"max", "maximum", "highest", "upper", "high"}
_LIMITS = {"limit", "bound", "threshold", "clip", "clamp", *_LOW, *_HIGH}
_MASKS = {"mask", "masks"}
_SETTINGS = {"hyper_parameters", "hparams", "config", "cfg", "args"}
_COUNTERS = {"step", "steps", "epoch", "iter", "iterations", "count", "counter", "total"}
_SLOTS = re.compile(r"OPTIMIZER_SLOT|(^|[./])(optimizer|opt_state)")
_QUANTIZATION = re.compile(r"(.+)\.(quant_state\.bitsandbytes__\w+|quant_map)")
_UNNAMED = re.compile(r"(^|/)vars/\d+$")


def excuse(tensor: StoredTensor, tally: Tally, expected: Sequence[str]) -> str | None:
    """Why a tensor's non-finite values do not condemn its checkpoint, if they do not."""
    names = _names(tensor)
    if any(fnmatchcase(name, pattern) or name == pattern for name in names for pattern in expected):
        return "named by --expected"
    if tensor.is_plain and _SETTINGS.intersection(re.split(r"[./]", tensor.name)):
        return "a setting"
    if tally.counts.nan:
        return None
    if tensor.is_plain:
        words = _words(tensor.name)
        if _RECORDS.intersection(words):
            return "a best value so far"
        return None if {"loss", "losses"}.intersection(words) and not _LIMITS.intersection(words) else "a setting"
    if _SLOTS.search(tensor.name) and tally.size > 1:
        return None
    if any(_TRAINED.intersection(_last_words(name)) for name in names) and not _is_named_mask(names):
        return None
    return _excuse_buffer(tensor, tally, names)


def _excuse_buffer(tensor: StoredTensor, tally: Tally, names: list[str]) -> str | None:
    counts, own_words = tally.counts, {word for name in names for word in _last_words(name)}
    if counts.posinf and counts.neginf:
        return "a pair of bounds" if tally.size == 2 and {"bounds", "range", "limits"} & own_words else None
    if _is_named_mask(names):
        return "a mask"
    if counts.neginf >= tally.size / 4 and tally.largest == 0 and len(tensor.shape) >= 2:
        return "a mask of zeros and -Inf"
    if tally.size == 1 and "bias" not in own_words:
        if _RECORDS.intersection(word for name in names for word in _words(name)):
            return "a best value so far"
        if _LIMITS & own_words:
            return "a limit, or a running extreme"
        if not tensor.shape and _UNNAMED.search(tensor.name) and not _SLOTS.search(tensor.name):
            return "a lone scalar, such as a best value so far"
    if (_RECORDS | (_LOW if counts.posinf else _HIGH)) & own_words:
        return "a running extreme that has seen no data"
    return None


def is_bookkeeping(tensor: StoredTensor) -> bool:
    """Whether its size says nothing of the model's health: a step count or a loss scale would outgrow any weight."""
    names = _names(tensor)
    if tensor.is_plain or _is_named_mask(names) or tensor.name.endswith("quant_map"):
        return True
    words = {word for name in names for word in _last_words(name)}
    is_scale = "scale" in words and not {"loss", "scaler", "dynamic"}.isdisjoint(_words(" ".join(names)))
    return not tensor.shape and bool(is_scale or words & (_COUNTERS | _RECORDS) or _SLOTS.search(tensor.name))


def packed_by(name: str) -> str | None:
    """The weight that an entry of bitsandbytes describes. Whatever its dtype, each byte is two 4-bit codes."""
    return match[1] if (match := _QUANTIZATION.fullmatch(name)) else None


def _names(tensor: StoredTensor) -> list[str]:
    return [tensor.name, tensor.alias] if tensor.alias else [tensor.name]


def _is_named_mask(names: list[str]) -> bool:
    """Not `mask_token` or `mask_head.weight`, which are trained."""
    ends = [_last_words(name) for name in names]
    return any(words == ["masked", "bias"] or _MASKS.intersection(words[-1:]) for words in ends)


def _last_words(name: str) -> list[str]:
    return _words(re.split(r"[./]", name)[-1])


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
