"""Holds what a replay will need, as far as the core's policy and the memory allow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.nn.parameter import is_lazy

from tb_nanplugin._adapters.torch.names import is_fully_sharded
from tb_nanplugin._adapters.torch.observe.compiled import UNSEEN_IN_COMPILED
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.optimizers import Optimizer
from tb_nanplugin._adapters.torch.replay.tape import Tape
from tb_nanplugin._adapters.torch.replay.trail import Trail
from tb_nanplugin._adapters.torch.replay.update import UpdateCall
from tb_nanplugin._adapters.torch.setting import accelerators_among
from tb_nanplugin._adapters.torch.snapshot import UpdateCopy
from tb_nanplugin._watch.protocol import Core, describe_error

_SHARDED = "each rank holds only a shard of the weights, and a replay cannot run collective ops"
_ALONE = "under fully_shard the ranks replay together, which they can do only just before an optimizer steps"


class ReplayKeeper:
    """The keeper makes the tapes, and copies a round's state and weights."""

    def __init__(self, core: Core, variables: Variables) -> None:
        self.is_armed = core.replays.wanted
        self.is_joint = False
        """The ranks replay together, and `refusal` is why one cannot do so alone."""
        self.refusal: str | None = None
        self.accelerators: list[torch.device] = []
        """One list for good, since the first tape is made before `start`."""
        self.trail = Trail(self.accelerators)
        self._core, self._variables = core, variables
        self._keeps_variables = core.replays.saves_capsules and core.schedule.is_always
        """The user has asked for that with `every=1`."""
        self._is_compiled_whole = False
        self._state_after_step: Mapping[str, torch.Tensor] | None = None

    def start(self) -> None:
        inventory = self._variables.inventory
        self.accelerators += accelerators_among(weight for _, weight in inventory.weights())
        self.is_joint = self._core.replays.wanted and any(map(is_fully_sharded, inventory.models))
        if self.is_joint:
            self.refusal = _ALONE
            return
        held_bytes = self._variables.weight_bytes() if self._keeps_variables else 0
        self.refusal = self._core.replays.refusal(held_bytes, _SHARDED if inventory.sharded else None)
        self.is_armed = self.refusal is None

    def new_tape(self) -> Tape:
        is_weight = self._variables.inventory.is_weight
        return Tape(self.accelerators, is_weight, self.trail.history_of, self._core.replays.budget_bytes, self.is_armed)

    def keep_state(self, round_: Round) -> None:
        round_.tape.copies &= self.is_armed
        if self._state_after_step is not None:
            round_.keep_state(self._state_after_step)
        elif self.is_armed or self._core.guard.is_on:
            with self._copying(round_, "the buffers"):
                round_.keep_state(self._variables.state_copier.copy())

    def is_last_step(self, rounds: Sequence[Round]) -> bool:
        """Then a replay cannot change what comes after it."""
        return bool(rounds[-1].crash) or (self._core.guard.halts and any(r.protection.is_dropped for r in rounds))

    def enter_compiled_step(self) -> None:
        self._is_compiled_whole = True
        self._core.narrow(
            "the model is called from inside a compiled function, so the loss's targets and code cannot be seen and "
            "there will be no replay. Compile the model instead of the whole step to have both",
            UNSEEN_IN_COMPILED,
        )

    def end_step(self) -> None:
        """A step that is compiled whole is heard of only when it has changed the state, so that is copied now."""
        if self._is_compiled_whole and self._core.guard.is_on:
            self._state_after_step = self._variables.state_copier.copy()

    def keep_update(self, round_: Round, optimizer: Optimizer) -> None:
        if self.is_armed:
            round_.keep_update(UpdateCall(optimizer))

    def keep_variables(self, round_: Round) -> None:
        """For the capsule of an update that goes wrong. Any other is saved before the update, like a replay."""
        if self.is_armed and self._keeps_variables and not self.is_joint and not round_.kept.variables:
            with self._copying(round_, "the weights"):
                copy = UpdateCopy({})
                copy.hold(weight for weight in self._variables.trained().tensors if not is_lazy(weight))
                for optimizer in self._variables.inventory.optimizers:
                    copy.hold_optimizer(optimizer)
                round_.keep_variables(copy)

    def let_go_of_sound_micro_batches(self, round_: Round) -> None:
        """As the next one begins. A replay will start from the state as it is now."""
        if not (self.is_armed and self._keeps_variables):
            with self._copying(round_, "the buffers"):
                round_.let_go(self._variables.state_copier.copy() if self.is_armed else None, self._core.guard.is_on)

    @contextlib.contextmanager
    def _copying(self, round_: Round, what: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            round_.tape.spoil(f"{what} from before the step could not be copied ({describe_error(error)})")
