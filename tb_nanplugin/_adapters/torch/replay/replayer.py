"""Makes a step's taped calls again, op by op, as far as the first harm."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Inventory, unwrap
from tb_nanplugin._adapters.torch.observe.round import Objective, Round
from tb_nanplugin._adapters.torch.replay import sandbox
from tb_nanplugin._adapters.torch.replay.tape import Given, Result, TapedCall, ancestors
from tb_nanplugin._adapters.torch.replay.tracer import CollectiveError, HarmFoundError, OpTracer
from tb_nanplugin._adapters.torch.tensors import leaves_behind, map_leaves, tensors_in, to_numpy
from tb_nanplugin._records.model import Phase, Replay, Spell
from tb_nanplugin._watch.replay.capsule import with_capsule
from tb_nanplugin._watch.replay.lineage import Site
from tb_nanplugin._watch.session import Session

BORN_IN_UPDATE = "the value was born in the update, and the optimizer's slots from before it are not kept"

_LOSS_OPS = ("loss", "cross_entropy")
_UNSEEN = "(unseen)"


def replay_round(
    session: Session, inventory: Inventory, round_: Round, spell: Spell, accelerators: Sequence[torch.device]
) -> Replay:
    objective = _harmed_objective(round_, spell)
    calls = _needed_calls(round_, objective)
    values = dict(round_.weights_before)
    if objective is None or not objective.updates_before:
        values |= round_.weights_at_start
    buffers = round_.buffers_before or {}
    values |= {id(buffer): buffers[name] for name, buffer in inventory.buffers() if name in buffers}
    given = list(dict.fromkeys(s for call in calls for s in call.sources if isinstance(s, Given)))

    if objective is None and not round_.crashed and not {"state", "metric"} & set(spell.reached):
        replay = Replay("unavailable", BORN_IN_UPDATE)
    elif round_.updates and not round_.dropped and not round_.weights_before:
        return Replay("unavailable", "the weights from before the step were not kept, since some were bad already")
    elif any(internals.version(source.tensor) != source.version for source in given):
        return Replay("unavailable", "an input that was too large to copy has been overwritten since")
    else:
        rerun = _Search(inventory, spell, calls, values, round_.spoiled_buffers)
        replay = rerun.find(objective, round_.crashed, accelerators) or _why_finite(inventory, round_, given, spell)
    if not session.options.capsule:
        return replay
    variables = inventory.weights() + inventory.buffers()
    weights = {name: to_numpy(values.get(id(variable), variable)) for name, variable in variables}
    return with_capsule(replay, session, spell, _batch(given), weights)


def keep_variable_name(replay: Replay, spell: Spell) -> Replay:
    """Where a buffer or a metric was the first to go bad, its name says more than that of the module around it."""
    own = spell.tensor.role in ("state", "metric") and spell.tensor.role in spell.reached
    return replace(replay, name=None, phase=None) if own and replay.op and replay.phase != "backward" else replay


def harmed_gradients(spell: Spell) -> bool:
    """Beside harm to a buffer alone, a bad gradient is only an overflow that the loss scaler dealt with."""
    return not {"gradient", "weight", "slot"}.isdisjoint(spell.reached)


def _harmed_objective(round_: Round, spell: Spell) -> Objective | None:
    for objective in round_.objectives:
        if "loss" in spell.reached and any(reading.kinds for _, reading in objective.losses):
            return objective
        if harmed_gradients(spell) and any(reading.kinds for reading in objective.gradients):
            return objective
    return None


def _needed_calls(round_: Round, objective: Objective | None) -> list[TapedCall]:
    """Only what leads to the harm: a metric object that the loop also called must not count the batch twice."""
    taped = round_.tape.calls
    sources = [source for source, _ in objective.losses] if objective else []
    sources += objective.backward.sources if objective and objective.backward else []
    needed = set(ancestors(source.call for source in sources if isinstance(source, Result)))
    if not any(call.is_pass for call in needed):
        needed.update(ancestors(call for call in taped if call.is_pass))
    last = max((index for index, call in enumerate(taped) if call in needed), default=-1)
    for call in taped[:last]:  # A write through a view changes a result without being among its ancestors.
        target = call.sources[0] if call.in_place else None
        if isinstance(target, Result) and not needed.isdisjoint(ancestors([target.call])):
            needed.update(ancestors([call]))
    return [call for call in taped if call in needed]


def _why_finite(inventory: Inventory, round_: Round, given: list[Given], spell: Spell) -> Replay:
    weight = dict(inventory.weights()).get(spell.tensor.name)
    if spell.tensor.role == "gradient" and weight is not None and internals.gradient_hook_count(weight) > 1:
        return Replay("unavailable", "this weight's gradient passes through a hook, which a replay does not call")
    if not given or any(source.hides_graph for source in given) or round_.tape.has_gap:
        return Replay("unavailable", "part of the step ran in a compiled or custom function outside the model")
    return differing(round_.compiled)


def differing(compiled: bool) -> Replay:
    if compiled:
        return Replay("differs", "the compiled step fails, but the same step is finite op by op")
    return Replay("differs", "the same step, with the same batch, weights and random state, is finite when run again")


def _batch(given: list[Given]) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for source in given:
        name = source.name or "target"
        twins = sum(key.partition("#")[0] == name for key in batch)
        batch[f"{name}#{twins + 1}" if twins else name] = to_numpy(source.tensor)
    return batch


class _Search:
    def __init__(
        self,
        inventory: Inventory,
        spell: Spell,
        calls: list[TapedCall],
        values: dict[int, torch.Tensor],
        spoiled: set[str],
    ) -> None:
        self._inventory, self._calls, self._values, self._spoiled = inventory, calls, values, spoiled
        self._weights, self._buffers = inventory.weights(), inventory.buffers()
        self._spell, self._tracer = spell, OpTracer(spell, self._owner)
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._given: dict[Given, torch.Tensor] = {}
        self._results: dict[TapedCall, list[torch.Tensor]] = {}

    def find(self, objective: Objective | None, crashed: bool, accelerators: Sequence[torch.device]) -> Replay | None:
        called = [call.target for call in self._calls if isinstance(call.target, nn.Module)]
        modules = dict.fromkeys(inner for module in [*self._inventory.models, *called] for inner in module.modules())
        if any(isinstance(module, torch.jit.ScriptModule) and module.state_dict() for module in modules):
            return Replay("unavailable", "a TorchScript module cannot be run on a copy of its weights")
        try:
            with (
                sandbox.undisturbed(modules, accelerators),
                sandbox.stand_ins(modules, self._values) as self._stand_ins,
                self._tracer.tracing(),
            ):
                self._tracer.base = sys._getframe()
                self._enter_variables()
                with contextlib.suppress(Exception) if crashed else contextlib.nullcontext():
                    self._run_forward()
                replay = self._tracer.blame(self._tracer.latest_bad) if crashed else self._blame(objective)
        except CollectiveError as error:
            return Replay("unavailable", str(error))
        return None if replay is None or replay.name == _UNSEEN else keep_variable_name(replay, self._spell)

    def _enter_variables(self) -> None:
        for variables, phase in ((self._weights, "update"), (self._buffers, "state")):
            for name, variable in variables:
                tensor = self._argument(variable) if isinstance(variable, nn.Parameter) else None
                tensor = self._stand_ins.get(id(variable), tensor)
                if tensor is not None:
                    self._tracer.enter(tensor, Site(name, phase))  # type: ignore[arg-type]

    def _run_forward(self) -> None:
        before_passes = set(ancestors(call for call in self._calls if call.is_pass))
        for call in self._calls:
            args, kwargs = map_leaves(call.arguments, self._argument)
            self._tracer.outer = Site("loss", "forward" if call in before_passes else "loss", frames=call.frames)
            for module, attributes in call.attributes.items():
                sandbox.set_attributes(module, attributes)
            target = unwrap(call.target) if isinstance(call.target, nn.Module) else call.target
            if target is torch.autograd.grad:
                kwargs["retain_graph"] = True
            with call.ambient.restored():
                result = target(*args, **kwargs)
            self._results[call] = tensors_in(args[0] if call.returns_argument else result)

    def _blame(self, objective: Objective | None) -> Replay | None:
        if objective is None:
            if "state" in self._spell.reached:
                return self._tracer.blame(
                    [buffer for name, buffer in self._inventory.buffers() if name in self._spoiled]
                )
            return self._tracer.blame(self._results[self._calls[-1]]) if self._calls else None
        if any(reading.kinds for _, reading in objective.losses):
            losses = [self._argument(source) for source, _ in objective.losses]
            replay = self._tracer.blame(losses)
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
        if isinstance(leaf, nn.Parameter):
            if id(leaf) not in self._stand_ins:
                self._stand_ins[id(leaf)] = sandbox.stand_in(leaf, self._values)
            return self._stand_ins[id(leaf)]
        if isinstance(leaf, Given):
            if leaf not in self._given:
                tensor = self._given[leaf] = self._tracer.copy_of(leaf.tensor, leaf.requires_grad)
                name = _UNSEEN if leaf.hides_graph and leaf.name is None else leaf.name or "target"
                self._tracer.enter(tensor, Site(name, "input"))
            return self._given[leaf]
        # An object that the model may write to, such as a cache of keys and values.
        return copy.deepcopy(leaf) if hasattr(leaf, "__dict__") and not callable(leaf) else leaf

    def _owner(self, modules: Sequence[nn.Module], op: str) -> tuple[str, Phase] | None:
        outputs = self._inventory.outputs
        module = next((module for module in reversed(modules) if module in outputs), None)
        if module is None:
            return None
        if any(word in op for word in _LOSS_OPS):  # Some models compute their own loss.
            return "loss" if module in map(unwrap, self._inventory.models) else outputs[module].name, "loss"
        return outputs[module].name, outputs[module].phase
