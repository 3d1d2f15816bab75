"""Which of a step's bad tensors the harm came from."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from tb_nanplugin._diagnosis.live.masks import looks_like_mask
from tb_nanplugin._records.kinds import NEGINF
from tb_nanplugin._records.step import Layout, Step


def find_birthplace(step: Step, suspects: Mapping[int, int], harmed: Collection[int]) -> list[int]:
    """The earliest suspect that leads to a harmed position, and those that tie with it on other devices.

    `suspects` maps positions to kinds. It holds the harmed ones, and none that is known to be harmless.
    """
    layout, tensors = step.layout, step.layout.tensors
    feeds = layout.feeds() if layout.feeds else {}
    guessed = [position for position in suspects if _may_reach_harm(layout, suspects, position)]
    guessed.sort(key=lambda position: -tensors[position].order)
    reached, frontier = set(harmed), list(harmed)
    while frontier:
        position = frontier.pop()
        if tensors[position].role == "learning_rate":  # It does not depend on the batch.
            continue
        if position in feeds:
            sources = {source for source in feeds[position] if source in suspects}
        else:
            sources = set()
            while guessed and tensors[guessed[-1]].order < tensors[position].order:
                sources.add(guessed.pop())
        frontier += sources - reached
        reached |= sources

    first = min(reached, key=lambda position: (step.turn(position), tensors[position].order, position))
    place = (tensors[first].name, tensors[first].role, tensors[first].occurrence)
    return [p for p in sorted(reached) if (tensors[p].name, tensors[p].role, tensors[p].occurrence) == place]


def _may_reach_harm(layout: Layout, suspects: Mapping[int, int], position: int) -> bool:
    """A judgement from the order alone, for where the flow of data is not known."""
    tensors = layout.tensors
    tensor = tensors[position]
    if tensor.role == "target":  # Labels do not enter the model, so they cannot explain a fault inside it.
        losses = (tensors[other].order for other in suspects if tensors[other].role == "loss")
        roles = {tensors[other].role for other in suspects}
        if "gradient" in roles and "loss" not in roles and any(each.role == "loss" for each in tensors):
            return False  # The loss has left them out, so only a replay can tie them to a bad gradient.
        end = min((order for order in losses if order > tensor.order), default=math.inf)  # A later pass is another's.
        inside = (other for other in suspects if tensors[other].phase == "forward" and tensors[other].order < end)
        return all(suspects[other] == NEGINF for other in inside)
    if tensor.role in ("input", "output") and looks_like_mask(tensor.role, suspects[position]):
        # It takes an unbroken trail of bad tensors to blame it.
        for later in range(position + 1, len(tensors)):
            if tensors[later].device == tensor.device and tensors[later].role in ("output", "loss"):
                if later not in suspects:
                    return False
                if suspects[later] != NEGINF or tensors[later].role == "loss":
                    return True
    return True
