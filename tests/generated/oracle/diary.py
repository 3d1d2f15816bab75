"""What the unwatched twin saw at each step, as NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tests.generated.program import Program

Variables = dict[tuple[str, str], np.ndarray]
"""By role and name. The roles are weight, slot, state and constant."""

KINDS = {"nan": np.isnan, "+inf": np.isposinf, "-inf": np.isneginf}


def kinds_in(array: np.ndarray) -> set[str]:
    return {kind for kind, test in KINDS.items() if test(array).any()}


def bad_roles(variables: Variables) -> set[str]:
    return {role for (role, _), array in variables.items() if role != "constant" and not np.isfinite(array).all()}


@dataclass
class Entry:
    """An entry holds one training step or one validation batch."""

    program: Program
    attempt: int
    step: int
    split: str
    passes: list[dict[str, np.ndarray]] = field(default_factory=list)
    """For each call of the model, its values in the order in which they were computed."""
    gradients: list[dict[str, np.ndarray]] = field(default_factory=list)
    written: Variables = field(default_factory=dict)
    """As the step wrote them."""
    left: Variables = field(default_factory=dict)
    """As the next step found them."""
    raised: bool = False
    dropped: bool = False

    def harmful_part(self, name: str, array: np.ndarray) -> np.ndarray:
        """Which elements are non-finite, other than by the model's design."""
        bad = ~np.isfinite(array)
        if name == "affinity":
            return bad & ~np.isneginf(array)
        return bad & ~np.isnan(array) if (name, self.program.model) == ("y", "masked_labels") else bad

    def bad_values(self) -> Iterator[tuple[int, str]]:
        """The pass and the name of each, in order."""
        for index, values in enumerate(self.passes):
            yield from ((index, name) for name, array in values.items() if self.harmful_part(name, array).any())

    def is_bad(self, name: str) -> bool:
        return any(name in values and not np.isfinite(values[name]).all() for values in self.passes)

    @property
    def has_bad_gradient(self) -> bool:
        return any(kinds_in(array) for gradients in self.gradients for array in gradients.values())

    @property
    def is_harmful(self) -> bool:
        """To more than a metric."""
        return self.raised or self.is_bad("loss") or (self.split == "train" and bool(bad_roles(self.written)))


class Diary:
    """The diary takes the twin's values, and says when the twin must do what `on_nan` promises."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.entries: list[Entry] = []
        self.attempt = 1
        self.is_open = False
        """Between steps, Keras calls a model on tensors that have no values."""

    def begin(self, step: int, split: str) -> None:
        self.entries.append(Entry(self.program, self.attempt, step, split))
        self.is_open = True

    def see(self, name: str, array: np.ndarray) -> None:
        """A gradient's name starts with `gradient `."""
        entry, array = self.entries[-1], np.array(array)
        if name.startswith("gradient "):
            name = name.removeprefix("gradient ")
            if not entry.gradients or name in entry.gradients[-1]:
                entry.gradients.append({})
            entry.gradients[-1][name] = array
        elif name == "x":
            entry.passes.append({name: array})
        else:
            entry.passes[-1][name] = array

    def end(self, variables: Variables, raised: bool = False) -> bool:
        """Returns whether everything must be put back, after which `put_back` takes the variables again."""
        entry, self.is_open = self.entries[-1], False
        entry.written, entry.left, entry.raised = variables, variables, raised
        return self.program.on_nan != "continue" and entry.split == "train" and entry.is_harmful and not raised

    def put_back(self, variables: Variables) -> None:
        self.entries[-1].left, self.entries[-1].dropped = variables, True

    @property
    def must_halt(self) -> bool:
        entry = self.entries[-1]
        return entry.raised or (self.program.on_nan in ("stop", "raise") and entry.is_harmful)
