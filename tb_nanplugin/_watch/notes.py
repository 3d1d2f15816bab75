"""What the user notes about each step's data. It is held by step, since an adapter may observe steps late."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tb_nanplugin._records.model import Notes
from tb_nanplugin._watch.plain import plain_note

_STEPS_HELD = 256


class NoteKeeper:
    """The keeper has the latest steps' notes, micro-batch by micro-batch."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[int, dict[str, Any]]] = {}
        self._calls: dict[tuple[int, int], dict[str, Any]] = {}

    def add(self, step: int, micro_batch: int, notes: Mapping[str, Any]) -> None:
        self._steps.setdefault(step, {}).setdefault(micro_batch, {}).update(notes)
        if len(self._steps) > _STEPS_HELD:
            del self._steps[next(iter(self._steps))]

    def hand_on(self, step: int, micro_batches: int) -> None:
        """The step has turned out to have only so many. What was noted after them is the next step's."""
        noted = self._steps.get(step, {})
        for number in [number for number in noted if number > micro_batches]:
            self.add(step + 1, number - micro_batches, noted.pop(number))

    def hand_to_call(self, step: int, call: int) -> None:
        """A note holds until it is replaced, since one `generate` makes many calls."""
        if noted := self._steps.get(step):
            self._calls[step, call] = {key: value for notes in noted.values() for key, value in notes.items()}
            if len(self._calls) > _STEPS_HELD:
                del self._calls[next(iter(self._calls))]

    def record_for_call(self, step: int, call: int) -> Notes | None:
        values = {key: plain_note(value) for key, value in self._calls.get((step, call), {}).items()}
        return Notes(step, values, call=call) if values else None

    def record_for(self, step: int, micro_batch: int | None) -> Notes | None:
        """A micro-batch's own notes and those of the whole step, but never another micro-batch's."""
        noted = self._steps.get(step, {})
        repeated = {key for number, notes in noted.items() if number > 1 for key in notes}
        once = {key: value for key, value in noted.get(1, {}).items() if key not in repeated}
        if micro_batch is None:  # The harm belongs to no single one.
            own = {key: value for notes in noted.values() for key, value in notes.items()}
            own = {key: value for key, value in own.items() if sum(key in notes for notes in noted.values()) == 1}
        else:
            own = noted.get(micro_batch, {})
        values = {key: plain_note(value) for key, value in (once | own).items()}
        return Notes(step, values, micro_batch, tuple(key for key in once if key not in own)) if values else None
