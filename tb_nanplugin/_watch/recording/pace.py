"""When a stream writes. All limits that keep a long or a stormy run's records small and its steps cheap are here."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

from tb_nanplugin._records.model import Spell

_PROGRESS_SECONDS = 5.0
_HISTORY_SHARE_OF_AGE = 0.05
"""History is written this far apart, so that even a run of months opens only some hundred series."""
_WINDOWS_PER_RECORD = 256
_CELLS_PER_RECORD = 1 << 20
_DURABLE_TURNS = 16
_DURABLE_PLACES = 20
"""No fewer than a session announces."""
_PROMPT_TURNS = 2048
_PROMPT_FINDINGS = 64
_LEAD_UPS = 16
_SPELLS_WITH_MASK = 64


class Pace:
    """The pace of one stream."""

    def __init__(self) -> None:
        self._born = self._progress_due = self._history_due = self._stepped = time.monotonic()
        self._turns = 0
        self._findings = 0
        self._masks: Counter[bool] = Counter()
        self._places: set[tuple[object, ...]] = set()
        self._lead_ups: set[int] = set()

    @property
    def last_step_time(self) -> float:
        """In seconds since 1970. A watcher that is closed long after its last step must not seem to have been live."""
        return time.time() - (time.monotonic() - self._stepped)

    @property
    def flapping(self) -> bool:
        """Whether spells have turned so often that further turns may wait for the next progress."""
        return self._turns >= _PROMPT_TURNS

    def note_step(self) -> None:
        self._stepped = time.monotonic()

    def wants_history(self, windows: int, tensors: int) -> bool:
        """A yes is taken as done, here and below."""
        now = self._stepped
        if now < self._history_due and windows < _WINDOWS_PER_RECORD and windows * tensors < _CELLS_PER_RECORD:
            return False
        self._history_due = now + max(_PROGRESS_SECONDS, (now - self._born) * _HISTORY_SHARE_OF_AGE)
        self._progress_due = now + _PROGRESS_SECONDS
        return True

    def wants_progress(self) -> bool:
        if due := self._stepped >= self._progress_due:
            self._progress_due = self._stepped + _PROGRESS_SECONDS
        return due

    def wants_findings(self) -> bool:
        """For a stream that may end without warning. Each write opens a series, so later ones go with the history."""
        self._findings += 1
        return self._findings <= _PROMPT_FINDINGS

    def wants_mask(self, spell: Spell) -> bool:
        """Grave spells are counted apart, so that passing ones cannot use up a fatal one's share."""
        self._masks[spell.grave] += 1
        return self._masks[spell.grave] <= _SPELLS_WITH_MASK

    def wants_lead_up(self, step: int) -> bool:
        if wanted := len(self._lead_ups) < _LEAD_UPS and step not in self._lead_ups:
            self._lead_ups.add(step)
        return wanted

    def wants_durable(self, opened: Sequence[Spell]) -> bool:
        """For a turn of the spells: whether it is worth waiting for an fsync or an upload."""
        self._turns += 1
        known = len(self._places)
        if known < _DURABLE_PLACES:
            self._places.update((spell.tensor.name, spell.tensor.role, spell.split, spell.grave) for spell in opened)
        return self._turns <= _DURABLE_TURNS or len(self._places) > known
