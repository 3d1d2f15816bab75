"""All the sheets of one watched function, and the steps that they add up to."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tb_nanplugin._capture.tensorflow.groups import Group, Item, rank_of
from tb_nanplugin._capture.tensorflow.replicas import Replica
from tb_nanplugin._capture.tensorflow.sheets import Reading, Sheet, known_size
from tb_nanplugin._records.model import Measurement, Split, Update
from tb_nanplugin._records.step import Layout, Step


class Board:
    def __init__(self, rows: int) -> None:
        """`rows`: how many steps may run before the host reads them."""
        self._rows = rows
        self._groups: dict[object, Group] = {}
        self._sheets: dict[object, Sheet] = {}
        self._outermost: dict[Replica, list[Sheet]] = {}
        self._inner: list[Sheet] = []
        self._layouts: dict[tuple[Sheet, ...], tuple[Layout, np.ndarray]] = {}

    def group_for(self, replica: Replica, items: Sequence[Item]) -> Group:
        ranks = [rank_of(item.values) for item in items]
        key = (replica, *(item.tensor for item in items), *ranks)
        if key not in self._groups:
            self._groups[key] = Group(replica, ranks)
        return self._groups[key]

    def sheet_for(self, replica: Replica, groups: Sequence[tuple[Group, Sequence[Item]]], outermost: bool) -> Sheet:
        key = (
            replica,
            outermost,
            *(group for group, _ in groups),
            *(known_size(i) for _, items in groups for i in items),
        )
        if key not in self._sheets:
            self._sheets[key] = Sheet(replica, groups, self._rows)
            (self._outermost.setdefault(replica, []) if outermost else self._inner).append(self._sheets[key])
        return self._sheets[key]

    def read(self, ticks: range) -> list[Step]:
        """The steps that have just run, not yet numbered."""
        fetched: dict[Sheet, np.ndarray] = {}

        def reading(sheet: Sheet, tick: int) -> Reading | None:
            if sheet not in fetched:
                fetched[sheet] = sheet.fetch()
            return sheet.reading(fetched[sheet], tick)

        steps = []
        for tick in ticks:
            readings = []
            for traces in self._outermost.values():
                # Only one trace of the function has run, and most likely the same as last time.
                for index, sheet in enumerate(traces):
                    if found := reading(sheet, tick):
                        readings.append(found)
                        traces.insert(0, traces.pop(index))
                        break
            readings += filter(None, (reading(sheet, tick) for sheet in self._inner))
            steps.append(self._combine(readings))
        return steps

    def _combine(self, readings: Sequence[Reading]) -> Step:
        layout, order = self._layout(tuple(reading.sheet for reading in readings))
        trains, dropped, scaler_skipped, batch_size = map(
            max, zip(*(reading.marks for reading in readings), strict=True)
        )
        update: Update = "dropped" if dropped else "scaler_skipped" if scaler_skipped else "applied"
        magnitudes = np.concatenate([reading.magnitudes for reading in readings])[order]
        split: Split = "train" if trains else "validation"
        step = Step(0, layout, magnitudes, split=split, update=update, batch_size=int(batch_size) or None)
        if any(reading.kinds is not None for reading in readings):
            kinds = [np.zeros(len(r.magnitudes), np.uint8) if r.kinds is None else r.kinds for r in readings]
            step.kinds = np.concatenate(kinds)[order]
            step.measure = lambda position: _measure(readings, int(order[position]))
        return step

    def _layout(self, sheets: tuple[Sheet, ...]) -> tuple[Layout, np.ndarray]:
        """The sheets' tensors in execution order, and where each lies when the sheets are put end to end."""
        if sheets not in self._layouts:
            tensors = [tensor for sheet in sheets for tensor in sheet.tensors]
            order = np.argsort([tensor.order for tensor in tensors], kind="stable")
            feeds = functools.cache(functools.partial(_feeds, sheets, np.argsort(order).tolist()))
            self._layouts[sheets] = Layout([tensors[index] for index in order], feeds), order
        return self._layouts[sheets]


def _measure(readings: Sequence[Reading], index: int) -> Measurement | None:
    for reading in readings:
        if index < len(reading.magnitudes):
            return reading.measure(index)
        index -= len(reading.magnitudes)
    return None


def _feeds(sheets: Sequence[Sheet], positions: Sequence[int]) -> Mapping[int, Collection[int]]:
    """What one sheet's graph cannot show is taken to be possible: any earlier tensor of another may feed it."""
    owners = [(sheet, tensor) for sheet in sheets for tensor in sheet.tensors]
    gradients = [positions[index] for index, (_, tensor) in enumerate(owners) if tensor.role == "gradient"]
    feeds: dict[int, Collection[int]] = {}
    start = 0
    for sheet in sheets:
        foreign = [(positions[i], t) for i, (owner, t) in enumerate(owners) if owner is not sheet]
        for index, sources in sheet.feeds().items():
            tensor = sheet.tensors[index]
            earlier = [position for position, t in foreign if t.order < tensor.order and t.device == tensor.device]
            feeds[positions[start + index]] = [*(positions[start + source] for source in sources), *earlier]
        start += len(sheet.tensors)
    updated = [positions[index] for index, (_, tensor) in enumerate(owners) if tensor.role in ("weight", "slot")]
    return feeds | dict.fromkeys(updated if gradients else (), gradients)
