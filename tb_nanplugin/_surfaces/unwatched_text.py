"""The unwatched runs of a report, as text for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from tb_nanplugin._diagnosis.unwatched.results import UnwatchedRun
from tb_nanplugin._diagnosis.wording import counted, explanation_lines, printable


def render_unwatched(runs: Sequence[UnwatchedRun]) -> str:
    """Of the runs that show nothing bad, only the first of all is told how to be watched."""
    lines = []
    for run in runs:
        details = explanation_lines(None, run.facts, run.advice if run.series or run is runs[0] else [])
        lines += [printable(f"{run.run} [{run.status}]: {run.verdict}"), *details, *[""] * bool(details)]
    failed = sum(run.loss_failed for run in runs)
    tally = f"{counted(len(runs), 'unwatched run')}: a loss ends as NaN or Inf in {f'{failed:,}' if failed else 'none'}"
    return "\n".join([*lines, *[""] * bool(lines[-1]), tally])
