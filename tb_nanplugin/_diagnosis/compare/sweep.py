"""What the failing runs of a sweep have in common. docs/compare.md gives the rules in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tb_nanplugin._diagnosis.compare.attempts import Recurrence, find_recurrences
from tb_nanplugin._diagnosis.compare.places import group_origins
from tb_nanplugin._diagnosis.compare.separations import Failures, Outcomes, Separation, reach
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
class Comparison:
    """What the runs of a logdir have in common."""

    groups: list[Group]
    """The largest first."""
    separations: list[Separation]
    """The strongest first."""
    recurrences: list[Recurrence]
    controls: list[str]
    """The healthy runs that reached the step of the latest failure."""
    too_short: list[str]
    """The healthy runs that did not."""
    no_separation: str | None
    """Why there is none, though some runs failed."""


def compare_runs(runs: Sequence[Run]) -> Comparison:
    harmed = [(run, run.origin) for run in runs if run.origin]
    members = [[harmed[index] for index in indices] for indices in group_origins([origin for _, origin in harmed])]
    members.sort(key=lambda pairs: (-len(pairs), min((origin.step, run.run) for run, origin in pairs)))
    groups = [_describe_group(pairs) for pairs in members]

    healthy = [run for run in runs if run.status in ("finite", "benign")]
    failed = [run for run in runs if run.status == "failed"]
    outcomes = Outcomes(failed, healthy, varying_settings(runs))
    ways = [
        Failures([run for run, _ in pairs], f"had {_origin_phrase([origin for _, origin in pairs])}", index)
        for index, pairs in enumerate(members)
    ]
    separations = outcomes.separations(ways)

    horizon = max((origin.step for run, origin in harmed if run.status == "failed" or not failed), default=0)
    return Comparison(
        groups=groups,
        separations=separations,
        recurrences=[recurrence for run in runs for recurrence in find_recurrences(run)],
        controls=[run.run for run in healthy if reach(run) >= horizon],
        too_short=[run.run for run in healthy if reach(run) < horizon],
        no_separation=None if separations else outcomes.why_none(),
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
