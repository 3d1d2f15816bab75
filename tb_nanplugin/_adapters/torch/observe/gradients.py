"""Reads each gradient as autograd delivers it: before it is accumulated, clipped or reduced across ranks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from itertools import compress
from operator import attrgetter, ne
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Listing, Named, are_given, place
from tb_nanplugin._adapters.torch.screen.reduction import Place

DIFFERENTIATIONS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)

_GRAD = attrgetter("grad")


class GradientStamps:
    """The stamps tell afterwards, with no hook, which gradients a backward pass has written."""

    def __init__(self, weights: Listing) -> None:
        self._weights = weights
        self._before = _present(list(map(_GRAD, weights.tensors)))
        self._versions = _versions(self._before)

    def forget(self) -> None:
        self._before, self._versions = [], {}

    def written(self) -> Listing:
        """From the last weight to the first, which is roughly the order in which the pass has reached them."""
        gradients = Listing(self._weights.names[::-1], map(_GRAD, reversed(self._weights.tensors)))
        gradients = gradients.where(are_given(gradients.tensors))
        if not self._before:
            return gradients
        before = map(self._versions.get, map(id, gradients.tensors))
        return gradients.where(map(ne, internals.versions(gradients.tensors), before))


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
