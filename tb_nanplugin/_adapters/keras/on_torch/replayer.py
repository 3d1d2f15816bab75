"""Runs a Keras step again on copies of the variables, op by op, as far as the first harm."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tb_nanplugin._adapters.keras.internals import frames_outward
from tb_nanplugin._adapters.keras.names import PHASE_OF_VARIABLE, Inventory
from tb_nanplugin._adapters.keras.on_torch.batch import LossWatch, named_parts
from tb_nanplugin._adapters.keras.on_torch.variables import Copies, Variables
from tb_nanplugin._adapters.torch.replay import sandbox
from tb_nanplugin._adapters.torch.replay.ambient import Ambient
from tb_nanplugin._adapters.torch.replay.replayer import BORN_IN_UPDATE, differing, harmed_gradients, keep_variable_name
from tb_nanplugin._adapters.torch.replay.tracer import PLUMBING, HarmFoundError, OpTracer
from tb_nanplugin._adapters.torch.tensors import map_leaves, tensors_in
from tb_nanplugin._records.model import Phase, Replay, Spell
from tb_nanplugin._watch.replay.lineage import Site

_PLUMBING = (*PLUMBING, "keras/src/backend/", "keras/src/ops/", "keras/src/utils/traceback_utils.py")


@dataclass
class StepReplayer:
    """A step as it was about to run."""

    model: Any
    run: Callable[[Any], Any]
    data: Any
    ambient: Ambient
    before: Copies
    compiled: bool
    crashed: bool = False

    def find(
        self,
        spell: Spell,
        inventory: Inventory,
        variables: Variables,
        layers: Iterable[nn.Module],
        accelerators: Sequence[torch.device],
    ) -> Replay:
        if spell.tensor.phase == "update" and not self.compiled:
            return Replay("unavailable", BORN_IN_UPDATE)

        def owner(modules: Sequence[nn.Module], op: str) -> tuple[str, Phase] | None:
            # A layer casts its input before it runs as a module.
            inner = _layers_being_called() if op == "_to_copy" else reversed(modules)
            name = next(filter(None, map(inventory.name_of, inner)), None)
            return None if name is None else (name, "forward")

        tracer = OpTracer(spell, owner, _PLUMBING)
        copies = variables.copy_for_replay(weights=False) | variables.copy_optimizers()
        copies |= {key: (tensor, old.clone()) for key, (tensor, old) in self.before.items()}
        data = map_leaves(self.data, lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf)
        with sandbox.undisturbed({self.model, *layers}, accelerators), _swapped(copies), self.ambient.restored():
            try:
                replay = self._run(tracer, spell, variables, data)
            except HarmFoundError as found:
                replay = found.replay
            except Exception:
                if not self.crashed:
                    raise
                replay = tracer.blame(tracer.latest_bad)
        if replay:
            return keep_variable_name(replay, spell)
        return Replay("unavailable", BORN_IN_UPDATE) if spell.tensor.phase == "update" else differing(self.compiled)

    def _run(self, tracer: OpTracer, spell: Spell, variables: Variables, data: Any) -> Replay | None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(_refuse))
            if "loss" in spell.reached:
                stack.enter_context(LossWatch(self.model, tracer.stop_if_bad, custom=True).active())
            if harmed_gradients(spell):
                for _, weight in variables.trained:
                    if weight.requires_grad:
                        stack.enter_context(weight.register_hook(tracer.stop_if_bad))
            stack.enter_context(tracer.tracing())
            tracer.base = sys._getframe()
            for name, tensor in named_parts(data):
                tracer.enter(tensor, Site(name, "input"))
            for named in variables.of_layers:
                tracer.enter(named.variable.value, Site(named.name, PHASE_OF_VARIABLE[named.role]))
            logs = self.run(data)
            if "state" in spell.reached:
                return tracer.blame([named.variable.value for named in variables.of_layers if named.role == "state"])
            metrics = [variable.value for variable in self.model.metrics_variables]
            return tracer.blame([*metrics, *tensors_in(logs)]) if spell.reached == ("metric",) else None


@contextlib.contextmanager
def _swapped(copies: Copies) -> Iterator[None]:
    real = [(tensor, tensor.data, tensor.grad) for tensor, _ in copies.values()]
    try:
        for tensor, copy in copies.values():
            tensor.data, tensor.grad = copy, None
        yield
    finally:
        for tensor, data, gradient in real:
            tensor.data, tensor.grad = data, gradient


def _layers_being_called() -> Iterator[Any]:
    for frame in frames_outward(sys._getframe()):
        if frame.f_code.co_name == "__call__" and isinstance(frame.f_locals.get("self"), keras.Layer):
            yield frame.f_locals["self"]


def _refuse(optimizer: Any, args: Any, kwargs: Any) -> None:
    raise RuntimeError("the step uses a torch optimizer, whose slots a replay would change")
