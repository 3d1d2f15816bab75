"""Chooses what to run again of a step, and with which values."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.capsules.saving import Earlier, step_contents
from tb_nanplugin._adapters.torch.observe.attention import Attention
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Fate, Objective
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.optimizers import is_bad_rate
from tb_nanplugin._adapters.torch.replay import sandbox
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.replay.playback import Playback
from tb_nanplugin._adapters.torch.replay.schedules import schedule_frames
from tb_nanplugin._adapters.torch.replay.search import BirthSearch
from tb_nanplugin._adapters.torch.replay.tape import Given, Result, TapedCall, ancestors
from tb_nanplugin._adapters.torch.replay.tracer import PLUMBING
from tb_nanplugin._adapters.torch.replay.update import BAD_BEFORE_UPDATE, UpdateSearch
from tb_nanplugin._records.model import LEARNING_RATE, Replay, Role, Spell
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, Rerun, StepContents
from tb_nanplugin._watch.replay.lineage import Value

_TAKES_FROM_STREAM = "`forward` takes from an iterator or a queue, which cannot be put back"


class StepReplayer:
    """The replayer of one step. Make it before the step's readings are accepted, which tells what is newly bad."""

    def __init__(
        self, rounds: Sequence[Round], variables: Variables, keeper: ReplayKeeper, attention: Attention
    ) -> None:
        self._rounds, self._variables, self._keeper, self._attention = rounds, variables, keeper, attention
        self._inventory = variables.inventory
        self._spoiled = [reading.place for each in rounds for reading in each.ledger.bad() if variables.is_new(reading)]

    def rerun(self, inquiry: Inquiry) -> Rerun:
        if inquiry.traces("learning_rate"):
            return self._blame_rate(inquiry)
        index, objective = self._harmed_part(inquiry)
        round_ = self._rounds[index]
        if inquiry.is_in_update and not self._keeper.refusal:
            updated = self._round_that_read(inquiry.spell.tensor.name)
            if objective is None or updated < index:
                return self._search_update(inquiry, self._rounds[updated])
        if inquiry.spell.tensor.role == "gradient" and inquiry.spell.tensor.phase == "update":
            raise CannotReplayError(BAD_BEFORE_UPDATE)
        calls, values = self._recipe(index, objective)
        streams = [call.attributes for call in calls if call.attributes and call.attributes.streams]
        if streams and (not self._keeper.is_last_step(self._rounds) or any(each.takes_from_queue for each in streams)):
            raise CannotReplayError(_TAKES_FROM_STREAM)
        spoiled_state = {where.name for where in self._spoiled if where.role == "state"}

        def play(keeps_graph: bool) -> tuple[BirthSearch, Replay | None]:
            playback = Playback(self._inventory, calls, values, self._keeper.accelerators)
            search = BirthSearch(self._inventory, inquiry, playback)
            with self._attention.deafened(), contextlib.nullcontext() if keeps_graph else sandbox.without_graph():
                return search, search.find(objective, round_.crash, spoiled_state)

        needs_graph = bool(round_.crash or streams) or bool(objective and not any(r.kinds for _, r in objective.losses))
        try:
            search, birth = play(needs_graph)
        except RuntimeError as error:
            if needs_graph or isinstance(error, torch.OutOfMemoryError):
                raise
            search, birth = play(keeps_graph=True)  # The pass itself takes a derivative.
        compiled = any(part.is_compiled for part in round_.micro_batches)
        if streams or search.met_unsaved_state:
            return Rerun(birth, "`forward` changes state that was not saved", compiled)
        return Rerun(birth, self._doubt(round_, calls, inquiry.spell), compiled)

    def contents(self, spell: Spell) -> StepContents:
        is_in_update = spell.tensor.phase == "update" and spell.tensor.role != "gradient"
        index, objective = self._first_bad(spell.reached)
        if is_in_update and (objective is None or self._round_that_read(spell.tensor.name) < index):
            index = self._round_that_read(spell.tensor.name)
            objective = next(reversed(self._rounds[index].objectives), None)
        calls, values = self._calls(index, objective), self._values(index)
        has_updated = any(each.fate is Fate.APPLIED for each in self._rounds[:index])
        earlier = Earlier(values, self._rounds[index].kept.variables, not self._lost_weight(index, values), has_updated)
        playback = Playback(self._inventory, calls, values, self._keeper.accelerators)
        with self._attention.deafened():
            return step_contents(self._inventory, playback, _given(calls), earlier)

    @property
    def _refusal(self) -> str | None:
        return self._keeper.refusal

    def playback(self, objective: Objective | None) -> Playback:
        """Of the last round: what leads to this loss, and the passes whose inner modules were not read."""
        round_ = self._rounds[-1]
        unread = [call for part in round_.micro_batches if not part.is_let_go for call in part.glimpses]
        calls, values = self._recipe(len(self._rounds) - 1, objective, unread)
        if any(call.attributes and call.attributes.streams for call in calls):
            raise CannotReplayError(_TAKES_FROM_STREAM)
        return Playback(self._inventory, calls, values, self._keeper.accelerators)

    def _blame_rate(self, inquiry: Inquiry) -> Rerun:
        round_ = self._rounds[self._round_that_read(LEARNING_RATE)]
        if (call := round_.kept.update) is None:
            raise CannotReplayError(self._keeper.refusal)
        rate = np.array(next(float(group["lr"]) for group in call.groups if is_bad_rate(group.get("lr"))))
        value, lineage = Value(LEARNING_RATE, rate.dtype.name, True, lambda: rate), inquiry.lineage(PLUMBING)
        with self._attention.deafened():
            lineage.give(value, LEARNING_RATE, "learning_rate", frames=schedule_frames(call.optimizer))
        return Rerun(lineage.blame([value]), includes_update=True)

    def _search_update(self, inquiry: Inquiry, round_: Round) -> Rerun:
        harmed = inquiry.spell.tensor
        name, _, slot = harmed.name.rpartition(".") if harmed.role == "slot" else (harmed.name, "", "")
        weight, call = self._inventory.weight_named(name), round_.kept.update
        if call is None or weight is None or id(weight) not in round_.updated or id(weight) in self._variables.written:
            return Rerun()
        held = round_.kept.variables or round_.protection.copy
        search = UpdateSearch(call, inquiry, name, weight, slot or None, held)
        with self._attention.deafened():
            return search.find(self._keeper.accelerators)

    def _round_that_read(self, name: str) -> int:
        """The index of the first in which this variable was bad."""
        bad = ((index, r.place) for index, each in enumerate(self._rounds) for r in each.ledger.bad())
        return next((index for index, at in bad if at.name == name and at.phase == "update"), 0)

    def _harmed_part(self, inquiry: Inquiry) -> tuple[int, Objective | None]:
        return self._first_bad([role for role in ("loss", "gradient") if inquiry.traces(role)])

    def _first_bad(self, roles: Sequence[Role]) -> tuple[int, Objective | None]:
        """The round, by its index, and the loss from which the harm came."""
        for index, round_ in enumerate(self._rounds):
            for objective in round_.objectives:
                if "loss" in roles and any(reading.kinds for _, reading in objective.losses):
                    return index, objective
                if {"gradient", "weight", "slot"} & set(roles) and any(r.kinds for r in objective.gradients):
                    return index, objective
        if self._rounds[-1].crash:
            return len(self._rounds) - 1, None
        spoiling = (i for i, each in enumerate(self._rounds) for r in each.ledger.bad() if r.place in self._spoiled)
        return next(spoiling, 0), None

    def _recipe(
        self, index: int, objective: Objective | None, also: Sequence[TapedCall] = ()
    ) -> tuple[list[TapedCall], dict[int, torch.Tensor]]:
        calls, values = self._calls(index, objective, also), self._values(index)
        if name := self._lost_weight(index, values):
            raise CannotReplayError(f"{name} has changed during the step, and no copy was kept from before it")
        return calls, values

    def _calls(self, index: int, objective: Objective | None, also: Sequence[TapedCall] = ()) -> list[TapedCall]:
        if reason := self._refusal or self._rounds[index].tape.flaw:
            raise CannotReplayError(reason)
        calls = _needed_calls(self._rounds[index], objective, also)
        if not all(source.is_held for source in _given(calls)):
            raise CannotReplayError("it goes on from an earlier micro-batch, whose inputs were not held")
        if not all(source.is_unchanged for source in _given(calls)):
            raise CannotReplayError("an input that could not be copied has been overwritten since")
        return calls

    def _lost_weight(self, index: int, values: dict[int, torch.Tensor]) -> str | None:
        """The first that is not to be had as it was when a round began."""
        changed = {weight for each in self._rounds[index:] if each.fate is Fate.APPLIED for weight in each.updated}
        is_undone = any(each.protection.left is not None for each in self._rounds)
        for name, weight in self._inventory.weights():
            is_spoiled = not is_undone and any(at.name == name and at.role == "weight" for at in self._spoiled)
            is_updated = id(weight) in changed and weight.requires_grad
            if (is_updated or (is_spoiled and id(weight) not in self._variables.written)) and id(weight) not in values:
                return name
        return None

    def _values(self, index: int) -> dict[int, torch.Tensor]:
        """By id, the variables that have changed since a round began."""
        values: dict[int, torch.Tensor] = {}
        for round_ in reversed(self._rounds[index:]):
            state = round_.kept.recent_state or round_.kept.state or {}
            values |= round_.kept.variables.buffers if round_.kept.variables else {}
            values |= {id(tensor): state[name] for name, tensor in self._inventory.state() if name in state}
        return values

    def _doubt(self, round_: Round, calls: list[TapedCall], spell: Spell) -> str | None:
        weight, given = self._inventory.weight_named(spell.tensor.name), _given(calls)
        if spell.tensor.role == "gradient" and weight is not None and internals.gradient_hook_count(weight) > 1:
            return "this weight's gradient passes through a hook, which a replay does not call"
        if not calls or round_.tape.has_gap or any(source.hides_graph for source in given):
            return "part of it ran where it cannot be seen, as in a compiled or custom function outside the model"
        if any(call.has_objects for call in calls):
            return "the model was given an object, whose state may not be the same"
        if any(call.is_pass and call.attributes is None for call in calls):
            return "the modules' attributes from before the pass were not held"
        passes = _held_passes(round_)
        if passes and passes[0] not in calls and self._inventory.state():
            return "earlier passes of the step may have changed the buffers"
        if self._variables.written:
            return "the loop writes to the weights outside their update"
        return None


def _needed_calls(round_: Round, objective: Objective | None, also: Sequence[TapedCall]) -> list[TapedCall]:
    """Only what leads to the harm: a metric object that the loop also called must not count the batch twice."""
    taped = round_.tape.calls
    sources = [source for source, _ in objective.losses] if objective else []
    sources += objective.backward.sources if objective and objective.backward else []
    sources += [round_.crash.culprit] if round_.crash and round_.crash.culprit else []
    needed = set(ancestors(source.call for source in sources if isinstance(source, Result)))
    if not any(call.is_pass for call in needed):
        needed.update(ancestors(_held_passes(round_)))
    needed.update(ancestors(also))
    last = max((index for index, call in enumerate(taped) if call in needed), default=-1)
    for call in taped[:last]:  # A write through a view changes a result without being among its ancestors.
        target = call.sources[0] if call.in_place else None
        if isinstance(target, Result) and not needed.isdisjoint(ancestors([target.call])):
            needed.update(ancestors([call]))
    return [call for call in taped if call in needed]


def _held_passes(round_: Round) -> list[TapedCall]:
    return [call for part in round_.micro_batches if not part.is_let_go for call in part.calls]


def _given(calls: list[TapedCall]) -> list[Given]:
    return list(dict.fromkeys(source for call in calls for source in call.sources if isinstance(source, Given)))
