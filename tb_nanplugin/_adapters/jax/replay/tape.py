"""Keeps what it takes to run a recent step again: one copy of the state, and the batches since."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tb_nanplugin._adapters.jax.observe.program import Program

CALLS_PER_COPY = 48
BATCH_BUDGET_BYTES = 512 << 20


@dataclass(eq=False)
class _Kept:
    value: Any


@dataclass(eq=False)
class TapedCall:
    program: Program
    number: int
    sources: list[_Kept | tuple[TapedCall, int]]
    """For each argument the value itself, or else the earlier call and the index of the result that it is."""

    def kept(self, index: int) -> Any:
        """An argument that needs no rerun, or else None."""
        return source.value if isinstance(source := self.sources[index], _Kept) else None

    @property
    def needs(self) -> set[TapedCall]:
        return {source[0] for source in self.sources if not isinstance(source, _Kept)}


class Tape:
    """Follows arrays by identity, so it needs to be told neither what the state is nor how many steps share it."""

    def __init__(self) -> None:
        self._calls = 0
        self._batch_bytes = 0
        self._kept: dict[int, _Kept] = {}
        self._made: dict[int, tuple[weakref.ref[Any], tuple[TapedCall, int]]] = {}
        self._rerun: dict[TapedCall, Sequence[Any]] = {}

    @property
    def is_full(self) -> bool:
        return self._calls >= CALLS_PER_COPY or self._batch_bytes > BATCH_BUDGET_BYTES

    def record(self, program: Program, leaves: Sequence[Any]) -> TapedCall:
        """TapedCall it before the step, which may consume its arguments."""
        sources: list[_Kept | tuple[TapedCall, int]] = []
        for leaf in leaves:
            made = self._made.get(id(leaf))
            sources.append(made[1] if made and made[0]() is leaf else self._keep(leaf))
        doomed = [kept for index in program.options.donated if (kept := self._kept.pop(id(leaves[index]), None))]
        if doomed:
            for kept, duplicate in zip(doomed, copies([kept.value for kept in doomed]), strict=True):
                kept.value = duplicate
        self._calls += 1
        return TapedCall(program, self._calls, sources)

    def add_results(self, call: TapedCall, results: Sequence[Any]) -> None:
        for index, result in enumerate(results):
            if result is not None:
                self._made[id(result)] = weakref.ref(result), (call, index)

    def arguments(self, call: TapedCall) -> list[Any]:
        """As they were. Runs the calls that made them again, as far as `rest` has let their results go."""
        missing: set[TapedCall] = set()
        frontier = [call]
        while frontier:
            earlier = frontier.pop().needs - missing - self._rerun.keys()
            missing |= earlier
            frontier += earlier
        ahead = [*sorted(missing, key=lambda each: each.number), call]
        while len(ahead) > 1:
            self._run(ahead.pop(0), set().union(*(later.needs for later in ahead)))
        return self._gather(call)

    def results(self, call: TapedCall) -> Sequence[Any]:
        if call not in self._rerun:
            self.arguments(call)
            self._run(call, call.needs)
        return self._rerun[call]

    def rest(self) -> None:
        """Frees the states that reruns have made."""
        self._rerun.clear()

    def _keep(self, leaf: Any) -> _Kept:
        if id(leaf) in self._kept:
            return self._kept[id(leaf)]
        self._batch_bytes += getattr(leaf, "nbytes", 0) if self._calls else 0
        if not isinstance(leaf, jax.Array):  # A loader may fill the same buffer again.
            return _Kept(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
        self._kept[id(leaf)] = _Kept(leaf)
        return self._kept[id(leaf)]

    def _gather(self, call: TapedCall) -> list[Any]:
        return [each.value if isinstance(each, _Kept) else self._rerun[each[0]][each[1]] for each in call.sources]

    def _run(self, call: TapedCall, still_needed: set[TapedCall]) -> None:
        leaves, donated = self._gather(call), call.program.options.donated
        for index, duplicate in zip(donated, copies([leaves[index] for index in donated]), strict=True):
            leaves[index] = duplicate
        self._rerun = {other: results for other, results in self._rerun.items() if other in still_needed}
        # Waiting keeps the states of all these calls from being allocated at once.
        self._rerun[call] = jax.block_until_ready(call.program.rerun(*leaves))


def copies(leaves: Sequence[Any]) -> list[Any]:
    """Made on the arrays' own devices, without waiting for them."""
    return [leaf.copy() if isinstance(leaf, jax.Array | np.ndarray) else leaf for leaf in leaves]
