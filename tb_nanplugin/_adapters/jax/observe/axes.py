"""Follows chosen axes of a step's arguments through its graph. An axis that an op reorders or mixes is lost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tb_nanplugin._adapters.jax.observe.graph import Graph, Node, bodies

ArgumentAxis = tuple[int, int]
"""The flat index of an argument, and one of its axes."""


class Strand(NamedTuple):
    """A strand says that index `i` of an axis lies at `stride * (i // inner % size)` along its source."""

    source: ArgumentAxis | Node
    """A `scan` is the source of the axis along which it stacks its results."""
    size: int
    stride: int = 1
    inner: int = 1


Strands = frozenset[Strand]
Axes = tuple[Strands, ...]

_NONE: Strands = frozenset()
_MOVING_BETWEEN_DEVICES = ("ppermute", "all_to_all")


class AxisFlow:
    """The flow gives each value of a graph the strands on each of its axes."""

    def __init__(self, graph: Graph, followed: Iterable[ArgumentAxis]) -> None:
        self._graph = graph
        self._shapes: list[tuple[int, ...]] = [getattr(aval, "shape", ()) for aval in graph.avals]
        self.axes: list[Axes] = [(_NONE,) * len(shape) for shape in self._shapes]
        self.divided: dict[Node, dict[Strand, object]] = defaultdict(dict)
        """What a `scan` takes turn by turn, and what a `shard_map` deals out, there with the mesh's axes."""
        self.contracted: set[ArgumentAxis | Node] = set()
        """The sources that a forward product sums over against something else: features, and not samples."""
        for argument, axis in followed:
            value = graph.inputs[argument]
            strands = frozenset([Strand((argument, axis), self._shapes[value][axis])])
            self.axes[value] = (*self.axes[value][:axis], strands, *self.axes[value][axis + 1 :])
        for _ in range(1 + bool(graph.carried)):  # Once more, for what a loop carries into its next turn.
            for value, node in enumerate(graph.makers):
                if node and self._shapes[value]:
                    self.axes[value] = (self._passed_on if bodies(node.eqn) else self._computed)(node, value)

    def _computed(self, node: Node, value: int) -> Axes:
        parents, params, shape = self._graph.parents[value], node.eqn.params, self._shapes[value]
        if not any(any(self.axes[parent]) for parent in parents) or node.op in _MOVING_BETWEEN_DEVICES:
            return self.axes[value]
        first, order = self.axes[parents[0]], range(len(self._shapes[parents[0]]))
        if node.op == "reshape":
            order = params["dimensions"] or order
            return _reshaped([first[axis] for axis in order], [self._shapes[parents[0]][axis] for axis in order], shape)
        if node.op == "dot_general":
            return self._multiplied(node, *parents)
        if node.op == "transpose":
            return tuple(first[axis] for axis in params["permutation"])
        if node.op == "broadcast_in_dim":
            return self._moved(parents[0], dict(enumerate(params["broadcast_dimensions"])), shape)
        if node.op == "conv_general_dilated":
            numbers = params["dimension_numbers"]
            return self._moved(parents[0], {numbers.lhs_spec[0]: numbers.out_spec[0]}, shape)
        if node.op == "gather":
            return self._gathered(node, parents[0], parents[1], shape)
        if node.op == "squeeze" or (node.op.startswith(("reduce_", "arg")) and "axes" in params):
            kept = [axis for axis in order if axis not in params["dimensions" if node.op == "squeeze" else "axes"]]
            return self._moved(parents[0], {axis: place for place, axis in enumerate(kept)}, shape)
        # Any other op is taken to leave an axis as it is if it keeps the rank and that axis's length.
        mixed = {"rev": params.get("dimensions"), "sort": [params.get("dimension")]}.get(node.op) or ()
        places = {axis: axis for axis in range(len(shape)) if axis not in mixed}
        given = parents[:1] if node.op.startswith("scatter") else parents
        return _united([self._moved(p, places, shape) for p in given if len(self._shapes[p]) == len(shape)], shape)

    def _moved(self, parent: int, places: Mapping[int, int], shape: Sequence[int]) -> Axes:
        axes = [_NONE] * len(shape)
        for axis, place in places.items():
            if self._shapes[parent][axis] == shape[place]:
                axes[place] = self.axes[parent][axis]
        return tuple(axes)

    def _multiplied(self, node: Node, *sides: int) -> Axes:
        summed, shared = node.eqn.params["dimension_numbers"]
        left, right = (self.axes[side] for side in sides)
        if not node.transposed:
            for on_left, on_right in zip(*summed, strict=True):
                if left[on_left].isdisjoint(right[on_right]):
                    self.contracted.update(strand.source for strand in left[on_left] | right[on_right])
        free = (
            strands
            for side, axes in enumerate((left, right))
            for axis, strands in enumerate(axes)
            if axis not in summed[side] and axis not in shared[side]
        )
        return *(left[on_left] | right[on_right] for on_left, on_right in zip(*shared, strict=True)), *free

    def _gathered(self, node: Node, table: int, indices: int, shape: Sequence[int]) -> Axes:
        numbers = node.eqn.params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        sliced = [axis for axis in range(len(self._shapes[table])) if axis not in dropped]
        chosen = [place for place in range(len(shape)) if place not in numbers.offset_dims]
        places = dict(zip(sliced, numbers.offset_dims, strict=True))
        for axis, of_indices in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
            places[axis] = chosen[of_indices]
        return _united([self._moved(table, places, shape), self._moved(indices, dict(enumerate(chosen)), shape)], shape)

    def _passed_on(self, node: Node, value: int) -> Axes:
        graph, shape = self._graph, self._shapes[value]
        parent = graph.parents[value][0]
        given, growth = self.axes[parent], len(shape) - len(self._shapes[parent])
        if node.op == "shard_map":
            return self._collected(node, value, parent) if value in node.results else self._dealt(node, value, parent)
        if node.op == "scan" and growth < 0:
            self.divided[node] |= dict.fromkeys(given[0])
            return given[1:]
        if node.op == "scan" and growth > 0:
            return frozenset([Strand(node, shape[0]), *self.divided[node]]), *given
        if node.op in ("scan", "while"):  # A carry holds rows of an earlier turn.
            carried = _united([given, self.axes[graph.carried.get(value, parent)]], shape)
            return tuple(self._undivided(node, strands) for strands in carried)
        return _united([self.axes[each] for each in graph.parents[value]], shape)

    def _dealt(self, node: Node, value: int, whole: int) -> Axes:
        axes = []
        for axis, (length, own) in enumerate(zip(self._shapes[whole], self._shapes[value], strict=True)):
            strands = self.axes[whole][axis]
            if own != length:
                dealt, strands = _reshaped([strands], [length], (length // own, own))
                self.divided[node] |= dict.fromkeys(dealt, self._graph.specs[whole][axis])
            axes.append(strands)
        return tuple(axes)

    def _collected(self, node: Node, value: int, part: int) -> Axes:
        axes = []
        for axis, (length, own) in enumerate(zip(self._shapes[value], self._shapes[part], strict=True)):
            strands = self.axes[part][axis]
            if own != length:
                over = self._graph.specs[value][axis]
                dealt = frozenset(strand for strand, mesh_axes in self.divided[node].items() if mesh_axes == over)
                (strands,) = _reshaped([dealt, strands], [length // own, own], (length,))
            axes.append(strands if own != length else self._undivided(node, strands))
        return tuple(axes)

    def _undivided(self, node: Node, strands: Strands) -> Strands:
        sources = {strand.source for strand in self.divided[node]}
        return frozenset(strand for strand in strands if strand.source not in sources)


def _united(options: Sequence[Axes], shape: Sequence[int]) -> Axes:
    if len(options) < 2:
        return options[0] if options else (_NONE,) * len(shape)
    return tuple(first.union(*others) if any(others) else first for first, *others in zip(*options, strict=True))


def _reshaped(axes: Sequence[Strands], old: Sequence[int], new: Sequence[int]) -> Axes:
    """A strand covers a range of strides in the flattened array, and goes to each new axis that overlaps that."""
    if 0 in new:
        return (_NONE,) * len(new)
    result = []
    for place, length in enumerate(new):
        if place < len(old) and tuple(old[: place + 1]) == tuple(new[: place + 1]):
            result.append(axes[place])
            continue
        unit, pieces = math.prod(new[place + 1 :]), set()
        for axis, strands in enumerate(axes):
            for source, size, stride, inner in strands:
                start = inner * math.prod(old[axis + 1 :])
                low, high = max(start, unit), min(start * size, unit * length)
                if high > low and not (high % low or low % start or low % unit or start * size % high):
                    pieces.add(Strand(source, high // low, stride * (low // start), low // unit))
        result.append(_rejoined(pieces))
    return tuple(result)


def _rejoined(pieces: set[Strand]) -> Strands:
    """Makes one strand of the pieces that an earlier reshape had cut it into."""
    by_end: dict[tuple[object, int, int], Strand] = {}
    for piece in sorted(pieces, key=lambda piece: piece.inner):
        if lower := by_end.pop((piece.source, piece.stride, piece.inner), None):
            piece = Strand(piece.source, lower.size * piece.size, lower.stride, lower.inner)
        by_end[piece.source, piece.stride * piece.size, piece.inner * piece.size] = piece
    return frozenset(by_end.values())
