"""What a scan finds. The fields are those of `scan --json`; docs/checkpoints.md explains them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from tb_nanplugin._records.model import Counts

Status = Literal["failed", "benign", "finite", "unknown"]


@dataclass(frozen=True)
class BadTensor:
    """A stored tensor that holds NaN or Inf."""

    tensor: str
    alias: str | None
    """The user's own name for it, where the format keeps that apart from its key."""
    dtype: str
    shape: tuple[int, ...]
    counts: Counts
    first_index: tuple[int, ...]
    harmful: bool
    reason: str | None
    """Why it is taken to be so by design."""


@dataclass
class Checkpoint:
    """What was found in one checkpoint, which may lie in several files."""

    path: str
    format: str | None = None
    status: Status = "unknown"
    step: int | None = None
    """As its path numbers it."""
    tensors: int = 0
    largest_magnitude: float | None = None
    """The largest finite absolute value, leaving out counters, loss scales and masks."""
    largest_tensor: str | None = None
    bad_tensors: list[BadTensor] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Series:
    """Checkpoints whose paths differ only in their step."""

    checkpoints: list[str]
    last_finite: str | None
    first_failed: str | None
    recovered: bool
    """A finite one follows the last that failed."""


@dataclass(frozen=True)
class Scan:
    """The result of one scan."""

    checkpoints: list[Checkpoint]
    series: list[Series]
