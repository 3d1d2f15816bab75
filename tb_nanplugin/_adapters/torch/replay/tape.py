"""The calls that a loop made in one step, so that they can be made again: whole modules, and the ops between them."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Literal

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.replay.ambient import Ambient
from tb_nanplugin._adapters.torch.replay.attributes import SavedAttributes
from tb_nanplugin._adapters.torch.replay.objects import copy_object
from tb_nanplugin._adapters.torch.tensors import is_inexact, map_leaves, results_in, stored_bytes
from tb_nanplugin._watch.protocol import is_plain_object
from tb_nanplugin._watch.replay.source import Frame, is_library, is_ours

MAX_CALLS = 20_000

CallKind = Literal[
    "pass",  # of a watched module
    "op",  # on what comes from the model or its weights
]

COPIED_BYTES = 16 << 20
"""A larger input is held as it is, and a replay is refused if it has been written to since."""
_NOTHING = torch.empty(0, device="cpu")
_CALLERS = 4
"""Frames of other libraries that are kept for a call: enough to leave a helper, too few to leave a trainer."""
_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep


class Given:
    """A tensor that the tape has not seen being made. Like `Result` it is no dataclass, so that it counts as a leaf."""

    def __init__(self, original: torch.Tensor, copied: bool) -> None:
        self.tensor, self.is_copy = original.detach(), False
        self.version = internals.version(self.tensor)
        if copied:
            self.take_copy()
        self.requires_grad = original.requires_grad
        self.hides_graph = original.grad_fn is not None
        """It has a history that the tape did not see."""
        self.is_held = True
        self.name: str | None = None
        """Of a model's input. Any other is a target."""
        self.history: Result | None = None
        """Where the loop computed it, on the trail."""

    @property
    def is_unchanged(self) -> bool:
        return self.is_held and internals.version(self.tensor) == self.version

    def take_copy(self) -> None:
        with contextlib.suppress(RuntimeError, MemoryError):  # It is then held like one that is too large.
            self.tensor, self.is_copy = self.tensor.clone(), True
            self.version = internals.version(self.tensor)

    def go_back_to(self, copy: torch.Tensor) -> None:
        self.tensor, self.is_copy, self.version = copy, True, internals.version(copy)

    def let_go(self) -> None:
        self.tensor, self.is_held, self.history = _NOTHING, False, None


class Result:
    """A result is one of the tensors that a taped call returned."""

    def __init__(self, call: TapedCall, index: int) -> None:
        self.call, self.index = call, index


@dataclass(eq=False)
class TapedCall:
    """A call of a module, or an op outside the modules."""

    target: Callable[..., Any]
    arguments: Any
    """(args, kwargs), with a `Given` or a `Result` for each tensor but the weights."""
    sources: list[Given | Result]
    ambient: Ambient
    callers: list[tuple[CodeType, int]]
    """Each with its instruction, since working out a line takes time."""
    kind: CallKind = "op"
    has_objects: bool = False
    """It was given an object that it may change, such as a cache of keys and values."""
    in_place: bool = False
    returns_argument: bool = False
    """Its result is its first argument, as with `x[0] = y`."""
    attributes: SavedAttributes | None = None
    """Of a module, as they were before it ran."""

    @property
    def is_pass(self) -> bool:
        return self.kind == "pass"

    @property
    def frames(self) -> list[Frame]:
        return frames_of(self.callers)


class Tape:
    """A tape holds calls in their order. Without `copies` it only tells what feeds the loss, and cannot be replayed."""

    def __init__(
        self,
        accelerators: Sequence[torch.device],
        is_weight: Callable[[torch.Tensor], bool],
        history_of: Callable[[torch.Tensor], Result | None],
        budget_bytes: int,
        copies: bool,
    ) -> None:
        self.calls: list[TapedCall] = []
        self.flaw: str | None = None
        """Why it cannot be replayed."""
        self.has_gap = False
        """An `autograd.Function` ran outside the modules, which shows only in the ops of its `forward`."""
        self.copies = copies
        self._history_of = history_of
        self._accelerators, self._is_weight, self._budget_bytes = accelerators, is_weight, budget_bytes
        self._results: dict[int, tuple[weakref.ref[torch.Tensor], Result]] = {}
        self._given: dict[tuple[int, int], tuple[weakref.ref[torch.Tensor], Given]] = {}
        self._functions: dict[int, TapedCall | None] = {}
        """The calls of such functions, by the numbers of their nodes."""
        self._held_bytes = 0

    def result_of(self, tensor: torch.Tensor) -> Result | None:
        known = self._results.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else None

    def made_any(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether one of them comes from the model."""
        for tensor in tensors:  # noqa: SIM110 (A generator costs a call, and this runs for each op of the loop's.)
            if (known := self._results.get(id(tensor))) and known[0]() is tensor:
                return True
        return False

    def begin(
        self,
        target: Any,
        args: Any,
        kwargs: Any,
        caller: FrameType | None,
        random: bool,
        kind: CallKind = "op",
        hold_object: Callable[[Any], Any] = lambda leaf: copy_object(leaf, torch.Tensor.detach),
    ) -> TapedCall:
        """Before the call runs, since it may write to its arguments."""
        if self.copies and not torch.is_grad_enabled() and internals.newest_node_number() not in self._functions:
            self._begin_function()
        sources: list[Given | Result] = []
        objects = []

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                if self._is_weight(leaf):
                    return leaf
                sources.append(self.source_of(leaf))
                return sources[-1]
            if self.copies and is_plain_object(leaf):
                objects.append(leaf)
                return hold_object(leaf)
            return leaf

        arguments = (map_leaves(args, stand_in), map_leaves(kwargs, stand_in) if kwargs else {})
        ambient = Ambient.now(self._accelerators, random and self.copies)
        callers = callers_of(caller) if self.copies else []
        return TapedCall(target, arguments, sources, ambient, callers, kind, bool(objects))

    def end(self, call: TapedCall, result: Any) -> None:
        if len(self.calls) >= MAX_CALLS or self._held_bytes > self._budget_bytes:
            self._give_up()
        self.calls.append(call)
        for index, tensor in enumerate(results_in(result)):
            if is_inexact(tensor) and not self._is_weight(tensor):  # Masks and indices are simply given.
                self._results[id(tensor)] = (weakref.ref(tensor), Result(call, index))

    def source_of(self, tensor: torch.Tensor) -> Given | Result:
        if self._functions and tensor.grad_fn and (call := self._functions.get(internals.node_number(tensor.grad_fn))):
            self.has_gap = True
            return Result(call, tensor.output_nr)
        if result := self.result_of(tensor):
            self.has_gap |= tensor.grad_fn is not None and not result.call.ambient.grad_enabled
            return result
        key = (id(tensor), internals.version(tensor))
        if (known := self._given.get(key)) is not None and known[0]() is tensor:
            return known[1]
        size = stored_bytes(tensor)
        self._held_bytes += size
        given = Given(tensor, copied=self.copies and size <= COPIED_BYTES)
        given.history = self._history_of(tensor)
        self._given[key] = (weakref.ref(tensor), given)
        return given

    def let_go(self, calls: Iterable[TapedCall]) -> None:
        """Frees what these calls, and those that led to them, were given. They cannot be made again."""
        for call in ancestors(calls):
            for source in call.sources:
                if isinstance(source, Given) and source.is_held:
                    self._held_bytes -= stored_bytes(source.tensor)
                    source.let_go()
        self._given = {key: known for key, known in self._given.items() if known[1].is_held}

    def spoil(self, flaw: str) -> None:
        self.flaw = self.flaw or flaw

    def _begin_function(self) -> None:
        """With its `apply` on the tape, a replay runs its `backward` too."""
        if running := internals.running_function():
            (frame, function, args, kwargs), number = running, internals.newest_node_number()
            self._functions[number] = None
            call = self.begin(function.apply, args, kwargs, frame, random=True)
            call.ambient = call.ambient._replace(grad_enabled=True)
            self._functions[number] = call
            self.calls.append(call)

    def _give_up(self) -> None:
        gibibytes = self._budget_bytes / 2**30
        self.spoil(f"the step's inputs take over {gibibytes:g} GiB, or it makes over {MAX_CALLS:,} calls")
        self.copies = False
        self.calls, self._results, self._given, self._held_bytes = [], {}, {}, 0
        self._functions = {}


def ancestors(calls: Iterable[TapedCall]) -> list[TapedCall]:
    """These calls, and all that they take results from."""
    found = dict.fromkeys(calls)
    frontier = list(found)
    while frontier:
        for source in frontier.pop().sources:
            if isinstance(source, Result) and source.call not in found:
                found[source.call] = None
                frontier.append(source.call)
    return list(found)


def in_torch(code: CodeType) -> bool:
    return code.co_filename.startswith(_TORCH_DIRECTORY)


def callers_of(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    frames, wanted = [], _CALLERS
    while frame is not None and wanted:
        code = frame.f_code
        frames.append((code, frame.f_lasti))
        wanted -= _is_other_library(code.co_filename)
        frame = frame.f_back
    return frames


def frames_of(callers: Iterable[tuple[CodeType, int]]) -> list[Frame]:
    return [
        Frame(code.co_filename, next((n for _, end, n in code.co_lines() if at < end), None) or 0, code.co_name)
        for code, at in callers
    ]


@functools.cache
def _is_other_library(file: str) -> bool:
    return is_library(file) and not (is_ours(file) or file.startswith(_TORCH_DIRECTORY))
