"""The spells of one stream: which are open, and what about them is still to be written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tb_nanplugin._records.model import Course, Role, Spell

# A place that keeps failing and recovering must not open series without end: each costs TensorBoard kilobytes.
_SPELLS_PER_STREAM = 1000
_SPELLS_PER_PLACE_BEYOND = 2


class SpellBook:
    """The book numbers a stream's spells and keeps their courses."""

    def __init__(self) -> None:
        self.spells: list[Spell] = []
        self.courses: list[Course] = []
        self.turned = False
        """Whether a spell has opened, closed or spread since the changes were last taken."""
        self._by_place: dict[tuple[object, ...], list[int]] = defaultdict(list)
        self._changed: set[int] = set()

    @property
    def has_room(self) -> bool:
        return len(self.spells) < _SPELLS_PER_STREAM

    def open(self, draft: Spell) -> int:
        """Gives `draft` its id, or past the limits reopens the last spell of its place."""
        tensor = draft.tensor
        earlier = self._by_place[tensor.name, tensor.role, tensor.device, draft.split, draft.grave]
        self.turned = True
        if (
            not self.has_room
            and len(earlier) >= _SPELLS_PER_PLACE_BEYOND
            and draft.step >= min(self.spells[spell].step for spell in earlier)
        ):
            self._change(earlier[-1], since=draft.step, healthy_at=None, untested=False)
            return earlier[-1]
        earlier.append(len(self.spells))
        self.spells.append(replace(draft, id=earlier[-1]))
        self.courses.append(Course(last_step=draft.step, steps=0, since=draft.step, reached=draft.reached))
        return earlier[-1]

    def extend(
        self, spell: int, step: int, reached: Iterable[Role] = (), holds: tuple[str, ...] = (), is_damaged: bool = False
    ) -> None:
        course = self.courses[spell]
        roles = tuple(dict.fromkeys([*course.reached, *reached]))
        damage_step = step if is_damaged and course.damage_step is None else course.damage_step
        self.turned |= (roles, damage_step) != (course.reached, course.damage_step)
        self._change(
            spell,
            last_step=max(step, course.last_step),
            steps=course.steps + (step > course.last_step or not course.steps),
            reached=roles,
            loss_step=step if course.loss_step is None and "loss" in roles else course.loss_step,
            holds=holds,
            damage_step=damage_step,
        )

    def count_call(self, spell: int) -> None:
        self._change(spell, calls=self.courses[spell].calls + 1)

    def close(self, spell: int, step: int, untested: bool = False) -> None:
        self.turned = True
        self._change(spell, healthy_at=step, holds=(), untested=untested)

    def take_changes(self) -> dict[int, Course]:
        changed, self._changed, self.turned = self._changed, set(), False
        return {spell: self.courses[spell] for spell in sorted(changed)}

    def _change(self, spell: int, **fields: Any) -> None:
        self.courses[spell] = replace(self.courses[spell], **fields)
        self._changed.add(spell)
