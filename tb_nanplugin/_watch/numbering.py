"""When a step's number moves."""

from __future__ import annotations

from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.notes import NoteKeeper


class StepCounter:
    """The counter implements `StepNumbers`, and is the only writer of the current step."""

    def __init__(self, initial_step: int | None, notes: NoteKeeper) -> None:
        self.current = initial_step or 0
        self.micro_batch = 1
        self.calls = 0
        self._initial, self._notes = initial_step, notes
        self._ahead_of_trainer: int | None = None

    @property
    def follows_trainer(self) -> bool:
        return self._ahead_of_trainer is not None

    def resume(self, done: int) -> None:
        if self._initial is None:
            self.move_to(done)

    def follow(self, trainer_step: int) -> None:
        if self._ahead_of_trainer is None:
            self._ahead_of_trainer = 0 if self._initial is None else self._initial - trainer_step
        self.move_to(trainer_step + self._ahead_of_trainer)

    def take(self, split: Split, micro_batches: int | None = None) -> int:
        number, under_way = self.current, self.micro_batch
        self.move_to(number + (split == "train"))
        if micro_batches is not None:
            self.micro_batch = max(1, under_way - micro_batches)
            self._notes.hand_on(number, micro_batches)
        return number

    def count_call(self) -> int:
        self.calls += 1
        self._notes.hand_to_call(self.current, self.calls)
        return self.calls

    def give_back(self, last: int) -> None:
        self.move_to(last + 1)

    def end_micro_batch(self) -> None:
        self.micro_batch += 1

    def move_to(self, number: int) -> None:
        if number != self.current:
            self.current, self.micro_batch, self.calls = number, 1, 0
