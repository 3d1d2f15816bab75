"""Which samples are at fault. One that cannot be identified is not named."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tb_nanplugin._diagnosis.results import Origin
from tb_nanplugin._diagnosis.verdict.episodes import Episode
from tb_nanplugin._diagnosis.wording import listing
from tb_nanplugin._records.codec import DamagedRecordError
from tb_nanplugin._records.kinds import ANY, NAN, NEGINF
from tb_nanplugin._records.masks import mask_cells
from tb_nanplugin._records.model import BatchPart, Measurement, Notes

_BATCHED_ROLES = ("input", "target", "output")


@dataclass(frozen=True)
class Samples:
    """Where in the user's data an episode began."""

    part: BatchPart
    rows: list[int] | None = None
    member: int | None = None
    turn: int | None = None

    @property
    def batch_rows(self) -> list[int] | None:
        first = self.part.first_row
        return None if self.rows is None or first is None else [first + row for row in self.rows]

    @property
    def examples(self) -> list[int] | None:
        if not (self.rows and self.part.examples and len(self.part.examples) == self.part.rows):
            return None
        known = [example for row in self.rows if (example := self.part.examples[row]) is not None]
        return known if len(known) == len(self.rows) else None


def find_samples(episode: Episode) -> Samples:
    spell, replay = episode.spell, episode.replay
    part = spell.part or BatchPart(spell.batch_size)
    watched = Samples(part, turn=part.turn)
    if spell.tensor.role in _BATCHED_ROLES or part.leading_axes:
        watched = _locate(spell.measurement or (replay.watched_measurement if replay else None), part, episode)
    if replay is None or replay.measurement is None:
        return watched
    if (
        replay.phase in ("update", "state") and replay.op is None
    ):  # A variable was bad already, whatever the batch held.
        return Samples(part, turn=part.turn)
    found = _locate(replay.measurement, replay.part or part, episode)
    if found.rows is None or replay.phase == "update":
        is_same_place = replay.part is None or (found.member, found.turn, found.part.first_row) == (
            watched.member,
            watched.turn,
            part.first_row,
        )
        return watched if is_same_place else Samples(found.part, None, found.member, found.turn)
    # An op on a weight may have as many rows as the batch by chance. Its layer's output then tells another story.
    is_own_layer = spell.tensor.role == "output" and replay.name == spell.tensor.name and replay.part is None
    if is_own_layer and watched.rows and (len(watched.rows) == part.rows or not set(found.rows) <= set(watched.rows)):
        return watched
    return found


def spared_kinds(episode: Episode) -> int:
    """Those that the blamed tensor holds without doing the harm, such as the NaN of labels that are left out."""
    spell, replay = episode.spell, episode.replay
    return replay.spared if replay and replay.measurement else spell.tensor.expected | (NAN & ~spell.kinds)


def blamed_cells(measurement: Measurement | None, episode: Episode) -> np.ndarray | None:
    """Which cells of its mask are at fault."""
    if measurement is None or measurement.mask is None:
        return None
    kinds = measurement.counts.kinds & ~spared_kinds(episode) or ANY
    phase = (episode.replay and episode.replay.phase) or episode.spell.tensor.phase
    if kinds & NAN and phase != "backward":  # Beside a NaN, -Inf is most often a mask that lies in every row.
        kinds &= ~NEGINF
    try:
        return np.atleast_1d(mask_cells(measurement.mask) & kinds) != 0
    except DamagedRecordError:
        return None


def _locate(measurement: Measurement | None, part: BatchPart, episode: Episode) -> Samples:
    """The first member and turn that are bad, and the bad rows within them."""
    cells, member, turn = blamed_cells(measurement, episode), None, part.turn
    if cells is None or measurement is None or measurement.mask is None or not cells.any():
        return Samples(part, turn=turn)
    axes = part.leading_axes if "row" in part.leading_axes else (*part.leading_axes, "row")
    is_exact = [pool == 1 for pool in measurement.mask.pool]
    for axis, kind in enumerate(axes):
        if kind not in ("member", "turn"):
            continue
        if is_exact[axis : axis + 1] != [True]:
            return Samples(part, None, member, None if "turn" in axes[axis:] else turn)
        index = int(np.nonzero(cells)[axis].min())
        cells = cells.take([index], axis)
        if kind == "member":  # Nested ones are counted through, as turns are.
            member = (member or 0) * measurement.shape[axis] + index
        else:
            turn = (turn or 0) * measurement.shape[axis] + index
    axis, rows = axes.index("row"), None
    if measurement.shape[axis : axis + 1] == (part.rows,) and is_exact[axis]:
        rows = np.unique(np.nonzero(cells)[axis]).tolist()
    return Samples(part, rows, member, turn)


def sample_facts(samples: Samples, origin: Origin, notes: Notes | None) -> Iterator[str]:
    part, rows = samples.part, samples.rows
    is_counted = origin.batch is not None and not origin.inference
    batch = f"batch {origin.batch:,}" if is_counted else "the batch"
    batch += f" of epoch {origin.epoch:,}" if origin.epoch is not None else ""
    within = [
        f"{text} {number:,}{rest}"
        for text, number, rest in (
            ("micro-batch", part.micro_batch, ""),
            ("member", samples.member, " of the vmap"),
            ("turn", samples.turn, " of the scan"),
        )
        if number is not None
    ]
    is_share = part.micro_batch is None and part.whole_rows not in (None, part.rows)
    whole = ", ".join(within) or batch
    place = f"the part of {whole} on {origin.device}" if is_share else whole
    if rows and 1 < len(rows) == part.rows:
        yield f"every row of {place} is affected"
    elif rows:
        where = f"{numbered('row', rows)} of {place}"
        if samples.batch_rows and is_share:
            where = f"{numbered('row', samples.batch_rows)} of {whole} ({numbered('row', rows)} on {origin.device})"
        elif samples.batch_rows and part.micro_batch is not None:
            where += f" ({numbered('row', samples.batch_rows)} of the whole batch)"
        if samples.examples:
            where += f", which is {numbered('example', samples.examples)} of your data"
        elif part.shuffled:
            where += ". The batch was shuffled, so it is not known which example of your data that is"
        yield f"at fault: {where}"
    elif within or is_counted:
        yield f"in {place}"
    if is_counted and origin.split == "train" and origin.batch == origin.step + 1:
        yield f"step {origin.step:,} is batch {origin.batch:,}: steps count from 0, and batches from 1"
    is_everywhere = rows is not None and 1 < len(rows) == part.rows and origin.phase != "input" and not origin.op
    if is_everywhere or origin.step_range[0] < origin.step:  # Nothing then points to these samples.
        samples = Samples(part)
    if notes and notes.values:
        yield "noted: " + ", ".join(f"{key}={_note(samples, notes, key)}" for key in notes.values)


def _note(samples: Samples, notes: Notes, key: str) -> str:
    value, part = notes.values[key], samples.part
    if not isinstance(value, tuple):
        return str(value)
    rows = None
    if samples.member is None and samples.turn is None:
        is_own = part.micro_batch is not None and key not in notes.of_whole_step
        if len(value) == part.rows and (is_own or (part.micro_batch is None and part.whole_rows in (None, part.rows))):
            rows = samples.rows
        elif len(value) == part.whole_rows:
            rows = samples.batch_rows
    if rows and max(rows) < len(value):
        return f"{listing([value[row] for row in rows], 8)} (at fault)"
    return f"[{listing(value, 8)}]"


def numbered(noun: str, numbers: list[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {listing(numbers, 8)}"
