"""`tb_nanplugin.report`: the verdicts and what they have in common, from the event files alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tb_nanplugin._diagnosis.checkpoints import with_scan_advice
from tb_nanplugin._diagnosis.compare.sweep import Comparison, compare_runs
from tb_nanplugin._diagnosis.results import Run, to_json
from tb_nanplugin._diagnosis.unwatched.results import UnwatchedRun
from tb_nanplugin._diagnosis.unwatched.runs import diagnose_unwatched
from tb_nanplugin._diagnosis.verdict.runs import diagnose_runs
from tb_nanplugin._records.paths import as_logdir, join_path
from tb_nanplugin._records.read.collector import collector_paused
from tb_nanplugin._records.read.files import list_logdir, read_runs
from tb_nanplugin._records.stock.sources import StockDirectory, read_stock, stock_directories
from tb_nanplugin._surfaces.text import render_report
from tb_nanplugin._surfaces.unwatched_text import render_unwatched

_JSON_FORMAT = 1
_STOCK_BYTES_AT_ONCE = 1 << 20
"""Beside watched runs, more than this is read only when `unwatched` is asked for."""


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

    _read_unwatched: Callable[[], list[UnwatchedRun]] = field(default=list, compare=False, kw_only=True)

    @functools.cached_property
    def unwatched(self) -> list[UnwatchedRun]:
        """The runs that have only stock summaries. Their files may be huge, so `runs` does not wait for them."""
        return self._read_unwatched()

    def to_json(self) -> dict[str, Any]:
        """What `tb-nanplugin report --json` prints."""
        return to_json(self) | {"unwatched": to_json(self.unwatched)}

    def sections(self) -> Iterator[str]:
        """The text: first the watched runs, and then the unwatched."""
        if self.runs:
            yield render_report(self.runs, self)
        if self.unwatched:
            yield "\n" * bool(self.runs) + render_unwatched(self.unwatched)

    def __repr__(self) -> str:
        return "\n".join(self.sections())

    def _repr_html_(self) -> str:
        from tb_nanplugin._surfaces.saved_page.page import render_cell

        return render_cell(self.logdir)


@collector_paused()
def report(logdir: str | os.PathLike[str]) -> Report:
    """Reads every run below `logdir`, a path or a URL such as s3://bucket/logs. Imports no training framework.

    Raises:
        FileNotFoundError: there is no such directory, or it holds no record of this plugin and no stock summary.
        OSError: it cannot be listed.
    """
    path = as_logdir(logdir)
    try:
        listing = list_logdir(path)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}; give the directory that you would give to tensorboard --logdir") from None
    logs = read_runs(path, listing)
    watched = {log.name: join_path(path, log.name) for log in logs}
    stock = list(stock_directories(path, listing, watched))
    runs = with_scan_advice(diagnose_runs(logs), watched)
    later = functools.partial(_unwatched_runs, stock, list(watched.values()))
    result = Report(format=_JSON_FORMAT, logdir=path, runs=runs, **vars(compare_runs(runs)), _read_unwatched=later)
    is_read_now = not runs or sum(each.size for each in stock) <= _STOCK_BYTES_AT_ONCE
    if is_read_now and not (result.unwatched or runs):
        raise FileNotFoundError(
            f"{path} holds no NaN records and no scalars or histograms, so nothing is known about its runs; "
            "log some with NanCallback(logdir), watch(logdir) or summary.nonfinite"
        )
    return result


def _unwatched_runs(stock: list[StockDirectory], watched: list[str]) -> list[UnwatchedRun]:
    return diagnose_unwatched(read_stock(stock), watched)
