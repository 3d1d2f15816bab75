"""Reads what a step computes while it runs: each layer's output, the losses and the gradients."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.keras.internals import Optimizer, Variable
from tb_nanplugin._adapters.keras.names import Inventory
from tb_nanplugin._adapters.keras.on_torch.calls import StepCode
from tb_nanplugin._adapters.keras.on_torch.interception import LossInterceptor, before_updates
from tb_nanplugin._adapters.torch.names import LOSS, Named, place
from tb_nanplugin._adapters.torch.observe.compiled import Traced
from tb_nanplugin._adapters.torch.observe.gradients import GradientHooks
from tb_nanplugin._adapters.torch.observe.hooks import Hooks
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import PROBE, Place, Screen, Screening
from tb_nanplugin._adapters.torch.tensors import tensors_in
from tb_nanplugin._watch.protocol import Core

_LOSS_PROBE = ""
"""The loss travels as a probe, which compiled code can carry, under the one name that no user's probe can have."""
_LOOP = place("loss", "output", "loss")


@dataclass
class Sightings:
    """The sightings of one step."""

    ledger: Ledger = field(default_factory=Ledger)
    has_loss: bool = False
    has_graph: bool = False
    """A layer's output could have been differentiated."""
    has_gradient: bool = False
    is_compiled: bool = False
    tensors: weakref.WeakValueDictionary[int, torch.Tensor] = field(default_factory=weakref.WeakValueDictionary)
    """By id, the inputs and outputs that have been read."""
    results: list[Screening] = field(default_factory=list)


class LayerObserver:
    """The observer listens to the PyTorch adapter's hooks, since Keras's layers are torch modules."""

    def __init__(
        self,
        core: Core,
        inventory: Inventory,
        screen: Screen,
        trained: Callable[[], Sequence[Named]],
        before_backward: Callable[[list[torch.Tensor]], None],
        before_update: Callable[[Optimizer, Sequence[Variable]], None],
    ) -> None:
        self.layers: dict[nn.Module, None] = {}
        """All that have been called."""
        self._inventory, self._screen, self._trained = inventory, screen, trained
        self._before_backward, self._before_update = before_backward, before_update
        self._seen = Sightings()
        self._running: list[Place] = []
        self._interceptors: dict[StepCode, LossInterceptor] = {}
        self._gradients = GradientHooks(self._take_gradient)
        self._hooks = Hooks(core, self)
        self._attention = self._hooks.attention
        self._attention.is_deaf = True

    @contextlib.contextmanager
    def listening(self, code: StepCode, seen: Sightings) -> Iterator[None]:
        looks_inside = code.is_custom and not code.is_compiled
        if code not in self._interceptors:
            before_backward = self._backward if looks_inside else None
            self._interceptors[code] = LossInterceptor(code.models, self._take_loss, before_backward)
        self._seen, self._attention.is_deaf = seen, False
        try:
            if not code.is_compiled and code.split != "validation":
                self._attention.safely(self._cover_gradients)
            with (
                self._interceptors[code].active(),
                before_updates(self._update) if looks_inside else contextlib.nullcontext(),
            ):
                yield
        finally:
            self._hooks.drain()
            self._seen, self._attention.is_deaf = Sightings(), True
            self._running.clear()

    def remove(self) -> None:
        self._gradients.remove()
        self._hooks.remove()

    def enter(self, module: nn.Module, args: Any) -> None:
        """What plain code has made of the data is read too, or the layer would be blamed for it."""
        if where := self._place_of(module):
            for tensor in tensors_in(args):
                if id(tensor) not in self._seen.tensors and not _may_be_cast(tensor, module):
                    self._seen.tensors[id(tensor)] = tensor
                    self._seen.ledger.add(self._screen.read(self._running[-1] if self._running else _LOOP, tensor))
            self._running.append(where)

    def leave(self, module: nn.Module, output: Any) -> None:
        if where := self._place_of(module):
            del self._running[-1:]
            for tensor in tensors_in(output):
                self._seen.tensors[id(tensor)] = tensor
                self._seen.has_graph |= tensor.requires_grad
                self._seen.ledger.add(self._screen.read(where, tensor))

    def take_probe(self, name: str, value: torch.Tensor, expected: int) -> None:
        self._seen.ledger.add(self._screen.read(self._probe_place(name, expected), value))

    def take_traced(self, traced: list[Traced]) -> None:
        self._seen.is_compiled = True
        for entry in traced:
            where = self._probe_place(*entry.place) if isinstance(entry.place, tuple) else self._place_of(entry.place)
            if where and not entry.opens_pass:
                for extremes in entry.extremes:
                    self._seen.ledger.add(self._screen.read_extremes(where, extremes))

    # Keras says what a step is, so the calls need no following.
    def begin_call(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> None: ...

    def between_own_hooks(self, module: nn.Module) -> None: ...

    def end_call(self, output: Any) -> None: ...

    def _take_loss(self, loss: torch.Tensor) -> None:
        self._hooks.probe(_LOSS_PROBE, loss, 0)

    def _take_gradient(self, where: Place, gradient: torch.Tensor) -> None:
        if not self._attention.is_deaf:
            self._seen.has_gradient = True
            self._seen.ledger.add(self._attention.safely(self._screen.read, where, gradient))

    def _backward(self, roots: list[torch.Tensor]) -> None:
        self._seen.has_gradient = True
        self._attention.safely(self._before_backward, roots)
        self._attention.safely(self._cover_gradients)  # The step may have built or thawed a layer.

    def _cover_gradients(self) -> None:
        self._gradients.cover(self._trained())

    def _update(self, optimizer: Optimizer, variables: Sequence[Variable]) -> None:
        self._seen.has_gradient = True
        self._attention.safely(self._before_update, optimizer, variables)

    def _place_of(self, module: nn.Module) -> Place | None:
        if (name := self._inventory.name_of(module)) is None:
            return None
        self.layers[module] = None
        return place(name, "output", "forward", type(module).__name__)

    def _probe_place(self, name: str, expected: int) -> Place:
        self._seen.has_loss |= name == _LOSS_PROBE
        return LOSS if name == _LOSS_PROBE else place(name, "output", "forward", PROBE, expected)


def _may_be_cast(tensor: torch.Tensor, layer: Any) -> bool:
    """By the layer itself, which it does before it runs as a module."""
    is_mixed = getattr(layer, "compute_dtype", None) != getattr(layer, "variable_dtype", None)
    return is_mixed and (tensor.grad_fn is None or tensor.grad_fn.name().startswith("ToCopy"))
