"""Makes a step's taped calls again on stand-ins, while an onlooker watches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from tb_nanplugin._adapters.torch.names import Inventory, unwrap
from tb_nanplugin._adapters.torch.observe.round_parts import Objective
from tb_nanplugin._adapters.torch.replay import sandbox
from tb_nanplugin._adapters.torch.replay.cells import Cell
from tb_nanplugin._adapters.torch.replay.objects import copy_object
from tb_nanplugin._adapters.torch.replay.tape import Given, Result, TapedCall
from tb_nanplugin._adapters.torch.tensors import leaves_behind, map_leaves, results_in
from tb_nanplugin._records.model import Phase, Role
from tb_nanplugin._watch.protocol import CannotReplayError, is_plain_object
from tb_nanplugin._watch.replay.lineage import Site

UNSEEN = "(unseen)"
"""The name of a value that was computed where the tape could not see it."""


class Onlooker(Protocol):
    """An onlooker hooks into PyTorch by itself. The playback tells it what hooks cannot."""

    def looking(self) -> contextlib.AbstractContextManager[Any]:
        """Around ops that are not the step's."""

    def give(self, tensor: torch.Tensor, name: str, role: Role) -> None:
        """An input of the step."""


class Playback:
    """A playback runs the calls once, inside `staged`. `values` are those variables that have changed since."""

    def __init__(
        self,
        inventory: Inventory,
        calls: list[TapedCall],
        values: dict[int, torch.Tensor],
        accelerators: Sequence[torch.device],
    ) -> None:
        self.calls = calls
        self.results: dict[TapedCall, list[torch.Tensor]] = {}
        self._inventory, self._values, self.accelerators = inventory, values, accelerators
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._given: dict[Given, torch.Tensor] = {}
        self._cells: list[Cell] = []

    @property
    def given(self) -> list[Given]:
        """What it has taken from outside so far."""
        return list(self._given)

    @contextlib.contextmanager
    def staged(self, onlooker: Onlooker) -> Iterator[None]:
        self._onlooker = onlooker
        called = [call.target for call in self.calls if isinstance(call.target, nn.Module)]
        modules = dict.fromkeys(inner for module in [*self._inventory.models, *called] for inner in module.modules())
        if has_scripted_weights(modules):
            raise CannotReplayError("a TorchScript module cannot be run on a copy of its weights")
        with (
            sandbox.undisturbed(modules, self.accelerators) as self._cells,
            sandbox.stand_ins(modules, self._values) as self._stand_ins,
        ):
            yield

    def run(self, call: TapedCall) -> None:
        args, kwargs = map_leaves(call.arguments, self.value_of)
        if call.attributes:
            with self._onlooker.looking():
                call.attributes.put_back()
        target = unwrap(call.target) if isinstance(call.target, nn.Module) else call.target
        if target is torch.autograd.grad:
            kwargs["retain_graph"] = True
        with call.ambient.restored():
            result = target(*args, **kwargs)
        self.results[call] = results_in(args[0] if call.returns_argument else result)

    def run_forward(self, objective: Objective | None, begin: Callable[[TapedCall], None]) -> None:
        """`begin` hears of each call before it runs. A result is held until its last use."""
        uses = [(source, call) for call in self.calls for source in call.sources]
        last_uses: dict[TapedCall, TapedCall | None] = {s.call: call for s, call in uses if isinstance(s, Result)}
        ends = [source for source, _ in objective.losses] if objective else []
        ends += objective.backward.sources if objective and objective.backward else []
        last_uses |= {source.call: None for source in ends if isinstance(source, Result)}
        for call in self.calls:
            begin(call)
            self.run(call)
            for source in call.sources:
                if isinstance(source, Result) and last_uses[source.call] is call:
                    self.results[source.call] = []

    def run_backward(self, backward: TapedCall, receive: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        """`receive` gets each stand-in for a weight with its gradient, which is then dropped."""
        (roots, seeds), _ = map_leaves(backward.arguments, self.value_of)
        if not all(root.requires_grad for root in roots):
            return
        weights = [weight for weight in self._stand_ins.values() if weight.requires_grad and weight.is_leaf]
        ours = {id(tensor) for tensor in [*weights, *self._given.values()]}
        strays = any(id(leaf) not in ours for leaf in leaves_behind(roots))
        with contextlib.ExitStack() as hooks:
            for weight in weights:
                hooks.enter_context(weight.register_hook(_handing_over(weight, receive)))
                hooks.enter_context(weight.register_post_accumulate_grad_hook(_drop_gradient))
            with backward.ambient.restored():
                torch.autograd.backward(roots, seeds, inputs=weights if strays else None)

    def has_changed_unsaved_state(self) -> bool:
        attributes = [call.attributes for call in self.calls if call.attributes]
        saved = {id(cell.live) for each in attributes for _, own in each.cells for cell in own}
        with self._onlooker.looking():
            return any(id(cell.live) not in saved and cell.has_changed() for cell in self._cells)

    def value_of(self, leaf: Any) -> Any:
        """What takes the place of a taped argument or a variable."""
        if isinstance(leaf, Result):
            return self.results[leaf.call][leaf.index]
        if isinstance(leaf, torch.Tensor):
            if id(leaf) not in self._stand_ins:
                with self._onlooker.looking():
                    self._stand_ins[id(leaf)] = sandbox.stand_in(leaf, self._values)
            return self._stand_ins[id(leaf)]
        if isinstance(leaf, Given):
            if leaf not in self._given:
                self._given[leaf] = self._copy_given(leaf.tensor, *name_and_role(leaf), leaf.requires_grad)
            return self._given[leaf]
        if is_plain_object(leaf):
            return copy_object(leaf, lambda tensor: self._copy_given(tensor, type(leaf).__name__, "input", False))
        return leaf

    def _copy_given(self, original: torch.Tensor, name: str, role: Role, requires_grad: bool) -> torch.Tensor:
        with self._onlooker.looking():
            tensor = original.clone().requires_grad_(requires_grad)
        self._onlooker.give(tensor, name, role)
        return tensor


def name_and_role(given: Given) -> tuple[str, Role]:
    if given.hides_graph:
        return given.name or UNSEEN, "output"
    return (given.name, "input") if given.name else ("target", "target")


def site_of(call: TapedCall, phase: Phase) -> Site:
    """For its ops, as far as no module stands for them."""
    return Site("loss", phase, frames=call.frames, composite=getattr(call.target, "__name__", None))


def has_scripted_weights(modules: Iterable[nn.Module]) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) and module.state_dict() for module in modules)


def _handing_over(weight: torch.Tensor, receive: Callable[[torch.Tensor, torch.Tensor], None]) -> Callable[..., None]:
    return lambda gradient: None if gradient is None else receive(weight, gradient)


def _drop_gradient(weight: torch.Tensor) -> None:
    weight.grad = None
