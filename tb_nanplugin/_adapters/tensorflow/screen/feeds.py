"""Which watched tensors each one is computed from, read off the traced graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

from tb_nanplugin._records.model import Tensor

_BLIND_TO_VALUES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_TRACEABLE_ROLES = ("input", "target", "output", "loss", "gradient")


def trace_feeds(tensors: Sequence[Tensor], values: Sequence[tf.Tensor | None]) -> dict[int, set[int]]:
    """For `Layout.feeds`. A value is None where it was computed eagerly, with no graph to tell its sources."""
    watched: dict[object, list[int]] = defaultdict(list)
    for position, value in enumerate(values):
        if value is not None:
            watched[value.ref()].append(position)
    feeds = {}
    for position, (tensor, value) in enumerate(zip(tensors, values, strict=True)):
        if value is None or tensor.role not in _TRACEABLE_ROLES:
            continue
        sources = {other for other in watched[value.ref()] if other < position}
        frontier, seen = [] if sources else [value.op], {value.op}
        while frontier:
            op = frontier.pop()
            for operand in () if op.type in _BLIND_TO_VALUES else op.inputs:
                if operand.ref() in watched:
                    sources.update(watched[operand.ref()])
                elif operand.op not in seen:
                    seen.add(operand.op)
                    frontier.append(operand.op)
        feeds[position] = sources
    return feeds
