"""Lets the ranks of a distributed run decide together."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    def __init__(self) -> None:
        self.count = 1
        self.rank: int | None = None
        self._group: Any = None
        self._own_group = False

    @property
    def several(self) -> bool:
        return self.count > 1

    def join(self, group: Any, votes: bool) -> None:
        """`group`: the ranks that train one model, or None for all. With `votes`, all of them must call this."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return
        self.rank, self.count, self._group = dist.get_rank(), dist.get_world_size(group), group
        if votes and "gloo" not in dist.get_backend(group):  # A vote on the host does not wait for the device.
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

    def leave(self) -> None:
        if self._own_group and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._own_group = False
