"""What each place is known to hold without doing harm."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from tb_nanplugin._records.kinds import NEGINF
from tb_nanplugin._records.model import Harmless, Role, Tensor

HABIT = 3
"""How often a thing must have happened before it is expected to happen again."""

Place = tuple[str, Role, str, int]


class KnownValues:
    """These are the harmless values of one stream: declared, there from the start, or seen to reach nothing."""

    def __init__(self) -> None:
        self.initial: dict[Place, int] = defaultdict(int)
        self.masks: set[Place] = set()
        """The results whose -Inf is meant."""
        self._seen: dict[Place, int] = defaultdict(int)
        self._absorbed: Counter[Place] = Counter()

    def note(self, sight: Harmless) -> list[Harmless]:
        """Returns it if it is the first of its kinds at its place."""
        place = place_of(sight.tensor)
        kinds = sight.kinds & sight.tensor.expected if sight.reason == "expected" else sight.kinds
        is_new = kinds & ~self._seen[place]
        self._seen[place] |= kinds
        return [replace(sight, kinds=kinds)] if is_new else []

    def note_absorbed(self, tensor: Tensor) -> None:
        self._absorbed[place_of(tensor)] += 1

    def unexcused(self, tensor: Tensor, kinds: int) -> int:
        return kinds & ~tensor.expected & ~self.initial.get(place_of(tensor), 0)

    def unmasked(self, tensor: Tensor, kinds: int) -> int:
        """The kinds that are harm in a call's result."""
        return self.unexcused(tensor, kinds) & ~(NEGINF if place_of(tensor) in self.masks else 0)

    def habitual(self, tensor: Tensor, steps: int, steps_in_full: int) -> int:
        """The kinds that an input or a layer has held so regularly, in so many steps, that they explain no harm."""
        kinds = 0 if tensor.role == "gradient" else self._seen.get(place_of(tensor), 0)
        steps = steps_in_full if tensor.role == "output" else steps
        is_habit = tensor.role == "target" or self._absorbed[place_of(tensor)] >= min(HABIT, steps)
        return kinds if is_habit else kinds & NEGINF  # A stray NaN that once did no harm may well do it now.

    def under_name(self, name: str, role: Role) -> int:
        """On any device, and at any of its occurrences."""
        kinds = 0
        for place, held in (*self.initial.items(), *self._seen.items()):
            kinds |= held if place[:2] == (name, role) else 0
        return kinds


def place_of(tensor: Tensor) -> Place:
    return tensor.name, tensor.role, tensor.device, tensor.occurrence
