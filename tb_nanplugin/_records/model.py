"""The records of format 1. docs/format.md says how they lie in event files.

Field names are the format: add fields with defaults, and never rename or remove one, or change its default.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF

Split = Literal["train", "validation"]
Phase = Literal["input", "forward", "loss", "backward", "update", "state", "metric"]
Role = Literal[
    "input",
    "target",  # labels and sample weights
    "output",  # of a layer, or a probe
    "loss",
    "gradient",
    "learning_rate",
    "weight",
    "slot",
    "state",
    "metric",  # a metric's result, or one of its variables
    "logged",  # by the summary op or `record`, outside a watched step
]
Update = Literal[
    "applied",  # or there was none to apply, as in validation
    "scaler_skipped",  # by a loss scaler
    "dropped",  # by `on_nan`
]
AxisKind = Literal[
    "member",  # of a `vmap`
    "turn",  # of a `scan`'s stacked inputs or results
    "row",
    "other",
]
Ending = Literal["closed", "stopped", "raised", "interrupted"]
Scalar = str | int | float | bool | None

VARIABLE_ROLES: tuple[Role, ...] = ("weight", "slot", "state")
"""What a step hands on to the next, so that harm to it lasts."""
VITAL_ROLES: tuple[Role, ...] = ("loss", "learning_rate", *VARIABLE_ROLES)
"""A non-finite value in one of these is harm by itself."""
LEARNING_RATE = "learning_rate"
"""The name of the tensor of that role."""
PHASE_OF_ROLE: dict[Role, Phase] = {
    "input": "input",
    "target": "input",
    "output": "forward",
    "loss": "loss",
    "gradient": "backward",
    "learning_rate": "update",
    "weight": "update",
    "slot": "update",
    "state": "state",
    "metric": "metric",
}
REVISION = 1
"""Of the writer, within format 1. It tells a field that was left at its default from one that the writer lacked."""


@dataclass(frozen=True)
class Tensor:
    """One watched place on one device."""

    name: str
    role: Role
    phase: Phase | None
    device: str
    dtype: str
    order: int = 0
    """Position in the step's execution order; the same on every replica."""
    occurrence: int = 0
    """Tells apart the calls of a shared layer, and the outputs of one call."""
    expected: int = 0
    """Kinds that the user declared harmless."""
    magnitude: Literal["rms", "max"] = "rms"
    layer_type: str | None = None


@dataclass(frozen=True)
class Counts:
    """How many elements there are of each kind."""

    nan: int = 0
    posinf: int = 0
    neginf: int = 0

    @property
    def total(self) -> int:
        return self.nan + self.posinf + self.neginf

    @property
    def kinds(self) -> int:
        return NAN * (self.nan > 0) | POSINF * (self.posinf > 0) | NEGINF * (self.neginf > 0)


@dataclass(frozen=True)
class Mask:
    """Where the bad elements are. Each cell holds the OR of the kinds in a block of `pool` elements."""

    shape: tuple[int, ...]
    pool: tuple[int, ...]
    cells: bytes
    """One byte per cell in row-major order, deflated."""


@dataclass(frozen=True)
class Measurement:
    """An exact look at one tensor's value."""

    counts: Counts
    shape: tuple[int, ...]
    first_index: tuple[int, ...] | None = None
    magnitude: float | None = None
    """RMS of the finite elements; None if there are none."""
    mask: Mask | None = None


@dataclass(frozen=True)
class Start:
    """Opens a stream: all that one writer records in one attempt."""

    time: float
    host: str
    rank: int | None = None
    own_directory: bool = True
    """Whether the stream lies in a directory of its own below the run's."""
    on_nan: str = "continue"
    session: str | None = None
    """Shared by the streams of a watcher and of the processes forked from it, which are one attempt."""
    ranks: int | None = None
    """How many processes the job has, where `rank` is known."""
    local_ranks: int | None = None
    """How many of them share its machine, where a launcher has announced it."""
    revision: int = 0
    capsule: bool = False
    """Whether capsules were asked for."""


@dataclass(frozen=True)
class Progress:
    """How far a stream has come. Updates `Start`."""

    time: float
    first_step: int | None = None
    last_step: int | None = None
    last_validation_step: int | None = None
    tensors: int = 0
    ended: Ending | None = None
    gaps: tuple[tuple[int, int], ...] = ()
    """Ranges of steps whose history could not be written."""
    missed: tuple[tuple[int, int], ...] = ()
    """Ranges of steps that could not be read, or not in full."""
    limits: tuple[str, ...] = ()
    """What else the watcher could not observe, a sentence each."""
    pending_validation: int | None = None
    """The step of a validation batch that has run and is not judged yet."""
    last_trained_step: int | None = None
    """Unlike `last_step`, it leaves out the tensors that were logged one by one."""
    tripwire_steps: int = 0
    """How many training steps were not read in full."""
    steps_in_full: int = 0
    read_in_full: tuple[tuple[int, int, int], ...] = ()
    """Which those were, as runs of first, last and stride. Of many runs, the first and the latest are kept."""
    file_stamp: int | None = None
    """The time in its files' names, which rises from one writer of a directory to the next whatever the clocks say."""
    calls: int = 0
    """How many calls with no update there have been since the last training step."""
    tripwire_calls: int = 0
    """How many of those were not read in full."""


@dataclass(frozen=True)
class Setting:
    """What the run was made with. A later one adds to an earlier one."""

    values: dict[str, Scalar] = field(default_factory=dict)
    hparams: dict[str, Scalar] = field(default_factory=dict)
    logged: bytes | None = None
    """Which tensors are logged one by one: see `roster.py`. It comes in the points of one series."""


@dataclass(frozen=True)
class Trend:
    """A tensor's magnitude over the last steps before a spell."""

    name: str
    steps: tuple[int, ...]
    magnitudes: tuple[float, ...]


@dataclass(frozen=True)
class BatchPart:
    """Which part of the user's batch a tensor was computed from."""

    rows: int | None = None
    """Its length: of one device, in one micro-batch."""
    first_row: int | None = None
    """Where it begins in the whole batch that this process was given for the step. None if that is not known."""
    whole_rows: int | None = None
    micro_batch: int | None = None
    """From 1. None in a step that has only one."""
    examples: tuple[int | None, ...] | None = None
    """For each of its rows, the index in the user's array, where that is known."""
    shuffled: bool = False
    """The framework chose the examples, so a row says nothing of the user's array."""
    leading_axes: tuple[AxisKind, ...] = ()
    """What the first axes are. The rows follow them, unless "row" is among them."""
    turn: int | None = None
    """Of the `scan` over batches in which the tensor was computed, from 0. Nested ones are counted through."""
    positions: int | None = None
    """The length of its sequences."""
    first_position: int = 0
    """How many positions came before them, in a cache."""


@dataclass(frozen=True)
class Spell:
    """The first step of an unbroken series of harmful steps, as one writer saw it.

    It is written as soon as it is known, and once more when its tensor has been measured.
    """

    id: int
    step: int
    split: Split
    tensor: Tensor
    kinds: int
    devices: tuple[str, ...]
    """All on which this tensor went bad in this step."""
    reached: tuple[Role, ...]
    """The roles harmed in this step."""
    measurement: Measurement | None = None
    clean_step: int | None = None
    """The last step before this one at which the place was seen without harm."""
    update: Update = "applied"
    inherited: bool = False
    """The value was there before the first watched step."""
    epoch: int | None = None
    batch: int | None = None
    batch_size: int | None = None
    followers: tuple[str, ...] = ()
    """The next few tensors that went bad in this step."""
    bad_tensors: int = 1
    trend: Trend | None = None
    weight_trend: Trend | None = None
    """Of the weight that grew most."""
    input_trend: Trend | None = None
    """Of the input or the state that was largest."""
    part: BatchPart | None = None
    raised: str | None = None
    """The exception that ended the step."""
    grave: bool = False
    """The step left a variable bad, or ended in an exception."""
    received: bool = False
    """The harm came from another worker, through a collective."""
    in_full: bool = True
    """Whether the step's inner outputs were read."""
    has_loss: bool = True
    """A loss was among the step's readings."""
    metric: str | None = None
    """The first that was harmed, where nothing else was."""


@dataclass(frozen=True)
class Notes:
    """What the user noted about a step in which a spell opened. A later one replaces an earlier one."""

    step: int
    values: dict[str, Scalar | tuple[Scalar, ...]]
    micro_batch: int | None = None
    """The one that they were chosen for."""
    of_whole_step: tuple[str, ...] = ()
    """The keys that were noted before an earlier micro-batch, and not again."""
    call: int | None = None
    """They are not the training step's, but those of this call before it."""


@dataclass(frozen=True)
class Course:
    """How a spell went on. Updates `Spell`."""

    last_step: int
    steps: int
    since: int
    """Where the latest series began: past a limit, recurrences reopen their place's last spell."""
    reached: tuple[Role, ...]
    healthy_at: int | None = None
    loss_step: int | None = None
    """When the loss first showed it."""
    holds: tuple[str, ...] = ()
    """A few of the variables that are still bad."""
    damage_step: int | None = None
    """When a variable was first left bad."""
    untested: bool = False
    """It ended because the run did, after a dropped step: the variables were finite, but no healthy step ran."""
    calls: int = 0
    """How many calls with no update it has harmed."""


@dataclass(frozen=True)
class Harmless:
    """The first sight of a non-finite value that did no harm."""

    step: int
    split: Split
    tensor: Tensor
    kinds: int
    reason: Literal["expected", "initial", "loss_scale", "absorbed", "mask"]
    others: tuple[tuple[Tensor, int], ...] = ()
    """More tensors and their kinds, first seen in the same step for the same reason."""


@dataclass(frozen=True)
class Source:
    """A line of code."""

    file: str
    line: int
    function: str
    code: str
    context: tuple[str, ...] = ()
    """The lines around it, the first of which is line `context_line`."""
    context_line: int = 0


@dataclass(frozen=True)
class Operand:
    """One input of the blamed op."""

    dtype: str
    value: str | None = None
    """At the result's first bad element, where that is defined. Text, since it may be NaN."""
    largest: float | None = None
    """The largest finite absolute value in the whole input."""
    masked_row: bool = False
    """The row of the first bad element holds nothing but -Inf."""
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Replay:
    """What running a spell's first step again showed. The place, where given, corrects the spell's."""

    outcome: Literal["reproduced", "differs", "unavailable"]
    reason: str | None = None
    spell: int = 0
    name: str | None = None
    phase: Phase | None = None
    op: str | None = None
    forward_op: str | None = None
    """For a backward birth, the op whose derivative it is."""
    source: Source | None = None
    dtype: str | None = None
    measurement: Measurement | None = None
    operands: tuple[Operand, ...] = ()
    hidden_by_select: bool = False
    """A `where` kept the forward pass finite at this place."""
    capsule: str | None = None
    devices: tuple[str, ...] = ()
    """Where the op's result was bad, if it lay on several devices."""
    watched_measurement: Measurement | None = None
    """Of the spell's own tensor, where the spell has none."""
    part: BatchPart | None = None
    """Of the op's result, where that is not the spell's."""
    spared: int = 0
    """The kinds in `measurement` that did not reach the harm."""
    stack: tuple[Source, ...] = ()
    """From the user's outermost line to the op, with no context."""
    library_source: Source | None = None
    """Where the op lies deeper in a library than `source`."""
    caller: Source | None = None
    """The user's line that leads to the step, where `source` is a library's."""
    composite: str | None = None
    """The framework's function that the op is a part of."""
    error: str | None = None
    """What the op raises where it is not compiled."""
    gradient: Operand | None = None
    """For a birth in the update, that of the weight."""
    first_slot: str | None = None
    """The slot that went bad before the weight."""
    reconstructed: bool = False
    """The update was run again on state that had to be rebuilt, or in another kernel."""
    capsule_lacks: str | None = None
    """What the capsule does not hold as it was before the step, as a clause."""


@dataclass(frozen=True)
class Forecast:
    """A tensor that grows steadily toward its dtype's limit."""

    step: int
    tensor: Tensor
    magnitude: float
    factor: float
    """Growth per step."""
    overflow_step: int


@dataclass(frozen=True)
class Catalogue:
    """Tensors that the bulk records refer to by number, counted on from `first_id`."""

    first_id: int
    tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class History:
    """Windows of steps × tensors: the largest magnitude and the OR of the kinds in each. See `history/windows.py`."""

    split: Split
    first_steps: tuple[int, ...]
    last_steps: tuple[int, ...]
    tensor_ids: bytes
    magnitudes: bytes
    kinds: bytes
    unrounded: bytes | None = None
    """The first window's magnitudes as float32, if that is the stream's first step. They show a shared seed."""


@dataclass(frozen=True)
class Finding:
    """The exact look at one bad tensor in one step."""

    step: int
    split: Split
    tensor_id: int
    measurement: Measurement


@dataclass(frozen=True)
class Findings:
    """Those that were gathered since the last write."""

    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Reading:
    """One call of the summary op, which has no last moment at which to write its `History`."""

    step: int
    tensor_id: int
    magnitude: float | None
    kinds: int = 0


Bulk = Catalogue | History | Findings
Record = Start | Progress | Setting | Spell | Course | Notes | Harmless | Replay | Forecast | Reading | Bulk
