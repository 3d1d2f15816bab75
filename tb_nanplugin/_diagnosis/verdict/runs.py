"""A run's status and verdict, from its records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tb_nanplugin._diagnosis.growth import forecast_message
from tb_nanplugin._diagnosis.results import Advice, Attempt, HarmlessValue, Incident, OverflowForecast, Run, Status
from tb_nanplugin._diagnosis.verdict.absolution import Charge, bring_charges
from tb_nanplugin._diagnosis.verdict.attempts import AttemptLog, group_attempts
from tb_nanplugin._diagnosis.verdict.coverage import Limit, limits_of, missed_ranges
from tb_nanplugin._diagnosis.verdict.incidents import describe_incident
from tb_nanplugin._diagnosis.wording import KIND_LABELS, counted, headline, label, listing, step_span
from tb_nanplugin._records.kinds import kind_names
from tb_nanplugin._records.read.logs import RunLog

_STATUS_ORDER = ("failed", "recovered", "unknown", "benign", "finite")
_HARMLESS_REASONS = {
    "expected": "declared expected",
    "initial": "there from the start",
    "loss_scale": "skipped by the loss scaler",
    "absorbed": "never reached the loss, a metric or a variable",
    "mask": "a mask",
}
_ON_DAMAGE = Advice(
    "damaged_records",
    "if the files were copied, copy them again from where the run wrote them. If they are damaged there too, "
    "`tb-nanplugin scan CHECKPOINT` tells whether the run's last weights are finite",
)
_ON_NEWER_RECORDS = Advice("newer_records", "upgrade tb_nanplugin where you read the logs: a newer release wrote them")
_EARLIER_INCIDENTS_NAMED = 3
_RUNS_NAMED = 4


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
    logs = group_attempts(log.streams)
    attempts = [_describe_attempt(each) for each in logs]
    charges = bring_charges(logs)
    incidents = [describe_incident(c.outbreak, c.attempt.number, c.attempt.setting, c.is_absolved) for c in charges]
    leading = _leading_charge(charges)
    main = incidents[charges.index(leading)] if leading else None
    deciding = leading.attempt if leading else _latest_training(logs)
    limits = _limits(deciding, logs, attempts)
    harmless = _harmless_values(deciding)

    status: Status
    if main and leading:
        status, clauses = "failed" if main.lasting else "recovered", [main.verdict]
        if leading.why_it_stands:
            harm = "failure" if main.lasting else "incident"
            clauses.append(f"this {harm} of attempt {deciding.number} still counts, because {leading.why_it_stands}")
    elif log.damage or not deciding.has_steps:
        status, clauses = "unknown", [_why_unknown(log, logs)]
    else:
        status = "unknown" if any(limit.is_hole for limit in limits) else "benign" if harmless else "finite"
        clauses = [_all_clear(status, attempts[deciding.number - 1], harmless)]
        clauses += _what_was_read_when(attempts[deciding.number - 1])
        if not all(limit.in_verdict for limit in limits):
            clauses.append("the notes say what was not watched")
    clauses += [limit.text for limit in limits if limit.in_verdict]
    if incidents and not main:
        earlier = min(reversed(incidents), key=lambda incident: not incident.lasting).origin
        clauses.append(f"attempt {earlier.attempt} had its {headline(earlier)}")
    notes = [limit.text for limit in limits if not limit.in_verdict]
    return Run(
        run=log.name,
        status=status,
        verdict="; ".join(clauses),
        origin=main.origin if main else None,
        facts=[*(main.facts if main else []), *notes, *_run_facts(main, incidents, attempts, log.damage)],
        advice=main.advice if main else _advice_on(log.damage),
        incidents=incidents,
        attempts=attempts,
        harmless=harmless,
        forecasts=_forecasts(deciding),
        setting=deciding.setting,
        hparams={key: value for stream in deciding.streams for key, value in stream.setting.hparams.items()},
        damage=log.damage,
        limits=[limit.text for limit in limits],
    )


def _why_unknown(log: RunLog, logs: Sequence[AttemptLog]) -> str:
    if not log.damage:
        return "no step is recorded yet"
    if any(each.has_steps for each in logs):
        return "some records are damaged; those that can be read show nothing harmful"
    return "no step of this run can be read, so nothing is known about it"


def _advice_on(damage: Sequence[str]) -> list[Advice]:
    if not damage:
        return []
    return [_ON_NEWER_RECORDS if any("upgrade tb_nanplugin" in fault for fault in damage) else _ON_DAMAGE]


def _leading_charge(charges: Sequence[Charge]) -> Charge | None:
    """The first whose damage lasts, or else the first. A metric that stays broken must not hide harm to the model."""

    def weakness(charge: Charge) -> tuple[bool, bool]:
        return not charge.outbreak.lasting, charge.outbreak.lasting and charge.outbreak.reached == ["metric"]

    return min((charge for charge in charges if not charge.is_absolved), key=weakness, default=None)


def _latest_training(logs: Sequence[AttemptLog]) -> AttemptLog:
    """An evaluation or a recorded score that comes after the training does not speak for it."""

    def weight(log: AttemptLog) -> tuple[bool, bool]:
        return any(each.last_trained_step is not None or each.missed for each in log.progress), log.has_steps

    return max(reversed(logs), key=weight, default=AttemptLog(1))


def _limits(deciding: AttemptLog, logs: Sequence[AttemptLog], attempts: Sequence[Attempt]) -> list[Limit]:
    """Its own, and the holes of each other attempt that it has not run past."""
    limits = limits_of(deciding)
    reach = attempts[deciding.number - 1].last_step if attempts else None
    for log, attempt in zip(logs, attempts, strict=True):
        needed = attempt.missed[-1][1] if attempt.missed else 0
        if log.number > deciding.number or (log is not deciding and (reach or 0) < needed):
            holes = (limit for limit in limits_of(log) if limit.is_hole)
            limits += [Limit(f"in attempt {log.number}, {hole.text}", is_hole=True) for hole in holes]
    return limits


def _describe_attempt(log: AttemptLog) -> Attempt:
    progress = log.progress
    status: Status
    if log.outbreaks:
        status = "failed" if any(outbreak.lasting for outbreak in log.outbreaks) else "recovered"
    elif not log.has_steps or any(limit.is_hole for limit in limits_of(log)):
        status = "unknown"
    else:
        status = "benign" if any(stream.harmless for stream in log.streams) else "finite"
    last_steps = [p.last_validation_step if p.last_step is None else p.last_step for p in progress]
    sparsest = min((p for p in progress if p.tripwire_steps), key=lambda p: p.steps_in_full, default=None)
    calls = 0 if any(p.last_step is not None for p in progress) else sum(p.calls for p in progress)
    opened = [stream.start for stream in log.streams if stream.start]
    return Attempt(
        attempt=log.number,
        status=status,
        first_step=min((p.first_step for p in progress if p.first_step is not None), default=None),
        last_step=max((step for step in last_steps if step is not None), default=None),
        started=min((record.time for record in opened), default=None),
        ended=next((p.ended for p in progress if p.ended), None),
        hosts=sorted({record.host for record in opened}),
        writers=[stream.id for stream in log.streams],
        tensors=max((p.tensors for p in progress), default=0),
        gaps=[list(gap) for p in progress for gap in p.gaps],
        missed=missed_ranges(log),
        read_in_full=[list(run) for run in sparsest.read_in_full] if sparsest else None,
        steps_in_full=sparsest.steps_in_full if sparsest else None,
        calls=calls or None,
        calls_in_full=calls - sum(p.tripwire_calls for p in progress) if calls else None,
        revision=min((stream.revision for stream in log.streams), default=0),
    )


def _harmless_values(log: AttemptLog) -> list[HarmlessValue]:
    """One for each row of the heat map."""
    values: dict[tuple[object, ...], HarmlessValue] = {}
    sights = [(sight, stream) for stream in log.streams for sight in stream.harmless]
    for sight, stream in sorted(sights, key=lambda pair: (pair[0].step, pair[0].tensor.order)):
        tensor, kinds = sight.tensor, kind_names(sight.kinds)
        if (known := values.get(place := (tensor.name, tensor.role, tensor.occurrence))) is None:
            device = stream.device_label(tensor.device)
            values[place] = HarmlessValue(
                tensor.name, tensor.phase, device, kinds, sight.step, sight.reason, tensor.role
            )
        else:
            known.kinds.extend(kind for kind in kinds if kind not in known.kinds)
    return list(values.values())


def _forecasts(log: AttemptLog) -> list[OverflowForecast]:
    forecasts: dict[str, OverflowForecast] = {}
    for stream in log.streams:
        for record in stream.forecasts:
            name, device = record.tensor.name, stream.device_label(record.tensor.device)
            message = forecast_message(record, log.setting)
            forecast = OverflowForecast(name, device, record.step, record.overflow_step, record.factor, message)
            forecasts.setdefault(name, forecast)
    return list(forecasts.values())


def _all_clear(status: Status, attempt: Attempt, harmless: list[HarmlessValue]) -> str:
    if attempt.first_step is None:
        return "nothing is known"
    steps = counted(attempt.calls, "call") if attempt.calls else step_span(attempt.first_step, attempt.last_step or 0)
    if status == "unknown":
        return f"nothing harmful in what was read of {steps}"
    if status == "finite":
        return f"no NaN or Inf in {counted(attempt.tensors, 'tensor')} over {steps}"
    example = harmless[0]
    where = f"{listing([KIND_LABELS[kind] for kind in example.kinds])} in {label(example.tensor, example.role)}"
    others = f", and harmless values in {counted(len(harmless) - 1, 'other tensor')}" if len(harmless) > 1 else ""
    is_unreached = attempt.calls and example.reason == "absorbed"
    reason = "never reached the result" if is_unreached else _HARMLESS_REASONS[example.reason]
    return f"nothing harmful over {steps}: {where} ({reason}){others}"


def _what_was_read_when(attempt: Attempt) -> Iterator[str]:
    if attempt.calls and attempt.calls_in_full != attempt.calls:
        which = counted(attempt.calls_in_full or 0, "call")
        yield f"read in full: {which}. In the others, the inputs and the results were read"
    if attempt.read_in_full is None:
        return
    runs, count = attempt.read_in_full, attempt.steps_in_full or 0
    parts = [part for run in runs for part in _run_of_steps(*run)]
    if len(parts) > _RUNS_NAMED or count > sum((last - first) // max(stride, 1) + 1 for first, last, stride in runs):
        parts = [*parts[: _RUNS_NAMED - 1], f"others up to {runs[-1][1]:,}"] if runs else []
    which = f"{counted(count, 'step')} ({listing(parts, _RUNS_NAMED)})" if count else "no step"
    yield f"read in full: {which}. In the others, the inputs, the loss, the gradients and the variables were read"


def _run_of_steps(first: int, last: int, stride: int) -> list[str]:
    if last - first <= stride:
        return [f"{step:,}" for step in dict.fromkeys((first, last))]
    return [f"{first:,} to {last:,}" + f" in steps of {stride:,}" * (stride > 1)]


def _run_facts(
    main: Incident | None, incidents: list[Incident], attempts: list[Attempt], damage: list[str]
) -> Iterator[str]:
    # A failure that still stands must not be lost behind the count.
    others = sorted(
        (each for each in incidents if each is not main), key=lambda each: each.abandoned or not each.lasting
    )
    for incident in others[:_EARLIER_INCIDENTS_NAMED]:
        abandoned = "abandoned " * incident.abandoned
        attempt = f"in {abandoned}attempt {incident.origin.attempt}, " if len(attempts) > 1 else ""
        yield f"another incident: {attempt}{incident.verdict}"
    if len(others) > _EARLIER_INCIDENTS_NAMED:
        yield f"and {counted(len(others) - _EARLIER_INCIDENTS_NAMED, 'more incident')}"
    for first, last in (gap for attempt in attempts for gap in attempt.gaps):
        yield f"the history of steps {first:,} to {last:,} could not be written"
    yield from (f"damaged: {fault}" for fault in damage)
