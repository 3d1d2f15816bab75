"""Hands each finished step to the core."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from torch import nn

from tb_nanplugin._adapters.torch.guard import UpdateGuard, left_by, update_of
from tb_nanplugin._adapters.torch.observe.attention import UNREAD, Attention
from tb_nanplugin._adapters.torch.observe.micro_batches import part_of
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Depth
from tb_nanplugin._adapters.torch.observe.sequences import positions_of
from tb_nanplugin._adapters.torch.observe.tripwire import Tripwire
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.optimizers import updates_so_far
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.replay.replayer import StepReplayer
from tb_nanplugin._adapters.torch.replay.sharded import JointReplayer
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import Screening
from tb_nanplugin._adapters.torch.setting import device_setting, training_setting
from tb_nanplugin._records.model import VARIABLE_ROLES, BatchPart
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.protocol import Core, Inquiry

_NOT_REPLAYED = "the step could not be run again before its update"


class Trainer(Protocol):
    """A trainer numbers its steps, and has its own way to stop."""

    epoch: int | None
    batch: int | None
    helpers: Mapping[str, nn.Module]
    """The models that it runs beside the trained one, by name."""

    def stop(self) -> None: ...

    def admits(self, module: nn.Module) -> bool:
        """Whether a module that the loop calls is a model, and not the loop's own code."""


class StepCount(NamedTuple):
    """Where a step stands in its run."""

    number: int
    epoch: int | None = None
    batch: int | None = None


class StepReporter:
    """The reporter turns rounds into `Step`s, and applies the core's answer."""

    def __init__(
        self,
        core: Core,
        variables: Variables,
        guard: UpdateGuard,
        keeper: ReplayKeeper,
        ranks: Ranks,
        attention: Attention,
        tripwire: Tripwire,
        trainer: Trainer | None,
    ) -> None:
        self.has_started = False
        self._core, self._variables, self._guard, self._keeper = core, variables, guard, keeper
        self._ranks, self._attention, self._trainer = ranks, attention, trainer
        self._stop = trainer.stop if trainer else core.leave_loop
        self._tripwire = tripwire
        self._is_described = False

    @property
    def votes(self) -> bool:
        """Whether the ranks meet in each step."""
        return self._ranks.several and self._core.guard.is_on

    def start(self, called: nn.Module | None = None) -> None:
        """At the first call, not at `watch`: the model may be moved, wrapped or loaded in between."""
        if self.has_started:
            return
        self.has_started = True
        core, variables, inventory = self._core, self._variables, self._variables.inventory
        inventory.refresh()
        parallel = (m for m in (called, *inventory.models) if isinstance(m, nn.parallel.DistributedDataParallel))
        self._keeper.start()
        self._ranks.join(next((module.process_group for module in parallel), None), self._keeper.is_joint)
        if self._trainer is None:
            core.steps.resume(max(map(updates_so_far, inventory.optimizers), default=0))
        core.describe(device_setting(self._keeper.accelerators, self._ranks.count))
        if any(device.type == "xla" for device in self._keeper.accelerators):
            core.narrow("torch_xla is not tested. Each reading cuts its graph and waits for it, so steps will be slow")
        ledger = Ledger()
        ledger.extend(readings := variables.read_all())
        variables.accept(readings)
        variables.constants.note_initial(readings)
        # A buffer is known to be constant only when a step has left it alone.
        is_frozen = variables.constants.began_with_nan
        step = ledger.to_step(core.steps.current, is_constant=lambda at: at.role == "weight" and is_frozen(at))
        core.observe_initial(step)

    def count_step(self, rounds: Sequence[Round], is_late: bool) -> StepCount:
        """As a step ends. `is_late`: the loop may have noted its next batch already."""
        ended = (sum(each.ended_micro_batches for each in rounds) or None) if is_late else None
        count = self._count(self._core.steps.take("train", ended), self._trainer.batch if self._trainer else None)
        self._guard.release(rounds)
        self._tripwire.learn_from(rounds)
        return count

    def halt_with_others(self) -> None:
        """In the place of a step that this rank hands over later."""
        if self._ranks.agree_to_halt():
            self._stop()

    def report_step(self, rounds: Sequence[Round], count: StepCount, together: bool) -> None:
        """`together`: all ranks come here."""
        core, step = self._core, None
        with core.reading(UNREAD, count.number):
            self._variables.screen.fetch()
            received = [each.protection.is_received for each in rounds if each.protection.is_dropped]
            step = self._step(
                count,
                rounds,
                update=update_of(rounds, self._variables),
                received=all(received or [rounds[-1].protection.is_received]),
                slots_clean_at=next((each.slots_clean_at for each in rounds if each.slots_clean_at is not None), None),
            )
        if not self._is_described:
            self._is_described = True
            with core.contained("the run's setting could not be recorded"):
                core.describe(training_setting(self._variables.inventory, rounds, self._ranks.count))
        if step:
            replayer = self._replayer(rounds)
            self._accept(rounds)
            if self._ranks.observe(step, replayer, together):
                self._stop()

    def replay_ahead(self, rounds: Sequence[Round]) -> None:
        """Before an update changes the weights."""
        with self._core.contained(_NOT_REPLAYED):
            if inquiry := self._foresee(rounds):
                self._core.replay_ahead(inquiry, self._replayer(rounds))

    def replay_together(self, rounds: Sequence[Round], is_suspect: bool) -> None:
        """Every rank of a sharded model comes here before each update, whatever it has seen."""
        inquiry = None
        if is_suspect:
            with self._core.contained(_NOT_REPLAYED):
                inquiry = self._foresee(rounds)
        if inquiry and inquiry.traces("learning_rate"):  # Each rank finds its line alone.
            inquiry = None
        if (anywhere := self._ranks.largest(inquiry is not None)) and anywhere[0]:
            with self._core.contained(_NOT_REPLAYED):
                replayer = JointReplayer(rounds, self._variables, self._keeper, self._attention)
                replayer.run_with(self._ranks, inquiry)
                if inquiry:
                    self._core.replay_ahead(inquiry, replayer)

    def report_validation(self, round_: Round) -> None:
        screen, has_state = self._variables.screen, any(module.training for module in round_.passes)
        entered = round_.ledger.stretches[-1]  # A long sampling loop leaves its later passes out.
        round_.ledger.extend([reading for reading in round_.results if reading not in entered])
        round_.read_scalars()
        if has_state:  # In train mode even a pass without gradients writes it.
            round_.ledger.extend(self._variables.read_state())
        screen.fetch()
        self._tripwire.follow_up([round_])
        self._tripwire.learn_from([round_])
        spoiled = [r for r in round_.ledger.bad() if r.place.role == "state" and self._variables.is_new(r)]
        if spoiled and self._core.guard.is_on:
            self._guard.undo([round_])
        step = self._step(
            self._count(self._core.steps.take("validation"), round_.call_number),
            [round_],
            split="validation",
            results=() if round_.crash else round_.results,
        )
        replayer = self._replayer([round_])
        if has_state:
            self._accept([round_])
        if self._core.observe(step, replayer):
            self._stop()

    def _foresee(self, rounds: Sequence[Round]) -> Inquiry | None:
        step = self._step(
            self._count(self._core.steps.current, None), rounds, update=update_of(rounds, self._variables)
        )
        if inquiry := self._core.foresee(step):
            rounds[-1].note_replayed()
        return inquiry

    def _count(self, number: int, batch: int | None) -> StepCount:
        return StepCount(number, self._trainer.epoch if self._trainer else None, batch)

    def _step(self, count: StepCount, rounds: Sequence[Round], **fields: Any) -> Step:
        for round_ in rounds:
            round_.place_computed()
        ledger = Ledger()
        ledger.stretches = [stretch for round_ in rounds for stretch in round_.ledger.stretches]
        return ledger.to_step(
            count.number,
            epoch=count.epoch,
            batch=count.batch,
            left=left_by(rounds),
            part=lambda reading: _part(rounds, reading),
            is_constant=self._variables.constants.is_constant,
            is_new=self._variables.is_new,
            batch_size=rounds[0].micro_batches[0].rows,
            in_full=any(each.depth is Depth.REREAD for each in rounds) or all(each.in_full for each in rounds),
            raised=rounds[-1].crash.error if rounds[-1].crash else None,
            **fields,
        )

    def _accept(self, rounds: Sequence[Round]) -> None:
        readings = left_by(rounds) or [r for round_ in rounds for stretch in round_.ledger.stretches for r in stretch]
        self._variables.accept(readings)

    def _replayer(self, rounds: Sequence[Round]) -> StepReplayer:
        return StepReplayer(rounds, self._variables, self._keeper, self._attention)


def _part(rounds: Sequence[Round], reading: Screening) -> BatchPart:
    round_ = next(each for each in rounds if any(reading in stretch for stretch in each.ledger.stretches))
    index = next(index for index, stretch in enumerate(round_.ledger.stretches) if reading in stretch)
    parts = [part for part in round_.micro_batches if part.modules] or round_.micro_batches[:1]
    is_whole_step = not any(each.has_computed for each in rounds if each is not round_)
    part = part_of(parts, None if reading.place.role in VARIABLE_ROLES else index, is_whole_step)
    if round_.call_number and not round_.gradients and parts[0].calls and part.rows:
        positions, first_position = positions_of(parts[0].calls[-1])
        return replace(part, positions=positions, first_position=first_position)
    return part
