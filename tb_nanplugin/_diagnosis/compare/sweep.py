"""What the failing runs of a sweep have in common. docs/compare.md gives the rules in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tb_nanplugin._diagnosis.compare.attempts import Recurrence, find_recurrences
from tb_nanplugin._diagnosis.compare.places import group_origins
from tb_nanplugin._diagnosis.compare.rules import CHANCE_LIMIT, Condition, Rule, Settings, find_rules
from tb_nanplugin._diagnosis.compare.settings import varying_settings
from tb_nanplugin._diagnosis.results import Origin, Run
from tb_nanplugin._diagnosis.wording import KIND_LABELS, counted
from tb_nanplugin._records.model import Phase, Split


@dataclass(frozen=True)
class Group:
    """Runs with one origin."""

    text: str
    runs: list[str]
    tensor: str
    names: list[str]
    """All that the place is called in these runs; `tensor` is the most common."""
    op: str | None
    phase: Phase | None
    split: Split
    steps: list[int]
    """Of the earliest and of the latest origin."""


@dataclass(frozen=True)
class Separation:
    """Settings that all of some failing runs have, and no healthy run that went as far."""

    text: str
    group: int | None
    """The index of the group that it is about, or None if it is about all failed runs."""
    conditions: list[Condition]
    failing: int
    healthy: int
    chance: float


@dataclass(frozen=True)
class Comparison:
    """What the runs of a logdir have in common."""

    groups: list[Group]
    """The largest first."""
    separations: list[Separation]
    recurrences: list[Recurrence]
    controls: list[str]
    """The healthy runs that reached the step of the latest failure."""
    too_short: list[str]
    """The healthy runs that did not."""


def compare_runs(runs: Sequence[Run]) -> Comparison:
    harmed = [(run, run.origin) for run in runs if run.origin]
    members = [[harmed[index] for index in indices] for indices in group_origins([origin for _, origin in harmed])]
    members.sort(key=lambda pairs: (-len(pairs), min((origin.step, run.run) for run, origin in pairs)))
    groups = [_describe_group(pairs) for pairs in members]

    healthy = [run for run in runs if run.status in ("finite", "benign")]
    failed = [run for run in runs if run.status == "failed"]
    subject = "the one failure" if len(failed) == 1 else f"{_all(len(failed))} failures"
    settings = varying_settings(runs)
    separations = _separate(failed, healthy, settings, subject)
    if not separations:  # Runs that fail in different ways may do so for different reasons.
        shared = [index for index, group in enumerate(groups) if len(group.runs) > 1]
        for index in shared:
            alike, origins = zip(*members[index], strict=True)
            subject = f"{_all(len(alike))} runs with {_origin_phrase(origins)}"
            separations += _separate(alike, healthy, settings, subject, index, tries=len(shared))

    horizon = _horizon(failed or [run for run, _ in harmed])
    return Comparison(
        groups=groups,
        separations=separations,
        recurrences=[recurrence for run in runs for recurrence in find_recurrences(run)],
        controls=[run.run for run in healthy if _reach(run) >= horizon],
        too_short=[run.run for run in healthy if _reach(run) < horizon],
    )


def _describe_group(pairs: Sequence[tuple[Run, Origin]]) -> Group:
    origins = [origin for _, origin in pairs]
    names, steps, first = _names(origins), [origin.step for origin in origins], origins[0]
    return Group(
        text=f"{counted(len(pairs), 'run')}: {_origin_phrase(origins)}",
        runs=[run.run for run, _ in pairs],
        tensor=names[0],
        names=names,
        op=first.op,
        phase=first.phase,
        split=first.split,
        steps=[min(steps), max(steps)],
    )


def _names(origins: Sequence[Origin]) -> list[str]:
    counts = Counter(origin.tensor for origin in origins)
    return sorted(counts, key=lambda name: (-counts[name], len(name), name))


def _origin_phrase(origins: Sequence[Origin]) -> str:
    first, kinds = origins[0], {origin.kind for origin in origins}
    what = first.op or " or ".join(label for kind, label in KIND_LABELS.items() if kind in kinds)
    marks = [mark for mark in (first.phase, first.split) if mark in ("backward", "update", "validation")]
    return f"{what} in {_names(origins)[0]}" + (f" ({', '.join(marks)})" if marks else "")


def _separate(
    failing: Sequence[Run],
    healthy: Sequence[Run],
    settings: Mapping[str, Settings],
    subject: str,
    group: int | None = None,
    tries: int = 1,
) -> list[Separation]:
    horizon = _horizon(failing)
    controls = [run for run in healthy if _reach(run) >= horizon]
    rules = find_rules([settings[run.run] for run in failing], [settings[run.run] for run in controls], tries)
    separations = []
    for rule in rules:
        conditions = " and ".join(map(str, rule.conditions))
        counting = [f"reached step {horizon:,}"] * (len(controls) < len(healthy))
        counting += [f"recorded {'it' if len(rule.conditions) == 1 else 'them'}"] * (rule.healthy < len(controls))
        text = f"{subject} {'has' if len(failing) == 1 else 'have'} {conditions}; {_healthy_phrase(rule, counting)}"
        if rule.chance > CHANCE_LIMIT:
            text += " (no other setting differs, but with so few runs it may be chance)"
        separations.append(Separation(text, group, list(rule.conditions), len(failing), rule.healthy, rule.chance))
    return separations


def _healthy_phrase(rule: Rule, counting: Sequence[str]) -> str:
    which = f" that {' and '.join(counting)}" if counting else ""
    single = len(rule.conditions) == 1
    if rule.healthy == 1:
        return f"the one healthy run{which} does not" + ("" if single else " have both")
    return f"none of the {rule.healthy:,} healthy runs{which} {'does' if single else 'has both'}"


def _all(number: int) -> str:
    return "both" if number == 2 else f"all {number:,}"


def _horizon(failing: Sequence[Run]) -> int:
    return max((run.origin.step for run in failing if run.origin), default=0)


def _reach(run: Run) -> int:
    """The last step of the attempt whose settings the run shows."""
    return next((attempt.last_step for attempt in reversed(run.attempts) if attempt.last_step is not None), -1)
