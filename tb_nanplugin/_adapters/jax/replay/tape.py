"""Keeps what it takes to run a recent step again: one copy of the state, and the batches since."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.observe.placement import copy_of, is_consumed
from tb_nanplugin._adapters.jax.observe.plan import Tap
from tb_nanplugin._adapters.jax.observe.program import Program, Revealed
from tb_nanplugin._watch.protocol import CannotReplayError

CALLS_PER_COPY = 48
NO_MEMORY = "the device has no memory for a copy of the state"

_BATCHES_PER_STATE = 1 / 8
_LEAST_BATCH_BYTES = 8 << 20
"""To hold fewer than this would save nothing to speak of, and the copy would be renewed at a cost every few steps."""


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

    def __init__(self) -> None:
        self._familiar: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
        """Arguments that came before, such as frozen weights. The caller holds those anyway."""
        self._held: list[_Kept] = []
        self.restart()

    def restart(self) -> None:
        """Call it when no call that is on the tape will be run again."""
        self.is_full = False
        self._calls = self._batch_bytes = 0
        self._held = []
        self._kept: dict[int, _Kept] = {}
        self._made: dict[int, tuple[weakref.ref[Array], tuple[TapedCall, int]]] = {}
        self._rerun: dict[TapedCall, Sequence[Array]] = {}

    def discard(self) -> None:
        """Frees all that it holds at once, even for the calls that may yet be asked for."""
        for kept in self._held:
            kept.value = None
        self.restart()

    def record(self, program: Program, leaves: Sequence[Array]) -> TapedCall:
        """Call it before the step, which may consume its arguments."""
        sources: list[_Kept | tuple[TapedCall, int]] = []
        new_bytes = 0
        for index, leaf in enumerate(leaves):
            if (made := self._made.get(id(leaf))) and made[0]() is leaf:
                sources.append(made[1])
                continue
            is_copy_of_state = not self._calls and index in program.state
            if not is_copy_of_state and id(leaf) not in self._kept and self._familiar.get(id(leaf)) is not leaf:
                new_bytes += getattr(leaf, "nbytes", 0)
            sources.append(self._keep(leaf))
        for index in program.consumed:
            if doomed := self._kept.pop(id(leaves[index]), None):
                doomed.value = copy_of(doomed.value)
        self._calls += 1
        self._batch_bytes += new_bytes
        room = max(_LEAST_BATCH_BYTES, program.state_bytes * _BATCHES_PER_STATE)
        self.is_full = self._calls >= CALLS_PER_COPY or self._batch_bytes + new_bytes > room
        return TapedCall(program, self._calls, sources)

    def add_results(self, call: TapedCall, results: Sequence[Array]) -> None:
        frozen = call.program.frozen
        for index, result in enumerate(results):
            if index in frozen and isinstance(kept := call.sources[frozen[index]], _Kept):
                # The result is as good as the argument, and the caller holds it.
                self._kept.pop(id(kept.value), None)
                self._kept[id(result)], kept.value = kept, result
            elif result is not None:
                self._made[id(result)] = weakref.ref(result), (call, index)

    def arguments(self, call: TapedCall) -> list[Array]:
        """As they were. Runs the calls that made them again, as far as `rest` has let their results go."""
        self._rerun.pop(call, None)  # Its arguments and its results are a state each, so only one is held.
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
            self._run(call, set())
        return self._rerun[call]

    def rest(self) -> None:
        """Frees the states that reruns have made."""
        self._rerun.clear()

    def _keep(self, leaf: Array) -> _Kept:
        if (kept := self._kept.get(id(leaf))) is None:
            # A loader may fill the same buffer again.
            self._held.append(kept := _Kept(leaf.copy() if isinstance(leaf, np.ndarray) else leaf))
            if isinstance(leaf, jax.Array):
                self._kept[id(leaf)], self._familiar[id(leaf)] = kept, leaf
        return kept

    def _gather(self, call: TapedCall) -> list[Array]:
        leaves = [each.value if isinstance(each, _Kept) else self._rerun[each[0]][each[1]] for each in call.sources]
        if any(leaf is None for leaf in leaves):
            raise CannotReplayError(NO_MEMORY)
        if any(map(is_consumed, leaves)):
            raise CannotReplayError("an argument of the step was donated to a function that is not watched")
        return leaves

    def _run(self, call: TapedCall, still_needed: set[TapedCall]) -> None:
        leaves = self._gather(call)
        made = {index: each[0] for index, each in enumerate(call.sources) if not isinstance(each, _Kept)}
        spare = [index for index, maker in made.items() if maker not in still_needed]
        self._rerun = {other: results for other, results in self._rerun.items() if other in still_needed}
        # Waiting keeps the states of all these calls from being allocated at once.
        self._rerun[call] = jax.block_until_ready(call.program.run_again(leaves, spare))


@dataclass
class Recording:
    """One call on its tape."""

    tape: Tape
    call: TapedCall
    was_used: bool = False
    _revealed: Revealed = field(default_factory=lambda: ({}, {}))

    def arguments(self) -> Sequence[Array]:
        """Whoever asks is about to run the step, so what an earlier run has revealed makes room."""
        self.was_used, self._revealed = True, ({}, {})
        return self.tape.arguments(self.call)

    def revealed(self, tap: Tap) -> Revealed:
        """Inner values of the step, with this tap's among them."""
        if not any(tap.value in values for values in self._revealed):
            self._revealed = self.call.program.reveal(tap, self.arguments())
        return self._revealed

    def results(self) -> Sequence[Array]:
        self.was_used = True
        return self.tape.results(self.call)
