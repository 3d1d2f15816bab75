"""The course of one stock series that went bad, in fields and in words."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from tb_nanplugin._diagnosis.checkpoints import Moment
from tb_nanplugin._diagnosis.unwatched.results import BadSeries
from tb_nanplugin._diagnosis.wording import KIND_LABELS, step_span
from tb_nanplugin._records.kinds import kind_names
from tb_nanplugin._records.model import Split
from tb_nanplugin._records.stock.tracks import Point, StockLog, Track

_LOSS = re.compile(r"loss(es)?\b|\b(nll|xent|cross ?entropy)\b")
_NO_LOSS = re.compile(r"loss (scal|weight|coef|factor)|\b(best|gloss)\b")


class _Lapse(NamedTuple):
    """Bad points in a row, and the point before them."""

    before: Point | None
    first: Point
    last: Point

    @property
    def earliest(self) -> int:
        """The steps between two points were not logged, or not sampled."""
        return self.before.step + 1 if self.before and self.before.step < self.first.step else self.first.step


@dataclass(frozen=True)
class SeriesCourse:
    """A bad series, with what its run's verdict needs beyond the fields."""

    series: BadSeries
    name: str
    story: str
    """What is said of it, after its name and the verb."""
    moment: Moment
    """Of the damage that lasts, or else of the first."""


def course_of(log: StockLog, tag: str, counts_epochs: bool) -> SeriesCourse | None:
    """None if every point is finite."""
    tracks = log.tracks[tag]
    lapses = [lapse for track in tracks for lapse in _lapses(track)]
    if not lapses:
        return None
    first = min(lapses, key=lambda lapse: lapse.first.step)
    endings = [_lapses(track)[-1] for track in tracks if track.last.kinds]
    lasting = min(endings, key=lambda lapse: lapse.first.step, default=None)
    last_bad, last_step = max(lapse.last.step for lapse in lapses), max(track.last.step for track in tracks)

    split: Split = "validation" if log.name.rpartition("/")[2] == "validation" else "train"
    marks = [*["histogram"] * (tracks[0].type == "histogram"), *["validation"] * (split == "validation")]
    name = f"{tag} ({', '.join(marks)})" if marks else tag
    if lasting:
        story = f"{_label(lasting.first)} {_since(lasting, log.is_sampled)}"
        story += f", and {_label(lasting.last)} at the end" * (lasting.last.kinds != lasting.first.kinds)
        story += f"; also {_episode(first, log.is_sampled)}" * (first.first != lasting.first)
    else:
        story = _episode(first, log.is_sampled) + f", and last at step {last_bad:,}" * (last_bad > first.last.step)
        passed = last_step > last_bad
        story += (
            f"; it did not last (logged up to step {last_step:,})"
            if passed
            else f"; a restart has reached step {last_step:,}"
        )
    series = BadSeries(
        tag=tag,
        split=split,
        type=tracks[0].type,
        is_loss=tracks[0].type == "scalar" and _is_loss(tag),
        kind=_kind(first.first),
        step=first.first.step,
        step_range=[_earliest(first, log.is_sampled), first.first.step],
        last_step=last_bad,
        lasting=lasting is not None,
        lasting_from=lasting.first.step if lasting else None,
        text=f"{name} {verb(tracks[0].type, lasting is not None)} {story}",
    )
    main = lasting or first
    # A loop may save just before it logs a step, so a file counts only if it is nearer to the point before.
    time = (main.before.time + main.first.time) / 2 if main.before else main.first.time
    return SeriesCourse(series, name, story, Moment(main.first.step, time, last_step, counts_epochs))


def verb(series_type: str, lasting: bool, plural: bool = False) -> str:
    if series_type == "histogram":
        return ("hold" if plural else "holds") if lasting else "held"
    return ("are" if plural else "is") if lasting else "were" if plural else "was"


def _lapses(track: Track) -> list[_Lapse]:
    befores = [None, *(stretch.last for stretch in track.stretches)]
    pairs = zip(befores, track.stretches, strict=False)
    return [_Lapse(before, *stretch) for before, stretch in pairs if stretch.first.kinds]


def _earliest(lapse: _Lapse, is_sampled: bool) -> int:
    """A sample need not hold a series' first point."""
    return min(0, lapse.first.step) if is_sampled and not lapse.before else lapse.earliest


def _since(lapse: _Lapse, is_sampled: bool) -> str:
    step, earliest = lapse.first.step, _earliest(lapse, is_sampled)
    if earliest == step:
        return f"from step {step:,}"
    if is_sampled:
        return f"from between steps {earliest:,} and {step:,}"
    return f"from step {step:,} (last logged before that at step {earliest - 1:,})"


def _episode(lapse: _Lapse, is_sampled: bool) -> str:
    span = f"{_label(lapse.first)} at {step_span(lapse.first.step, lapse.last.step)}"
    earliest = _earliest(lapse, is_sampled)
    return span + f" (perhaps from step {earliest:,})" * (is_sampled and earliest < lapse.first.step)


def _kind(point: Point) -> str | None:
    names = kind_names(point.kinds)
    return names[0] if len(names) == 1 else None


def _label(point: Point) -> str:
    return KIND_LABELS.get(_kind(point) or "", "NaN or Inf")


def _is_loss(tag: str) -> bool:
    words = re.sub(r"[^a-z/]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", tag).lower())
    return bool(_LOSS.search(words)) and not _NO_LOSS.search(words)
