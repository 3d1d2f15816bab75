"""Reads each gradient as autograd delivers it: before it is accumulated, clipped or reduced across ranks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from itertools import compress
from operator import attrgetter, itemgetter, ne
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Named, are_given, place
from tb_nanplugin._adapters.torch.screen.reduction import Place

DIFFERENTIATIONS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


_GRAD, _NAME, _WEIGHT = attrgetter("grad"), itemgetter(0), itemgetter(1)


class GradientStamps:
    """The stamps tell afterwards, with no hook, which gradients a backward pass has written."""

    def __init__(self, weights: list[Named]) -> None:
        self._weights = weights[::-1]  # Roughly the order in which it reaches them.
        self._before = _present(self._gradients())
        self._versions = _versions(self._before)

    def written(self) -> list[Named]:
        gradients = self._gradients()
        ids, versions = list(map(id, gradients)), _versions(_present(gradients))
        is_new = map(ne, map(versions.get, ids), map(self._versions.get, ids))
        return list(compress(zip(map(_NAME, self._weights), gradients, strict=True), is_new))

    def _gradients(self) -> list[Any]:
        return list(map(_GRAD, map(_WEIGHT, self._weights)))


def _present(gradients: list[Any]) -> list[torch.Tensor]:
    return list(compress(gradients, are_given(gradients)))


def _versions(tensors: list[torch.Tensor]) -> dict[int, int]:
    """By id. Hold the tensors, or their ids may be used again."""
    return dict(zip(map(id, tensors), internals.versions(tensors), strict=True))


class GradientHooks:
    """These hooks hand each gradient of the covered weights to `receive`."""

    def __init__(self, receive: Callable[[Place, torch.Tensor], None]) -> None:
        self._receive = receive
        self._handles: dict[int, RemovableHandle] = {}

    def cover(self, weights: Iterable[Named]) -> None:
        """Call it before each backward pass: a weight may have been unfrozen, made or replaced."""
        for name, weight in weights:
            if id(weight) not in self._handles and weight.requires_grad and not torch.nn.parameter.is_lazy(weight):
                hook = functools.partial(self._deliver, place(name, "gradient", "backward"))
                self._handles[id(weight)] = weight.register_hook(unserializable_hook(hook))
                # The hook dies with its weight, whose id may then be used again.
                weakref.finalize(hook, self._handles.pop, id(weight), None).atexit = False

    def covers(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._handles

    def remove(self) -> None:
        for handle in list(self._handles.values()):
            handle.remove()
        self._handles.clear()

    @internals.never_compile_alone
    def _deliver(self, place: Place, gradient: torch.Tensor | None) -> None:
        if gradient is not None and not torch.compiler.is_dynamo_compiling():
            self._receive(place, gradient)
