"""Lets the ranks of a distributed run decide together."""

from __future__ import annotations

import torch.distributed as dist

from tb_nanplugin._adapters.torch.votes import LONG_PATIENCE_SECONDS, Assembly, ProcessGroup
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.protocol import Core, NonFiniteError, Replayer

_APART = "the ranks act apart"
"""The topic of the one warning."""


class Ranks:
    """The ranks that train one model vote here, so that all drop a step, halt or replay together.

    Where some do not vote, each of the others goes by what it has seen itself.
    """

    def __init__(self, core: Core) -> None:
        self.count = 1
        self._core = core
        self._halt: NonFiniteError | bool = False
        self._assembly: Assembly | None = None

    @property
    def several(self) -> bool:
        return self.count > 1

    def join(self, group: ProcessGroup | None = None, replays_together: bool = False) -> None:
        """`group`: the ranks that train one model, or None for all. Call it before the first backward pass."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return
        self._core.join(dist.get_rank(), dist.get_world_size())
        self.count = dist.get_world_size(group)
        if self.several and (self._core.guard.is_on or replays_together):
            with self._core.contained("the ranks cannot vote"):
                self._assembly = Assembly(group or dist.group.WORLD)

    def largest(self, *numbers: int, patience: float | None = None) -> list[int] | None:
        """Of each over all ranks, which must call this at the same point of the step. None if some do not."""
        if not self.several:
            return list(numbers)
        if self._assembly is None:
            return None
        largest = self._assembly.largest(numbers, patience)
        if self._assembly.failure:
            self._act_apart(self._assembly.failure)
        return largest

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has set it."""
        return [bool(flag) for flag in self.largest(*flags) or flags]

    def observe(self, step: Step, replayer: Replayer | None, together: bool = True) -> bool:
        """`Core.observe`, but no rank ends its loop alone, since the others would wait for it for ever.

        Unless all ranks are sure to be here `together`, a halt waits for the next step at which they are.
        """
        if not (self.several and self._core.guard.is_on):
            return self._core.observe(step, replayer)
        try:
            stops = self._core.observe(step, replayer)
            self._halt = self._halt or stops
        except NonFiniteError as error:
            self._halt = self._halt or error
        return together and self.agree_to_halt(step.update == "dropped")

    def agree_to_halt(self, is_dropped: bool = False) -> bool:
        """At the end of a step. Returns whether to stop."""
        if not (self.several and self._core.guard.is_on):
            return False
        halts = self.largest(bool(self._halt), patience=LONG_PATIENCE_SECONDS)
        own, self._halt = self._halt, False
        if halts is None and (own or is_dropped):
            self._act_apart("another rank has ended its loop")
        if isinstance(own, NonFiniteError):
            raise own
        if own and halts is None:
            raise NonFiniteError(
                'a step was harmful, and on_nan="stop" cannot end the loops of the ranks that do not vote. '
                "Watch on every rank with the same options, and let all take the same number of steps"
            )
        return bool(halts and halts[0]) and (own or self._core.halt_with_others())

    def leave(self) -> None:
        assembly, self._assembly = self._assembly, None
        if assembly:
            with self._core.contained("the other ranks could not be told that this one has stopped watching"):
                assembly.leave()

    def _act_apart(self, reason: str) -> None:
        loss = "on_nan acts on this rank alone" if self._core.guard.is_on else "there will be no replay"
        self._core.narrow(f"{loss}, since {reason}", _APART)
