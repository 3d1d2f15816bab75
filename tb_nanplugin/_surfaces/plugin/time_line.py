"""An attempt as a bar: the steps that it ran, those that were harmed, and those that it missed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tb_nanplugin._diagnosis.results import Attempt, Incident
from tb_nanplugin._records.kinds import kind_names
from tb_nanplugin._records.read.logs import StreamLog

_MAX_RANGES = 32


class _Harm(NamedTuple):
    """A range of harmful steps."""

    first: int
    last: int
    kind: str
    unbroken: bool = True
    """If not, healthy steps lie within it."""


def span_json(attempt: Attempt, incidents: Sequence[Incident], streams: Sequence[StreamLog]) -> dict[str, Any]:
    """`incidents` and `streams` are the attempt's own."""
    calls = inference_calls(attempt, incidents)
    missed = attempt.missed
    if len(missed) > _MAX_RANGES:
        missed = [*missed[: _MAX_RANGES - 1], [missed[_MAX_RANGES - 1][0], missed[-1][1]]]
    return {
        "first": attempt.first_step,
        "last": attempt.last_step,
        "calls": calls,
        "abandoned": any(incident.abandoned for incident in incidents),
        "harm": _first_harmful_calls(incidents) if calls else _harmful_ranges(incidents, streams),
        "missed": missed,
    }


def inference_calls(attempt: Attempt, incidents: Sequence[Incident]) -> int | None:
    """How many calls an attempt has made, if it is counted in calls and has no steps."""
    own = (incident.origin for incident in incidents if incident.origin.attempt == attempt.attempt)
    return attempt.calls if all(origin.inference for origin in own) else None


def _first_harmful_calls(incidents: Sequence[Incident]) -> list[_Harm]:
    """Counted from 0, as steps are."""
    origins = (incident.origin for incident in incidents[:_MAX_RANGES])
    return [_Harm(origin.batch - 1, origin.batch - 1, origin.kind) for origin in origins if origin.batch]


def _harmful_ranges(incidents: Sequence[Incident], streams: Sequence[StreamLog]) -> list[_Harm]:
    """From the spells, since an incident also takes in the healthy steps between its recurrences."""
    born = {incident.origin.step: incident.origin.kind for incident in incidents}
    ranges = set()
    for stream in streams:
        for spell in stream.spells.values():
            kind = born.get(spell.step) or (kind_names(spell.kinds) or ["nan"])[0]
            course = stream.courses.get(spell.id)
            since, last = (course.since, course.last_step) if course else (spell.step, spell.step)
            if since > spell.step:  # It was reopened, and only its latest series is known.
                ranges.add(_Harm(spell.step, since - 1, kind, unbroken=False))
            ranges.add(_Harm(since, last, kind))
    joined: list[_Harm] = []
    for harm in sorted(ranges):
        if joined and harm.first <= joined[-1].last + 1 and harm.unbroken == joined[-1].unbroken:
            joined[-1] = joined[-1]._replace(last=max(joined[-1].last, harm.last))
        else:
            joined.append(harm)
    if len(joined) <= _MAX_RANGES:
        return joined
    rest = joined[_MAX_RANGES - 2 : -1]
    blurred = rest[0]._replace(last=max(harm.last for harm in rest), unbroken=False)
    return [*joined[: _MAX_RANGES - 2], blurred, joined[-1]]
