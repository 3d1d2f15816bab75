"""An outbreak, put into words."""

from __future__ import annotations

from tb_nanplugin._diagnosis.results import Incident
from tb_nanplugin._diagnosis.verdict.advice import advise
from tb_nanplugin._diagnosis.verdict.episodes import Outbreak
from tb_nanplugin._diagnosis.verdict.facts import fallen_together, incident_facts
from tb_nanplugin._diagnosis.verdict.origin import describe_origin
from tb_nanplugin._diagnosis.wording import counted, headline
from tb_nanplugin._records.model import Scalar


def describe_incident(
    outbreak: Outbreak, attempt: int, setting: dict[str, Scalar], abandoned: bool = False
) -> Incident:
    origin = describe_origin(outbreak, attempt)
    verdict = headline(origin)
    if group := fallen_together(outbreak):
        verdict += (
            f", and in {counted(len(group) - 1, 'other logged tensor')} in the same step; which came first is not known"
        )
    if outbreak.first.spell.received:
        verdict += "; it came from another worker"
    if outbreak.reached == ["metric"]:
        is_dated = origin.step_range[0] == origin.step
        verdict += "; only a metric is broken" if is_dated else "; only a metric was seen to be bad"
    if not outbreak.lasting:
        verdict += f"; {_recovery(outbreak)}"
    return Incident(
        origin=origin,
        last_step=outbreak.last_step,
        lasting=outbreak.lasting,
        abandoned=abandoned,
        recurrences=outbreak.recurrences,
        reached=list(outbreak.reached),
        verdict=verdict,
        facts=incident_facts(outbreak, origin, setting),
        advice=advise(outbreak, origin, setting),
    )


def _recovery(outbreak: Outbreak) -> str:
    last = outbreak.last_step
    if any(episode.course.untested for episode in outbreak.episodes):
        return f"step {last:,} was dropped, and no step has run since"
    progresses = (episode.stream.progress for episode in outbreak.episodes)
    if unread := [end for each in progresses if each for first, end in each.missed if first <= last + 1 <= end]:
        return f"healthy again by step {max(unread) + 1:,}"
    return f"healthy again after step {last:,}"
