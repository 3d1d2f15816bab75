"""`tb_nanplugin.report`: the verdicts and what they have in common, from the event files alone."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from tb_nanplugin._diagnosis.compare.sweep import Comparison, compare_runs
from tb_nanplugin._diagnosis.results import Run, to_json
from tb_nanplugin._diagnosis.verdict.runs import diagnose_runs
from tb_nanplugin._records.paths import as_logdir
from tb_nanplugin._records.read.collector import collector_paused
from tb_nanplugin._records.read.files import read_runs
from tb_nanplugin._surfaces.text import render_report

_JSON_FORMAT = 1


@dataclass(frozen=True)
class _Verdicts:
    """The fields of a report that come before the comparison's."""

    format: int
    logdir: str
    runs: list[Run]
    """The earliest failure first, and the healthy runs last."""


@dataclass(frozen=True, repr=False)
class Report(Comparison, _Verdicts):
    """The runs below a logdir and their comparison. docs/report.md explains the fields."""

    def to_json(self) -> dict[str, Any]:
        """What `tb-nanplugin report --json` prints."""
        return to_json(self)

    def __repr__(self) -> str:
        return render_report(self.runs, self)

    def _repr_html_(self) -> str:
        from tb_nanplugin._surfaces.saved_page.page import render_cell

        return render_cell(self.logdir)


@collector_paused()
def report(logdir: str | os.PathLike[str]) -> Report:
    """Reads every run below `logdir`, a path or a URL such as s3://bucket/logs. Imports no training framework.

    Raises:
        FileNotFoundError: there is no such directory, or it holds no record of this plugin.
        OSError: it cannot be listed.
    """
    path = as_logdir(logdir)
    try:
        logs = read_runs(path)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}; give the directory that you would give to tensorboard --logdir") from None
    if not logs:
        raise FileNotFoundError(
            f"{path} holds no NaN records, so nothing is known about its runs; "
            "log some with NanCallback(logdir), watch(logdir) or summary.nonfinite"
        )
    runs = diagnose_runs(logs)
    return Report(format=_JSON_FORMAT, logdir=path, runs=runs, **vars(compare_runs(runs)))
