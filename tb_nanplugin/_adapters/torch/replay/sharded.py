"""The replay under `fully_shard`, where a pass needs the shards of all ranks, so that they all run it again.

A rank with harm of its own traces the ops, and the others only keep it company. Each runs forward and backward to
their end whatever it finds: one that left early would make the rest hang, and leave FSDP in the middle of a pass.
"""

from __future__ import annotations

import contextlib
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.observe.round_parts import Objective
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.replay.playback import UNSEEN, Playback
from tb_nanplugin._adapters.torch.replay.replayer import StepReplayer
from tb_nanplugin._adapters.torch.replay.sandbox import Fence
from tb_nanplugin._adapters.torch.replay.search import BirthSearch
from tb_nanplugin._adapters.torch.replay.tape import TapedCall
from tb_nanplugin._adapters.torch.replay.tracer import OpTracer
from tb_nanplugin._adapters.torch.tensors import leaves_behind, map_leaves, tensors_in
from tb_nanplugin._adapters.torch.votes import LONG_PATIENCE_SECONDS
from tb_nanplugin._records.model import Replay, Role, Spell
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, Rerun, StepContents


class JointReplayer(StepReplayer):
    """This replayer has run by the time that the core asks, whose limits could end it between two collectives."""

    _refusal = None
    _outcome: Rerun | Exception

    def run_with(self, ranks: Ranks, inquiry: Inquiry | None) -> None:
        """Every rank must call this. `inquiry` is None on one that has no harm of its own.

        Each runs a micro-batch of its own choice, so long as all call the same modules.
        """
        agreement = _Agreement(ranks)
        try:
            objective = self._own_objective(inquiry)
            playback = Playback(self._inventory, *self._joint_recipe(objective), self._keeper.accelerators)
            self._outcome = self._play(inquiry, objective, playback, agreement)
        except Exception as error:
            self._outcome = error
            agreement.decline()

    def rerun(self, inquiry: Inquiry) -> Rerun:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def contents(self, spell: Spell) -> StepContents:
        raise CannotReplayError("each rank holds only a shard of the weights")

    def _own_objective(self, inquiry: Inquiry | None) -> Objective:
        last = len(self._rounds) - 1
        index, objective = self._harmed_part(inquiry) if inquiry else (last, None)
        if index != last:
            raise CannotReplayError("an earlier update of the step has changed the weights")
        objective = objective or next((each for each in reversed(self._rounds[-1].objectives) if each.backward), None)
        if objective is None or objective.backward is None:
            raise CannotReplayError("under fully_shard only a loss that was differentiated can be run again")
        return objective

    def _joint_recipe(self, objective: Objective) -> tuple[list[TapedCall], dict[int, torch.Tensor]]:
        if not all(
            internals.reduces_gradients(module) for model in self._inventory.models for module in model.modules()
        ):
            raise CannotReplayError("FSDP's gradient sync is off, so a replay would add to the next step's gradients")
        calls, values = self._recipe(len(self._rounds) - 1, objective)
        if any(call.attributes and call.attributes.streams for call in calls):
            raise CannotReplayError("`forward` takes from an iterator or a queue, which cannot be put back")
        return calls, values

    def _play(
        self, inquiry: Inquiry | None, objective: Objective, playback: Playback, agreement: _Agreement
    ) -> Rerun | Exception:
        weights = [weight for _, weight in self._inventory.weights()]
        with self._attention.deafened(), _gradients_set_aside(weights):
            if inquiry is None:
                _keep_company(playback, objective, agreement)
                return Rerun()
            search = _JointSearch(self._inventory, inquiry, playback, _JointTracer)
            birth = search.find_whole(
                objective, {where.name for where in self._spoiled if where.role == "state"}, agreement
            )
        if isinstance(birth, Exception):
            return birth
        compiled = any(part.is_compiled for part in self._rounds[-1].micro_batches)
        if search.met_unsaved_state:
            return Rerun(birth, "`forward` changes state that was not saved", compiled)
        return Rerun(birth, self._doubt(self._rounds[-1], playback.calls, inquiry.spell), compiled)


class _Agreement:
    """The agreement is one vote, taken last: a rank that fails after it leaves the others in a collective."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._has_voted = ranks, False

    def reach(self, calls: Sequence[TapedCall]) -> None:
        """Raises unless all ranks are ready to call the same modules."""
        outline = zlib.crc32(" ".join(type(call.target).__name__ for call in calls if call.is_pass).encode())
        if self._vote(outline) != [outline, -outline]:
            raise CannotReplayError("the other ranks cannot run the same passes again")

    def decline(self) -> None:
        if not self._has_voted:
            self._vote(-1)

    def _vote(self, outline: int) -> list[int] | None:
        self._has_voted = True
        return self._ranks.largest(outline, -outline, patience=LONG_PATIENCE_SECONDS)


class _JointSearch(BirthSearch):
    """This search runs on to the end of the backward pass."""

    _tracer: _JointTracer

    def find_whole(
        self, objective: Objective, spoiled_state: Collection[str], agreement: _Agreement
    ) -> Replay | Exception | None:
        playback, tracer = self._playback, self._tracer

        def look_at(role: Role, tensors: Sequence[torch.Tensor]) -> None:
            if tracer.outcome is None and self._inquiry.traces(role):
                with tracer.catching():
                    tracer.outcome = tracer.blame(tensors)

        with playback.staged(tracer), tracer.tracing():
            tracer.base = sys._getframe()
            for name, tensor in self._inventory.state():
                tracer.give(tensor, name, "state")
            with tracer.looking():
                agreement.reach(playback.calls)
            self._run_forward(objective)
            look_at("loss", [playback.value_of(source) for source, _ in objective.losses])
            look_at("state", [tensor for name, tensor in self._inventory.state() if name in spoiled_state])
            _run_backward(playback, objective, lambda gradient: look_at("gradient", tensors_in(gradient)))
            self.met_unsaved_state = tracer.outcome is None and playback.has_changed_unsaved_state()
        return None if isinstance(tracer.outcome, Replay) and tracer.outcome.name == UNSEEN else tracer.outcome


class _JointTracer(OpTracer):
    """This tracer raises nothing of its own. Once it has an outcome, the ops run on unseen."""

    outcome: Replay | Exception | None = None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.outcome = error

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # FSDP's own ops work on memory that is uninitialised or freed.
        if self.outcome is None and not internals.is_moving_shards(sys._getframe(), self.base):
            with self.catching():
                return super().__torch_dispatch__(op, types, args, kwargs)
        return _run_unseen(self._fence, op, args, kwargs or {})


class _Bystander(internals.TorchDispatchMode):
    """A bystander takes the tracer's place on a rank that has nothing to find."""

    def __init__(self) -> None:
        super().__init__()
        self.fence = Fence()

    def looking(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def give(self, tensor: torch.Tensor, name: str, role: Role) -> None:
        """It blames nothing, so it need not know."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run_unseen(self.fence, op, args, kwargs or {})


def _keep_company(playback: Playback, objective: Objective, agreement: _Agreement) -> None:
    bystander = _Bystander()
    try:
        with playback.staged(bystander), bystander:
            agreement.reach(playback.calls)
            for call in playback.calls:
                playback.run(call)
            _run_backward(playback, objective, lambda gradient: None)
    finally:
        bystander.fence.restore_generators()


def _run_unseen(fence: Fence, op: Any, args: Any, kwargs: Any) -> Any:
    with contextlib.suppress(CannotReplayError):  # Here the other ranks do join a collective.
        fence.check(op, args, kwargs)
    return op(*args, **kwargs)


def _run_backward(playback: Playback, objective: Objective, receive: Callable[[torch.Tensor], None]) -> None:
    """`receive` gets each gradient of a gathered weight, before it is reduced."""
    assert objective.backward is not None
    (roots, seeds), _ = map_leaves(objective.backward.arguments, playback.value_of)
    leaves = leaves_behind(roots)
    with _gradients_set_aside(leaves), objective.backward.ambient.restored(), contextlib.ExitStack() as hooks:
        for leaf in leaves:
            if isinstance(leaf, nn.Parameter):
                hooks.enter_context(leaf.register_hook(receive))
        torch.autograd.backward(roots, seeds)


@contextlib.contextmanager
def _gradients_set_aside(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    gradients = [tensor.grad for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.grad = None
        yield
    finally:
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = gradient
