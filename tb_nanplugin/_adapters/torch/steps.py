"""Looks at a step before its update, keeps a harmful update out, and hands the finished step to the session."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch.names import Inventory, place
from tb_nanplugin._adapters.torch.observe.compiled import UNSEEN_IN_COMPILED
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.slots import SlotSchedule
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.replay.replayer import replay_round
from tb_nanplugin._adapters.torch.replay.tape import Tape
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import Screen
from tb_nanplugin._adapters.torch.setting import accelerators_among, describe_devices, describe_training, updates_so_far
from tb_nanplugin._records.kinds import INFINITE
from tb_nanplugin._records.model import Replay, Spell, Update
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.session import Session

PREDICTIONS = place("predictions", "metric", "metric", expected=INFINITE)
"""What a validation pass returned, where no loss shows whether that was sound."""

_FOUND_INF = place("found_inf", "state", "update")
_SHARDED = "each rank holds only a shard of the weights, and a replay joins no collective"


class StepReporter:
    deafened: Callable[[], AbstractContextManager[None]]
    """The tap's, which is made after this."""

    def __init__(self, session: Session, inventory: Inventory, stop: Callable[[], None], counts_steps: bool) -> None:
        self.ranks = Ranks(session)
        self.epoch: int | None = None
        self.batch: int | None = None
        self._session, self._inventory, self._stop = session, inventory, stop
        self._counts_steps = counts_steps
        self._screen = Screen()
        self._variables = Variables(inventory, self._screen)
        self._slots = SlotSchedule()
        self._accelerators: list[torch.device] = []
        self._no_replay: str | None = None
        self._armed = session.options.replay is not False
        self._started = self._described = self._compiled_step = False
        self._interleaved = True
        self._buffers_after_step: dict[str, torch.Tensor] | None = None

    def start(self, called: nn.Module | None) -> None:
        """At the first call, not at `watch`: the model may be moved, wrapped or loaded in between."""
        if self._started:
            return
        self._started = True
        session, inventory = self._session, self._inventory
        inventory.refresh()
        parallel = (m for m in (called, *inventory.models) if isinstance(m, nn.parallel.DistributedDataParallel))
        self.ranks.join(next((module.process_group for module in parallel), None))
        if self._counts_steps and session.options.initial_step is None and inventory.optimizers:
            session.step = updates_so_far(inventory.optimizers[-1])
        self._accelerators += accelerators_among(weight for _, weight in inventory.weights())
        session.describe(describe_devices(self._accelerators, self.ranks.count))
        if self._armed and inventory.sharded:
            self._no_replay = _SHARDED
            session.warn_once(f"there will be no replay, so no op or line will be named: {_SHARDED}")
        elif self._armed and not session.arms_replay(self._variables.weight_bytes()):
            self._no_replay = "a copy of the weights is over the budget; pass replay=True to spend it"
        self._armed &= self._no_replay is None
        self._observe_initial()

    def new_round(self) -> Round:
        return Round(self._screen, Tape(self._accelerators, copies=self._armed))

    def hold_buffers(self, round_: Round) -> None:
        round_.tape.copies &= self._armed
        if self._buffers_after_step is not None:
            round_.buffers_before = self._buffers_after_step
        elif self._armed or self._session.options.guards:
            round_.buffers_before = self._variables.copy_buffers()

    def enter_compiled_step(self) -> None:
        self._compiled_step = True
        self._session.warn_once(
            "the model is called from inside a compiled function, so the loss's targets and code cannot be seen and "
            "there will be no replay. Compile the model instead of the whole step to have both",
            UNSEEN_IN_COMPILED,
        )

    def warn_of_endless_step(self, passes: int) -> None:
        self._session.warn_once(
            f"the model has run {passes:,} times without a step of the optimizer, so steps are miscounted. Pass the "
            "optimizer that steps last as the last one, and evaluate under torch.no_grad()"
        )

    def allows_update(self, round_: Round, optimizer: Any) -> bool:
        """The step's first transfer. Only a step that looks bad pays for a copy of the weights."""
        options, optimizers = self._session.options, self._inventory.optimizers
        self._slots.before_update(optimizer)
        if round_.updates:
            self._interleaved = not round_.checked
        # A fused optimizer is called even when the loss scaler wants the step skipped, and is told so.
        found_inf = getattr(optimizer, "found_inf", None)
        overflow = self._screen.read(_FOUND_INF, found_inf) if isinstance(found_inf, torch.Tensor) else None
        if not round_.checked:
            self._variables.read_buffers(round_.ledger)
            round_.checked = True
            if (
                self._armed
                and not options.guards
                and self._interleaved
                and not round_.updates
                and optimizer is not optimizers[-1]
            ):
                round_.weights_at_start = self._variables.copy_weights(optimizer)  # Saves a GAN a third transfer.
            elif options.guards or self._armed or overflow:
                self._look(round_, optimizer, overflow)
        elif options.guards and not round_.scaled and optimizer not in round_.vetted:
            self._look(round_, optimizer, overflow)
        wanted = options.capsule or (round_.suspect and not self._variables.dead)
        if wanted and self._armed and not round_.weights_before and not round_.dropped:
            round_.weights_before = self._variables.copy_weights()
        return not round_.dropped

    def prepare_for_unseen_update(self, round_: Round) -> None:
        """With no optimizer to hook, the weights may change at any moment after the backward pass."""
        if self._armed and not self._variables.dead:
            self._screen.fetch()
            if round_.ledger.bad():
                round_.weights_before = self._variables.copy_weights()

    def read_update(self, round_: Round, optimizer: Any) -> None:
        round_.updated |= self._variables.read_weights(round_.ledger, optimizer)
        if not self.ranks.several and self._slots.can_wait(optimizer, round_, self._session.step):
            round_.unread_slots.append(optimizer)
        else:
            self._variables.read_slots(round_.ledger, optimizer)
        round_.updates += 1
        round_.awaits_update = False

    def finish_step(self, round_: Round, together: bool) -> None:
        guards, variables = self._session.options.guards, self._variables
        self.start(None)
        if not round_.checked:
            round_.read_scalars()
            variables.read_buffers(round_.ledger)
        variables.read_others(round_.ledger, round_.updated, even_unchanged=round_.suspect or not round_.updates)
        self._screen.fetch()
        if round_.unread_slots and any(reading.place.role == "weight" for reading in round_.ledger.bad()):
            for optimizer in round_.unread_slots:
                variables.read_slots(round_.ledger, optimizer)
            self._screen.fetch()
        harmed = self._is_harmed(round_)
        if guards and not round_.checked:
            round_.dropped |= self.ranks.any(harmed)[0] if together else harmed
            round_.received |= round_.dropped and not harmed and not round_.updates
        if round_.dropped:
            with self._session.contained("the buffers of a dropped step could not be put back"):
                self._undo_forward(round_)
        elif self.ranks.several and not variables.dead:
            round_.received = self._came_from_others(round_)
        variables.accept(round_.ledger)
        if self._compiled_step and guards:  # Such a step is heard of only when it has changed the buffers.
            self._buffers_after_step = variables.copy_buffers()
        if not self._described:
            self._described = True
            self._session.describe(describe_training(self._inventory, round_))
        update: Update = "dropped" if round_.dropped else "scaler_skipped" if round_.scaler_skipped else "applied"
        step = self._step(round_, update=update, epoch=self.epoch, batch=self.batch, received=round_.received)
        step.slots_clean_at = round_.slots_clean_at
        try:
            if self.ranks.observe(step, self._replayer(round_), together):
                self._stop()
        finally:
            self._session.step = step.number + 1

    def finish_validation(self, round_: Round) -> None:
        if not round_.scalars:
            for reading in round_.predictions:
                round_.ledger.add(self._screen.repeat(PREDICTIONS, reading))
        round_.read_scalars()
        self._screen.fetch()
        if self._session.observe(self._step(round_, split="validation", epoch=self.epoch), self._replayer(round_)):
            self._stop()

    def _observe_initial(self) -> None:
        ledger = Ledger()
        self._variables.read_others(ledger, set(), even_unchanged=True)
        for optimizer in self._inventory.optimizers:
            self._variables.read_slots(ledger, optimizer)
        self._variables.read_buffers(ledger)
        self._screen.fetch()
        self._variables.accept(ledger)
        self._session.observe_initial(ledger.to_step(self._session.step))

    def _look(self, round_: Round, optimizer: Any, overflow: Any) -> None:
        guards, optimizers = self._session.options.guards, self._inventory.optimizers
        # A scaler will deal with the gradients of the optimizers that come later.
        coming = [optimizer] if round_.scaled or self._interleaved else optimizers[optimizers.index(optimizer) :]
        round_.vetted += coming
        final = self._variables.read_gradients(coming) if guards else []
        self._screen.fetch()
        harmed = self._is_harmed(round_)
        raw = any(reading.kinds for objective in round_.objectives for reading in objective.gradients)
        round_.suspect |= harmed or raw
        round_.scaler_skipped = overflow is not None and overflow.magnitude != 0
        if guards:
            spoiled = [] if round_.scaler_skipped else [reading for reading in final if reading.kinds]
            drop, born_somewhere = self.ranks.any(harmed or bool(spoiled), harmed or raw)
            round_.dropped |= drop
            round_.received = drop and not (harmed or raw) and (born_somewhere or not spoiled)
            if drop and not born_somewhere:
                round_.ledger.stretches[-1] += spoiled

    def _is_harmed(self, round_: Round) -> bool:
        bad = round_.ledger.bad()
        round_.spoiled_buffers = {r.place.name for r in bad if r.place.role == "state" and self._variables.is_new(r)}
        return bool(round_.spoiled_buffers) or any(reading.place.role == "loss" for reading in bad)

    def _undo_forward(self, round_: Round) -> None:
        self._variables.restore_buffers(round_.buffers_before or {})
        bad = round_.ledger.bad()
        if any(reading.place.role in ("loss", "gradient") for reading in bad):  # Else only the buffers show the harm.
            for reading in bad:
                if reading.place.role == "state" and reading.place.name in round_.spoiled_buffers:
                    reading.kinds = 0

    def _came_from_others(self, round_: Round) -> bool:
        """Whether this rank's own pass was sound, and the reduced gradients were not."""
        bad = round_.ledger.bad()
        if not any(reading.place.role in ("weight", "slot") and self._variables.is_new(reading) for reading in bad):
            return False
        if any(reading.place.role in ("loss", "gradient") for reading in bad):
            return False
        reduced = self._variables.read_gradients(self._inventory.optimizers)
        self._screen.fetch()
        return any(reading.kinds for reading in reduced)

    def _step(self, round_: Round, **fields: Any) -> Step:
        return round_.ledger.to_step(self._session.step, batch_size=round_.batch_size, **fields)

    def _replayer(self, round_: Round) -> Callable[[Spell], Replay]:
        def replay(spell: Spell) -> Replay:
            if reason := self._no_replay or round_.tape.flaw:
                return Replay("unavailable", reason)
            with self.deafened():
                return replay_round(self._session, self._inventory, round_, spell, self._accelerators)

        return replay
