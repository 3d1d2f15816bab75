"""The largest magnitudes of many tensors at once, with no Python call for any one of them."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.tensors import (
    REDUCIBLE,
    form_of,
    is_inexact,
    is_ordinary,
    is_packed,
    peaks_of,
    reducible,
)

_SMALL_ELEMENTS = 2048
"""Up to here, copying a tensor next to others costs the CPU less than a call of its own."""

Tensors = Sequence[torch.Tensor]


class Joiner:
    """A joiner copies some of a list of tensors, which have one dtype and device, into one flat tensor."""

    def __init__(self, tensors: Tensors, indices: list[int]) -> None:
        # Flattening costs a view for each, which a vector does not need.
        self._vectors = [index for index in indices if tensors[index].ndim == 1]
        self._others = [index for index in indices if tensors[index].ndim != 1]
        self.indices = self._vectors + self._others

    def join(self, tensors: Tensors) -> torch.Tensor:
        others = [internals.flatten_together(_picked(tensors, self._others))] if self._others else []
        return torch.cat(_picked(tensors, self._vectors) + others)


class Sweeper:
    """A sweeper is made for one list of tensors, and serves for all that are like it."""

    def __init__(self, tensors: Tensors, in_host_memory: Callable[[torch.Tensor], bool]) -> None:
        self.indices = [i for i, tensor in enumerate(tensors) if is_inexact(tensor) and not is_packed(tensor)]
        """Of those that it reads."""
        self.is_able = all(map(is_ordinary, tensors)) and all(map(_is_reducible, _picked(tensors, self.indices)))
        """Or else they must be read one by one."""
        self._form = form_of(tensors)
        groups: dict[tuple[torch.dtype, torch.device, bool], list[int]] = defaultdict(list)
        for index in self.indices if self.is_able else ():
            tensor = tensors[index]
            groups[tensor.dtype, tensor.device, tensor.numel() <= _SMALL_ELEMENTS and in_host_memory(tensor)] += [index]
        self._reductions: list[Callable[[Tensors], torch.Tensor]] = []
        joined: list[int] = []
        for (_, _, is_small), indices in groups.items():
            if is_small:
                joiner = Joiner(tensors, indices)
                lengths = torch.tensor([tensors[index].numel() for index in joiner.indices], device="cpu")
                self._reductions.append(functools.partial(_of_joined, joiner, lengths))
                joined += joiner.indices
            else:
                reduction = _on_host if in_host_memory(tensors[indices[0]]) else _on_accelerator
                self._reductions.append(functools.partial(reduction, indices))
                joined += indices
        self.order = sorted(range(len(joined)), key=joined.__getitem__)
        """Where each one's magnitude lies, when those that `peaks` returns are put end to end."""

    def serves(self, tensors: Tensors) -> bool:
        return form_of(tensors) == self._form

    def peaks(self, tensors: Tensors) -> list[torch.Tensor]:
        """They keep a NaN, and stay on their devices."""
        with torch.no_grad():
            return [reduce(tensors) for reduce in self._reductions]


def _of_joined(joiner: Joiner, lengths: torch.Tensor, tensors: Tensors) -> torch.Tensor:
    return torch.segment_reduce(joiner.join(tensors).abs_(), "max", lengths=lengths, unsafe=True)


def _on_accelerator(indices: list[int], tensors: Tensors) -> torch.Tensor:
    return peaks_of(_picked(tensors, indices))


def _on_host(indices: list[int], tensors: Tensors) -> torch.Tensor:
    """The CPU's norm of order inf is ten times slower than this."""
    large = _picked(tensors, indices)
    if not all(map(torch.Tensor.is_contiguous, large)):
        large = list(map(reducible, large))
    return torch.stack(list(itertools.chain.from_iterable(map(torch.aminmax, large)))).view(-1, 2).abs().amax(1)


def _picked(tensors: Tensors, indices: list[int]) -> list[torch.Tensor]:
    return list(map(tensors.__getitem__, indices))


def _is_reducible(tensor: torch.Tensor) -> bool:
    return tensor.dtype in REDUCIBLE and not tensor.is_meta and tensor.numel() > 0
