"""Which steps and tensors a stream has not read, since the windows of its history do not say."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tb_nanplugin._records.history.sheet import Part, Windows
from tb_nanplugin._records.model import Progress, Split, Tensor

UNCOUNTED = -1


def steps_in_full(progress: Progress | None, split: Split, columns: Windows) -> np.ndarray:
    """How many of each column's steps were read in full, or `UNCOUNTED` where the records do not tell."""
    widths = columns.last - columns.first + 1
    if not (progress and progress.tripwire_steps):
        return widths
    if split != "train" or not progress.read_in_full:
        return np.full(len(columns), UNCOUNTED)
    first, last, stride = np.array(progress.read_in_full, np.int64).T[:, :, None]
    stride = np.maximum(stride, 1)
    from_index = -((first - np.maximum(columns.first, first)) // stride)
    to_index = (np.minimum(columns.last, last) - first) // stride
    counts = np.minimum(np.maximum(to_index - from_index + 1, 0).sum(axis=0), widths)
    is_known = columns.last <= (progress.last_trained_step or 0)
    if ((last - first) // stride + 1).sum() < progress.steps_in_full:  # Some runs were given up, not the latest.
        last[-1] = columns.last.max(initial=0)
        is_known &= ((first <= columns.first) & (columns.last <= last)).any(axis=0) | (counts == widths)
    return np.where(is_known, counts, UNCOUNTED)


def inner_rows(progress: Progress | None, tensors: Sequence[Tensor], training: Iterable[Part]) -> frozenset[int]:
    """The rows that only a step in full reads: the outputs, less those that some tripwire is seen to have read."""
    if not (progress and progress.tripwire_steps):
        return frozenset()
    inner = {row for row, tensor in enumerate(tensors) if tensor.role == "output" and tensor.layer_type != "probe"}
    for rows, part in training:
        tripwires = steps_in_full(progress, "train", part.windows) == 0
        inner.difference_update(rows[part.codes[:, tripwires].any(axis=1)].tolist())
    return frozenset(inner)
