"""Follows non-finite values from op to op during a replay, to the op that made the one that did harm.

An adapter reports each op, and then the value that was harmed. An earlier value that never gets there is not blamed.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tb_nanplugin._diagnosis.live.masks import Standing, is_used_as_mask
from tb_nanplugin._records.kinds import ANY, INFINITE, NAN, NEGINF
from tb_nanplugin._records.measure import largest_finite, measure
from tb_nanplugin._records.model import PHASE_OF_ROLE, BatchPart, Measurement, Operand, Phase, Replay, Role
from tb_nanplugin._records.slabs import Elements, Slab, as_elements, index_in, slabs_of
from tb_nanplugin._watch.replay.operands import broadcasts, describe_operand, slab_under
from tb_nanplugin._watch.replay.source import Frame, with_lines
from tb_nanplugin._watch.replay.taints import NEW_BIRTH, NO_BIRTH, Taint

REPLAY_SECONDS = 120.0
FINITE_ON_CPU = "op by op it fails on this device, but not on the CPU"

_MAX_OPERANDS = 3
_MAX_SECOND_OPINIONS = 16

OpKind = Literal["pointwise", "select", "fill", "other"]
_Under = tuple[np.ndarray, np.ndarray]
"""The kinds and births of an operand, element by element of a slab of the result."""


class ReplayTimeoutError(Exception):
    """A replay has run past its limit."""

    def __init__(self) -> None:
        super().__init__(f"the replay ran past its limit of {REPLAY_SECONDS:g} s")


@dataclass(frozen=True)
class Value:
    """A floating-point input or result of an op."""

    key: Hashable
    """Identifies the value until another result is reported under the same key."""
    dtype: str
    bad: bool
    """Whether it may hold a NaN or Inf. Only then is it fetched, or to describe a blamed op's inputs."""
    fetch: Callable[[], np.ndarray | Elements]
    """The elements. With `Elements` of the adapter's own, a large value is never copied whole."""
    shards: Callable[[], Mapping[str, np.ndarray]] | None = None
    """Each device's part, where the value lies on several."""


@dataclass(frozen=True)
class Site:
    """Where an op ran, or where a value entered the step."""

    name: str
    """Empty where it is not known."""
    phase: Phase | None
    op: str | None = None
    frames: Sequence[Frame] = ()
    """From the inside out. In the backward pass, those of the forward op."""
    forward_op: str | None = None
    kind: OpKind = "other"
    """A pointwise op's element comes from the same element of its inputs, and so does a select's. A fill op makes
    its result from arguments that are no tensors, as `full` and `masked_fill` do."""
    forward_kind: OpKind | None = None
    """That of `forward_op`."""
    part: BatchPart | None = None
    """Where the op does not work on the same part of the batch as the watched tensors, as inside a `scan`."""
    composite: str | None = None
    """The framework's function that the op is a part of, where one call of it makes many ops."""


@dataclass
class _Birth:
    """The place at which a non-finite value came into being."""

    site: Site
    deliberate: bool
    """An infinity that the user wrote down, as in a mask. Whatever turns it into something else is to blame."""
    dtype: str
    measurement: Measurement
    devices: tuple[str, ...]
    operands: tuple[Operand, ...]
    finite_on_cpu: bool = False
    standing: Standing = "mask"
    """Of a deliberate value that the step was given."""
    hidden_by_select: bool = False
    spared: int = 0
    """The kinds in its measurement that belong to another birth."""


class Lineage:
    """The lineage of one rerun. An adapter gets it from its `Inquiry`."""

    wants_every_op = False
    """Whether no op may be left out of `follow`."""

    def __init__(self, plumbing: Sequence[str], standing: Callable[[str, Role, int], Standing]) -> None:
        self._plumbing, self._standing = plumbing, standing
        self._births: list[_Birth] = []
        self._taints: dict[Hashable, Taint] = {}
        self._selected_out: set[int] = set()
        """Births whose last trace in the forward pass was dropped by a select."""
        self._gated: set[Hashable] = set()
        """Gradients that come from a select's derivative, which is zero wherever a branch was not taken."""
        self._second_opinions = 0
        self.blamed: Site | None = None
        self._deadline = time.monotonic() + REPLAY_SECONDS

    def give(
        self,
        value: Value,
        name: str,
        role: Role,
        part_on: Callable[[str | None], BatchPart | None] = lambda _: None,
        frames: Sequence[Frame] = (),
    ) -> None:
        """An input or a variable of the step. A value that is never reported counts as a deliberate constant.

        `part_on` gives its part of the batch, on one of its devices where it has `shards`. `frames` are those of the
        plain Python that made it, if that is known.
        """
        self.forget(value.key)
        for birth in self._enter(value, Site(name, PHASE_OF_ROLE[role], frames=frames)):
            birth.site = replace(birth.site, part=part_on(next(iter(birth.devices), None)))
            birth.standing = self._standing(name, role, birth.measurement.counts.kinds)
            birth.deliberate = birth.standing != "suspect"

    def excuse(self, value: Value, kinds: int) -> None:
        """The user has declared these kinds of this value harmless."""
        if taint := self._taints.get(value.key):
            for kind, birth in taint.first.items():
                if kind & kinds:
                    self._births[birth].deliberate, self._births[birth].standing = True, "mask"

    def name_after_probe(self, value: Value, probe: str, within: str) -> None:
        """A probe's name says more than that of the layer `within` which it stands, so births there take it."""
        taint = self._taints.get(value.key)
        for birth in (self._births[number] for number in (taint.first.values() if taint else ())):
            if birth.site.name == within and birth.site.op:
                birth.site = replace(birth.site, name=probe)

    def forget(self, key: Hashable) -> None:
        self._taints.pop(key, None)
        self._gated.discard(key)

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise ReplayTimeoutError

    def follow(
        self,
        site: Site,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        is_finite_on_cpu: Callable[[], bool] | None = None,
    ) -> None:
        """One op. Outside the backward pass it may be left out if nothing about it is bad.

        An in-place op's `inputs` must fetch the old values.
        """
        self.check_time()
        for value in inputs:
            if value.key not in self._taints:
                self._enter(value, site)
        gates = [value for value in inputs if value.key in self._gated]
        sources = [self._taints[value.key] for value in inputs if value.key in self._taints]
        earlier = len(self._births)
        for value in outputs:
            self.forget(value.key)
            if value.bad:
                self._remember(value.key, self._trace(site, inputs, sources, gates, value))
            if site.phase == "backward" and (gates or site.forward_kind == "select"):
                self._gated.add(value.key)
        born = [birth for birth in self._births[earlier:] if not birth.deliberate]
        if born and not sources and is_finite_on_cpu and self._second_opinions < _MAX_SECOND_OPINIONS:
            self._second_opinions += 1
            if is_finite_on_cpu():
                for birth in born:
                    birth.finite_on_cpu = True
        if site.phase in ("input", "forward", "loss"):
            results = [self._taints[value.key] for value in outputs if value.key in self._taints]
            if site.kind == "select":
                self._selected_out.update(birth for taint in sources for birth in taint.first.values())
            self._selected_out.difference_update(birth for taint in results for birth in taint.first.values())

    def blame(self, harmed: Sequence[Value], spare_masks: bool = False) -> Replay | None:
        """The birth behind these values, or None if they are all finite, or hold only the masks that are spared."""
        suspects = [
            birth for value in harmed if value.key in self._taints for birth in self._taints[value.key].first.values()
        ]
        suspects = [birth for birth in suspects if not (spare_masks and self._births[birth].deliberate)]
        return self._describe(min(suspects, key=self._rank)) if suspects else None

    def blame_result(self, results: Sequence[Value]) -> Replay | None:
        """For what a call returns, where a -Inf that was written down is a mask as long as it leaves something."""
        for value in results:
            if value.key not in self._taints:  # It was made where no op is seen, as in NumPy.
                for made in self._enter(value, Site("", None)):
                    made.deliberate = False
        suspects = [
            birth
            for value in results
            if (taint := self._taints.get(value.key))
            for kind, birth in taint.first.items()
            if kind != NEGINF or not self._births[birth].deliberate or largest_finite(value.fetch()) is None
        ]
        return self._describe(min(suspects, key=self._rank)) if suspects else None

    @property
    def has_births(self) -> bool:
        return bool(self._births)

    def _describe(self, number: int) -> Replay:
        birth = self._births[number]
        site = self.blamed = birth.site
        selected_out = any(
            other == number or (site.frames and self._births[other].site.frames == site.frames)
            for other in self._selected_out
        )
        replay = Replay(
            "differs" if birth.finite_on_cpu else "reproduced",
            FINITE_ON_CPU if birth.finite_on_cpu else None,
            name=site.name or None,
            phase=site.phase,
            op=site.op,
            forward_op=site.forward_op,
            composite=site.composite,
            dtype=birth.dtype,
            measurement=birth.measurement,
            operands=birth.operands,
            devices=birth.devices,
            hidden_by_select=site.op is not None and (selected_out or birth.hidden_by_select),
            part=site.part,
            spared=birth.spared & birth.measurement.counts.kinds,
        )
        return with_lines(replay, site.frames, self._plumbing)

    def _enter(self, value: Value, site: Site) -> list[_Birth]:
        """Its infinities have a birth apart from its NaN, which may be missing labels that the loss leaves out."""
        if not value.bad:
            return []
        elements, first = as_elements(value.fetch()), len(self._births)
        taint = Taint(elements.shape)
        for kinds in _kinds_by_slab(elements):
            taint.append(kinds, first + (kinds != NAN).astype(np.int32))
        if not taint.entries[1:]:
            return []
        self._add_birth(site, True, value, elements, ())
        if self._births[-1].devices:  # Another device may hold the infinities.
            self._add_birth(site, True, value, elements, (), INFINITE)
        else:
            self._births.append(replace(self._births[-1]))
        self._births[-1].spared = NAN
        self._remember(value.key, taint)
        return self._births[first:]

    def _trace(
        self, site: Site, inputs: Sequence[Value], sources: list[Taint], gates: Sequence[Value], result: Value
    ) -> Taint:
        """The birth of each bad element of `result`, adding one for those that this op made."""
        elements = as_elements(result.fetch())
        shape, taint = elements.shape, Taint(elements.shape)
        aligned = site.kind in ("pointwise", "select") and all(broadcasts(each.shape, shape) for each in sources)
        sources = sorted(sources, key=lambda each: min(map(self._rank, each.first.values())))
        # A value of the same size may only have been given another shape.
        moved = [
            site.kind == "other" and math.prod(each.shape) == math.prod(shape) and len(each.first) == 1
            for each in sources
        ]
        views = [
            each.over(shape, flat) if aligned or flat else itertools.repeat(None)
            for each, flat in zip(sources, moved, strict=True)
        ]
        gated = _GatedZeros(gates, shape)
        index: tuple[int, ...] | None = None
        causes = sources
        for slab, kinds, *under in zip(slabs_of(shape), _kinds_by_slab(elements), *views, strict=False):
            births = self._inherited(site, kinds, list(zip(sources, under, strict=True)), aligned)
            if index is None and (made := births == NEW_BIRTH).any():
                index = index_in(slab, made)
                causes = [
                    each
                    for each, own in zip(sources, under, strict=True)
                    if not aligned or own[0].flat[np.argmax(made)]
                ]
            gated.add(slab, births)
            taint.append(kinds, births)
        birth = NO_BIRTH
        if index is not None:
            only_infinite = (NAN, NEW_BIRTH) not in taint.entries
            operands = tuple(
                describe_operand(value.dtype, as_elements(value.fetch()), site.kind != "other", shape, index)
                for value in inputs[:_MAX_OPERANDS]
            )
            is_written_down = only_infinite and site.kind in ("fill", "select")
            if not is_written_down and (given := self._mistaken_for_mask(site, causes, operands)) is not None:
                self._births[birth := given].deliberate = False
            else:
                birth = len(self._births)
                deliberate = is_written_down or (only_infinite and self._only_moves_masks(causes))
                self._add_birth(site, deliberate, result, elements, operands)
            taint.settle(birth)
        for hidden in gated.births:
            self._births[birth if hidden == NEW_BIRTH else hidden].hidden_by_select = True
        return taint

    def _inherited(
        self, site: Site, kinds: np.ndarray, sources: Sequence[tuple[Taint, _Under | None]], aligned: bool
    ) -> np.ndarray:
        """For one slab of a result: the birth that explains each bad element, or `NEW_BIRTH`."""
        births = np.where(kinds != 0, np.int32(NEW_BIRTH), np.int32(NO_BIRTH))
        # An input of the same kind explains an element best. Any other does unless it was deliberate.
        for same_kind, (taint, under) in itertools.product((True, False), sources):
            for kind, birth in sorted(taint.first.items(), key=lambda item: self._rank(item[1])):
                if not same_kind and (self._births[birth].deliberate or site.kind == "select"):
                    continue
                explained = (births == NEW_BIRTH) & (kinds == kind) if same_kind else births == NEW_BIRTH
                if not aligned:
                    np.copyto(births, birth, where=explained)
                if under:
                    np.copyto(births, under[1], where=explained & (under[0] == kind))
        return births

    def _mistaken_for_mask(self, site: Site, sources: list[Taint], operands: Sequence[Operand]) -> int | None:
        """The birth of an input that looked like a mask, and that this op shows to be bad data."""
        by_pointwise_op, on_whole_row = site.kind != "other", any(operand.masked_row for operand in operands)
        for birth in sorted(birth for taint in sources for birth in taint.first.values()):
            given = self._births[birth]
            if given.deliberate and not is_used_as_mask(given.standing, by_pointwise_op, on_whole_row):
                return birth
        return None

    def _add_birth(
        self,
        site: Site,
        deliberate: bool,
        value: Value,
        elements: Elements,
        operands: tuple[Operand, ...],
        kinds: int = ANY,
    ) -> None:
        shards = value.shards() if value.shards else {}
        bad = {device: seen for device, shard in shards.items() if (seen := measure(shard)).counts.kinds & kinds}
        measurement = next(iter(bad.values()), None) or measure(elements)
        self._births.append(_Birth(site, deliberate, value.dtype, measurement, tuple(bad), operands))

    def _only_moves_masks(self, sources: list[Taint]) -> bool:
        return bool(sources) and all(
            self._births[birth].deliberate for taint in sources for birth in taint.first.values()
        )

    def _remember(self, key: Hashable, taint: Taint) -> None:
        for kind, birth in sorted(taint.entries[1:], key=lambda entry: self._rank(entry[1])):
            taint.first.setdefault(kind, birth)
        if taint.first:
            self._taints[key] = taint

    def _rank(self, birth: int) -> tuple[bool, int]:
        return self._births[birth].deliberate, birth


class _GatedZeros:
    """A derivative that is bad just where a select has sent it a zero is that of a branch that was not taken."""

    def __init__(self, gates: Sequence[Value], shape: tuple[int, ...]) -> None:
        fetched = (as_elements(gate.fetch()) for gate in gates if not gate.bad)
        self._gates = [(gate, set[int](), set[int]()) for gate in fetched if broadcasts(gate.shape, shape)]

    def add(self, slab: Slab, births: np.ndarray) -> None:
        for gate, at_zero, elsewhere in self._gates:
            zeros = np.broadcast_to(gate.values(slab_under(slab, gate.shape)) == 0, births.shape)
            at_zero.update(np.unique(births[zeros]).tolist())
            elsewhere.update(np.unique(births[~zeros]).tolist())

    @property
    def births(self) -> set[int]:
        return {birth for _, at_zero, elsewhere in self._gates for birth in at_zero - elsewhere} - {NO_BIRTH}


def _kinds_by_slab(elements: Elements) -> Iterator[np.ndarray]:
    for slab in slabs_of(elements.shape):
        kinds = elements.kinds(slab)
        yield np.zeros([part.stop - part.start for part in slab], np.uint8) if kinds is None else kinds
