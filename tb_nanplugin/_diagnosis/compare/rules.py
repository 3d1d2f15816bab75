"""Rules of one or two settings that hold for every failing run and for no healthy one, unless chance explains them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tb_nanplugin._records.model import Scalar

Settings = Mapping[str, Scalar]

CHANCE_LIMIT = 0.05
_CHANCE_LIMIT_IF_ALL_ELSE_IS_EQUAL = 0.4
"""Whoever varies nothing but the rule's settings has asked this very question, usually with a handful of runs."""
_MAX_RULES = 4
_MAX_CONDITIONS_PAIRED = 400

_LABEL = re.compile(
    r"(^|[^a-z])(seed|random_state|timestamp|(run|job|trial|fold)(_?(id|name|number|index))?)$|^id$", re.IGNORECASE
)
"""Keys that tell repeats apart. Failures may share a seed, but they follow its size only by accident."""


@dataclass(frozen=True)
class Condition:
    """A bound on one setting, or its value."""

    key: str
    relation: Literal["=", "≥", "≤"]
    value: Scalar

    def __str__(self) -> str:
        return f"{self.key} {self.relation} {self.value}"


@dataclass(frozen=True)
class Rule:
    """Conditions that all the failures meet."""

    conditions: tuple[Condition, ...]
    healthy: int
    """How many healthy runs record its settings. None of them meets it."""
    chance: float
    """At most how often some rule as simple would be found if the failures were dealt out to the runs at random."""


@dataclass(frozen=True)
class _Column:
    """One setting's values, each with the runs that have it. A set of runs is an int with one bit for each."""

    runs: dict[Any, int]
    rising: list[Any]
    """Its numbers, if it is a quantity."""

    def tightest(self, key: str, failures: int) -> Iterator[tuple[Condition, int]]:
        """The narrowest conditions that all the failures meet, each with all the runs that meet it."""
        values = [value for value, runs in self.runs.items() if runs & failures]
        if self._having(values) & failures != failures:
            return
        if len(values) == 1 and self._is_a_choice(values[0]):
            yield Condition(key, "=", values[0]), self._having(values)
        elif self.rising and None not in values:
            low, high = min(values), max(values)
            yield Condition(key, "≥", low), self._having(self.rising[self.rising.index(low) :])
            yield Condition(key, "≤", high), self._having(self.rising[: self.rising.index(high) + 1])

    def every_selection(self) -> Iterator[int]:
        """The runs that meet each condition there is."""
        yield from (runs for value, runs in self.runs.items() if self._is_a_choice(value))
        for values in (self.rising, self.rising[::-1]):
            yield from itertools.accumulate(self.runs[value] for value in values)

    @property
    def recorded(self) -> int:
        return self._having(self.runs)

    def _having(self, values: Iterable[Any]) -> int:
        return sum(self.runs[value] for value in values)

    def _is_a_choice(self, value: Any) -> bool:
        """A number that a single run has is only a point on a scale."""
        return not self.rising or value is None or self.runs[value].bit_count() > 1


def find_rules(failing: Sequence[Settings], healthy: Sequence[Settings], tries: int = 1) -> list[Rule]:
    """The simplest rules that separate. `tries` is how many sets of failures are being put to this test."""
    if not failing or not healthy:
        return []
    runs = [*failing, *healthy]
    labels = set(filter(_LABEL.search, set().union(*runs)))
    unlabelled = [{key: value for key, value in settings.items() if key not in labels} for settings in runs]
    rules = _find_rules(unlabelled, len(failing), tries, _CHANCE_LIMIT_IF_ALL_ELSE_IS_EQUAL)
    return rules or (_find_rules(runs, len(failing), tries, CHANCE_LIMIT) if labels else [])


def _find_rules(runs: Sequence[Settings], failing: int, tries: int, limit_if_all_else_is_equal: float) -> list[Rule]:
    """The first `failing` of the runs are the failures."""
    table, failures = _tabulate(runs), (1 << failing) - 1
    recorded = {key: column.recorded for key, column in table.items()}
    meeting = {
        condition: met
        for key, column in table.items()
        for condition, met in column.tightest(key, failures)
        if met != recorded[key]
    }
    for size in (1, 2):
        candidates = itertools.combinations(meeting, size)
        if rules := [rule for rule in candidates if _common(meeting[condition] for condition in rule) == failures]:
            break
    else:
        return []

    # A run that does not record a setting is no evidence about it, so it is left out of the count.
    evidence = {rule: _common(recorded[condition.key] for condition in rule) for rule in rules}
    witnesses = max(evidence.values(), key=int.bit_count)
    healthy = witnesses.bit_count() - failing
    if 2 * healthy < len(runs) - failing:
        return []
    rules = [rule for rule in rules if evidence[rule] == witnesses]
    table = _tabulate([settings for number, settings in enumerate(runs) if witnesses >> number & 1])

    chance = min(1.0, tries * _chance(table, failing + healthy, failing, size))
    all_else_is_equal = table.keys() <= {condition.key for rule in rules for condition in rule}
    if chance > (limit_if_all_else_is_equal if all_else_is_equal else CHANCE_LIMIT):
        return []
    # The same setting often comes twice, as the user's `lr` and as the adapter's `learning_rate`.
    distinct: dict[frozenset[object], tuple[Condition, ...]] = {}
    for rule in rules:
        distinct.setdefault(frozenset((c.relation, c.value, meeting[c]) for c in rule), rule)
    return [Rule(rule, healthy, chance) for rule in distinct.values()][:_MAX_RULES]


def _tabulate(runs: Sequence[Settings]) -> dict[str, _Column]:
    """The settings that vary."""
    by_key: dict[str, dict[Any, int]] = defaultdict(lambda: defaultdict(int))
    for number, settings in enumerate(runs):
        for key, value in settings.items():
            by_key[key][value] |= 1 << number
    table = {}
    for key, values in by_key.items():
        numbers = [value for value in values if value is not None]
        is_quantity = all(type(value) in (int, float) for value in numbers) and not _LABEL.search(key)
        if len(values) > 1 and (is_quantity or len(values) < len(runs)):  # Text that is unique to a run is its name.
            table[key] = _Column(values, sorted(numbers) if is_quantity else [])
    return table


def _chance(table: dict[str, _Column], runs: int, failing: int, size: int) -> float:
    """The share of all sets of `failing` runs that some rule of up to `size` conditions would pick out exactly."""
    sets = {met for column in table.values() for met in column.every_selection() if met.bit_count() >= failing}
    if size == 2 and len(sets) > _MAX_CONDITIONS_PAIRED:
        picked = math.comb(len(sets) + 1, 2)
    else:
        if size == 2:
            sets |= set(itertools.starmap(operator.and_, itertools.combinations(sets, 2)))
        picked = sum(met.bit_count() == failing for met in sets)
    return picked / math.comb(runs, failing)


def _common(sets: Iterable[int]) -> int:
    return functools.reduce(operator.and_, sets)
