"""The one or two conditions that go with the failures most strongly, unless chance explains that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tb_nanplugin._diagnosis.compare.chance import deal
from tb_nanplugin._diagnosis.compare.conditions import Column, Condition, Settings, is_label, tabulate

CHANCE_LIMIT = 0.05
"""For all the searches of a sweep together."""
_MAX_RULES = 4
_MAX_CONDITIONS_PAIRED = 600
_SHARE_OF_RUNS_PAIRED = 0.8


@dataclass(frozen=True)
class _Limit:
    """The most chance that a search accepts. Random failures are seldom picked out exactly, so that may have more."""

    with_exceptions: float
    exact: float

    def admits(self, chance: float, is_exact: bool) -> bool:
        return chance <= (self.exact if is_exact else self.with_exceptions)


_FIRST_SEARCH = _Limit(0.025, CHANCE_LIMIT)
_LATER_SEARCH = _Limit(0.004, 0.02)
_SECOND_CONDITION = _Limit(0.004, 0.1)
_IF_ALL_ELSE_IS_EQUAL = 0.4
"""Whoever varies nothing but the rule's settings has asked this very question, usually with a handful of runs."""


@dataclass(frozen=True)
class Rule:
    """Conditions under which the runs fail more often."""

    conditions: tuple[Condition, ...]
    chance: float
    """At most how often a rule as simple would do as well if the failures were dealt out to the runs at random."""

    def is_met_by(self, settings: Settings) -> bool:
        return all(condition.is_met_by(settings) for condition in self.conditions)

    def is_recorded_by(self, settings: Settings) -> bool:
        return all(condition.key in settings for condition in self.conditions)


@dataclass(frozen=True)
class _Find:
    """A rule, and how it does among the runs that record its settings."""

    rule: Rule
    tail: float
    is_exact: bool


def find_rules(failing: Sequence[Settings], others: Sequence[Settings], tries: int = 0) -> list[Rule]:
    """The strongest rule, then those that pick out the very same runs.

    Args:
        tries: how many sets of failures are put to this test after all failures together have been.
    """
    if not failing or not others:
        return []
    runs = [*failing, *others]
    failed = np.arange(len(runs)) < len(failing)
    columns = _columns(runs, failed)
    plain = [column for column in columns if not is_label(column.key)]
    searches = [(_best_single, plain, _LATER_SEARCH if tries else _FIRST_SEARCH), (_best_pair, plain, _LATER_SEARCH)]
    if len(plain) < len(columns):
        searches += [(_best_single, columns, _LATER_SEARCH), (_best_pair, columns, _LATER_SEARCH)]
    doubtful: list[Rule] = []
    for search, tried, limit in searches:
        if not (found := search(tried, failed)):
            continue
        found = replace(found, rule=replace(found.rule, chance=min(1.0, max(tries, 1) * found.rule.chance)))
        if limit.admits(found.rule.chance, found.is_exact):
            return _with_equals(_narrowed(found, runs, failed), tried)
        if found.is_exact and tried is plain and found.rule.chance <= _IF_ALL_ELSE_IS_EQUAL and not doubtful:
            rules = _with_equals(found.rule, plain)
            named = {condition.key for rule in rules for condition in rule.conditions}
            if len(_partitions(plain)) == len(_partitions([column for column in plain if column.key in named])):
                doubtful = rules
    return doubtful


def _columns(runs: Sequence[Settings], failed: np.ndarray) -> list[Column]:
    """A run that does not record a setting is no evidence about it, and half of each side must."""
    return [each for each in tabulate(runs) if min(each.recorded[side].mean() for side in (failed, ~failed)) >= 0.5]


def _partitions(columns: Sequence[Column]) -> list[Column]:
    """One of each."""
    firsts: dict[bytes, Column] = {}
    for column in columns:
        firsts.setdefault(column.partition, column)
    return list(firsts.values())


def _best_single(columns: Sequence[Column], failed: np.ndarray) -> _Find | None:
    """Each setting is one try, so that one with many values does not drown the others."""
    distinct, finds = _partitions(columns), []
    for column in distinct:
        failures = int(failed[column.recorded].sum())
        dealt = deal(int(column.recorded.sum()), failures)
        sizes, held = column.met.sum(axis=1), column.met[:, failed].sum(axis=1)
        tails = dealt.tail[sizes, held]
        best = int(tails.argmin())
        if len(distinct) * math.exp(tail := float(tails[best])) <= _IF_ALL_ELSE_IS_EQUAL:  # No limit is higher.
            rule = Rule((column.conditions[best],), len(distinct) * dealt.any_of_chains(column.chains, tail))
            finds.append(_Find(rule, tail, bool(sizes[best] == held[best] == failures)))
    return min(finds, key=lambda found: (found.rule.chance, found.tail), default=None)


def _best_pair(columns: Sequence[Column], failed: np.ndarray) -> _Find | None:
    """For two conditions of which neither stands out alone."""
    counted, paired = np.ones(len(failed), bool), []
    for column in sorted(_partitions(columns), key=lambda column: -column.recorded.sum()):
        if (counted & column.recorded).mean() >= _SHARE_OF_RUNS_PAIRED:
            counted &= column.recorded
            paired.append(column)
    conditions = [condition for column in paired for condition in column.conditions]
    if len(conditions) < 2:
        return None
    met, failed = np.concatenate([column.met for column in paired])[:, counted].astype(np.float32), failed[counted]
    dealt = deal(len(failed), int(failed.sum()))
    alone = met.sum(axis=1).astype(int)
    tails_alone = dealt.tail[alone, met[:, failed].sum(axis=1).astype(int)]
    kept = np.sort(tails_alone.argsort(kind="stable")[:_MAX_CONDITIONS_PAIRED])
    sizes, held = ((some @ some.T).astype(int) for some in (met[kept], met[kept][:, failed]))
    first, second = np.triu(sizes < np.minimum.outer(alone[kept], alone[kept])).nonzero()
    if not len(first):
        return None
    sizes, held = sizes[first, second], held[first, second]
    tails = dealt.tail[sizes, held]
    equals = np.flatnonzero(tails == (tail := float(tails.min())))
    # Of those the tightest, whose bounds are values that failed runs have.
    best = equals[(alone[kept[first[equals]]] + alone[kept[second[equals]]]).argmin()]
    untried = math.comb(len(conditions), 2) - math.comb(len(kept), 2)
    chance = dealt.any_of(np.concatenate([alone, sizes]), tail) + untried * math.exp(tail)
    pair = conditions[kept[first[best]]], conditions[kept[second[best]]]
    return _Find(Rule(pair, chance), tail, bool(sizes[best] == held[best] == failed.sum()))


def _narrowed(found: _Find, runs: Sequence[Settings], failed: np.ndarray) -> Rule:
    """With a second condition, if that stands out among the runs that meet the first, and fits all runs better."""
    rule = found.rule
    inside = np.array([rule.is_met_by(settings) for settings in runs])
    if len(rule.conditions) > 1 or failed[inside].all():
        return rule
    columns = _columns(list(itertools.compress(runs, inside)), failed[inside])
    if not (second := _best_single([column for column in columns if not is_label(column.key)], failed[inside])):
        return rule
    both = replace(rule, conditions=rule.conditions + second.rule.conditions)
    counted = np.array([both.is_recorded_by(settings) for settings in runs])
    met, failed = np.array([both.is_met_by(settings) for settings in runs])[counted], failed[counted]
    fits_better = deal(len(failed), int(failed.sum())).tail[met.sum(), failed[met].sum()] < found.tail
    return both if fits_better and _SECOND_CONDITION.admits(second.rule.chance, bool((met == failed).all())) else rule


def _with_equals(rule: Rule, columns: Sequence[Column]) -> list[Rule]:
    """The runs cannot tell which of several settings matters, if those always go together."""
    by_key = {column.key: column for column in columns}
    order = list(by_key)
    alternatives = []
    for condition in sorted(rule.conditions, key=lambda each: each.key in order and order.index(each.key)):
        equals = {(condition.relation, condition.value): condition}  # Not both `lr` and `learning_rate`.
        if (own := by_key.get(condition.key)) and condition in own.conditions:
            met = own.met[own.conditions.index(condition)]
            for column in columns:
                if column is not own and (column.recorded == own.recorded).all():
                    for equal in itertools.compress(column.conditions, (column.met == met).all(axis=1)):
                        equals.setdefault((equal.relation, equal.value), equal)
        alternatives.append(equals.values())
    return [replace(rule, conditions=each) for each in itertools.islice(itertools.product(*alternatives), _MAX_RULES)]
