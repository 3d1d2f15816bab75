"""A run's status and verdict, from its records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tb_nanplugin._diagnosis.growth import forecast_message
from tb_nanplugin._diagnosis.results import Attempt, HarmlessValue, Incident, OverflowForecast, Run, Status
from tb_nanplugin._diagnosis.verdict.advice import advise
from tb_nanplugin._diagnosis.verdict.attempts import group_attempts
from tb_nanplugin._diagnosis.verdict.episodes import Outbreak, find_outbreaks
from tb_nanplugin._diagnosis.verdict.facts import incident_facts
from tb_nanplugin._diagnosis.verdict.origin import describe_origin
from tb_nanplugin._diagnosis.wording import KIND_LABELS, counted, headline, listing
from tb_nanplugin._records.kinds import kind_names
from tb_nanplugin._records.model import Progress, Scalar
from tb_nanplugin._records.read.logs import RunLog, StreamLog

_STATUS_ORDER = ("failed", "recovered", "unknown", "benign", "finite")
_HARMLESS_REASONS = {
    "expected": "declared expected",
    "initial": "there from the start",
    "loss_scale": "skipped by the loss scaler",
    "absorbed": "never reached the loss, a metric or a variable",
}
_EARLIER_INCIDENTS_NAMED = 3


@dataclass
class _Start:
    """One attempt, while the run is being judged."""

    number: int
    streams: list[StreamLog]
    outbreaks: list[Outbreak]

    @property
    def failure(self) -> Outbreak | None:
        """The first whose damage lasts. A metric that stays broken must not hide harm to the model."""
        lasting = (outbreak for outbreak in self.outbreaks if outbreak.lasting)
        return min(lasting, key=lambda outbreak: outbreak.reached == ["metric"], default=None)

    @property
    def progress(self) -> list[Progress]:
        return [stream.progress for stream in self.streams if stream.progress]

    @property
    def setting(self) -> dict[str, Scalar]:
        return {key: value for stream in self.streams for key, value in stream.setting.values.items()}


def diagnose_runs(logs: Iterable[RunLog]) -> list[Run]:
    return sort_runs(map(_diagnose_alone, logs))


def _diagnose_alone(log: RunLog) -> Run:
    """One run whose records make no sense must not take the others with it."""
    try:
        return diagnose(log)
    except Exception as error:
        return diagnose(RunLog(log.name, damage=[*log.damage, f"the records contradict each other ({error!r})"]))


def sort_runs(runs: Iterable[Run]) -> list[Run]:
    """The earliest failure first, and the healthy runs last."""
    return sorted(
        runs, key=lambda run: (_STATUS_ORDER.index(run.status), run.origin.step if run.origin else 0, run.run)
    )


def diagnose(log: RunLog) -> Run:
    starts = [_Start(n, streams, find_outbreaks(streams)) for n, streams in enumerate(group_attempts(log.streams), 1)]
    attempts = [_describe_attempt(start) for start in starts]
    deciding = _deciding_attempt(starts)
    described = [
        (outbreak, describe_incident(outbreak, start.number, start.setting, start.number < deciding.number))
        for start in starts
        for outbreak in start.outbreaks
    ]
    incidents = [incident for _, incident in described]
    blamed = deciding.failure or next(iter(deciding.outbreaks), None)
    main = next((incident for outbreak, incident in described if outbreak is blamed), None)
    harmless = _harmless_values(deciding)
    status: Status = attempts[deciding.number - 1].status if attempts else "unknown"
    if main is None and log.damage:
        status = "unknown"

    verdict = main.verdict if main else _verdict_without_harm(status, attempts, deciding, harmless, log.damage)
    if main and deciding is not starts[-1]:
        verdict += f"; this failure of attempt {deciding.number} stands, {_why_it_stands(blamed, starts[-1])}"
    return Run(
        run=log.name,
        status=status,
        verdict=verdict,
        origin=main.origin if main else None,
        facts=[*(main.facts if main else []), *_run_facts(main, incidents, attempts, log.damage)],
        advice=main.advice if main else [],
        incidents=incidents,
        attempts=attempts,
        harmless=harmless,
        forecasts=_forecasts(deciding),
        setting=deciding.setting,
        hparams={key: value for stream in deciding.streams for key, value in stream.setting.hparams.items()},
        damage=log.damage,
    )


def describe_incident(
    outbreak: Outbreak, attempt: int, setting: dict[str, Scalar], abandoned: bool = False
) -> Incident:
    origin = describe_origin(outbreak, attempt)
    verdict = headline(origin)
    if outbreak.reached == ["metric"]:
        verdict += "; only a metric is broken, and the model is healthy"
    if not outbreak.lasting:
        verdict += f"; healthy again after step {outbreak.last_step:,}"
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


def _deciding_attempt(starts: Sequence[_Start]) -> _Start:
    """The latest, unless an earlier one's failure still stands. Damage that was carried over is no new incident."""
    deciding = starts[0] if starts else _Start(1, [], [])
    for start in starts[1:]:
        failure = deciding.failure
        if failure and _carries_on(failure, start):
            start.outbreaks = [outbreak for outbreak in start.outbreaks if not outbreak.first.spell.inherited]
        elif start.failure or (_has_passed(failure, start) if failure else _has_steps(start)):
            deciding = start
    return deciding


def _carries_on(failure: Outbreak, start: _Start) -> bool:
    if failure.reached == ["metric"] or not failure.holds:
        return False
    initial = {sight.tensor.name for stream in start.streams for sight in stream.harmless if sight.reason == "initial"}
    inherited = any(stream.spells[0].inherited for stream in start.streams if 0 in stream.spells)
    healed = any(outbreak.first.spell.inherited and not outbreak.lasting for outbreak in start.outbreaks)
    return (inherited and not healed) or not initial.isdisjoint(failure.holds)


def _has_passed(failure: Outbreak, start: _Start) -> bool:
    reached = [progress.last_step for progress in start.progress]
    if failure.first.split == "validation":
        reached += [progress.last_validation_step for progress in start.progress]
    return any(step is not None and step >= failure.latest_start for step in reached)


def _has_steps(start: _Start) -> bool:
    return bool(start.outbreaks) or any(progress.first_step is not None for progress in start.progress)


def _why_it_stands(failure: Outbreak | None, latest: _Start) -> str:
    if failure and _carries_on(failure, latest):
        return f"since attempt {latest.number} went on from the damaged variables"
    return f"since attempt {latest.number} has not passed that step yet"


def _describe_attempt(start: _Start) -> Attempt:
    progress = start.progress
    status: Status
    if start.outbreaks:
        status = "failed" if start.failure else "recovered"
    elif not _has_steps(start):
        status = "unknown"
    else:
        status = "benign" if any(stream.harmless for stream in start.streams) else "finite"
    last_steps = [p.last_validation_step if p.last_step is None else p.last_step for p in progress]
    opened = [stream.start for stream in start.streams if stream.start]
    return Attempt(
        attempt=start.number,
        status=status,
        first_step=min((p.first_step for p in progress if p.first_step is not None), default=None),
        last_step=max((step for step in last_steps if step is not None), default=None),
        started=min((record.time for record in opened), default=None),
        ended=next((p.ended for p in progress if p.ended), None),
        hosts=sorted({record.host for record in opened}),
        writers=[stream.id for stream in start.streams],
        tensors=max((p.tensors for p in progress), default=0),
        gaps=[list(gap) for p in progress for gap in p.gaps],
    )


def _harmless_values(start: _Start) -> list[HarmlessValue]:
    values: dict[tuple[str, str], HarmlessValue] = {}
    sights = [(sight, stream) for stream in start.streams for sight in stream.harmless]
    for sight, stream in sorted(sights, key=lambda pair: (pair[0].step, pair[0].tensor.order)):
        tensor, device = sight.tensor, stream.device_label(sight.tensor.device)
        value = HarmlessValue(tensor.name, tensor.phase, device, kind_names(sight.kinds), sight.step, sight.reason)
        values.setdefault((tensor.name, sight.reason), value)
    return list(values.values())


def _forecasts(start: _Start) -> list[OverflowForecast]:
    forecasts: dict[str, OverflowForecast] = {}
    for stream in start.streams:
        for record in stream.forecasts:
            name, device = record.tensor.name, stream.device_label(record.tensor.device)
            message = forecast_message(record, start.setting)
            forecast = OverflowForecast(name, device, record.step, record.overflow_step, record.factor, message)
            forecasts.setdefault(name, forecast)
    return list(forecasts.values())


def _verdict_without_harm(
    status: Status, attempts: list[Attempt], deciding: _Start, harmless: list[HarmlessValue], damage: list[str]
) -> str:
    if status == "unknown":
        return "some records are damaged, and the rest show nothing harmful" if damage else "no step is recorded yet"
    attempt = attempts[deciding.number - 1]
    first, last = attempt.first_step or 0, attempt.last_step or 0
    steps = f"step {first:,}" if first >= last else f"steps {first:,} to {last:,}"
    if status == "finite":
        return f"no NaN or Inf in {counted(attempt.tensors, 'tensor')} over {steps}"
    example = harmless[0]
    kinds = listing([KIND_LABELS[kind] for kind in example.kinds])
    others = f", and harmless values in {counted(len(harmless) - 1, 'other tensor')}" if len(harmless) > 1 else ""
    return f"nothing harmful over {steps}: {kinds} in {example.tensor} ({_HARMLESS_REASONS[example.reason]}){others}"


def _run_facts(
    main: Incident | None, incidents: list[Incident], attempts: list[Attempt], damage: list[str]
) -> Iterator[str]:
    others = [incident for incident in incidents if incident is not main]
    for incident in others[:_EARLIER_INCIDENTS_NAMED]:
        abandoned = "abandoned " * incident.abandoned
        attempt = f"in {abandoned}attempt {incident.origin.attempt}, " if len(attempts) > 1 else ""
        yield f"another incident: {attempt}{incident.verdict}"
    if len(others) > _EARLIER_INCIDENTS_NAMED:
        yield f"and {counted(len(others) - _EARLIER_INCIDENTS_NAMED, 'more incident')}"
    for first, last in (gap for attempt in attempts for gap in attempt.gaps):
        yield f"the history of steps {first:,} to {last:,} could not be written"
    yield from (f"damaged: {fault}" for fault in damage)
