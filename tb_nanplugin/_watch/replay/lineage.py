"""Follows non-finite values from op to op during a replay, to the op that made the one that did harm.

An adapter reports each op, and then the value that was harmed. An earlier value that never gets there is not blamed.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tb_nanplugin._diagnosis.live.masks import Standing, is_used_as_mask
from tb_nanplugin._records.kinds import NAN, NEGINF
from tb_nanplugin._records.measure import element_kinds, largest_finite, measure
from tb_nanplugin._records.model import PHASE_OF_ROLE, BatchPart, Measurement, Operand, Phase, Replay, Role
from tb_nanplugin._watch.replay.source import Frame, choose_source

REPLAY_SECONDS = 120.0
FINITE_ON_CPU = "op by op it fails on this device, but not on the CPU"

_MAX_OPERANDS = 3
_MAX_SECOND_OPINIONS = 16


OpKind = Literal["pointwise", "select", "fill", "other"]


class ReplayTimeoutError(Exception):
    """A replay has run past its limit."""


@dataclass(frozen=True)
class Value:
    """A floating-point input or result of an op."""

    key: Hashable
    """Identifies the value until another result is reported under the same key."""
    dtype: str
    bad: bool
    """Whether it may hold a NaN or Inf. Only then is it fetched, or to describe a blamed op's inputs."""
    fetch: Callable[[], np.ndarray]
    """The elements, in a dtype that NumPy can compute with."""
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


@dataclass
class _Taint:
    """Which birth each bad element of a value comes from."""

    kinds: np.ndarray
    births: np.ndarray
    """An index into the births for each element, or one for them all."""
    first: dict[int, int] = field(default_factory=dict)
    """For each kind, the birth that is most to blame."""


class Lineage:
    """The lineage of one rerun. An adapter gets it from its `Inquiry`."""

    def __init__(
        self,
        plumbing: Sequence[str] = (),
        standing: Callable[[str, Role, int], Standing] = lambda name, role, kinds: "suspect",  # TRANSITION default
    ) -> None:
        self._plumbing, self._standing = plumbing, standing
        self._births: list[_Birth] = []
        self._taints: dict[Hashable, _Taint] = {}
        self._selected_out: set[int] = set()
        """Births whose last trace in the forward pass was dropped by a select."""
        self._gated: set[Hashable] = set()
        """Gradients that come from a select's derivative, which is zero wherever a branch was not taken."""
        self._second_opinions = 0
        self._deadline = time.monotonic() + REPLAY_SECONDS

    def give(self, value: Value, name: str, role: Role, part: BatchPart | None = None) -> None:
        """An input or a variable of the step. A value that is never reported counts as a deliberate constant."""
        self.forget(value.key)
        if birth := self._enter(value, Site(name, PHASE_OF_ROLE[role], part=part)):
            birth.standing = self._standing(name, role, birth.measurement.counts.kinds)
            birth.deliberate = birth.standing != "suspect"

    def enter(self, value: Value, site: Site, deliberate: bool = False) -> None:  # TRANSITION
        if birth := self._enter(value, site):
            birth.deliberate = deliberate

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
            raise ReplayTimeoutError(f"the replay ran past its limit of {REPLAY_SECONDS:g} s")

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
            if value.bad and (kinds := element_kinds(array := value.fetch())).any():
                self._remember(value.key, kinds, births := self._trace(site, inputs, sources, value, array, kinds))
                self._note_gated_zeros(gates, births)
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

    def blame(self, harmed: Sequence[Value]) -> Replay | None:
        """The birth behind these values, or None if they are all finite."""
        suspects = [
            birth for value in harmed if value.key in self._taints for birth in self._taints[value.key].first.values()
        ]
        if not suspects:
            return None
        birth = self._births[number := min(suspects, key=self._rank)]
        site, source = birth.site, choose_source(birth.site.frames, self._plumbing)
        selected_out = any(
            other == number or (site.frames and self._births[other].site.frames == site.frames)
            for other in self._selected_out
        )
        return Replay(
            "differs" if birth.finite_on_cpu else "reproduced",
            FINITE_ON_CPU if birth.finite_on_cpu else None,
            name=site.name or None,
            phase=site.phase,
            op=site.op,
            forward_op=site.forward_op,
            source=source,
            dtype=birth.dtype,
            measurement=birth.measurement,
            operands=birth.operands,
            devices=birth.devices,
            hidden_by_select=site.op is not None and (selected_out or birth.hidden_by_select),
            part=site.part,
        )

    def _enter(self, value: Value, site: Site) -> _Birth | None:
        if not (value.bad and (kinds := element_kinds(array := value.fetch())).any()):
            return None
        self._add_birth(site, True, value, array, ())
        self._remember(value.key, kinds, np.array(len(self._births) - 1))
        return self._births[-1]

    def _note_gated_zeros(self, gates: Sequence[Value], births: np.ndarray) -> None:
        """A derivative that is bad just where a select has sent it a zero is that of a branch that was not taken."""
        for gate in gates:
            if not gate.bad and _broadcasts(zeros := gate.fetch() == 0, births):
                for birth in np.setdiff1d(births[(births >= 0) & zeros], births[~np.broadcast_to(zeros, births.shape)]):
                    self._births[birth].hidden_by_select = True

    def _trace(
        self,
        site: Site,
        inputs: Sequence[Value],
        sources: list[_Taint],
        result: Value,
        array: np.ndarray,
        kinds: np.ndarray,
    ) -> np.ndarray:
        """The birth of each bad element of `result`, adding one for those that this op made."""
        births = np.full(kinds.shape, -1, np.int32)
        aligned = site.kind in ("pointwise", "select") and all(_broadcasts(taint.kinds, kinds) for taint in sources)
        # An input of the same kind explains an element best. Any other does unless it was deliberate.
        for same_kind in (True, False):
            for taint in sorted(sources, key=lambda taint: min(map(self._rank, taint.first.values()))):
                for kind, birth in sorted(taint.first.items(), key=lambda item: self._rank(item[1])):
                    if not same_kind and (self._births[birth].deliberate or site.kind == "select"):
                        continue
                    explained = (births < 0) & ((kinds == kind) if same_kind else (kinds != 0))
                    if aligned:
                        explained &= taint.kinds == kind
                    elif site.kind == "other" and taint.kinds.size == kinds.size and len(taint.first) == 1:
                        moved = explained & (taint.kinds.reshape(kinds.shape) == kind)  # As by a reshape.
                        np.copyto(
                            births, taint.births.reshape(kinds.shape) if taint.births.ndim else birth, where=moved
                        )
                        explained &= ~moved
                    np.copyto(births, taint.births if aligned else birth, where=explained)
        if (made := (births < 0) & (kinds != 0)).any():
            index = np.unravel_index(np.argmax(made), kinds.shape)
            only_infinite = not (kinds[made] == NAN).any()
            deliberate = only_infinite and (site.kind in ("fill", "select") or self._only_moves_masks(sources))
            operands = tuple(_describe(value, site, kinds.shape, index) for value in inputs[:_MAX_OPERANDS])
            causes = [t for t in sources if not aligned or np.broadcast_to(t.kinds, kinds.shape)[index]]
            if not deliberate and (given := self._mistaken_for_mask(site, causes, operands)) is not None:
                self._births[given].deliberate = False
                births[made] = given
            else:
                self._add_birth(site, deliberate, result, array, operands)
                births[made] = len(self._births) - 1
        return births

    def _mistaken_for_mask(self, site: Site, sources: list[_Taint], operands: Sequence[Operand]) -> int | None:
        """The birth of an input that looked like a mask, and that this op shows to be bad data."""
        by_pointwise_op, on_whole_row = site.kind != "other", any(operand.masked_row for operand in operands)
        for birth in sorted(birth for taint in sources for birth in taint.first.values()):
            given = self._births[birth]
            if given.deliberate and not is_used_as_mask(given.standing, by_pointwise_op, on_whole_row):
                return birth
        return None

    def _add_birth(
        self, site: Site, deliberate: bool, value: Value, array: np.ndarray, operands: tuple[Operand, ...]
    ) -> None:
        shards = value.shards() if value.shards else {}
        bad = {device: shard for device, shard in shards.items() if element_kinds(shard).any()}
        measurement = measure(next(iter(bad.values()), array))
        self._births.append(_Birth(site, deliberate, value.dtype, measurement, tuple(bad), operands))

    def _only_moves_masks(self, sources: list[_Taint]) -> bool:
        return bool(sources) and all(
            self._births[birth].deliberate for taint in sources for birth in taint.first.values()
        )

    def _remember(self, key: Hashable, kinds: np.ndarray, births: np.ndarray) -> None:
        present = {
            int(kind): np.unique(births[kinds == kind] if births.ndim else births).tolist()
            for kind in np.unique(kinds[kinds != 0])
        }
        distinct = {birth for births_of_kind in present.values() for birth in births_of_kind}
        first = {kind: min(births_of_kind, key=self._rank) for kind, births_of_kind in present.items()}
        self._taints[key] = _Taint(kinds, np.array(distinct.pop()) if len(distinct) == 1 else births, first)

    def _rank(self, birth: int) -> tuple[bool, int]:
        return self._births[birth].deliberate, birth


def _broadcasts(array: np.ndarray, to: np.ndarray) -> bool:
    lengths = zip(reversed(array.shape), reversed(to.shape), strict=False)
    return array.ndim <= to.ndim and all(length in (1, target) for length, target in lengths)


def _describe(value: Value, site: Site, shape: tuple[int, ...], index: tuple[np.intp, ...]) -> Operand:
    array = value.fetch()
    element, masked_row = None, False
    if _broadcasts(array, np.broadcast_to(0, shape)):
        spread = np.broadcast_to(array, shape)
        element = _spell_number(spread[index]) if site.kind != "other" or not array.ndim else None
        row = spread[index[:-1]] if array.ndim else spread
        masked_row = (
            array.ndim > 0 and row.size > 1 and array.shape[-1] > 1 and bool((element_kinds(row) == NEGINF).all())
        )
    return Operand(value.dtype, element, largest_finite(array), masked_row)


def _spell_number(number: np.generic) -> str:
    return repr(float(f"{number:.6g}")) if np.isrealobj(number) else f"{number:.6g}"
