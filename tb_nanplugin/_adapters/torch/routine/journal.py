"""What the loop has done that `observe` has not heard of, with all that it would have kept."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from itertools import chain, compress, repeat
from operator import is_
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.observe.attention import Attention
from tb_nanplugin._adapters.torch.observe.outside import OutsideReader
from tb_nanplugin._adapters.torch.observe.passes import PassReader, Prologue
from tb_nanplugin._adapters.torch.replay.ambient import Ambient, RandomState
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.replay.tape import callers_of
from tb_nanplugin._adapters.torch.tensors import is_inexact, memory_of, results_in, tensors_in

_Callers = list[tuple[CodeType, int]]
_SEQUENCES = frozenset((list, tuple))
_ENTRY_ELEMENTS = 256
"""What an entry counts for besides its result."""


class _Pass(NamedTuple):
    """A call of a module."""

    module: nn.Module
    prologue: Prologue
    callers: _Callers
    ambient: Ambient
    outputs: list[tuple[torch.Tensor, ...]]
    """Empty until it has returned."""


class _Backward(NamedTuple):
    """A backward pass."""

    loss: torch.Tensor
    callers: _Callers
    ambient: Ambient
    has_ended: bool


class _PastFrame(NamedTuple):
    """It stands for a frame as it was. Only these three of its attributes are used of a caller."""

    f_code: CodeType
    f_lasti: int
    f_back: _PastFrame | None


class Journal:
    """The journal holds the tensors themselves. So it takes only small ones, and no op that changes what it needs."""

    def __init__(self, passes: PassReader, outside: OutsideReader, keeper: ReplayKeeper, attention: Attention) -> None:
        self.entries: list[Any] = []
        """An op is a plain tuple, which is made fastest: (func, args, kwargs, result, callers, ambient)."""
        self.elements = 0
        """Of the results that it keeps alive."""
        self._passes, self._outside, self._safely = passes, outside, attention.safely
        self._accelerators = keeper.accelerators
        self._operands: list[Any] = []
        self._made: list[torch.Tensor] = []
        self._ends: list[torch.Tensor] = []

    @property
    def is_inside_pass(self) -> bool:
        return bool(self.entries) and type(self.entries[-1]) is _Pass and not self.entries[-1].outputs

    def begin_pass(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        caller: FrameType,
        state: Mapping[str, torch.Tensor] | None,
        call_number: int | None = None,
    ) -> None:
        prologue = self._passes.prepare(module, args, kwargs, state, call_number)
        self._ends += prologue.copies.values()
        self.entries.append(_Pass(module, prologue, callers_of(caller), Ambient.now(self._accelerators, True), []))

    def end_pass(self, output: Any) -> list[torch.Tensor]:
        outputs = results_in(output)
        self.entries[-1].outputs.append(tuple(outputs))
        self._ends += outputs
        self._made += outputs
        self.elements += _ENTRY_ELEMENTS + sum(map(torch.Tensor.numel, outputs))
        return outputs

    def add_op(self, func: Any, args: Any, kwargs: Any, result: Any, caller: FrameType, ambient: Ambient) -> None:
        self._operands += args
        if not _SEQUENCES.isdisjoint(map(type, args)):  # The loop may go on to change a list.
            args = tuple([list(arg) if type(arg) is list else arg for arg in args])
            self._operands += chain.from_iterable([arg for arg in args if type(arg) in _SEQUENCES])
        if kwargs:
            self._operands += kwargs.values()
        for tensor in (result,) if type(result) is torch.Tensor else tensors_in(result):
            self._made.append(tensor)
            self.elements += tensor.numel()
        self.elements += _ENTRY_ELEMENTS
        self.entries.append((func, args, kwargs, result, callers_of(caller), ambient))

    def add_backward(self, loss: torch.Tensor, caller: FrameType, has_ended: bool) -> None:
        self.entries.append(_Backward(loss, callers_of(caller), Ambient.now(self._accelerators, False), has_ended))

    def may_write_to(self, target: Any) -> bool:
        """Whether it is the ops' own, so that what they have taken from elsewhere or from a module stays as it was."""
        if type(target) is not torch.Tensor or (is_inexact(target) and id(target) not in map(id, self._made)):
            return False
        operands = [each for each in self._operands if isinstance(each, torch.Tensor)]
        memory = memory_of(target)
        return memory != 0 and memory not in map(memory_of, [*self._ends, *self._not_made(operands)])

    def ends(self) -> list[torch.Tensor]:
        """What the modules were given and have returned, and what the ops have taken from elsewhere, but weights."""
        operands = compress(self._operands, map(is_, map(type, self._operands), repeat(torch.Tensor)))
        return [*self._ends, *self._not_made(list(operands))]

    def _not_made(self, tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        by_id = dict(zip(map(id, tensors), tensors, strict=True))
        return map(by_id.__getitem__, by_id.keys() - set(map(id, self._made)))

    def drop(self) -> None:
        self.entries, self.elements, self._operands, self._made, self._ends = [], 0, [], [], []

    def play(self) -> None:
        """The last pass may still be running."""
        entries, random_state = self.entries, RandomState(self._accelerators)
        self.drop()
        try:
            with internals.outside_transforms():
                for entry in entries:
                    self._safely(self._play, entry)
        finally:
            random_state.restore()

    def _play(self, entry: Any) -> None:
        if isinstance(entry, _Pass):
            with self._as_then(entry.ambient, entry.callers) as caller:
                self._passes.recall(entry.module, entry.prologue, caller, entry.outputs[0] if entry.outputs else None)
        elif isinstance(entry, _Backward):
            with self._as_then(entry.ambient, entry.callers) as caller:
                self._outside.recall_backward(entry.loss, caller, entry.has_ended)
        else:
            func, args, kwargs, result, callers, ambient = entry
            with self._as_then(ambient, callers) as caller:
                self._outside.run_op(func, args, kwargs, caller, lambda *_, **__: result)

    @contextlib.contextmanager
    def _as_then(self, ambient: Ambient, callers: _Callers) -> Iterator[FrameType]:
        frame = None
        for code, instruction in reversed(callers):
            frame = _PastFrame(code, instruction, frame)
        with contextlib.nullcontext() if ambient == Ambient.now(self._accelerators, False) else ambient.restored():
            yield cast(FrameType, frame)
