"""Tells which axes of a step's values are rows of the batch, members of a `vmap`, or turns of a `scan` over batches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tb_nanplugin._adapters.jax.observe.axes import ArgumentAxis, AxisFlow, Strand
from tb_nanplugin._adapters.jax.observe.graph import Node
from tb_nanplugin._adapters.jax.observe.marks import is_inexact
from tb_nanplugin._adapters.jax.observe.placement import Placement
from tb_nanplugin._adapters.jax.observe.plan import Plan
from tb_nanplugin._records.model import AxisKind, BatchPart

_FOLLOWED_AXES = 5
"""Of each array in the batch: its rows, and those that may come before them."""


class BatchAxes:
    """The axes are told by what the step does with them. Their lengths would not do: those can agree by chance."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self._plan, self._graph, self._placement = plan, plan.graph, placement
        ports, first = plan.ports, int(plan.ports.has_device_axis)
        avals = [self._graph.avals[value] for value in self._graph.inputs[: ports.arity]]
        self._shapes: list[tuple[int, ...]] = [getattr(aval, "shape", ()) for aval in avals]
        self._vmaps = max((node.vmaps for node in self._graph.nodes.values()), default=0)
        # The arrays inside a sparse one have an entry for each element, and no rows.
        given = {
            i: range(first, min(len(self._shapes[i]), _FOLLOWED_AXES)) for i in ports.batch if i not in ports.sparse
        }
        self._weights = {
            (index, axis)
            for index, shape in enumerate(self._shapes)
            if plan.role_of(index) == "weight"
            for axis in range(first, min(len(shape), first + self._vmaps))
        }
        self._flow = AxisFlow(self._graph, [*self._weights, *((i, axis) for i in given for axis in given[i])])
        recurrent = {node for node in self._flow.divided if node.op == "scan" and self._carries_rows(node)}
        self._scans = plan.derivatives.training_scans | set(self._evaluating_scans(recurrent))
        self._kinds: dict[ArgumentAxis | Node, AxisKind] = dict.fromkeys(self._times(recurrent - self._scans), "other")
        self._kinds |= dict.fromkeys(self._members(), "member")
        for scan in self._scans:
            self._kinds |= dict.fromkeys([scan, *self._taken_whole(scan)], "turn")
        self._rows = self._find_rows(given)
        self._kinds |= dict.fromkeys(self._rows, "row")
        if len(dividing := [scan for scan in self._scans if self._divides_rows(scan)]) < len(self._scans):
            self._kinds |= dict.fromkeys(dividing, "other")  # Their turns are micro-batches of another scan's.

    def division(self) -> tuple[int | None, int]:
        """The rows on each device, and into how many such parts the batch is divided."""
        if not self._rows:
            return None, 1
        index, axis = self._rows[0]
        rows = self._placement.local_shape(index)[axis]
        if self._plan.ports.has_device_axis:
            return rows, self._shapes[index][0]
        return rows, self._shapes[index][axis] // (rows or 1)

    def turn_axes(self, value: int) -> list[int]:
        """Those along which a scan over batches has stacked the value."""
        axes = enumerate(self._flow.axes[value])
        return [axis for axis, strands in axes if any(strand.source in self._scans for strand in strands)]

    def part_of(self, value: int, device: str, window: Sequence[slice], turns: Mapping[Node, int]) -> BatchPart:
        """`window` is the device's part of the value, and `turns` are those of the scans around it, where known."""
        node, shape = self._graph.makers[value], self._graph.avals[value].shape
        around = [each for each in (node.callers if node else ()) if each in self._scans or each.op == "shard_map"]
        if any(each.op == "scan" and each not in turns for each in around):
            return BatchPart()
        dividing = [each for each in around if each in self._scans and self._divides_rows(each)]
        turn = _counted([each for each in around if each in self._scans and each not in dividing], turns)
        micro_batch = None if (count := _counted(dividing, turns)) is None else count + 1
        first_row = 0 if len(self._placement.devices) == 1 and not dividing else None
        rowless = BatchPart(None, first_row, None, micro_batch, turn=turn)

        kinds: list[AxisKind] = []
        row: tuple[Strand, range] | None = None
        has_device_axis = self._plan.ports.has_device_axis and all(each.op != "shard_map" for each in around)
        for axis in range(has_device_axis, len(shape)):
            kind, strand = self._kind_of(self._flow.axes[value][axis], shape[axis])
            own = range(shape[axis])[window[axis]] if window else range(shape[axis])
            if kind == "row" and strand and row is None:
                row = strand, own
            elif kind == "row":
                kind = "other"
            elif kind != "other" and strand and len(own) != self._length(strand.source):
                return rowless  # The device's own members or turns are not numbered as the user's are.
            kinds.append(kind)
        if row and not self._is_identified(row[0], kinds, turn):
            row, kinds = None, ["other" if kind == "row" else kind for kind in kinds]
        while kinds[-1:] == ["other"]:
            kinds.pop()
        leading = tuple(kinds[:-1] if kinds[-1:] == ["row"] else kinds)
        if row is None:
            return BatchPart(None, first_row, None, micro_batch, leading_axes=leading, turn=turn)
        first_row, whole_rows = self._in_whole_batch(*row, around, device, turns)
        if first_row is None and micro_batch is None and "turn" not in kinds:
            return rowless
        part = BatchPart(len(row[1]), first_row, whole_rows, micro_batch, leading_axes=leading, turn=turn)
        return replace(part, positions=self._positions()) if self._plan.results else part

    def _positions(self) -> int | None:
        """The length of the batch's sequences, of tokens or of features."""
        for index, axis in self._rows:
            aval, following = self._graph.avals[self._graph.inputs[index]], self._shapes[index][axis + 1 :]
            if len(following) == 1 + is_inexact(aval) and self._placement.local_shape(index)[axis + 1 :] == following:
                return following[0]
        return None

    def _length(self, source: ArgumentAxis | Node) -> int:
        return source.eqn.params["length"] if isinstance(source, Node) else self._shapes[source[0]][source[1]]

    def _kind_of(self, strands: frozenset[Strand], length: int) -> tuple[AxisKind, Strand | None]:
        plain = {self._kinds.get(each.source): each for each in strands if each[1:] == (length, 1, 1)}
        kinds: tuple[AxisKind, ...] = ("member", "turn", "row")
        return next(((kind, plain[kind]) for kind in kinds if kind in plain), ("other", None))

    def _is_identified(self, row: Strand, kinds: Sequence[AxisKind], turn: int | None) -> bool:
        """A row of one member's or one turn's batch leads nowhere without that member or turn."""
        index, axis = row.source  # type: ignore[misc]
        needed = {self._kinds.get((index, earlier)) for earlier in range(axis)} & {"member", "turn"}
        return needed <= {*kinds, *["turn"] * (turn is not None)}

    def _in_whole_batch(
        self, row: Strand, own: range, around: Sequence[Node], device: str, turns: Mapping[Node, int]
    ) -> tuple[int | None, int]:
        """Where these rows begin among those that this process was given, and how many those are."""
        placement, first, extent = self._placement, own.start, row.size
        index, axis = row.source  # type: ignore[misc]
        for node in around:
            for strand, mesh_axes in self._flow.divided[node].items():
                if (strand.source, strand.stride, strand.inner) == (row.source, extent, 1):
                    number = turns[node] if node.op == "scan" else placement.position_along(mesh_axes, device)
                    first, extent = first + number * extent, extent * strand.size
                    break
        whole = self._length(row.source)
        if self._plan.ports.has_device_axis:
            number = placement.position_along(placement.input_spec(index)[0], device)
            return first + number * whole if extent == whole else None, whole * self._shapes[index][0]
        held = placement.local_indices(index, axis)
        return held.index(first) if extent == whole and first in held else None, len(held)

    def _divides_rows(self, scan: Node) -> bool:
        return any(strand.source in self._rows for strand in self._flow.divided[scan])

    def _taken_whole(self, scan: Node) -> list[ArgumentAxis]:
        sources = ((strand.source, strand.size) for strand in self._flow.divided[scan])
        return [source for source, size in sources if isinstance(source, tuple) and size == self._length(source)]

    def _sample_axes(self, scan: Node) -> set[ArgumentAxis]:
        """Those that follow an axis which the scan takes turn by turn, and that may count samples."""
        following = {
            (index, axis + 1) for index, axis in self._taken_whole(scan) if axis + 2 < len(self._shapes[index])
        }
        return following - self._flow.contracted

    def _carries_rows(self, scan: Node) -> bool:
        """As a recurrent network does, whose batch has time for its first axis."""
        carries = [value for value in self._graph.carried if self._graph.makers[value] is scan]
        sources = {strand.source for value in carries for strands in self._flow.axes[value] for strand in strands}
        return not sources.isdisjoint(self._sample_axes(scan))

    def _evaluating_scans(self, recurrent: set[Node]) -> Iterator[Node]:
        if not self._plan.derivatives.gradients:
            for node in self._flow.divided.keys() - recurrent:
                is_outermost = not node.is_in_loop and node.op == "scan"
                if is_outermost and any(axis <= 1 + node.vmaps for _, axis in self._sample_axes(node)):
                    yield node

    def _times(self, recurrent: set[Node]) -> set[ArgumentAxis | Node]:
        """With the axes that are lined up with them, as that of the labels."""
        times = {source for scan in recurrent for source in self._taken_whole(scan)}
        groups = ({strand.source for strand in strands} for axes in self._flow.axes if times for strands in axes)
        return set().union(*(group for group in groups if not group.isdisjoint(times)))

    def _members(self) -> Iterator[ArgumentAxis | Node]:
        """Under a `vmap` there is a loss for each member or for each sample. Only a member has weights of its own."""
        graph, losses = self._graph, self._plan.losses or self._graph.outputs
        for value in graph.ancestors(losses, lambda value: len(self._flow.axes[value]) <= self._vmaps):
            node, axes = graph.makers[value], self._flow.axes[value]
            if node and len(axes) <= node.vmaps and (node.op == "reduce_sum" or value in self._plan.losses):
                for sources in ({strand.source for strand in strands} for strands in axes):
                    yield from () if sources.isdisjoint(self._weights) else sources

    def _find_rows(self, given: Mapping[int, range]) -> list[ArgumentAxis]:
        """The batch may hold frozen weights and tables too. The labels, or else the largest array, give its length."""
        found, features = [], self._flow.contracted
        for index, axes in given.items():
            axis = next((axis for axis in axes if (index, axis) not in self._kinds), None)
            if axis is not None and (axis == axes[0] or (index, axis) not in features):
                found.append((index, axis))
        found = [each for each in found if each not in features] or found
        found.sort(key=lambda each: (self._plan.role_of(each[0]) != "target", -math.prod(self._shapes[each[0]])))
        return [each for each in found if self._length(each) == self._length(found[0])]


def _counted(scans: Sequence[Node], turns: Mapping[Node, int]) -> int | None:
    """The turn of the first of these scans, counted on through the turns of those around it."""
    count = 0
    for scan in reversed(scans):
        count = count * scan.eqn.params["length"] + turns[scan]
    return count if scans else None
