"""Which of the heat map's bad cells did no harm."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tb_nanplugin._records.history.detail import place_of
from tb_nanplugin._records.history.sheet import ANY_KIND, Ranges, Sheet
from tb_nanplugin._records.model import Tensor
from tb_nanplugin._records.read.logs import StreamLog

HARMLESS = 16
"""Beside a cell's kinds and `BLURRED`."""

_FOR_EVER = np.iinfo(np.int64).max


class Harm:
    """The steps and places of an attempt's spells. Bad weights spoil the other split too, so those of both count."""

    def __init__(self, streams: Sequence[StreamLog], is_damaged: bool) -> None:
        self._is_damaged = is_damaged
        self._blamed = {place_of(spell.tensor) for stream in streams for spell in stream.spells.values()}
        progress = [stream.progress for stream in streams if stream.progress]
        judged = max((max(each.last_step or 0, each.last_validation_step or 0) for each in progress), default=0)
        spans = {(min(judged + 1, _FOR_EVER), _FOR_EVER)}  # Nothing has called those harmless that came since.
        for stream in streams:
            for spell in stream.spells.values():
                course = stream.courses.get(spell.id)
                if course and course.healthy_at is not None:
                    spans.add((spell.step, max(course.last_step, course.healthy_at - 1)))
                else:
                    spans.add((spell.step, _FOR_EVER))
        self._steps = Ranges(spans)

    def mark_harmless(self, tensors: Sequence[Tensor], sheet: Sheet) -> None:
        """Marks what was declared expected, what lies outside every spell, and what a spell found already there."""
        rows = np.flatnonzero(sheet.kinds.any(axis=1)).tolist()
        if not rows:
            return
        bad = sheet.take(rows)
        kinds = bad.kinds & ANY_KIND
        excused = np.array([[tensors[row].expected & ANY_KIND] for row in rows], np.uint8)
        if not self._is_damaged:  # Otherwise the record of a spell may be what is lost.
            harmful = self._steps.touch(sheet.windows)
            innocent = np.array([[place_of(tensors[row]) not in self._blamed] for row in rows])
            standing = _standing(kinds, bad.recorded, harmful) * innocent if innocent.any() else np.uint8(0)
            excused = excused | np.where(harmful, standing, np.uint8(ANY_KIND))
        sheet.kinds[rows] |= ((kinds > 0) & (kinds & ~excused == 0)) * np.uint8(HARMLESS)


def _standing(kinds: np.ndarray, recorded: np.ndarray, harmful: np.ndarray) -> np.ndarray:
    """For each cell, the kinds in both its row's latest recorded column outside every spell and the one before."""
    rows, columns = np.arange(len(kinds))[:, None], np.arange(kinds.shape[1], dtype=np.int32)
    latest = np.maximum.accumulate(np.where(recorded, columns, -1), axis=1)
    calm = np.maximum.accumulate(np.where(recorded & ~harmful, columns, -1), axis=1)
    earlier = latest[rows, np.maximum(calm - 1, 0)]
    return kinds[rows, calm] & kinds[rows, np.where(earlier >= 0, earlier, calm)] * (calm >= 0)
