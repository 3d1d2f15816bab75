"""An ordinary step is only a tripwire. When that finds something bad, the pass is run again and read in full."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from torch import nn

from tb_nanplugin._adapters.torch.observe.attention import Attention
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Depth, Objective, Stage
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.replay.playback import has_scripted_weights
from tb_nanplugin._adapters.torch.replay.replayer import StepReplayer
from tb_nanplugin._adapters.torch.replay.rereading import Rereading
from tb_nanplugin._adapters.torch.screen.reduction import Screening
from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.protocol import CannotReplayError, Core, looks_like_mask


class Tripwire:
    """The tripwire decides how much of a round is read. Its methods take the step's rounds so far."""

    def __init__(
        self, core: Core, variables: Variables, keeper: ReplayKeeper, ranks: Ranks, attention: Attention
    ) -> None:
        self._core, self._variables, self._inventory = core, variables, variables.inventory
        self._keeper, self._ranks, self._attention = keeper, ranks, attention
        self._has_checked_models = False

    def set_for(self, round_: Round, split: Split) -> None:
        """Before anything of the round is read."""
        schedule = self._core.schedule
        if round_.depth is not Depth.UNDECIDED:
            return
        if not schedule.is_always and (self._inventory.refresh_if_rebuilt() or not self._has_checked_models):
            self._has_checked_models = True
            if self._keeper.refusal or not self._can_rerun_models():
                schedule.read_everything()
            round_.read_in_full(True)
        else:
            round_.read_in_full(schedule.is_due(split, self._core.steps.current))

    def recall(self, round_: Round) -> None:
        """Its pass has run already, with no hook inside."""
        if round_.depth is Depth.UNDECIDED:
            self._inventory.refresh_if_rebuilt()
            round_.read_in_full(False)

    def learn_from(self, rounds: Sequence[Round]) -> None:
        """A loop whose passes cannot be run again faithfully must be read as it goes."""
        for round_ in rounds:
            is_compiled = any(part.is_compiled for part in round_.micro_batches)
            is_partial = round_.tape.has_gap or any(objective.hides_graph for objective in round_.objectives)
            if round_.tape.flaw or is_compiled or is_partial:
                self._core.schedule.read_everything()

    def follow_up(self, rounds: Sequence[Round], others: Sequence[Screening] = ()) -> None:
        """When the last round's readings have been fetched, and `others` that are not in its ledger."""
        round_ = rounds[-1]
        if round_.depth is not Depth.TRIPWIRE or not self._is_tripped(round_, others):
            return
        round_.trip()
        is_call = round_.call_number is not None and round_.stage is Stage.EMPTY
        if self._variables.dead or self._core.schedule.is_harm_open_in("validation" if is_call else "train"):
            return
        objective = next((each for each in round_.objectives if each.is_bad), None)
        parts = {call: part for each in rounds for part in each.micro_batches for call in part.glimpses}
        again = Rereading(self._core, self._inventory, self._variables.screen, parts)
        replayer = StepReplayer(rounds, self._variables, self._keeper, self._attention)
        # The exception that ended the round is expected again.
        expected = contextlib.suppress(Exception if round_.crash else CannotReplayError)
        unplaced = self._core.contained("a step could not be run again to find its first bad module")
        with unplaced, expected, self._attention.deafened():
            again.read(replayer.playback(objective), objective)
        self._variables.screen.fetch()
        if self._came_again(rounds, objective, again):
            for each in rounds:
                each.replace_glimpses(again.outputs)
            round_.note_reread(objective, again.gradients)
        else:
            self._core.schedule.read_everything()

    def has_bad_result(self, round_: Round) -> bool:
        """Of a call, whose readings have been fetched."""
        return not all(self._is_harmless(round_, reading) for reading in round_.predictions if reading.kinds)

    def _is_tripped(self, round_: Round, others: Sequence[Screening]) -> bool:
        if not (bad := [reading for reading in (*round_.ledger.bad(), *others) if reading.kinds]):
            return round_.crash is not None
        # Another optimizer's loss may yet be computed from an output, when this update has changed the weights.
        outputs_count = len(self._inventory.optimizers) > 1 or not round_.objectives
        results = round_.results if round_.call_number else []
        outputs = [r for r in bad if r.place.role == "output" and outputs_count and not self._is_harmless(round_, r)]
        return (
            round_.crash is not None
            or any(reading.place.role in ("loss", "gradient") for reading in bad)
            or any(reading.place.role == "state" and self._variables.is_new(reading) for reading in bad)
            or any(reading in results or not looks_like_mask("output", reading.kinds) for reading in outputs)
        )

    def _is_harmless(self, round_: Round, reading: Screening) -> bool:
        return self._core.is_harmless(round_.ledger.tensor_of(reading), reading.kinds)

    def _came_again(self, rounds: Sequence[Round], objective: Objective | None, again: Rereading) -> bool:
        glimpses = [item for each in rounds for part in each.micro_batches for item in part.glimpses.items()]
        for call, readings in glimpses:
            bad_again = {reading.place for reading in again.outputs.get(call, ()) if reading.kinds}
            if call in again.outputs and any(r.kinds and r.place not in bad_again for r in readings):
                return False
        if objective is None:
            return bool(again.outputs)
        if again.gradients is None or any(reading.kinds for _, reading in objective.losses):
            return any(reading.kinds for reading in again.losses)
        # What the tripwire has read was reduced across the ranks, so this rank's own gradients may well be sound.
        return any(reading.kinds for reading in again.gradients) or (self._ranks.several and bool(again.gradients))

    def _can_rerun_models(self) -> bool:
        modules = self._inventory.outputs
        has_collectives = self._inventory.sharded or any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        return not (has_collectives or has_scripted_weights(modules))
