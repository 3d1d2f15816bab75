"""Makes a step's taped calls again, op by op, as far as the first harm."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch.names import Inventory, unwrap
from tb_nanplugin._adapters.torch.observe.round import Crash, Objective
from tb_nanplugin._adapters.torch.replay import sandbox
from tb_nanplugin._adapters.torch.replay.cells import Cell
from tb_nanplugin._adapters.torch.replay.objects import copy_object, is_plain_object
from tb_nanplugin._adapters.torch.replay.tape import Given, Result, TapedCall, ancestors
from tb_nanplugin._adapters.torch.replay.tracer import HarmFoundError, OpTracer
from tb_nanplugin._adapters.torch.tensors import leaves_behind, map_leaves, tensors_in
from tb_nanplugin._records.model import Phase, Replay, Role
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry
from tb_nanplugin._watch.replay.lineage import ReplayTimeoutError, Site

_LOSS_OPS = ("loss", "cross_entropy")
_UNSEEN = "(unseen)"


class Playback:
    """A playback runs the calls once, on stand-ins. `values` are those variables that have changed since."""

    def __init__(
        self,
        inventory: Inventory,
        inquiry: Inquiry,
        calls: list[TapedCall],
        values: dict[int, torch.Tensor],
        accelerators: Sequence[torch.device],
    ) -> None:
        self._inventory, self._inquiry, self._calls, self._values = inventory, inquiry, calls, values
        self._accelerators = accelerators
        self.met_unsaved_state = False
        self._variables: list[tuple[Role, str, torch.Tensor]] = [("weight", *named) for named in inventory.weights()]
        self._variables += [("state", *named) for named in inventory.state()]
        self._tracer = OpTracer(inquiry, self._owner)
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._given: dict[Given, torch.Tensor] = {}
        self._results: dict[TapedCall, list[torch.Tensor]] = {}

    def find(self, objective: Objective | None, crash: Crash | None, spoiled_state: Collection[str]) -> Replay | None:
        called = [call.target for call in self._calls if isinstance(call.target, nn.Module)]
        modules = dict.fromkeys(inner for module in [*self._inventory.models, *called] for inner in module.modules())
        if any(isinstance(module, torch.jit.ScriptModule) and module.state_dict() for module in modules):
            raise CannotReplayError("a TorchScript module cannot be run on a copy of its weights")
        with (
            sandbox.undisturbed(modules, self._accelerators) as cells,
            sandbox.stand_ins(modules, self._values) as self._stand_ins,
            self._tracer.tracing(),
        ):
            self._tracer.base = sys._getframe()
            for role, name, variable in self._variables:
                if not torch.nn.parameter.is_lazy(variable):
                    self._tracer.give(self._stand_in(variable), name, role)
            try:
                self._run_forward()
            except Exception as error:
                if not crash or isinstance(error, CannotReplayError | ReplayTimeoutError):
                    raise
            if objective:
                replay = self._blame(objective)
            elif self._inquiry.traces("state"):
                replay = self._tracer.blame([t for name, t in self._inventory.state() if name in spoiled_state])
            elif crash or not self._calls:
                replay = self._tracer.blame(self._tracer.latest_bad)
            else:
                replay = self._tracer.blame(self._results[self._calls[-1]])
            with self._tracer.looking():
                self.met_unsaved_state = replay is None and self._has_changed_unsaved(cells)
        return None if replay is None or replay.name == _UNSEEN else replay

    def _has_changed_unsaved(self, cells: list[Cell]) -> bool:
        attributes = [call.attributes for call in self._calls if call.attributes]
        saved = {id(cell.live) for each in attributes for _, own in each.cells for cell in own}
        return any(id(cell.live) not in saved and cell.has_changed() for cell in cells)

    def _run_forward(self) -> None:
        before_passes = set(ancestors(call for call in self._calls if call.is_pass))
        for call in self._calls:
            args, kwargs = map_leaves(call.arguments, self._argument)
            self._tracer.outer = Site("loss", "forward" if call in before_passes else "loss", frames=call.frames)
            if call.attributes:
                with self._tracer.looking():
                    call.attributes.put_back()
            target = unwrap(call.target) if isinstance(call.target, nn.Module) else call.target
            if target is torch.autograd.grad:
                kwargs["retain_graph"] = True
            with call.ambient.restored():
                result = target(*args, **kwargs)
            self._results[call] = tensors_in(args[0] if call.returns_argument else result)

    def _blame(self, objective: Objective) -> Replay | None:
        if any(reading.kinds for _, reading in objective.losses):
            replay = self._tracer.blame([self._argument(source) for source, _ in objective.losses])
            if replay and replay.name == _UNSEEN:  # The model's outputs may still show where it began.
                passes = [tensor for call in self._calls if call.is_pass for tensor in self._results[call]]
                return self._tracer.blame(passes, spare_masks=True)
            return replay
        return self._run_backward(objective.backward) if objective.backward else None

    def _run_backward(self, backward: TapedCall) -> Replay | None:
        (roots, seeds), _ = map_leaves(backward.arguments, self._argument)
        if not all(root.requires_grad for root in roots):
            return None
        weights = [weight for weight in self._stand_ins.values() if weight.requires_grad and weight.is_leaf]
        ours = {id(tensor) for tensor in [*weights, *self._given.values()]}
        strays = any(id(leaf) not in ours for leaf in leaves_behind(roots))
        for weight in weights:
            weight.register_hook(self._tracer.stop_if_bad)
        try:
            with backward.ambient.restored():
                torch.autograd.backward(roots, seeds, inputs=weights if strays else None)
        except HarmFoundError as found:
            return found.replay
        return None

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Result):
            return self._results[leaf.call][leaf.index]
        if isinstance(leaf, torch.Tensor):
            return self._stand_in(leaf)
        if isinstance(leaf, Given):
            if leaf not in self._given:
                tensor = self._given[leaf] = self._tracer.copy_of(leaf.tensor, leaf.requires_grad)
                if leaf.hides_graph:
                    self._tracer.give(tensor, leaf.name or _UNSEEN, "output")
                else:
                    self._tracer.give(tensor, leaf.name or "target", "input" if leaf.name else "target")
            return self._given[leaf]
        if is_plain_object(leaf):
            return copy_object(leaf, lambda tensor: self._part_of_object(tensor, type(leaf).__name__))
        return leaf

    def _part_of_object(self, original: torch.Tensor, name: str) -> torch.Tensor:
        tensor = self._tracer.copy_of(original, requires_grad=False)
        self._tracer.give(tensor, name, "input")
        return tensor

    def _stand_in(self, variable: torch.Tensor) -> torch.Tensor:
        if id(variable) not in self._stand_ins:
            with self._tracer.looking():
                self._stand_ins[id(variable)] = sandbox.stand_in(variable, self._values)
        return self._stand_ins[id(variable)]

    def _owner(self, modules: Sequence[nn.Module], op: str) -> tuple[str, Phase | None] | None:
        outputs = self._inventory.outputs
        module = next((module for module in reversed(modules) if module in outputs), None)
        if module is None:
            return None
        if any(word in op for word in _LOSS_OPS):  # Some models compute their own loss.
            return "loss" if module in map(unwrap, self._inventory.models) else outputs[module].name, "loss"
        return outputs[module].name, outputs[module].phase
