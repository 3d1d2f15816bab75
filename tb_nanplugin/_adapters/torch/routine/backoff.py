"""A loop that keeps leaving its routine would pay for the journal and gain nothing."""

from __future__ import annotations

_LONGEST_REST = 256


class Backoff:
    """The backoff rests twice as long after each try that has gained nothing."""

    def __init__(self) -> None:
        self._rest = self._next_rest = 0

    def allows_try(self) -> bool:
        if self._rest:
            self._rest -= 1
            return False
        return True

    def note_success(self) -> None:
        self._next_rest = 0

    def note_failure(self) -> None:
        self.rest(self._next_rest)
        self._next_rest = min(2 * self._next_rest + 1, _LONGEST_REST)

    def rest(self, tries: int) -> None:
        self._rest = max(self._rest, tries)
