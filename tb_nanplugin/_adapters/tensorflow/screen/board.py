"""All the rings of one watched function, and the steps that they add up to."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.screen.groups import Item, ScreenGroup, rank_of
from tb_nanplugin._adapters.tensorflow.screen.rings import Ring, RingRow, known_size
from tb_nanplugin._records.model import Measurement, Split, Update
from tb_nanplugin._records.step import Layout, Step


class Board:
    def __init__(self, rows: int) -> None:
        """`rows`: how many steps may run before the host reads them."""
        self._rows = rows
        self._groups: dict[object, ScreenGroup] = {}
        self._rings: dict[object, Ring] = {}
        self._outermost: dict[Replica, list[Ring]] = {}
        self._inner: list[Ring] = []
        self._layouts: dict[tuple[Ring, ...], tuple[Layout, np.ndarray]] = {}

    def group_for(self, replica: Replica, items: Sequence[Item]) -> ScreenGroup:
        ranks = [rank_of(item.values) for item in items]
        key = (replica, *(item.tensor for item in items), *ranks)
        if key not in self._groups:
            self._groups[key] = ScreenGroup(replica, ranks)
        return self._groups[key]

    def ring_for(self, replica: Replica, groups: Sequence[tuple[ScreenGroup, Sequence[Item]]], outermost: bool) -> Ring:
        key = (
            replica,
            outermost,
            *(group for group, _ in groups),
            *(known_size(i) for _, items in groups for i in items),
        )
        if key not in self._rings:
            self._rings[key] = Ring(replica, groups, self._rows)
            (self._outermost.setdefault(replica, []) if outermost else self._inner).append(self._rings[key])
        return self._rings[key]

    def read(self, ticks: range) -> list[Step]:
        """The steps that have just run, not yet numbered."""
        fetched: dict[Ring, np.ndarray] = {}

        def reading(ring: Ring, tick: int) -> RingRow | None:
            if ring not in fetched:
                fetched[ring] = ring.fetch()
            return ring.reading(fetched[ring], tick)

        steps = []
        for tick in ticks:
            readings = []
            for traces in self._outermost.values():
                # Only one trace of the function has run, and most likely the same as last time.
                for index, ring in enumerate(traces):
                    if found := reading(ring, tick):
                        readings.append(found)
                        traces.insert(0, traces.pop(index))
                        break
            readings += filter(None, (reading(ring, tick) for ring in self._inner))
            steps.append(self._combine(readings))
        return steps

    def _combine(self, readings: Sequence[RingRow]) -> Step:
        layout, order = self._layout(tuple(reading.ring for reading in readings))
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

    def _layout(self, rings: tuple[Ring, ...]) -> tuple[Layout, np.ndarray]:
        """The rings' tensors in execution order, and where each lies when the rings are put end to end."""
        if rings not in self._layouts:
            tensors = [tensor for ring in rings for tensor in ring.tensors]
            order = np.argsort([tensor.order for tensor in tensors], kind="stable")
            feeds = functools.cache(functools.partial(_feeds, rings, np.argsort(order).tolist()))
            self._layouts[rings] = Layout([tensors[index] for index in order], feeds), order
        return self._layouts[rings]


def _measure(readings: Sequence[RingRow], index: int) -> Measurement | None:
    for reading in readings:
        if index < len(reading.magnitudes):
            return reading.measure(index)
        index -= len(reading.magnitudes)
    return None


def _feeds(rings: Sequence[Ring], positions: Sequence[int]) -> Mapping[int, Collection[int]]:
    """What one ring's graph cannot show is taken to be possible: any earlier tensor of another may feed it."""
    owners = [(ring, tensor) for ring in rings for tensor in ring.tensors]
    gradients = [positions[index] for index, (_, tensor) in enumerate(owners) if tensor.role == "gradient"]
    feeds: dict[int, Collection[int]] = {}
    start = 0
    for ring in rings:
        foreign = [(positions[i], t) for i, (owner, t) in enumerate(owners) if owner is not ring]
        for index, sources in ring.feeds().items():
            tensor = ring.tensors[index]
            earlier = [position for position, t in foreign if t.order < tensor.order and t.device == tensor.device]
            feeds[positions[start + index]] = [*(positions[start + source] for source in sources), *earlier]
        start += len(ring.tensors)
    updated = [positions[index] for index, (_, tensor) in enumerate(owners) if tensor.role in ("weight", "slot")]
    return feeds | dict.fromkeys(updated if gradients else (), gradients)
