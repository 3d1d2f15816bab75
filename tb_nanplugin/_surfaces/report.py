"""`tb_nanplugin.report`: the verdicts, from the event files alone."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from tb_nanplugin._diagnosis.results import Run, to_json
from tb_nanplugin._diagnosis.verdict import diagnose_runs
from tb_nanplugin._records.file_reader import read_runs
from tb_nanplugin._records.paths import as_logdir
from tb_nanplugin._surfaces.text import render_runs


@dataclass(frozen=True)
class Report:
    """The runs below a logdir, earliest failure first."""

    format: int
    runs: list[Run]
    _logdir: str = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """What `tb-nanplugin report --json` prints."""
        return to_json(self)

    def __str__(self) -> str:
        return render_runs(self.runs)


def report(logdir: str | os.PathLike[str]) -> Report:
    """Reads every run below `logdir`. Imports no training framework.

    Raises:
        FileNotFoundError: there is no such directory, or it holds no record of this plugin.
    """
    path = as_logdir(logdir)
    if not os.path.isdir(path):
        problem = "is a file" if os.path.exists(path) else "does not exist"
        raise FileNotFoundError(f"{path} {problem}; give the directory that you would give to tensorboard --logdir")
    runs = diagnose_runs(read_runs(path))
    if not runs:
        raise FileNotFoundError(
            f"{path} holds no NaN records, so nothing is known about its runs; "
            "log some with NanCallback(logdir), watch(logdir) or summary.nonfinite"
        )
    return Report(1, runs, path)
