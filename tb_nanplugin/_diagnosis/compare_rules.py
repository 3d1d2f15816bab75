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
    key: str
    relation: Literal["=", "≥", "≤"]
    value: Scalar

    def __str__(self) -> str:
        return f"{self.key} {self.relation} {self.value}"


@dataclass(frozen=True)
class Rule:
    conditions: tuple[Condition, ...]
    healthy: int
    """How many healthy runs record its settings. None of them meets it."""
    chance: float
    """At most how often some rule as simple would be found if the failures were dealt out to the runs at random."""


class _Table:
    """Every condition that some of the runs meet and others do not. A set of runs is an int with one bit for each."""

    def __init__(self, runs: Sequence[Settings]) -> None:
        self.size = len(runs)
        self.recorded: dict[str, int] = {}
        self.meeting: dict[Condition, int] = {}
        columns: dict[str, dict[Any, int]] = defaultdict(lambda: defaultdict(int))
        for number, settings in enumerate(runs):
            for key, value in settings.items():
                columns[key][value] |= 1 << number
        for key, column in columns.items():
            numeric = all(type(value) in (int, float) for value in column if value is not None)
            numeric &= not _LABEL.search(key)
            if len(column) > 1 and (numeric or len(column) < self.size):  # Text that is unique to a run is its name.
                self.recorded[key] = sum(column.values())
                self.meeting.update(_conditions(key, column, numeric))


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
    table, failures = _Table(runs), (1 << failing) - 1
    separating = _separating(table, failures, 1) or _separating(table, failures, 2)
    if not separating:
        return []
    # A run that does not record a setting is no evidence about it, so it is left out of the count.
    witnesses = max(separating.values(), key=int.bit_count)
    if 2 * (witnesses.bit_count() - failing) < len(runs) - failing:
        return []
    rules = [conditions for conditions, recorded in separating.items() if recorded == witnesses]
    if witnesses.bit_count() < len(runs):
        table = _Table([settings for number, settings in enumerate(runs) if witnesses >> number & 1])

    chance = min(1.0, tries * _chance(table, failing, len(rules[0])))
    all_else_is_equal = table.recorded.keys() <= {condition.key for rule in rules for condition in rule}
    if chance > (limit_if_all_else_is_equal if all_else_is_equal else CHANCE_LIMIT):
        return []
    # The same setting often comes twice, as the user's `lr` and as the adapter's `learning_rate`.
    distinct: dict[frozenset[object], tuple[Condition, ...]] = {}
    for rule in rules:
        distinct.setdefault(frozenset((c.relation, c.value, table.meeting.get(c)) for c in rule), rule)
    return [Rule(rule, table.size - failing, chance) for rule in distinct.values()][:_MAX_RULES]


def _conditions(key: str, column: dict[Any, int], numeric: bool) -> Iterator[tuple[Condition, int]]:
    for value, runs in column.items():
        if not numeric or value is None or runs.bit_count() > 1:
            yield Condition(key, "=", value), runs
    if numeric:
        rising = sorted(value for value in column if value is not None)
        orders: dict[Literal["≥", "≤"], list[Any]] = {"≥": rising[::-1], "≤": rising}
        for relation, values in orders.items():
            # The loosest bound holds for every run, unless some have None instead of a number.
            bounds = values if None in column else values[:-1]
            for value, runs in zip(bounds, itertools.accumulate(map(column.__getitem__, bounds)), strict=True):
                yield Condition(key, relation, value), runs


def _separating(table: _Table, failures: int, size: int) -> dict[tuple[Condition, ...], int]:
    """The rules of `size` conditions that exactly the failures meet, each with the runs that record its settings."""
    tightest: dict[tuple[str, str], Condition] = {}
    for condition, runs in table.meeting.items():  # Equalities come first, and then the bounds from tight to loose.
        if runs & failures == failures and (condition.key, "=") not in tightest:
            tightest.setdefault((condition.key, condition.relation), condition)
    return {
        rule: _common(table.recorded[condition.key] for condition in rule)
        for rule in itertools.combinations(tightest.values(), size)
        if _common(map(table.meeting.__getitem__, rule)) == failures
    }


def _chance(table: _Table, failures: int, size: int) -> float:
    """The share of all sets of as many runs that some rule of up to `size` conditions would pick out exactly."""
    sets = {runs for runs in table.meeting.values() if runs.bit_count() >= failures}
    if size == 2 and len(sets) > _MAX_CONDITIONS_PAIRED:
        picked = math.comb(len(sets) + 1, 2)
    else:
        if size == 2:
            sets |= set(itertools.starmap(operator.and_, itertools.combinations(sets, 2)))
        picked = sum(runs.bit_count() == failures for runs in sets)
    return picked / math.comb(table.size, failures)


def _common(sets: Iterable[int]) -> int:
    return functools.reduce(operator.and_, sets)
