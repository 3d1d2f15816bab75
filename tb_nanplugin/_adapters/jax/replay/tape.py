"""Keeps what it takes to run a recent step again: one copy of the state, and the batches since."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.observe.placement import copy_of
from tb_nanplugin._adapters.jax.observe.program import Program

CALLS_PER_COPY = 48


@dataclass(eq=False)
class _Kept:
    """An argument that no taped call has made."""

    value: Array


@dataclass(eq=False)
class TapedCall:
    """One call of a program, with where its arguments came from."""

    program: Program
    number: int
    sources: list[_Kept | tuple[TapedCall, int]]
    """For each argument the value itself, or else the earlier call and the index of the result that it is."""

    def kept(self, index: int) -> Array:
        """An argument that needs no rerun, or else None."""
        return source.value if isinstance(source := self.sources[index], _Kept) else None

    @property
    def needs(self) -> set[TapedCall]:
        return {source[0] for source in self.sources if not isinstance(source, _Kept)}


class Tape:
    """The tape follows arrays by identity, so it need not be told what the state is or how many steps share it."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._calls = 0
        self._batch_bytes = 0
        self._kept: dict[int, _Kept] = {}
        self._made: dict[int, tuple[weakref.ref[Array], tuple[TapedCall, int]]] = {}
        self._rerun: dict[TapedCall, Sequence[Array]] = {}

    @property
    def is_full(self) -> bool:
        return self._calls >= CALLS_PER_COPY or self._batch_bytes > self._budget_bytes

    def record(self, program: Program, leaves: Sequence[Array]) -> TapedCall:
        """Call it before the step, which may consume its arguments."""
        sources: list[_Kept | tuple[TapedCall, int]] = []
        for leaf in leaves:
            made = self._made.get(id(leaf))
            sources.append(made[1] if made and made[0]() is leaf else self._keep(leaf))
        for index in program.options.donated:
            if doomed := self._kept.pop(id(leaves[index]), None):
                doomed.value = copy_of(doomed.value)
        self._calls += 1
        return TapedCall(program, self._calls, sources)

    def add_results(self, call: TapedCall, results: Sequence[Array]) -> None:
        for index, result in enumerate(results):
            if result is not None:
                self._made[id(result)] = weakref.ref(result), (call, index)

    def arguments(self, call: TapedCall) -> list[Array]:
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

    def results(self, call: TapedCall) -> Sequence[Array]:
        if call not in self._rerun:
            self.arguments(call)
            self._run(call, call.needs)
        return self._rerun[call]

    def rest(self) -> None:
        """Frees the states that reruns have made."""
        self._rerun.clear()

    def _keep(self, leaf: Array) -> _Kept:
        if id(leaf) in self._kept:
            return self._kept[id(leaf)]
        self._batch_bytes += getattr(leaf, "nbytes", 0) if self._calls else 0
        if not isinstance(leaf, jax.Array):  # A loader may fill the same buffer again.
            return _Kept(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
        self._kept[id(leaf)] = _Kept(leaf)
        return self._kept[id(leaf)]

    def _gather(self, call: TapedCall) -> list[Array]:
        return [each.value if isinstance(each, _Kept) else self._rerun[each[0]][each[1]] for each in call.sources]

    def _run(self, call: TapedCall, still_needed: set[TapedCall]) -> None:
        leaves = self._gather(call)
        self._rerun = {other: results for other, results in self._rerun.items() if other in still_needed}
        # Waiting keeps the states of all these calls from being allocated at once.
        self._rerun[call] = jax.block_until_ready(call.program.run_again(leaves))


@dataclass
class Recording:
    """One call on its tape."""

    tape: Tape
    call: TapedCall
    was_used: bool = False

    def arguments(self) -> Sequence[Array]:
        self.was_used = True
        return self.tape.arguments(self.call)

    def results(self) -> Sequence[Array]:
        self.was_used = True
        return self.tape.results(self.call)
