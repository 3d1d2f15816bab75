"""What is kept of a stock series: where it turned from numbers to NaN or Inf, and back."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tb_nanplugin._records.kinds import ANY, NAN, NEGINF, POSINF

SeriesType = Literal["scalar", "histogram"]

_FIRST_STRETCHES, _LAST_STRETCHES = 2, 3


class Point(NamedTuple):
    """One logged value. `kinds` is 0 if it is finite, and `ANY` if it is bad in a way that its format does not tell."""

    step: int
    time: float
    kinds: int


class Stretch(NamedTuple):
    """Points in a row that are all finite, or all bad."""

    first: Point
    last: Point


@dataclass
class Track:
    """One series as one writer logged it. Its size is bounded: the stretches in the middle are forgotten."""

    type: SeriesType
    stretches: list[Stretch] = field(default_factory=list)

    def add(self, point: Point) -> None:
        stretches = self.stretches
        if stretches and bool(stretches[-1].last.kinds) == bool(point.kinds):
            stretches[-1] = Stretch(stretches[-1].first, point)
        else:
            stretches.append(Stretch(point, point))
            del stretches[_FIRST_STRETCHES:-_LAST_STRETCHES]

    @property
    def first(self) -> Point:
        return self.stretches[0].first

    @property
    def last(self) -> Point:
        return self.stretches[-1].last


@dataclass
class StockLog:
    """The stock series of one directory, which is named as TensorBoard names a run."""

    name: str
    path: str | None
    """None if its files are out of reach."""
    tracks: dict[str, list[Track]] = field(default_factory=dict)
    """By tag, one for each writer that ran beside the others."""
    damage: list[str] = field(default_factory=list)
    is_sampled: bool = False
    by_tensorflow: bool = False


def joined(tracks: Iterable[Track]) -> list[Track]:
    """Puts each track behind one that had ended when it began, as after a restart."""
    chains: list[Track] = []
    for track in sorted(tracks, key=lambda track: track.first.time):
        ended = (chain for chain in chains if chain.last.time <= track.first.time)
        chain = next(ended, None) or Track(track.type)
        if not chain.stretches:
            chains.append(chain)
        for stretch in track.stretches:
            chain.add(stretch.first)
            chain.add(stretch.last)
    return chains


def scalar_kinds(value: float) -> int:
    return 0 if math.isfinite(value) else NAN if math.isnan(value) else POSINF if value > 0 else NEGINF


def edge_kinds(low: float, high: float) -> int:
    """Of a histogram that has only its outer edges. `tf.summary.histogram` may make them NaN for an Inf too."""
    return ANY if math.isnan(low) or math.isnan(high) else scalar_kinds(high) or scalar_kinds(low)
