"""The contract between an adapter and the core. docs/architecture.md follows a step through it.

An adapter has mechanics and no policy. It reads tensors, runs a step again and withholds an update when it is told to.
It hands its readings over as they were read, and never edits one to steer the verdict.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

from tb_nanplugin._diagnosis.error import NonFiniteError
from tb_nanplugin._diagnosis.live.masks import looks_like_mask
from tb_nanplugin._records.model import BatchPart, Replay, Role, Spell, Split, Tensor
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.capsules.contents import Fields, SavedStep, SavedVariable, StepContents, Stored
from tb_nanplugin._watch.frameworks import nearest_first
from tb_nanplugin._watch.log import describe_error
from tb_nanplugin._watch.objects import arrays_held_by, is_plain_object
from tb_nanplugin._watch.replay.lineage import Lineage, Site, Value
from tb_nanplugin._watch.replay.source import Frame

__all__ = [
    "Fields",
    "NonFiniteError",
    "SavedStep",
    "SavedVariable",
    "StepContents",
    "Stored",
    "arrays_held_by",
    "describe_error",
    "is_plain_object",
    "looks_like_mask",
    "nearest_first",
]

Array = Any
"""Whatever `numpy.asarray` takes."""
StepFunction = Callable[..., Any]

LAST_LAYER_STANDS_IN = "a call returns no floating-point tensor, so the output of its last layer stands for its result"

_TARGET_NAMES = frozenset(("y", "sample_weight", "label", "labels", "target", "targets", "y_true"))


class Adapter(Protocol):
    """An adapter turns one framework's steps into `Step`s. Its package makes it: `attach(core, models, optimizers)`."""

    def wrap(self, step: StepFunction, state: Any) -> StepFunction:
        """The step with the watching built in. It is not called after `close`, and `state` is None outside JAX."""

    def close(self, error: BaseException | None) -> None:
        """Hands over the steps that it still holds, and leaves everything as it was. May be called twice.

        `error` is the exception that ends the watching, if one does.
        """


class Core(Protocol):
    """The core is all that an adapter sees of the watcher. No fault of ours comes out of it; only `on_nan` raises."""

    @property
    def steps(self) -> StepNumbers: ...

    @property
    def guard(self) -> Guard: ...

    @property
    def replays(self) -> Replays: ...

    @property
    def schedule(self) -> Schedule: ...

    def join(self, rank: int, ranks: int) -> None:
        """This process is one of several. Call it before anything is recorded."""

    def describe(self, setting: TrainingSetting) -> None:
        """Adds what is known to the run's setting."""

    def observe_initial(self, step: Step) -> None:
        """Takes variables as they were before any watched step touched them. Call it again for any that come later."""

    def observe(self, step: Step, replayer: Replayer | None = None) -> bool:
        """Records a step and applies `on_nan`: raises `NonFiniteError`, or returns whether to stop.

        `replayer` is used for a new incident only, and after that is on disk.
        """

    def foresee(self, step: Step) -> Inquiry | None:
        """Before an update that will overwrite what a replay needs, with the readings so far. None: no replay."""

    def replay_ahead(self, inquiry: Inquiry, replayer: Replayer) -> None:
        """Runs the foreseen replay now. If the step then opens that spell, `observe` uses the result."""

    def is_harmless(self, tensor: Tensor, kinds: int) -> bool:
        """Whether these kinds are known to be meant in this place, so that they need not trip a tripwire."""

    def await_validation(self) -> None:
        """A validation batch has run that will be observed only later. Until then the run is not called finite."""

    def halt_with_others(self) -> bool:
        """Applies `on_nan` on a worker whose own step was clean while another's was not."""

    def leave_loop(self) -> NoReturn:
        """Ends the user's `with` block, for when `observe` says stop and the framework has no way to."""

    def warn_once(self, message: str, topic: str | None = None) -> None:
        """Says something in the log, once for each message or `topic`."""

    def narrow(self, limit: str, topic: str | None = None) -> None:
        """Like `warn_once`, for something that is not watched or not protected. The report repeats the sentence."""

    def contained(self, consequence: str) -> AbstractContextManager[None]:
        """Turns a fault in the block into one warning that says what detail is missing because of it."""

    def reading(self, consequence: str, number: int | None = None) -> AbstractContextManager[None]:
        """Like `contained`, where a fault loses readings: that step, by default the current one, counts as missed."""

    def close(self, interrupted: bool = False) -> None:
        """For whoever has opened it, as a trainer's callback does."""


class StepNumbers(Protocol):
    """A step's number is that of the training batches before it."""

    @property
    def current(self) -> int:
        """Of the training step under way, or else of the next."""

    def resume(self, done: int) -> None:
        """Before the first step: the framework knows of so many. The user's `initial_step=` overrules it."""

    def follow(self, trainer_step: int) -> None:
        """Before each step of a trainer that counts for itself."""

    def take(self, split: Split, micro_batches: int | None = None) -> int:
        """The number for one step. Call it once for each, even if it could not be read.

        `micro_batches` is for a step whose end shows late: what the user has noted after so many is the next step's.
        """

    def count_call(self) -> int:
        """A call with no update begins. Returns its `Step.batch`. What the user has noted so far belongs to it."""

    def give_back(self, last: int) -> None:
        """The steps after this one were dispatched but changed nothing, so they do not count."""

    def end_micro_batch(self) -> None:
        """What the user notes from now on belongs to the current step's next micro-batch."""


class Schedule(Protocol):
    """The schedule is for an adapter whose readings cost time: it says when a step may be only a tripwire.

    When a tripwire finds something bad, run the pass again with everything read, and hand that over as the step. If
    it does not come again, hand over the tripwire's own readings, with `in_full=False`.
    """

    @property
    def is_always(self) -> bool:
        """Whether every step from now on is read in full."""

    def is_harm_open_in(self, split: Split) -> bool:
        """Whether its last step was harmful. Harm in this one is then the same incident, and needs no second pass."""

    def is_due(self, split: Split, number: int) -> bool:
        """Whether the step or the validation batch that begins is to be read in full."""

    def pass_over_validation(self) -> None:
        """A validation batch was finite and is not handed over. The last of a series must be."""

    def read_everything(self) -> None:
        """A pass cannot be run again, or not safely."""


class Guard(Protocol):
    """The guard says which steps `on_nan` keeps from the variables.

    A step is dropped if any of its tensors, on any replica, holds a forbidden kind. Then every weight, slot, state and
    metric variable must end as it began, and be read afterwards: see `Step.left_kinds`. Seeds and a loss scale go on.
    """

    @property
    def is_on(self) -> bool: ...

    @property
    def halts(self) -> bool:
        """Whether a dropped step is the last, so that none may take effect after it."""

    def forbidden(self, name: str, role: Role) -> int:
        """The kinds that drop a step. They are settled once `observe_initial` has seen the variable.

        To spare an update, ask for a weight and apply the answer to the gradient that its optimizer is about to use.
        """


class Replays(Protocol):
    """The policy on replays says what an adapter should keep for one."""

    @property
    def wanted(self) -> bool:
        """False if the user has turned them off."""

    @property
    def saves_capsules(self) -> bool: ...

    @property
    def budget_bytes(self) -> int:
        """For the batches that are held."""

    def refusal(self, state_bytes: int, obstacle: str | None = None) -> str | None:
        """None if a copy of this size should be held. Else why there is no replay, which the user is told once.

        `obstacle` is what rules a replay out in the framework, if anything does.
        """

    def time_limit(self) -> AbstractContextManager[None]:
        """For a pass that the adapter runs again on its own account. `Replayer.rerun` is under one already."""


class CannotReplayError(Exception):
    """The step cannot be run again, or not to its end. The text says why, as a clause."""


class Replayer(Protocol):
    """A replayer holds what it takes to run one step again. Either method may raise `CannotReplayError`."""

    def rerun(self, inquiry: Inquiry) -> Rerun:
        """Runs it op by op and leaves no trace, as far as the first bad value that `inquiry` traces."""

    def contents(self, spell: Spell) -> StepContents:
        """For a capsule."""


class Inquiry(Protocol):
    """An inquiry says what one replay is to find out."""

    @property
    def spell(self) -> Spell: ...

    @property
    def is_in_update(self) -> bool:
        """Whether nothing was seen to be bad before the weights or the slots."""

    def traces(self, role: Role) -> bool:
        """Whether a bad value of this role is the harm. If `spell.raised`, it is the last before the exception.

        Otherwise `output` stands for the call's results: see `Lineage.blame_result`.
        """

    def lineage(self, plumbing: Sequence[str]) -> Lineage:
        """A new one, to report a rerun's values and ops to. `plumbing`: see `choose_frame`."""


class UpdateEvidence(NamedTuple):
    """What else was seen of a birth in the update."""

    gradient: Value | None = None
    """Of the weight, as the optimizer got it."""
    first_slot: str | None = None
    """The slot that went bad before the weight."""
    reconstructed: bool = False
    """The update ran again on state that had to be rebuilt, or in another kernel."""


@dataclass(frozen=True)
class Rerun:
    """What happened when a step ran again. The core decides what that means."""

    birth: Replay | None = None
    """From `Lineage.blame`. None if the harm did not come again."""
    doubt: str | None = None
    """What may have been different the second time, as a clause."""
    compiled: bool = False
    """The step itself ran compiled."""
    includes_update: bool = False
    is_finite_on_cpu: Callable[[], bool] | None = None
    """Runs a step from an accelerator once more, on the CPU."""
    locate_compiled: Callable[[], Site | None] | None = None
    """Runs it compiled with more probes, to find a fault that only the compiler makes."""
    update: UpdateEvidence | None = None
    error: str | None = None
    """What the blamed op raises where it is not compiled. It was followed with the result that it has when it is."""
    callers: Sequence[Frame] | None = None
    """The stack outside the step, from the inside out, where the present one is not it."""


@dataclass(frozen=True)
class TracedCall:
    """What the `explain.trace_call(inquiry, function, args, kwargs)` of an adapter's package has seen.

    It runs the call op by op and leaves no trace. It blames the results; if they are finite, the gradients of a
    scalar among them; and then the state that the call wrote.
    """

    rerun: Rerun
    device: str
    reached: Role = "output"
    """Which of the three `rerun.birth` has harmed."""
    part: BatchPart | None = None
    raised: str | None = None
    """The exception that the birth has led to. Any other is left to propagate."""
    compiled_kinds: int = 0
    """The kinds in the results when the function ran compiled."""
    has_gradients: bool = False
    """Whether any were taken."""
    has_numbers: bool = True
    """Whether the result holds, or was chosen from, a floating-point value that could show a NaN."""


class Restorer(Protocol):
    """The module `capsules` of an adapter's package turns what a capsule holds into the framework's own."""

    def tensor(self, stored: Stored) -> Any:
        """On its own device, if this machine has that."""

    def may_build(self, cls: type) -> bool:
        """Whether a class that was saved as `Fields` is nothing but its attributes."""

    def restore(self, saved: SavedStep, model: Any, optimizer: Any) -> Any:
        """Assigns nothing unless all fits. Returns the state, where the framework passes that in.

        There `state_arguments`, with the same parameters, gives its parts by their positions or keywords in the call.
        """


@dataclass(frozen=True)
class TrainingSetting:
    """What an adapter can tell about a run, in the framework's own spelling. None is for what it cannot."""

    framework: str | None = None
    device_kind: str | None = None
    driver: str | None = None
    devices: int | None = None
    replicas: int | None = None
    """In all processes, like `devices`."""
    rows_per_replica: int | None = None
    dtype_policy: str | None = None
    compiled: bool | None = None
    optimizer: str | None = None
    learning_rate: float | str | None = None
    """Or the name of its schedule."""
    epsilon: float | None = None


def role_of_argument(path: str) -> Role:
    """For a leaf of a step's arguments, such as `batch/labels`, where the framework does not tell."""
    return "input" if _TARGET_NAMES.isdisjoint(path.replace(".", "/").split("/")) else "target"
