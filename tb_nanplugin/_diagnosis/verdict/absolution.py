"""When a later attempt takes an earlier one's harm off the run."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tb_nanplugin._diagnosis.verdict.attempts import AttemptLog
from tb_nanplugin._diagnosis.verdict.episodes import Outbreak
from tb_nanplugin._records import roster
from tb_nanplugin._records.read.logs import StreamLog


@dataclass(eq=False)
class Charge:
    """An outbreak, and whether it still counts against the run."""

    attempt: AttemptLog
    outbreak: Outbreak
    is_absolved: bool = False
    why_it_stands: str | None = None
    """In spite of the latest attempt, as a clause."""


class _Harmed(NamedTuple):
    """What a later attempt must read again."""

    logged_name: str | None
    is_validation: bool
    has_adapter: bool


class _Sequel:
    """An attempt, as the charges of earlier ones see it. It looks at its streams once for all of them."""

    def __init__(self, attempt: AttemptLog) -> None:
        self.attempt = attempt
        self.inherited = [each for each in attempt.outbreaks if each.first.spell.inherited]
        self._inherits_damage = bool(self.inherited) and all(each.lasting for each in self.inherited)
        sights = (sight for stream in attempt.streams for sight in stream.harmless)
        self._initial = {sight.tensor.name for sight in sights if sight.reason == "initial"}
        untrained = [progress.calls for progress in attempt.progress if progress.last_trained_step is None]
        self._calls = max(untrained, default=None)
        self._only_evaluates = bool(self._calls) and not _has_trained(attempt)
        self._reaches: dict[_Harmed, tuple[int, float] | None] = {}

    def reach(self, harmed: _Harmed) -> tuple[int, float] | None:
        """The last step at which it has read what was harmed, and when the last stream that reads it started."""
        if harmed not in self._reaches:
            steps = [(_reach(each.stream, harmed), each.started) for each in self.attempt.lifetimes]
            read = [(step, started) for step, started in steps if step is not None]
            self._reaches[harmed] = (max(read)[0], max(started for _, started in read)) if read else None
        return self._reaches[harmed]

    def carries_on(self, outbreak: Outbreak) -> bool:
        if outbreak.reached == ["metric"] or not outbreak.holds:
            return False
        return self._inherits_damage or not self._initial.isdisjoint(outbreak.holds)

    def obstacle(self, charge: Charge) -> str | None:
        """Why it does not absolve the charge."""
        outbreak = charge.outbreak
        if self.carries_on(outbreak):
            return "continued from the damaged variables"
        reach = self.reach(_harmed_by(outbreak))
        if reach is None and self.attempt.has_steps:
            return "does not watch what was harmed"
        if reach is None or reach[0] < outbreak.latest_start:
            return "has not passed that step yet"
        if outbreak.first.is_inference and self._calls is not None and self._calls < (outbreak.first.spell.batch or 0):
            return "has not reached that call yet"
        if self._only_evaluates and _has_trained(charge.attempt):  # As on a test set, which is other data.
            return "only evaluates"
        if reach[1] < charge.attempt.last_heard[outbreak.first.stream.id]:
            return "ran at the same time"
        return None


_Heap = list[tuple[int, int, Charge]]
"""Standing charges, first the one with the earliest step to pass."""


def bring_charges(attempts: list[AttemptLog]) -> list[Charge]:
    """All outbreaks in order, less those that only carry on an earlier attempt's damage."""
    charges: list[Charge] = []
    standing: dict[_Harmed, _Heap] = defaultdict(list)
    for attempt in attempts:
        sequel = _Sequel(attempt)
        earlier = [] if not sequel.inherited else (charge for heap in standing.values() for *_, charge in heap)
        carries_on = any(sequel.carries_on(charge.outbreak) for charge in earlier)
        for harmed, heap in list(standing.items()):
            _absolve_passed(heap, sequel, harmed)
            if not heap:
                del standing[harmed]
        if attempt is attempts[-1]:
            for *_, charge in (entry for heap in standing.values() for entry in heap):
                charge.why_it_stands = f"attempt {attempt.number} {sequel.obstacle(charge)}"
        for outbreak in attempt.outbreaks:
            if not (carries_on and outbreak.first.spell.inherited):
                charges.append(Charge(attempt, outbreak))
                heapq.heappush(standing[_harmed_by(outbreak)], (outbreak.latest_start, len(charges), charges[-1]))
    return charges


def _absolve_passed(heap: _Heap, sequel: _Sequel, harmed: _Harmed) -> None:
    reach, passed = sequel.reach(harmed), []
    while reach and heap and heap[0][0] <= reach[0]:
        passed.append(heapq.heappop(heap))
    for entry in passed:
        if sequel.obstacle(entry[-1]):
            heapq.heappush(heap, entry)
        else:
            entry[-1].is_absolved = True


def _has_trained(attempt: AttemptLog) -> bool:
    return any(progress.last_trained_step is not None for progress in attempt.progress)


def _harmed_by(outbreak: Outbreak) -> _Harmed:
    first = outbreak.first
    if first.is_logged:
        return _Harmed(first.spell.tensor.name, first.stream.is_validation, has_adapter=False)
    return _Harmed(None, first.split == "validation", _has_adapter(first.stream))


def _reach(stream: StreamLog, harmed: _Harmed) -> int | None:
    """The last step at which the stream has read what was harmed."""
    progress = stream.progress
    if progress is None:
        return None
    if harmed.logged_name is not None:
        is_logged_again = not stream.revision or roster.has_name(stream.roster, harmed.logged_name)
        return progress.last_step if is_logged_again and stream.is_validation == harmed.is_validation else None
    if harmed.is_validation:
        return progress.last_validation_step
    if stream.revision:
        return progress.last_trained_step
    return progress.last_step if _has_adapter(stream) or not harmed.has_adapter else None


def _has_adapter(stream: StreamLog) -> bool:
    """Only an adapter names the framework, so without one the steps are those of logged tensors."""
    return "framework" in stream.setting.values
