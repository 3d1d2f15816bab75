"""What a stream has not seen, so that its verdict claims no more than it has."""

from __future__ import annotations

from tb_nanplugin._records.step import Step

_MAX_RANGES = 32
_MAX_LIMITS = 16
_MAX_RUNS = 16


class Coverage:
    """The coverage goes into each `Progress`, so it must stay small."""

    def __init__(self) -> None:
        self.missed: tuple[tuple[int, int], ...] = ()
        self.limits: tuple[str, ...] = ()
        self.pending_validation: int | None = None
        self.last_trained_step: int | None = None
        self.tripwire_steps = self.steps_in_full = 0
        self.calls = self.tripwire_calls = self._last_call = 0
        self.read_in_full: list[tuple[int, int, int]] = []
        self._awaited = False

    def miss(self, number: int) -> bool:
        """Returns whether it begins a new range. Past the limit, the last range takes in the steps between."""
        if self.missed and (number <= self.missed[-1][1] + 1 or len(self.missed) == _MAX_RANGES):
            first, last = self.missed[-1]
            self.missed = (*self.missed[:-1], (min(first, number), max(last, number)))
            return False
        self.missed += ((number, number),)
        return True

    def narrow(self, limit: str) -> None:
        self.limits = (*self.limits, limit)[:_MAX_LIMITS]

    def note_step(self, step: Step) -> bool:
        """Returns whether training has gone on after a validation that was awaited, which the files should learn."""
        if step.split == "validation":
            self._awaited |= self.pending_validation is not None
            self.pending_validation = None
            # An adapter may pass over finite calls, which then show in the next one's number.
            unseen, self._last_call = max(0, (step.batch or 0) - self._last_call - 1), step.batch or 0
            self.calls += unseen + 1
            self.tripwire_calls += unseen + (not step.in_full)
            return False
        self.calls = self.tripwire_calls = self._last_call = 0
        self.last_trained_step = max(step.number, self.last_trained_step or 0)
        self.tripwire_steps += not step.in_full
        if step.in_full:
            self._note_read_in_full(step.number)
        was_awaited = self._awaited or self.pending_validation is not None
        self._awaited, self.pending_validation = False, None
        return was_awaited

    def _note_read_in_full(self, number: int) -> None:
        self.steps_in_full += 1
        runs = self.read_in_full
        first, last, stride = runs[-1] if runs else (number, number, 1)
        if number > last and (first == last or number == last + stride):
            runs[-1] = first, number, number - last
        else:
            runs.append((number, number, 1))
            if len(runs) > _MAX_RUNS:
                del runs[_MAX_RUNS // 2]
