"""Which positions of a sequence a call of a language model computes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from tb_nanplugin._adapters.torch.replay.objects import copy_object
from tb_nanplugin._adapters.torch.replay.tape import Given, TapedCall
from tb_nanplugin._adapters.torch.tensors import is_inexact
from tb_nanplugin._watch.protocol import is_plain_object

_NO_TOKENS = re.compile("mask|pos|type|label|target|len")
_CACHE = re.compile("past|cache|^kv")
_OFFSETS = ("start_pos", "input_pos", "offset")


def positions_of(call: TapedCall) -> tuple[int | None, int]:
    inputs = {given.name: given.tensor for given in call.sources if isinstance(given, Given) and given.name}
    return positions_in(inputs, *call.arguments)


def positions_in(inputs: Mapping[str, torch.Tensor], args: Any, kwargs: Any) -> tuple[int | None, int]:
    """The length of a call's sequences if it is given tokens, and how many positions a cache holds before them."""
    tokens = [
        tensor
        for name, tensor in sorted(inputs.items(), key=lambda named: not named[0].startswith("decoder"))
        if not (_NO_TOKENS.search(name) or tensor.is_nested)
        if (tensor.ndim == 2 and not is_inexact(tensor)) or (tensor.ndim == 3 and name.endswith("embeds"))
    ]
    if not tokens:
        return None, 0
    objects = [
        value
        for value in (*args, *kwargs.values())
        if is_plain_object(value) and not isinstance(value, Given | torch.Tensor)
    ]
    offsets = [int(inputs[name].min()) for name in ("cache_position", *_OFFSETS) if name in inputs]
    offsets += [kwargs[name] for name in _OFFSETS if isinstance(kwargs.get(name), int)]
    caches = (copy_object(each, lambda tensor: tensor) for each in objects if hasattr(each, "get_seq_length"))
    offsets += [int(cache.get_seq_length()) for cache in caches]
    offsets += [tensor.shape[-2] for name, tensor in inputs.items() if _CACHE.search(name) and tensor.ndim > 2]
    if not offsets and objects:  # It may be a cache that we cannot ask.
        return None, 0
    return tokens[0].shape[1], next(iter(offsets), 0)
