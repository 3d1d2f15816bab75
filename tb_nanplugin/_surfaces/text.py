"""A report as text for a terminal. The comparison comes last, where a long report leaves the screen."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tb_nanplugin._diagnosis.compare.settings import setting_differences
from tb_nanplugin._diagnosis.compare.sweep import Comparison, Group
from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._diagnosis.wording import counted, explanation_lines, listing, printable, step_span

_EXPLAINED_PER_GROUP = 3
"""Further runs with the same origin get their verdict only."""


def render_report(runs: Sequence[Run], comparison: Comparison) -> str:
    brief = {name for group in comparison.groups for name in group.runs[_EXPLAINED_PER_GROUP:]}
    recurring = defaultdict(list)
    for recurrence in comparison.recurrences:
        recurring[recurrence.run].append(f"  note: {recurrence.text}")
    lines = []
    for run in runs:
        details = explanation_lines(run.origin, run.facts, run.advice) if run.run not in brief or run.damage else []
        details += recurring[run.run]
        details += [f"  warning: {forecast.message}" for forecast in run.forecasts]
        lines += [f"{run.run} [{run.status}]: {run.verdict}", *details, *[""] * bool(details)]
    tally = ", ".join(f"{number:,} {status}" for status, number in Counter(run.status for run in runs).items())
    lines += [*[""] * bool(lines[-1]), f"{counted(len(runs), 'run')}: {tally}", *_compared(runs, comparison)]
    return "\n".join(map(printable, lines))


def _compared(runs: Sequence[Run], comparison: Comparison) -> Iterator[str]:
    if any(len(group.runs) > 1 for group in comparison.groups):
        yield from (f"  {_group_line(group)}" for group in comparison.groups)
    yield from (f"  observed: {separation.text}" for separation in comparison.separations)
    if comparison.no_separation:
        yield f"  observed: {comparison.no_separation}"
    if len(runs) == 2 and runs[0].origin and not runs[1].origin:
        for difference in setting_differences(*runs):
            left, right = ("unset" if value is None else value for value in (difference.left, difference.right))
            yield f"  differs: {difference.key} is {left} in {runs[0].run} and {right} in {runs[1].run}"
    if short := comparison.too_short:
        yield f"  healthy, but ended before the step of the latest failure: {listing(short)}"


def _group_line(group: Group) -> str:
    aliases = f" (also named {listing(group.names[1:])})" if len(group.names) > 1 else ""
    return f"{group.text}{aliases}, at {step_span(*group.steps)}: {listing(group.runs)}"
