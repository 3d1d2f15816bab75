"""Finds the twin's arrays that a name in a verdict stands for."""

from __future__ import annotations

import re

import numpy as np

from tests.generated.data import FEATURES
from tests.generated.oracle.diary import Entry, Variables

_LAYERS = ("affinity", "gate", "body", "stem", "head")


def words_of(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def place_named(name: str) -> str | None:
    """The diary's name for an input, a layer's output, the loss or the metric."""
    words = words_of(name)
    aliases = {"x": "x", "y": "y", "target": "y", "score": "score"}
    aliases |= {layer: layer for layer in _LAYERS} | {"loss": "loss", "net": "head", "predictions": "head"}
    return next((place for word, place in aliases.items() if word in words), None)


def variable_named(name: str, variables: Variables, *roles: str) -> np.ndarray | None:
    words = words_of(name)
    return next((array for (role, own), array in variables.items() if role in roles and words_of(own) <= words), None)


def arrays_named(entry: Entry, name: str, phase: str | None) -> list[np.ndarray]:
    """One for each pass. Empty if the twin has nothing of that name in that phase."""
    if phase == "backward":
        words = words_of(name)
        return [array for each in entry.gradients for own, array in each.items() if words_of(own) <= words]
    if phase in ("update", "state"):
        variable = variable_named(name, entry.written, *(("weight",) if phase == "update" else ("state", "constant")))
        return [] if variable is None else [variable]
    place = place_named(name)
    phase_of_place = {"x": "input", "y": "input", "loss": "loss", "score": "metric"}.get(place or "", "forward")
    is_result = place == "head" and phase == "metric"  # Where no loss follows.
    passes = entry.passes if phase in (None, phase_of_place) or is_result else []
    # What the model's own code hands to its first layer bears the model's name too.
    slices = [values["x"][:, :FEATURES] for values in passes if words_of(name) == {"net"} and "x" in values]
    return [values[place] for values in passes if place in values] + slices


def was_bad(entry: Entry, label: str) -> bool:
    """Whether a tensor that a sentence names was non-finite. `the gradient of` tells a gradient from its weight."""
    if label.startswith("the gradient of "):
        arrays = arrays_named(entry, label, "backward")
    elif (variable := variable_named(label, entry.written, "weight", "state", "constant")) is not None:
        # A slot bears its weight's name and more, which differs between the frameworks.
        owner = next(words_of(own) for (role, own), array in entry.written.items() if array is variable)
        is_slot = bool(words_of(label) - owner - {"state", "params", "statistics", "net"})
        slots = [array for (role, own), array in entry.written.items() if role == "slot" and owner <= words_of(own)]
        arrays = slots if is_slot else [variable]
    else:
        arrays = arrays_named(entry, label, None)
    return any(not np.isfinite(array).all() for array in arrays)
