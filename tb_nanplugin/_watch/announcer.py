"""What the log says about a run: one line at the start, each incident's verdict once, and rare reminders."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable

from tb_nanplugin._diagnosis.results import Incident
from tb_nanplugin._diagnosis.verdict.episodes import find_outbreaks
from tb_nanplugin._diagnosis.verdict.incidents import describe_incident
from tb_nanplugin._diagnosis.wording import counted, explanation_lines, headline, printable
from tb_nanplugin._records.model import Spell
from tb_nanplugin._records.read.logs import StreamLog
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.log import say

_MAX_ANNOUNCEMENTS = 20
_FIRST_REMINDER = 100


class Announcer:
    """The announcer speaks from the stream's own records, so that the log and the report give one verdict."""

    def __init__(self, logdir: str) -> None:
        self.attempt: Callable[[], int] = lambda: 1
        """Its number, which is known once the stream has found the earlier ones' files."""
        self._logdir = logdir
        self._introduced = False
        self._places: set[tuple[object, ...]] = set()
        self._announced: Counter[bool] = Counter()
        self._reminder = _FIRST_REMINDER

    def introduce(self, step: Step) -> None:
        if not self._introduced:
            self._introduced = True
            places = len({(tensor.name, tensor.role, tensor.occurrence) for tensor in step.layout.tensors})
            say(printable(f"watching {counted(places, 'tensor')}, writing to {self._logdir}"), logging.INFO)

    def is_news(self, spell: Spell) -> bool:
        """Whether it is more than a passing recurrence. A yes is taken as announced."""
        place = (spell.tensor.name, spell.tensor.role, spell.split)
        if (place in self._places and not spell.grave) or self._announced[spell.grave] >= _MAX_ANNOUNCEMENTS:
            return False
        self._places.add(place)
        self._announced[spell.grave] += 1
        return True

    def announce(self, log: StreamLog, spell: Spell) -> None:
        incident = self.incident_of(log, spell.id)
        if incident and (incident.origin.watched_tensor, incident.origin.step) == (spell.tensor.name, spell.step):
            say(message_for(incident))

    def remind(self, log: StreamLog, spell: int, step: int) -> None:
        course = log.courses[spell]
        if course.holds and "weight" in course.reached and step - log.spells[spell].step >= self._reminder:
            self._reminder *= 10
            if incident := self.incident_of(log, spell):
                say(
                    printable(
                        f"at step {step:,} training is still running, with NaN or Inf in the weights: "
                        + headline(incident.origin)
                    )
                )

    def incident_of(self, log: StreamLog, spell: int | None) -> Incident | None:
        for outbreak in find_outbreaks([log]):
            if any(episode.spell.id == spell for episode in outbreak.episodes):
                return describe_incident(outbreak, self.attempt(), log.setting.values)
        return None


def message_for(incident: Incident) -> str:
    return "\n".join(
        [printable(incident.verdict), *explanation_lines(incident.origin, incident.facts, incident.advice)]
    )
