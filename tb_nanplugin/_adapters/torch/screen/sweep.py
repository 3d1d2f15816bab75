"""The largest magnitudes of many tensors at once, with no Python call for any one of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.tensors import REDUCIBLE, form_of, is_inexact, is_ordinary, is_packed, reducible

_SMALL_ELEMENTS = 2048
"""Up to here, copying a tensor next to others costs the CPU less than a call of its own."""


class Sweeper:
    """A sweeper is made for one list of tensors, and serves for all that are like it."""

    def __init__(self, tensors: Sequence[torch.Tensor], in_host_memory: Callable[[torch.Tensor], bool]) -> None:
        self.indices = [i for i, tensor in enumerate(tensors) if is_inexact(tensor) and not is_packed(tensor)]
        """Of those that it reads."""
        self.is_able = all(map(is_ordinary, tensors)) and all(_is_reducible(tensors[i]) for i in self.indices)
        """Or else they must be read one by one."""
        self._form = form_of(tensors)
        groups: dict[tuple[torch.dtype, torch.device, bool], list[int]] = defaultdict(list)
        for index in self.indices if self.is_able else ():
            tensor = tensors[index]
            groups[tensor.dtype, tensor.device, tensor.numel() <= _SMALL_ELEMENTS and in_host_memory(tensor)] += [index]
        self._groups = [(each, _reduction_for([tensors[i] for i in each], in_host_memory)) for each in groups.values()]
        place_of = {index: place for place, index in enumerate(itertools.chain.from_iterable(groups.values()))}
        self.order = [place_of[index] for index in self.indices if self.is_able]
        """Where each one's magnitude lies, when those that `peaks` returns are joined."""

    def serves(self, tensors: Sequence[torch.Tensor]) -> bool:
        return form_of(tensors) == self._form

    def peaks(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """They keep a NaN, and stay on their devices."""
        with torch.no_grad():
            return [reduce(list(map(tensors.__getitem__, indices))) for indices, reduce in self._groups]


def _reduction_for(
    tensors: list[torch.Tensor], in_host_memory: Callable[[torch.Tensor], bool]
) -> Callable[[list[torch.Tensor]], torch.Tensor]:
    if not in_host_memory(tensors[0]):
        return internals.largest_magnitudes
    if tensors[0].numel() > _SMALL_ELEMENTS:
        return _one_by_one
    return functools.partial(_joined, torch.tensor([tensor.numel() for tensor in tensors], device="cpu"))


def _joined(lengths: torch.Tensor, tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.segment_reduce(internals.flatten_together(tensors).abs(), "max", lengths=lengths, unsafe=True)


def _one_by_one(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The CPU's norm of order inf is ten times slower than this."""
    if not all(map(torch.Tensor.is_contiguous, tensors)):
        tensors = list(map(reducible, tensors))
    extremes = torch.stack(list(itertools.chain.from_iterable(map(torch.aminmax, tensors))))
    return extremes.view(-1, 2).abs().amax(1)


def _is_reducible(tensor: torch.Tensor) -> bool:
    return tensor.dtype in REDUCIBLE and not tensor.is_meta and math.prod(tensor.shape) > 0
