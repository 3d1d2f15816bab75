"""Lets the ranks of a distributed run decide together."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.protocol import Core, NonFiniteError, Replayer


class Ranks:
    """The ranks that train one model vote here, so that all drop a step or halt together."""

    def __init__(self, core: Core) -> None:
        self.count = 1
        self._core = core
        self._halt: NonFiniteError | bool = False
        self._group: Any = None
        self._own_group = False

    @property
    def several(self) -> bool:
        return self.count > 1

    def join(self, group: Any = None) -> None:
        """`group`: the ranks that train one model, or None for all. All of them must call this."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return
        self._core.join(dist.get_rank(), dist.get_world_size())
        self.count, self._group = dist.get_world_size(group), group
        if self._core.guard.is_on and "gloo" not in dist.get_backend(group):
            # A vote on the host does not wait for the device.
            members = dist.get_process_group_ranks(group or dist.group.WORLD)
            self._group = dist.new_group(members, backend="gloo", use_local_synchronization=True)
            self._own_group = True

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has set it. Every rank must call this at the same point of the step."""
        if not self.several:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
        return votes.numpy().astype(bool).tolist()

    def observe(self, step: Step, replayer: Replayer | None, together: bool = True) -> bool:
        """`Core.observe`, but no rank halts alone, since the others would wait for it for ever.

        Unless all ranks are sure to be here `together`, a halt waits for the next step at which they are.
        """
        if not (self.several and self._core.guard.is_on):
            return self._core.observe(step, replayer)
        try:
            stops = self._core.observe(step, replayer)
            self._halt = self._halt or stops
        except NonFiniteError as error:
            self._halt = self._halt or error
        if not (together and self.any(bool(self._halt))[0]):
            return False
        own, self._halt = self._halt, False
        if isinstance(own, NonFiniteError):
            raise own
        return own or self._core.halt_with_others()

    def leave(self) -> None:
        if self._own_group and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._own_group = False
