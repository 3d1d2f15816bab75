"""What `tb_nanplugin.report` returns. The fields are those of `report --json`; docs/report.md explains them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from tb_nanplugin._records.model import Counts, Phase, Role, Scalar, Source, Split

Status = Literal["failed", "recovered", "benign", "finite", "unknown"]


@dataclass(frozen=True)
class Origin:
    """Where an incident was born."""

    attempt: int
    step: int
    step_range: list[int]
    split: Split
    phase: Phase | None
    tensor: str
    device: str
    devices: list[str]
    kind: str
    counts: Counts | None
    dtype: str
    shape: list[int] | None
    first_index: list[int] | None
    op: str | None
    source: Source | None
    replay: Literal["reproduced", "differs", "unavailable"] | None
    replay_reason: str | None
    operands: list[str | None]
    """The op's inputs at the first bad element."""
    watched_tensor: str
    """The first watched tensor that showed it. A replay may trace it to a place that is not watched."""
    watched_phase: Phase | None
    order: int
    """The watched tensor's position in the step's execution order."""
    layer_type: str | None
    epoch: int | None
    batch: int | None
    rows: list[int] | None
    """The rows of the device's batch that are at fault, where that is known."""
    notes: dict[str, Any]
    host: str | None
    rank: int | None
    capsule: str | None
    batch_rows: list[int] | None = None
    """The same rows in the whole batch of this process, over all its replicas and micro-batches."""
    examples: list[int] | None = None
    """Their indices in the user's array."""
    micro_batch: int | None = None
    member: int | None = None
    turn: int | None = None
    watched_role: Role = "output"
    stack: list[Source] = field(default_factory=list)
    """From the user's outermost line to the op."""
    library_source: Source | None = None
    """Where the op lies deeper in a library than `source`."""
    caller: Source | None = None
    """The user's line that leads to the step, where `source` is a library's."""
    columns: list[int] | None = None
    """Of a bad input, the indices on its last axis."""
    position: int | None = None
    """In the sequence of the first row at fault."""
    inference: bool = False
    """No training step dates it, but `batch`, which counts the calls."""


@dataclass(frozen=True)
class Advice:
    """A remedy that fits the evidence."""

    cause: str
    """A stable name for the kind of fault."""
    text: str


@dataclass(frozen=True)
class Incident:
    """Harmful steps, from the first until a step is healthy again, and their passing recurrences."""

    origin: Origin
    last_step: int
    lasting: bool
    abandoned: bool
    """A later attempt has run past it."""
    recurrences: int
    reached: list[str]
    verdict: str
    facts: list[str]
    advice: list[Advice]


@dataclass(frozen=True)
class Attempt:
    """One start of a run."""

    attempt: int
    status: Status
    first_step: int | None
    last_step: int | None
    started: float | None
    """Seconds since 1970."""
    ended: str | None
    hosts: list[str]
    writers: list[str]
    tensors: int
    gaps: list[list[int]]
    missed: list[list[int]] = field(default_factory=list)
    revision: int = 0
    read_in_full: list[list[int]] | None = None
    """None if every step was."""
    steps_in_full: int | None = None
    calls: int | None = None
    """How many there were, if it did not train."""
    calls_in_full: int | None = None


@dataclass(frozen=True)
class HarmlessValue:
    """A tensor whose non-finite values did no harm."""

    tensor: str
    phase: Phase | None
    device: str
    kinds: list[str]
    first_step: int
    reason: str
    role: Role = "output"


@dataclass(frozen=True)
class OverflowForecast:
    """A tensor that grows steadily toward its dtype's limit."""

    tensor: str
    device: str
    step: int
    overflow_step: int
    factor: float
    message: str


@dataclass(frozen=True)
class Run:
    """The verdict on one directory of the logdir."""

    run: str
    status: Status
    verdict: str
    origin: Origin | None
    facts: list[str]
    advice: list[Advice]
    incidents: list[Incident]
    attempts: list[Attempt]
    harmless: list[HarmlessValue]
    forecasts: list[OverflowForecast]
    setting: dict[str, Scalar]
    hparams: dict[str, Scalar]
    damage: list[str]
    limits: list[str] = field(default_factory=list)
    """What was not observed."""


def to_json(value: Any) -> Any:
    """Results as the dicts and lists of `report --json`."""
    if isinstance(value, Counts):
        return {"nan": value.nan, "+inf": value.posinf, "-inf": value.neginf}
    if dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value) if not each.name.startswith("_"))
        return {name: to_json(getattr(value, name)) for name in fields}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value
