"""A report as text for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._diagnosis.wording import counted, explanation_lines, printable


def render_runs(runs: Sequence[Run]) -> str:
    lines = []
    for run in runs:
        lines.append(printable(f"{run.run} [{run.status}]: {run.verdict}"))
        warnings = [f"  warning: {printable(forecast.message)}" for forecast in run.forecasts]
        if details := [*explanation_lines(run.origin, run.facts, run.advice), *warnings]:
            lines += [*details, ""]
    tally = ", ".join(f"{number} {status}" for status, number in Counter(run.status for run in runs).items())
    return "\n".join(lines).rstrip() + f"\n\n{counted(len(runs), 'run')}: {tally}"
