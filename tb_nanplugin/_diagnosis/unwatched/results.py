"""The report's `unwatched`. docs/unwatched.md explains the fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tb_nanplugin._diagnosis.results import Advice
from tb_nanplugin._records.model import Split
from tb_nanplugin._records.stock.tracks import SeriesType


@dataclass(frozen=True)
class BadSeries:
    """A stock scalar or histogram that holds NaN or Inf at some step."""

    tag: str
    split: Split
    type: SeriesType
    is_loss: bool
    kind: str | None
    """At `step`. None where the histogram's format does not tell."""
    step: int
    step_range: list[int]
    last_step: int
    lasting: bool
    lasting_from: int | None
    text: str


@dataclass(frozen=True)
class UnwatchedRun:
    """A run that has only stock summaries. Its tensors were never read, so it is never called finite."""

    run: str
    status: Literal["unwatched"]
    verdict: str
    loss_failed: bool
    facts: list[str]
    advice: list[Advice]
    next_time: str
    series: list[BadSeries]
    checkpoint: str | None
    first_step: int
    last_step: int
    scalars: int
    histograms: int
    sampled: bool
    damage: list[str]
