"""Votes among the ranks of one model, which never wait long for a rank that will not come.

They go over a gloo group of our own. So they wait for no accelerator, cannot be mistaken for a collective of the
user's, and can time out without harm to the user's groups.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tb_nanplugin._adapters.torch import internals

ROLL_CALL_SECONDS = 3.0
"""The first vote follows a backward pass that the ranks ran together, so those that watch have answered by then."""
PATIENCE_SECONDS = 30.0
"""For a vote that follows a collective of the user's."""
LONG_PATIENCE_SECONDS = 300.0
"""For one that may follow another rank's replay, or its next batch."""

_BALLOT = 4
"""The numbers in a vote. One more says whether the rank takes part."""
_PRESENT, _IN_JOIN, _GONE = range(3)

ProcessGroup = Any


class Assembly:
    """An assembly is the ranks of a group that watch at the same time. To make one waits for nobody."""

    def __init__(self, group: ProcessGroup) -> None:
        self.failure: str | None = None
        """Why there will be no more votes, as a clause."""
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        self._store = _open_roll(internals.store_of(group))
        self._store.add("present", 1)
        self._group: ProcessGroup | None = None
        self._absence = _PRESENT
        self._excuse: tuple[Any, torch.Tensor] | None = None
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(internals.around_join_rounds(self._while_joined))

    def largest(self, numbers: Sequence[int], patience: float | None = None) -> list[int] | None:
        """Of each number over all ranks. None if some rank does not vote, which all the others then learn too."""
        if self._absence or not self._convene():
            return None
        ballot = _ballot(_PRESENT, numbers)
        self._await(self._cast(ballot, patience or PATIENCE_SECONDS), ballot)
        return None if self.failure or self._absence else ballot.tolist()[1 : 1 + len(numbers)]

    def leave(self) -> None:
        self._patches.close()
        if self._group is None:
            self._store.compare_set("verdict", "", "apart")
        elif not (self.failure or self._absence):
            # Ranks that leave together meet here. Any other learns of it when the connections close.
            with contextlib.suppress(RuntimeError):
                self._cast(_ballot(_GONE), ROLL_CALL_SECONDS).wait()
        self._group, self._absence = None, _GONE

    def _convene(self) -> bool:
        if self._group is None and not self.failure:
            deadline = time.monotonic() + ROLL_CALL_SECONDS
            while not (is_complete := self._store.add("present", 0) >= self._size) and time.monotonic() < deadline:
                time.sleep(0.02)
            # The first rank to make up its mind decides for all.
            if self._store.compare_set("verdict", "", "together" if is_complete else "apart") != b"together":
                self.failure = "not every rank watches with the same options"
                return False
            try:
                patience = timedelta(seconds=PATIENCE_SECONDS)
                self._group = dist.ProcessGroupGloo(self._store, self._rank, self._size, patience)
            except RuntimeError:
                self.failure = "the ranks could not connect through gloo"
        return not self.failure

    def _cast(self, ballot: torch.Tensor, patience: float) -> Any:
        assert self._group is not None
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp.MAX, timedelta(seconds=patience)
        return self._group.allreduce([ballot], options)

    def _await(self, vote: Any, ballot: torch.Tensor) -> None:
        try:
            vote.wait()
            self._absence = int(ballot[0])
        except RuntimeError:  # Gloo has closed the connections, so a rank that comes late fails at once.
            self.failure = "another rank has stopped watching, or did not come to the same step in time"

    def _while_joined(self, count_active: Callable[[], int]) -> int:
        """A rank that has run out of data under `join()` echoes only the collectives that DDP knows of."""
        if not self._absence and self._convene():
            # This answers the others' next vote in advance, and they hold no more until all have run out.
            ballot, self._absence = _ballot(_IN_JOIN), _IN_JOIN
            self._excuse = (self._cast(ballot, LONG_PATIENCE_SECONDS), ballot)
        if not (active := count_active()):
            excuse, self._excuse = self._excuse, None
            if excuse:
                self._await(*excuse)
            self._absence = _PRESENT if self._absence == _IN_JOIN else self._absence
        return active


def _ballot(presence: int, numbers: Sequence[int] = ()) -> torch.Tensor:
    return torch.tensor([presence, *numbers, *[0] * (_BALLOT - len(numbers))], dtype=torch.int64, device="cpu")


def _open_roll(store: dist.Store) -> dist.Store:
    """The first that has no verdict. The ranks cannot count for themselves: some may have watched alone before."""
    number = 0
    while store.check([f"tb_nanplugin/{number}/verdict"]):
        number += 1
    return dist.PrefixStore(f"tb_nanplugin/{number}", store)
