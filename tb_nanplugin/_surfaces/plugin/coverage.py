"""What was not read in the heat map's columns, so that no such cell looks finite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tb_nanplugin._records.history.sheet import BLURRED, Ranges, Sheet, Windows
from tb_nanplugin._records.history.unread import UNCOUNTED, steps_in_full
from tb_nanplugin._records.model import Split
from tb_nanplugin._records.read.logs import StreamLog
from tb_nanplugin._surfaces.plugin.harmless import HARMLESS


def missed_by(streams: Sequence[StreamLog]) -> Ranges:
    ranges = {missed for stream in streams if stream.progress for missed in stream.progress.missed}
    return Ranges((first, last) for first, last in ranges if first <= last)


@dataclass(frozen=True)
class ColumnCoverage:
    """What some streams have read of each column."""

    missed: np.ndarray
    """Whether any of them could not read one of its steps."""
    least_in_full: np.ndarray
    """How many of its steps each has read in full at least, or `UNCOUNTED`."""
    only_tripwires: np.ndarray
    """Whether none has read any of its steps in full."""

    @classmethod
    def of(cls, streams: Sequence[StreamLog], split: Split, columns: Windows) -> ColumnCoverage:
        least, only_tripwires = columns.last - columns.first + 1, np.ones(len(columns), bool)
        # Tensors that are logged beside the watched steps have streams of their own, which say nothing of those.
        trained = [each.progress for each in streams if each.progress and each.progress.last_trained_step is not None]
        for progress in trained:
            counts = steps_in_full(progress, split, columns)
            least, only_tripwires = np.minimum(least, counts), only_tripwires & (counts == 0)
        return cls(missed_by(streams).touch(columns), least, only_tripwires & bool(trained))

    def clear_unread(self, sheet: Sheet, inner: np.ndarray) -> None:
        """Takes back what a wider window has spread over steps that were not read. A harmful value always stays."""
        unread = inner[:, None] & self.only_tripwires
        is_borrowed = unread | (self.missed & (sheet.kinds & BLURRED > 0))
        sheet.kinds[is_borrowed & (sheet.kinds & HARMLESS > 0)] = 0
        sheet.codes[unread | self.missed] = 0

    def count_single_steps(self, sheet: Sheet, inner: np.ndarray) -> None:
        """A training step that has a column of its own shows whether it was read in full."""
        single = (self.least_in_full == UNCOUNTED) & (sheet.windows.first == sheet.windows.last)
        self.least_in_full[single] = sheet.take(inner).recorded[:, single].any(axis=0)
