"""Readings from inside `torch.compile`: the graph computes the extremes, and hands them over when it has run."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.tensors import extremes_of, tensors_in

UNSEEN_IN_COMPILED = "unseen in compiled code"
"""The topic of the one warning."""

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


_subgraphs_met = [0]


@torch.compiler.assume_constant_result
def _in_subgraph() -> bool:
    """Dynamo runs this as it traces, which is the only moment at which a subgraph can be counted."""
    inside = internals.is_tracing_subgraph()
    _subgraphs_met[0] += inside
    return inside


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked for real: in traced code PyTorch 2.11 answers True for every compilation."""
    return internals.is_exporting()


class Traced(NamedTuple):
    """A reading that compiled code has taken."""

    place: nn.Module | tuple[str, int]
    """A module, or a probe's name and expected kinds."""
    extremes: list[torch.Tensor]
    opens_pass: bool
    """The extremes are those of the inputs of a module that compiled code called from outside any other."""
    grad_enabled: bool


class CompiledReadings:
    """These readings are taken by methods that Dynamo traces. A list breaks no graph, and ties none to one module."""

    def __init__(self) -> None:
        self.traced: list[Traced] = []
        self.depth = 0
        self._subgraphs_before = _subgraphs_met[0]

    @property
    def met_subgraph(self) -> bool:
        return _subgraphs_met[0] > self._subgraphs_before

    def enter(self, module: nn.Module, args: tuple[Any, ...], outside: bool) -> None:
        if outside and not _in_subgraph():
            if self.depth == 0:
                self.traced.append(Traced(module, _extremes(args), True, torch.is_grad_enabled()))
            self.depth += 1

    def leave(self, module: nn.Module, output: Any, outside: bool) -> None:
        if not _in_subgraph():
            self.traced.append(Traced(module, _extremes(output), False, torch.is_grad_enabled()))
            if outside:
                self.depth -= 1

    def probe(self, name: str, value: torch.Tensor, expected: int) -> None:
        if not _in_subgraph():
            self.traced.append(Traced((name, expected), _extremes(value), False, torch.is_grad_enabled()))

    def take(self) -> list[Traced]:
        traced, self.traced, self.depth = self.traced, [], 0
        return traced


def _extremes(value: Any) -> list[torch.Tensor]:
    return [
        extremes_of(tensor.detach())
        for tensor in tensors_in(value)
        if tensor.dtype in _FLOATS and type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not tensor.is_nested and tensor.numel() > 0
    ]
