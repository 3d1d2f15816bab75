"""Runs a Keras step again on copies of the variables, op by op, as far as the first harm."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import torch
from torch import nn

from tb_nanplugin._adapters.keras.capsules import model_call, saved_counters
from tb_nanplugin._adapters.keras.internals import Model, Optimizer, Variable
from tb_nanplugin._adapters.keras.names import Inventory, saved_variables
from tb_nanplugin._adapters.keras.nodes import stack_with_builders
from tb_nanplugin._adapters.keras.on_torch.calls import StepCode, result_parts, returned_parts
from tb_nanplugin._adapters.keras.on_torch.guard import VariableCopies
from tb_nanplugin._adapters.keras.on_torch.interception import LossInterceptor, before_updates
from tb_nanplugin._adapters.keras.on_torch.names import PLUMBING, owner_of
from tb_nanplugin._adapters.keras.on_torch.updates import Rate, UpdateTrace
from tb_nanplugin._adapters.keras.on_torch.variables import StepVariables
from tb_nanplugin._adapters.torch.capsules.structures import Packer
from tb_nanplugin._adapters.torch.observe.gradients import GradientHooks
from tb_nanplugin._adapters.torch.replay import sandbox
from tb_nanplugin._adapters.torch.replay.ambient import Ambient
from tb_nanplugin._adapters.torch.replay.tracer import HarmFoundError, OpTracer
from tb_nanplugin._adapters.torch.replay.update import UpdateCall, UpdateSearch
from tb_nanplugin._adapters.torch.tensors import map_leaves
from tb_nanplugin._records.model import Replay, Spell
from tb_nanplugin._watch.protocol import Array, CannotReplayError, Inquiry, Rerun, StepContents


class _UpdateReachedError(Exception):
    """This ends a rerun at an update that it need not make, or cannot make as it was."""


@dataclass
class ReplayStage:
    """The stage is what all of an adapter's replays share."""

    models: Sequence[Model]
    inventory: Inventory
    variables: StepVariables
    layers: Collection[nn.Module]
    accelerators: Sequence[torch.device] = ()
    refusal: str | None = None


@dataclass
class StepReplayer:
    """The replayer holds a step as it was about to run, and implements `Replayer`."""

    stage: ReplayStage
    code: StepCode
    data: Any
    ambient: Ambient
    before: VariableCopies
    is_compiled: bool = False
    has_loss: bool = True
    """False if only the step's result showed it."""
    rate: Rate | None = None
    """One that was bad."""
    updates: list[UpdateCall] = field(default_factory=list)
    """Those of PyTorch's own optimizers."""

    def rerun(self, inquiry: Inquiry) -> Rerun:
        stage = self._allowed_stage()
        tracer = OpTracer(inquiry, functools.partial(owner_of, stage.inventory), PLUMBING)
        tracer.stack = stack_with_builders
        if self.rate and inquiry.traces("learning_rate"):
            return Rerun(self.rate.birth(tracer), includes_update=True)
        update = None
        if inquiry.is_in_update:
            if search := self._search_in_torch_optimizer(inquiry):
                return search.find(stage.accelerators)
            update = UpdateTrace(tracer, stage.variables, inquiry.spell.tensor, self._has_slots)
        data = map_leaves(self.data, _copy_of)
        updates: list[Optimizer] = []
        with (
            sandbox.undisturbed({*stage.models, *stage.layers}, stage.accelerators),
            self.before.standing_in(stage.variables.all, self._passes_update(inquiry)),
            self.ambient.restored(),
        ):
            try:
                birth = self._run(tracer, inquiry, data, updates, update)
            except HarmFoundError as found:
                birth = found.replay
            except _UpdateReachedError:
                birth = self._blame_state(tracer, inquiry)
                if self._passes_update(inquiry) and not (birth or inquiry.is_in_update):
                    raise CannotReplayError("the harm came after an update that cannot be made again") from None
            except Exception as error:
                if not (inquiry.spell.raised or "").startswith(type(error).__name__):
                    raise
                birth = self._blame_state(tracer, inquiry) or tracer.blame(tracer.latest_bad)
            evidence = update.evidence(birth) if update and update.has_run else None
        has_drifted = len(updates) > 1 and not self._has_slots
        doubt = "it makes several updates, and the slots from before them are not kept" if has_drifted else None
        return Rerun(birth, doubt, self.is_compiled, includes_update=evidence is not None, update=evidence)

    def contents(self, spell: Spell) -> StepContents:
        stage = self._allowed_stage()

        packer = Packer({id(tracked.get()): value for tracked, value in self.before.values.items()})

        def value_of(variable: Variable) -> Array | None:
            tracked = stage.variables.of(variable)
            is_lost = tracked and tracked.role in ("slot", "metric") and tracked not in self.before.values
            return None if is_lost else packer.dense(variable.value).value

        is_training = spell.split == "train"
        optimizers = [each for each in stage.variables.updating if is_training and isinstance(each, keras.Optimizer)]
        data, random_state = packer.pack(self.data), self.ambient.random_state
        ambient = saved_counters(stage.models, optimizers, value_of)
        return StepContents(
            {part.name: packer.dense(part.tensor).value for part in self.code.parts_of(self.data)},
            saved_variables(stage.models, optimizers, value_of),
            framework="keras.on_torch",
            ambient=ambient | {"random": random_state and packer.pack(random_state.parts)},
            lacks="it has no slots of PyTorch's own optimizers" if self.updates else None,
            **(model_call(data, is_training) if self.code.split else {"args": data[0], "kwargs": data[1]}),
        )

    @property
    def _has_slots(self) -> bool:
        return all(slot in self.before.values for slot in self.stage.variables.with_role("slot"))

    def _passes_update(self, inquiry: Inquiry) -> bool:
        """After its update, Keras's own step computes only the metrics."""
        return self.code.is_custom or inquiry.traces("metric") or inquiry.is_in_update

    def _search_in_torch_optimizer(self, inquiry: Inquiry) -> UpdateSearch | None:
        harmed, weight, _ = self.stage.variables.weight_and_slots(inquiry.spell.tensor.name)
        slot = None if harmed is weight else harmed.place.name.rpartition("/")[2]
        call = next((call for call in self.updates if any(each is weight.get() for each in call.weights)), None)
        return UpdateSearch(call, inquiry, weight.place.name, weight.get(), slot, None) if call else None

    def _allowed_stage(self) -> ReplayStage:
        if self.stage.refusal:
            raise CannotReplayError(self.stage.refusal)
        return self.stage

    def _run(
        self, tracer: OpTracer, inquiry: Inquiry, data: Any, updates: list[Optimizer], update: UpdateTrace | None
    ) -> Replay | None:
        variables = self.stage.variables
        gradients = GradientHooks(lambda place, gradient: tracer.stop_if_bad(gradient))

        def take_loss(loss: torch.Tensor) -> None:
            if inquiry.traces("loss"):
                tracer.stop_if_bad(loss)

        def before_backward(roots: list[torch.Tensor]) -> None:
            if inquiry.traces("gradient"):
                gradients.cover(variables.trained)

        def before_update(optimizer: Optimizer, trained: Sequence[Variable]) -> None:
            # A torch optimizer's schedule is a Python object, which a replay would advance.
            if isinstance(optimizer, torch.optim.Optimizer) or not self._passes_update(inquiry):
                raise _UpdateReachedError
            if not (update or self._has_slots or all(slot.value.isfinite().all() for slot in optimizer.variables)):
                raise _UpdateReachedError  # They stand as the step has left them.
            updates.append(optimizer)

        with contextlib.ExitStack() as stack:
            stack.enter_context(before_updates(before_update, update.around if update else None))
            stack.enter_context(LossInterceptor(self.code.models, take_loss, before_backward).active())
            stack.callback(gradients.remove)
            stack.enter_context(tracer.tracing())
            tracer.base = sys._getframe()
            for name, role, tensor in self.code.parts_of(data):
                tracer.give(tensor, name, role)
            for tracked in variables.with_role("weight", "state", "metric"):
                tracer.give(tracked.get(), tracked.place.name, tracked.role)
            result = self.code.run(data)
            if inquiry.traces("output") and not inquiry.spell.raised:
                return tracer.blame_result([part.tensor for part in returned_parts(result, self.code)])
            parts = result_parts(result, needs_loss=not self.has_loss)
            harmed = [part.tensor for part in parts if inquiry.traces(part.role)]
            harmed += [tracked.get() for tracked in variables.with_role("metric") if inquiry.traces("metric")]
            return self._blame_state(tracer, inquiry) or tracer.blame(harmed)

    def _blame_state(self, tracer: OpTracer, inquiry: Inquiry) -> Replay | None:
        if not inquiry.traces("state"):
            return None
        state = self.stage.variables.with_role("state")
        first = [tracked for tracked in state if tracked.name == inquiry.spell.tensor.name]
        return tracer.blame([tracked.get() for tracked in first or state])


def _copy_of(leaf: Any) -> Any:
    if isinstance(leaf, Iterator):
        raise CannotReplayError("the step draws its batch from an iterator, which a replay would advance")
    return leaf.detach().clone().requires_grad_(leaf.requires_grad) if isinstance(leaf, torch.Tensor) else leaf
