"""Which settings set the failed runs apart from the healthy ones, in words and with rates."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tb_nanplugin._diagnosis.compare.conditions import Condition, Settings, is_label, is_number, tabulate
from tb_nanplugin._diagnosis.compare.rules import CHANCE_LIMIT, Rule, find_rules
from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._diagnosis.wording import counted, listing

_MAX_FINDINGS = 4
_MAX_GROUPS_TRIED = 8


@dataclass(frozen=True)
class Separation:
    """Settings with which the runs fail more often than chance explains."""

    text: str
    group: int | None
    """The index of the group whose runs count as the failures, or None if all failed runs do."""
    conditions: list[Condition]
    failing: int
    healthy: int
    """How many runs of each kind were compared."""
    chance: float
    runs_with: int
    failed_with: int
    rate_with: float
    runs_without: int
    failed_without: int
    rate_without: float


@dataclass(frozen=True)
class Failures:
    """The runs to be explained: all that failed, or one group."""

    runs: Sequence[Run]
    verb: str = "failed"
    group: int | None = None


def reach(run: Run) -> int:
    """The last step of the attempt whose settings the run shows."""
    return next((attempt.last_step for attempt in reversed(run.attempts) if attempt.last_step is not None), -1)


class Outcomes:
    """The runs of a logdir, and the settings that vary among them."""

    def __init__(self, failed: Sequence[Run], healthy: Sequence[Run], settings: Mapping[str, Settings]) -> None:
        self._failed, self._healthy, self._settings = failed, healthy, settings

    def separations(self, groups: Sequence[Failures]) -> list[Separation]:
        """The strongest first. The runs that one covers are left out of the search for the next.

        So a learning rate is one finding, in however many places it overflows.
        """
        findings: list[tuple[Failures, list[Rule]]] = []
        covered: set[str] = set()
        for _ in range(_MAX_FINDINGS):
            if not (found := self._strongest(groups, covered, is_first=not findings)):
                break
            rule = found[1][0]
            covered |= self._meeting(rule)
            if findings and (wider := self._one_bound_for(findings[-1][1][0], rule)):
                findings[-1] = Failures(self._failed) if self._failed else found[0], [wider]
            else:
                findings.append(found)
        findings.sort(key=lambda found: found[1][0].chance)
        return [self._describe(failures, rule) for failures, rules in findings for rule in rules]

    def why_none(self) -> str | None:
        """For when there is no separation. None if there was nothing to look for."""
        if not self._failed or len(self._settings) < 3:
            return None
        failing, controls, _ = self._sides(Failures(self._failed))
        if not controls:
            return "the settings cannot be compared, since no healthy run went as far as the failed ones"
        columns = tabulate([self._settings[run.run] for run in [*failing, *controls]])
        if not (varying := len({column.partition for column in columns if not is_label(column.key)})):
            but = " except for seeds and run numbers" * bool(columns)
            return f"the failed and the healthy runs have the same recorded settings{but}; record more with hparams="
        return (
            f"no setting stands out: {len(failing):,} of {len(failing) + len(controls):,} runs failed, "
            f"and chance could explain which ones ({counted(varying, 'setting')} tried)"
        )

    def _strongest(
        self, groups: Sequence[Failures], covered: set[str], is_first: bool
    ) -> tuple[Failures, list[Rule]] | None:
        def search(failures: Failures, tries: int) -> list[Rule]:
            failing, others, _ = self._sides(failures)
            sides = ([self._settings[run.run] for run in side if run.run not in covered] for side in (failing, others))
            return find_rules(next(sides), next(sides), tries)

        def left_of(runs: Sequence[Run]) -> set[str]:
            return {run.run for run in runs} - covered

        everything = Failures(self._failed)
        if rules := search(everything, tries=0 if is_first else 1):
            alike = (each for each in groups if {run.run for run in each.runs} == left_of(self._failed))
            return everything if is_first else next(alike, everything), rules
        # Runs that fail in different ways may do so for different reasons.
        tried = [each for each in groups if len(left_of(each.runs)) > 1 and left_of(each.runs) != left_of(self._failed)]
        del tried[_MAX_GROUPS_TRIED:]
        finds = [(each, rules) for each in tried if self._healthy and (rules := search(each, len(tried)))]
        return min(finds, key=lambda found: found[1][0].chance, default=None)

    def _meeting(self, rule: Rule) -> set[str]:
        return {name for name, settings in self._settings.items() if rule.is_met_by(settings)}

    def _one_bound_for(self, earlier: Rule, later: Rule) -> Rule | None:
        """A rate that rises with one setting is found twice: where it is high, and then just below that."""
        key, value = later.conditions[0].key, later.conditions[0].value
        if [condition.key for condition in earlier.conditions + later.conditions] != [key, key] or not is_number(value):
            return None
        bounds = (Rule((bound,), earlier.chance) for bound in (Condition(key, "≥", value), Condition(key, "≤", value)))
        both = self._meeting(earlier) | self._meeting(later)
        return next((bound for bound in bounds if self._meeting(bound) == both and both != set(self._settings)), None)

    def _sides(self, failures: Failures) -> tuple[list[Run], list[Run], int]:
        """The runs that count as failing and those that count as not, and the step up to which they are compared."""
        horizon = _horizon(failures.runs, self._healthy)
        names = {run.run for run in failures.runs}
        others = [run for run in self._healthy if reach(run) >= horizon]
        others += [run for run in self._failed if run.run not in names]
        return [run for run in failures.runs if _step(run) <= horizon], others, horizon

    def _describe(self, failures: Failures, rule: Rule) -> Separation:
        all_failing, all_others, horizon = self._sides(failures)
        sides = all_failing, all_others
        failing, others = ([run for run in side if rule.is_recorded_by(self._settings[run.run])] for side in sides)
        failed_with, spared = (sum(rule.is_met_by(self._settings[r.run]) for r in side) for side in (failing, others))
        runs_with, failed_without = failed_with + spared, len(failing) - failed_with
        runs_without = len(failing) + len(others) - runs_with

        conditions = " and ".join(map(str, rule.conditions))
        text = f"{failed_with:,} of {counted(runs_with, 'run')} with {conditions} {failures.verb}; "
        text += f"{failed_without:,} of the other {runs_without:,}"
        left_out = []
        if later := sum(_step(run) > horizon for run in failures.runs):
            left_out.append(f"{counted(later, 'run')} that {failures.verb} after step {horizon:,}")
        if short := sum(reach(run) < horizon for run in self._healthy):
            left_out.append(f"{counted(short, 'healthy run')} that did not reach step {horizon:,}")
        if unrecorded := sum(map(len, sides)) - len(failing) - len(others):
            left_out.append(f"{counted(unrecorded, 'run')} with no record of this")
        remarks = [f"not counted: {listing(left_out)}"] * bool(left_out)
        if rule.chance > CHANCE_LIMIT:
            remarks.append("no other setting differs, but with so few runs it may be chance")
        return Separation(
            text=text + f" ({'; '.join(remarks)})" * bool(remarks),
            group=failures.group,
            conditions=list(rule.conditions),
            failing=len(failing),
            healthy=sum(not run.origin for run in others),
            chance=rule.chance,
            runs_with=runs_with,
            failed_with=failed_with,
            rate_with=failed_with / runs_with,
            runs_without=runs_without,
            failed_without=failed_without,
            rate_without=failed_without / max(runs_without, 1),
        )


def _horizon(failing: Sequence[Run], healthy: Sequence[Run]) -> int:
    """The step of the latest failure, unless a few late ones would leave too few healthy runs to compare with."""
    steps, reaches = sorted(map(_step, failing)), sorted(map(reach, healthy))

    def pairs(step: int) -> int:
        return bisect.bisect_right(steps, step) * (len(reaches) - bisect.bisect_left(reaches, step))

    best = max(reversed(steps), key=pairs, default=0)
    return best if not steps or pairs(best) > 2 * pairs(steps[-1]) else steps[-1]


def _step(run: Run) -> int:
    return run.origin.step if run.origin else 0
