"""The run table, and one run's verdict. Neither needs a bulk record."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tb_nanplugin._diagnosis.compare.settings import settings_of, varying_settings
from tb_nanplugin._diagnosis.results import Attempt, Incident, Origin, Run, to_json
from tb_nanplugin._diagnosis.verdict.episodes import Episode, find_outbreaks
from tb_nanplugin._diagnosis.verdict.rows import spared_kinds
from tb_nanplugin._diagnosis.verdict.runs import diagnose_runs
from tb_nanplugin._records.history.detail import split_of
from tb_nanplugin._records.model import Scalar, Split
from tb_nanplugin._records.read.logs import RunLog, StreamLog
from tb_nanplugin._surfaces.plugin.query import Query
from tb_nanplugin._surfaces.plugin.scope import row_key, workers_of
from tb_nanplugin._surfaces.plugin.time_line import span_json
from tb_nanplugin._surfaces.plugin.wire import measurement_json, pages_of

MAX_INCIDENTS = 50

_MAX_ATTEMPTS_IN_TABLE = 20
_MAX_LISTED = 200
_ORIGIN_IN_TABLE = ("step", "kind", "tensor", "device", "op", "inference", "batch")


def runs_view(query: Query) -> dict[str, Any]:
    snapshot = query.library.snapshot(query.source, refresh=query.parameters.get("page", "0") == "0")
    comparison = snapshot.comparison
    groups = {
        name: {"index": index, "text": group.text}
        for index, group in enumerate(comparison.groups)
        for name in group.runs
    }
    too_short = set(comparison.too_short)
    settings = varying_settings(list(snapshot.runs.values()))
    separations = comparison.separations[:_MAX_LISTED]
    rows = [
        _table_row(query, run)
        | {"group": groups.get(run.run), "too_short": run.run in too_short, "settings": _portable(settings[run.run])}
        for run in snapshot.runs.values()
    ]
    pages = pages_of(rows)
    return {
        "pages": len(pages),
        "runs": rows[pages[query.number("page", range(len(pages)), default=0)]],
        "separations": [separation.text for separation in separations],
        "conditions": [to_json(separation.conditions) for separation in separations],
        "no_separation": comparison.no_separation,
        "settled": query.source.settled,
    }


def run_view(query: Query) -> dict[str, Any]:
    run = query.run()
    streams = {attempt.attempt: query.streams_of(run, attempt.attempt) for attempt in run.attempts}
    main = next((incident for incident in run.incidents if incident.origin is run.origin), None)
    shown = [incident for index, incident in enumerate(run.incidents) if index < MAX_INCIDENTS or incident is main]
    firsts = {
        attempt: [outbreak.first for outbreak in find_outbreaks(streams[attempt])]
        for attempt in {incident.origin.attempt for incident in shown}
    }
    harms = _by_attempt(run)
    recurrences = query.snapshot.comparison.recurrences
    return {
        **_verdict_json(run),
        "harmless": to_json(run.harmless[:_MAX_LISTED]),
        "harmless_count": len(run.harmless),
        "damage": run.damage[:_MAX_LISTED],
        "recurrences": [recurrence.text for recurrence in recurrences if recurrence.run == run.run],
        "attempts": [_attempt_json(each, harms[each.attempt], streams[each.attempt]) for each in run.attempts],
        "incidents": [_incident_json(incident, firsts[incident.origin.attempt]) for incident in shown],
        "incident_count": len(run.incidents),
        "main": next((index for index, incident in enumerate(shown) if incident is main), None),
        "opening": opening_of(query, run),
    }


def attempt_view(query: Query) -> dict[str, Any]:
    """The verdict and the settings that one attempt would have if it were the run's only one."""
    run = query.run()
    attempt = query.attempt(run)
    (alone,) = diagnose_runs([RunLog(run.run, query.streams_of(run, attempt), run.damage)])
    return _verdict_json(alone) | {"attempt": attempt}


def _verdict_json(run: Run) -> dict[str, Any]:
    return {
        "run": run.run,
        "status": run.status,
        "verdict": run.verdict,
        "origin": run.origin and _origin_json(run.origin),
        "facts": run.facts[:_MAX_LISTED],
        "advice": [advice.text for advice in run.advice],
        "forecasts": to_json(run.forecasts[:_MAX_LISTED]),
        "settings": _portable(settings_of(run)),
    }


def _portable(settings: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """JSON has no NaN or Inf, and JavaScript rounds a large integer, such as a seed."""

    def fits(value: Scalar) -> bool:
        return math.isfinite(value) if isinstance(value, float) else not isinstance(value, int) or abs(value) < 2**53

    return {key: value if fits(value) else str(value) for key, value in settings.items()}


def _origin_json(origin: Origin) -> dict[str, Any]:
    """The facts give the notes and the rows in short; in full they can be very long."""
    return dict(to_json(replace(origin, notes={}, rows=None, batch_rows=None, examples=None)))


def opening_of(query: Query, run: Run) -> dict[str, Any] | None:
    """The attempt, split and device that a run opens on."""
    if run.origin:
        return {"attempt": run.origin.attempt, "split": run.origin.split, "device": run.origin.device}
    attempt = next((attempt for attempt in reversed(run.attempts) if attempt.first_step is not None), None)
    attempt = attempt or next(reversed(run.attempts), None)
    if attempt is None:
        return None
    streams = query.streams_of(run, attempt.attempt)
    return {"attempt": attempt.attempt, "split": _splits(streams)[0], "device": _first_worker(streams)}


def _first_worker(streams: list[StreamLog]) -> str:
    """Of many workers, one is read until the user asks for all."""
    workers = workers_of(streams)
    return workers[0] if len(workers) > 1 else ""


def _table_row(query: Query, run: Run) -> dict[str, Any]:
    origin, harms = run.origin, _by_attempt(run)
    return {
        "run": run.run,
        "status": run.status,
        "origin": origin and _origin_in_table(origin),
        "damaged": bool(run.damage),
        "limits": run.limits[:3] if run.status == "unknown" else [],
        "overflow_step": min((forecast.overflow_step for forecast in run.forecasts), default=None),
        "spans": [
            span_json(attempt, harms[attempt.attempt], query.streams_of(run, attempt.attempt))
            for attempt in run.attempts[-_MAX_ATTEMPTS_IN_TABLE:]
        ],
        "opening": opening_of(query, run),
    }


def _origin_in_table(origin: Origin) -> dict[str, Any]:
    return {key: getattr(origin, key) for key in _ORIGIN_IN_TABLE}


def _by_attempt(run: Run) -> dict[int, list[Incident]]:
    """Those that last come first."""
    incidents = defaultdict(list)
    for incident in sorted(run.incidents, key=lambda incident: not incident.lasting):
        incidents[incident.origin.attempt].append(incident)
    return incidents


def _attempt_json(attempt: Attempt, incidents: list[Incident], streams: list[StreamLog]) -> dict[str, Any]:
    return span_json(attempt, incidents, streams) | {
        "attempt": attempt.attempt,
        "origin": _origin_in_table(incidents[0].origin) if incidents else None,
        "status": attempt.status,
        "started": attempt.started,
        "ended": attempt.ended,
        "last_heard": max((stream.progress.time for stream in streams if stream.progress), default=attempt.started),
        "hosts": attempt.hosts[:4],
        "splits": _splits(streams),
        "device": _first_worker(streams),
    }


def _splits(streams: list[StreamLog]) -> list[Split]:
    def recorded(stream: StreamLog) -> Iterator[Split]:
        if stream.progress and stream.progress.last_step is not None:
            yield "train"
        if stream.progress and stream.progress.last_validation_step is not None:
            yield "validation"
        yield from (spell.split for spell in stream.spells.values())

    return sorted({split_of(stream, split) for stream in streams for split in recorded(stream)}) or ["train"]


def _incident_json(incident: Incident, firsts: list[Episode]) -> dict[str, Any]:
    origin = incident.origin
    born = (origin.watched_tensor, origin.watched_phase, origin.order, origin.step, origin.split)
    episode = next(
        episode
        for episode in firsts
        if (tensor := episode.spell.tensor)
        and (tensor.name, tensor.phase, tensor.order, episode.spell.step, episode.split) == born
    )
    measurement = episode.measurement
    return {
        "origin": _origin_json(origin),
        "key": row_key(episode.spell.tensor),
        "measurement": measurement and measurement_json(measurement),
        "spared": spared_kinds(episode),
        "of_op": measurement is not episode.spell.measurement,
        "counts": episode.spell.measurement and to_json(episode.spell.measurement.counts),
        "verdict": incident.verdict,
        "last_step": incident.last_step,
        "lasting": incident.lasting,
        "abandoned": incident.abandoned,
        "facts": incident.facts,
        "advice": [advice.text for advice in incident.advice],
    }
