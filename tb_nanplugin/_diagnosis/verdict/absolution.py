"""When a later attempt takes an earlier one's harm off the run."""

from __future__ import annotations

from dataclasses import dataclass

from tb_nanplugin._diagnosis.verdict.attempts import AttemptLog
from tb_nanplugin._diagnosis.verdict.episodes import Outbreak
from tb_nanplugin._records import roster
from tb_nanplugin._records.read.logs import StreamLog


@dataclass(eq=False)
class Charge:
    """An outbreak, and whether it still counts against the run."""

    attempt: AttemptLog
    outbreak: Outbreak
    is_absolved: bool = False
    why_it_stands: str | None = None
    """In spite of the latest attempt, as a clause."""


def bring_charges(attempts: list[AttemptLog]) -> list[Charge]:
    """All outbreaks in order, less those that only carry on an earlier attempt's damage."""
    charges: list[Charge] = []
    standing: list[Charge] = []
    for attempt in attempts:
        carries_on = False
        for charge in standing:
            goes_on = _carries_on(charge.outbreak, attempt)
            carries_on |= goes_on
            obstacle = "went on from the damaged variables" if goes_on else _obstacle(charge, attempt)
            charge.is_absolved = obstacle is None
            charge.why_it_stands = obstacle and f"attempt {attempt.number} {obstacle}"
        own = [Charge(attempt, each) for each in attempt.outbreaks if not (carries_on and each.first.spell.inherited)]
        standing = [charge for charge in standing if not charge.is_absolved] + own
        charges += own
    return charges


def _obstacle(charge: Charge, later: AttemptLog) -> str | None:
    outbreak = charge.outbreak
    harmed = next(each for each in charge.attempt.lifetimes if each.stream is outbreak.first.stream)
    reach = [(each, step) for each in later.lifetimes if (step := _reach(each.stream, outbreak)) is not None]
    if not reach and later.has_steps:
        return "does not watch what was harmed"
    if not any(step >= outbreak.latest_start for _, step in reach):
        return "has not passed that step yet"
    if all(each.started < harmed.last_heard for each, _ in reach):
        return "ran beside it"
    return None


def _reach(stream: StreamLog, outbreak: Outbreak) -> int | None:
    """The last step at which the stream has read what the outbreak harmed."""
    progress, first = stream.progress, outbreak.first
    if progress is None:
        return None
    if first.is_logged:
        is_logged_again = not stream.revision or roster.has_name(stream.roster, first.spell.tensor.name)
        return progress.last_step if is_logged_again and stream.is_validation == first.stream.is_validation else None
    if first.split == "validation":
        return progress.last_validation_step
    if stream.revision:
        return progress.last_trained_step
    # Only an adapter names the framework, so without one the steps are those of logged tensors.
    is_alike = "framework" in stream.setting.values or "framework" not in first.stream.setting.values
    return progress.last_step if is_alike else None


def _carries_on(outbreak: Outbreak, later: AttemptLog) -> bool:
    if outbreak.reached == ["metric"] or not outbreak.holds:
        return False
    initial = {sight.tensor.name for stream in later.streams for sight in stream.harmless if sight.reason == "initial"}
    inherited = [each for each in later.outbreaks if each.first.spell.inherited]
    return (bool(inherited) and all(each.lasting for each in inherited)) or not initial.isdisjoint(outbreak.holds)
