"""All the rings of one watched function, and the steps that they add up to."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.screen.counting import rank_of
from tb_nanplugin._adapters.tensorflow.screen.groups import Item, ScreenGroup
from tb_nanplugin._adapters.tensorflow.screen.rings import Lane, Ring, RingRow, known_size
from tb_nanplugin._records.model import BatchPart, Measurement
from tb_nanplugin._records.step import Layout, Step


class Board:
    """The board makes a function's rings while it is traced, and reads them after each step."""

    def __init__(self, rows: int, labels: Sequence[str]) -> None:
        """`rows`: how many steps may run before the host reads them. `labels`: of the replicas, in their order."""
        self._rows = rows
        self._labels = labels
        self._groups: dict[object, ScreenGroup] = {}
        self._rings: dict[object, Ring] = {}
        self._outermost: dict[str, list[Lane]] = {}
        self._inner: list[Lane] = []
        self._layouts: dict[tuple[Lane, ...], tuple[Layout, np.ndarray]] = {}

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
            for lane in self._rings[key].lanes:
                (self._outermost.setdefault(lane.label, []) if outermost else self._inner).append(lane)
        return self._rings[key]

    def read(self, tick: int, fetched: dict[Lane, np.ndarray]) -> Step:
        """A step that has just run, not yet numbered. Steps that ran in one call share what is `fetched`."""

        def reading(lane: Lane) -> RingRow | None:
            if lane not in fetched:
                fetched[lane] = lane.fetch()
            return lane.reading(fetched[lane], tick)

        readings = []
        for traces in self._outermost.values():
            # Only one trace of the function has run, and most likely the same as last time.
            for index, lane in enumerate(traces):
                if found := reading(lane):
                    readings.append(found)
                    traces.insert(0, traces.pop(index))
                    break
        readings += filter(None, map(reading, self._inner))
        if not readings:
            raise LookupError("no device has written its readings")
        return self._combine(readings)

    def _combine(self, readings: Sequence[RingRow]) -> Step:
        layout, order = self._layout(tuple(reading.lane for reading in readings))
        step = Step(0, layout, np.concatenate([reading.magnitudes for reading in readings])[order], split="validation")
        rows = dict.fromkeys(self._labels, 0)
        for reading in readings:
            marks, label = reading.marks, reading.lane.label
            step.split = "train" if marks.trains else step.split
            step.update = "scaler_skipped" if marks.scaler_skipped else step.update
            rows[label] = max(rows.get(label, 0), int(marks.batch_size))
        step.batch_size = max(rows.values()) or None
        if any(reading.kinds is not None for reading in readings):
            kinds = [np.zeros(len(r.magnitudes), np.uint8) if r.kinds is None else r.kinds for r in readings]
            step.kinds = np.concatenate(kinds)[order]
            step.measure = lambda position: _measure(readings, int(order[position]))
            step.part = lambda position: part_of_batch(rows, layout.tensors[position].device)
        return step

    def _layout(self, lanes: tuple[Lane, ...]) -> tuple[Layout, np.ndarray]:
        """The lanes' tensors in execution order, and where each lies when the lanes are put end to end."""
        if lanes not in self._layouts:
            tensors = [tensor for lane in lanes for tensor in lane.tensors]
            order = np.argsort([tensor.order for tensor in tensors], kind="stable")
            feeds = functools.cache(functools.partial(_feeds, lanes, np.argsort(order).tolist()))
            self._layouts[lanes] = Layout([tensors[index] for index in order], feeds), order
        return self._layouts[lanes]


def part_of_batch(rows: Mapping[str, int], label: str) -> BatchPart:
    """`rows`: how many each replica was given, in the order in which a strategy cuts a batch."""
    if not rows.get(label):
        return BatchPart()
    return BatchPart(rows[label], sum(list(rows.values())[: list(rows).index(label)]), sum(rows.values()))


def micro_batch_of(step: Step, position: int, part: BatchPart) -> BatchPart | None:
    """For a step that differentiates the same weights several times, each time on an equal share of `part`.

    It is not known which rows of the batch each share was cut from.
    """
    tensor = step.layout.tensors[position]
    own = [each for each in step.layout.tensors if each.device == tensor.device]
    losses = [each.order for each in own if each.role == "loss"]
    passes = 1 + max((each.occurrence for each in own if each.role == "gradient"), default=0)
    if tensor.role != "output" or not 1 < passes == len(losses) or tensor.order > max(losses):
        return None
    if (seen := step.measure(position)) is None or not seen.shape or seen.shape[0] * passes != part.rows:
        return None
    return BatchPart(seen.shape[0], None, part.whole_rows, 1 + sum(order < tensor.order for order in losses))


def _measure(readings: Sequence[RingRow], index: int) -> Measurement | None:
    for reading in readings:
        if index < len(reading.magnitudes):
            return reading.measure(index)
        index -= len(reading.magnitudes)
    return None


def _feeds(lanes: Sequence[Lane], positions: Sequence[int]) -> Mapping[int, Collection[int]]:
    """What one ring's graph cannot show is taken to be possible: any earlier tensor of another may feed it."""
    owners = [(lane, tensor) for lane in lanes for tensor in lane.tensors]
    gradients = [positions[index] for index, (_, tensor) in enumerate(owners) if tensor.role == "gradient"]
    feeds: dict[int, Collection[int]] = {}
    start = 0
    for lane in lanes:
        foreign = [(positions[i], t) for i, (owner, t) in enumerate(owners) if owner is not lane]
        for index, sources in lane.ring.feeds().items():
            tensor = lane.tensors[index]
            earlier = [position for position, t in foreign if t.order < tensor.order and t.device == tensor.device]
            feeds[positions[start + index]] = [*(positions[start + source] for source in sources), *earlier]
        start += len(lane.tensors)
    updated = [positions[index] for index, (_, tensor) in enumerate(owners) if tensor.role in ("weight", "slot")]
    return feeds | dict.fromkeys(updated if gradients else (), gradients)
