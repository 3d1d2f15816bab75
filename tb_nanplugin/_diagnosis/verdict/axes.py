"""Where the bad values lie along the axes after the rows: an input's columns, and a sequence's positions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tb_nanplugin._diagnosis.results import Origin
from tb_nanplugin._diagnosis.verdict.episodes import Episode
from tb_nanplugin._diagnosis.verdict.rows import blamed_cells, find_samples, numbered
from tb_nanplugin._records.model import Measurement


def find_columns(episode: Episode) -> list[int] | None:
    """Of an input that is a table, or a batch of sequences of features."""
    measurement = episode.measurement
    if ((episode.replay and episode.replay.phase) or episode.spell.tensor.phase) != "input" or measurement is None:
        return None
    if len(measurement.shape) - _row_axis(episode) not in (2, 3):
        return None
    return bad_features(episode)


def bad_features(episode: Episode) -> list[int] | None:
    """The indices on the last axis at which there is a bad value, if they are known."""
    if (measurement := episode.measurement) is None or not measurement.shape:
        return None
    if measurement.counts.total == 1 and measurement.first_index:
        return [measurement.first_index[-1]]
    cells = blamed_cells(measurement, episode)
    if cells is None or cells.shape[-1] != measurement.shape[-1]:
        return None
    return np.unique(np.nonzero(cells)[-1]).tolist()


def find_position(episode: Episode) -> int | None:
    """Where the op's result has no one axis that can be the sequence, the watched tensor may."""
    part, replay = find_samples(episode).part, episode.replay
    if part.positions is None or (replay and replay.phase in ("update", "state")):
        return None
    if part.positions == 1:
        return part.first_position
    for measurement in (episode.measurement, episode.spell.measurement, replay and replay.watched_measurement):
        if measurement and (index := _first_position(measurement, episode, part.positions)) is not None:
            return part.first_position + index
    return None


def axis_facts(origin: Origin) -> Iterator[str]:
    if origin.position is not None:
        yield f"it begins at position {origin.position:,} of the sequence, counted from 0"
    if not origin.columns or not origin.shape or origin.shape[-1] == 1:
        return
    rows, columns, width = origin.rows or [], origin.columns, origin.shape[-1]
    where = f"{numbered('column', columns)} of {origin.tensor}"
    if len(rows) == len(columns) == 1:
        yield f"one feature of one example is affected: {where}"
    elif len(columns) == 1:
        yield f"one feature is affected: {where}"
    elif len(rows) == 1:
        yield f"one example is affected, in {f'every column of {origin.tensor}' if len(columns) == width else where}"
    elif len(columns) < width:
        yield f"{where} are affected"


def _row_axis(episode: Episode) -> int:
    leading = find_samples(episode).part.leading_axes
    return leading.index("row") if "row" in leading else len(leading)


def _first_position(measurement: Measurement, episode: Episode, positions: int) -> int | None:
    shape, row_axis = measurement.shape, _row_axis(episode)
    if shape[row_axis : row_axis + 2] == (find_samples(episode).part.rows, positions) and len(shape) - row_axis < 4:
        cells = blamed_cells(measurement, episode)
        if cells is not None and cells.any() and cells.shape[row_axis + 1] == positions:
            return int(np.argwhere(cells)[0][row_axis + 1])
        return measurement.first_index[row_axis + 1] if measurement.first_index else None
    return None
