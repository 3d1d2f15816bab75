"""What is true of a program: its incidents, their birthplaces and its status, from the twin's diary alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tests.generated.oracle.diary import Entry, Variables, bad_roles
from tests.generated.program import HALF, Program

_SITE_OF_INPUT = {"x": "input", "y": "target"}


@dataclass(frozen=True)
class Ending:
    """An ending is how one attempt of the watched program ended."""

    variables: Variables
    steps: int
    error: str | None


@dataclass(frozen=True)
class Birth:
    """A birth is the earliest bad value of an incident."""

    site: str
    op: str | None
    pass_index: int
    result: np.ndarray | None
    """The input, or the op's result. None where the twin cannot look: in a derivative or in the update."""
    rows: list[int] | None
    """Of the whole batch."""


@dataclass
class Incident:
    """An incident is an unbroken series of harmful steps."""

    entries: list[Entry]
    only_metric: bool
    healed: bool = False
    """A healthy step of its split has run since."""

    @property
    def first(self) -> Entry:
        return self.entries[0]

    @property
    def last(self) -> Entry:
        return self.entries[-1]

    @property
    def lasting(self) -> bool:
        """Harm that ended the run lasts. A last step that `skip` dropped has left no damage."""
        is_skipped = self.last.dropped and self.last.program.on_nan == "skip" and not self.only_metric
        return not (self.healed or is_skipped)

    @property
    def damaged(self) -> set[str]:
        """The roles of the variables that a later step found bad."""
        return set() if self.only_metric else {role for entry in self.entries for role in bad_roles(entry.left)}

    @cached_property
    def birth(self) -> Birth:
        entry = self.first
        for index, values in enumerate(entry.passes):
            name = next((name for at, name in entry.bad_values() if at == index and ":" in name), None)
            name = next((each for each in _SITE_OF_INPUT if (index, each) in entry.bad_values()), name)
            if name:
                site, _, op = _SITE_OF_INPUT.get(name, name).partition(":")
                return Birth(
                    site, op or None, index, values[name], _rows(entry, index, entry.harmful_part(name, values[name]))
                )
            is_differentiated = "loss" in values and entry.has_bad_gradient
            if is_differentiated and (values["root"] == 0).any():
                return Birth("backward", "sqrt", index, None, _rows(entry, index, values["root"] == 0))
        assert not entry.has_bad_gradient and "weight" in bad_roles(entry.written), "the twin failed at no planted site"
        return Birth("update", "div", len(entry.passes) - 1, None, None)


def _rows(entry: Entry, pass_index: int, bad: np.ndarray) -> list[int]:
    offset = pass_index * HALF * entry.program.has_micro_batches
    return [offset + int(row) for row in np.flatnonzero(bad.any(axis=1))]


@dataclass
class Truth:
    """The truth about a program is all that follows from its twin's entries."""

    program: Program
    entries: list[Entry]

    @cached_property
    def incidents(self) -> list[Incident]:
        """In the order of their births."""
        found: list[Incident] = []
        for attempt in range(1, len(self.program.attempts()) + 1):
            current: dict[tuple[str, bool], Incident] = {}
            for entry in self.entries_of(attempt):
                if entry.split == "validation" and _is_spoiled_by_training(entry):
                    # It belongs to the training's incident, and the healthy steps before that ended any of its own.
                    if earlier := current.pop(("validation", False), None):
                        earlier.healed = True
                    continue
                planted = entry.is_bad("metric:log") or entry.is_bad("metric:exp")
                is_broken = entry.is_bad("score") and (planted or (entry.split, True) in current)
                for only_metric, is_harmful in ((False, entry.is_harmful), (True, is_broken)):
                    key = (entry.split, only_metric)
                    if is_harmful and key in current:
                        current[key].entries.append(entry)
                    elif is_harmful:
                        found.append(current.setdefault(key, Incident([entry], only_metric)))
                    elif key in current:
                        current.pop(key).healed = True
        return found

    def entries_of(self, attempt: int) -> list[Entry]:
        return [entry for entry in self.entries if entry.attempt == attempt]

    def entry(self, attempt: int, split: str, step: int) -> Entry | None:
        return next((entry for entry in self.entries_of(attempt) if (entry.split, entry.step) == (split, step)), None)

    @property
    def deciding_attempt(self) -> int:
        """A restart decides once it has passed every harmful step."""
        last = self.entries[-1]
        stands = any(each.first.attempt < last.attempt and each.first.step > last.step for each in self.incidents)
        return 1 if stands else last.attempt


def _is_spoiled_by_training(entry: Entry) -> bool:
    roles = bad_roles(entry.written)
    return "weight" in roles or ("state" in roles and entry.is_bad("body"))


def leading(incidents: list[Incident]) -> Incident | None:
    """The first whose damage lasts, or else the first. A broken metric never hides lasting harm to the model."""
    lasting = [incident for incident in incidents if incident.lasting]
    return min(lasting, key=lambda incident: incident.only_metric, default=next(iter(incidents), None))
