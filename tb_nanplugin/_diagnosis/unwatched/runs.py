"""The verdict on each unwatched run: what its summaries show, and how to learn the cause next time."""

from __future__ import annotations

import json
import posixpath
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from tb_nanplugin._diagnosis.checkpoints import checkpoints_of, last_before, scan_advice
from tb_nanplugin._diagnosis.results import Advice
from tb_nanplugin._diagnosis.unwatched.results import UnwatchedRun
from tb_nanplugin._diagnosis.unwatched.series import SeriesCourse, course_of, verb
from tb_nanplugin._diagnosis.wording import counted, listing, step_span
from tb_nanplugin._records.read.logs import run_name
from tb_nanplugin._records.stock.tracks import StockLog

_STORIES_TOLD = 12
_NAMES_IN_A_STORY = 8
_KERAS_LOSS = "epoch_loss"


def diagnose_unwatched(logs: Iterable[StockLog], watched: Collection[str] = ()) -> list[UnwatchedRun]:
    """The earliest failure first. `watched` has the directories of the other runs, whose checkpoints are their own."""
    runs = defaultdict(list)
    for log in logs:
        runs[run_name(log.name)].append(log)
    directories = {name: _directory(name, some) for name, some in runs.items() if any(log.tracks for log in some)}
    taken = {*watched, *filter(None, directories.values())}
    return sorted((_diagnose(name, runs[name], path, taken) for name, path in directories.items()), key=_urgency)


def _diagnose(name: str, logs: list[StockLog], directory: str | None, taken: set[str]) -> UnwatchedRun:
    tracks = [track for log in logs for some in log.tracks.values() for track in some]
    types = Counter(some[0].type for log in logs for some in log.tracks.values())
    first_step, last_step = min(track.first.step for track in tracks), max(track.last.step for track in tracks)
    is_sampled = any(log.is_sampled for log in logs)
    by_keras = any(_KERAS_LOSS in log.tracks and log.name != name for log in logs)
    courses = sorted(_courses(logs, by_keras), key=lambda course: (course.series.step, not course.series.is_loss))
    main = min(courses, key=_weakness, default=None)

    checkpoints = checkpoints_of(directory, taken) if main and directory else []
    checkpoint = last_before(checkpoints, main.moment) if main else None
    damage = [fault for log in logs for fault in log.damage]
    facts = list(_stories([course for course in courses if course is not main]))
    if any(course.moment.counts_epochs for course in courses):
        facts.append("the steps of Keras's epoch_ scalars and histograms count epochs, from 0")
    if checkpoint:
        facts.append(f"the last checkpoint before it is {checkpoint.path}")
    if is_sampled:
        facts.append("only TensorBoard's sample of the steps was read, which may lack a NaN or Inf that did not last")
    facts += [f"damaged: {fault}" for fault in damage]

    if main:
        verdict = main.series.text
    else:
        logged = listing([counted(types[each], each) for each in ("scalar", "histogram") if types[each]])
        read = "what was read of " * bool(is_sampled or damage)
        verdict = (
            f"no tensor was watched; no NaN or Inf shows in {read}{logged} over {step_span(first_step, last_step)}"
        )
    line, remedy = _next_time(directory or name, by_keras, any(log.by_tensorflow for log in logs))
    return UnwatchedRun(
        run=name,
        status="unwatched",
        verdict=verdict,
        loss_failed=any(course.series.is_loss and course.series.lasting for course in courses),
        facts=facts,
        advice=[Advice("unwatched", remedy), *scan_advice(checkpoints, directory or name)],
        next_time=line,
        series=[course.series for course in courses],
        checkpoint=checkpoint.path if checkpoint else None,
        first_step=first_step,
        last_step=last_step,
        scalars=types["scalar"],
        histograms=types["histogram"],
        sampled=is_sampled,
        damage=damage,
    )


def _directory(name: str, logs: list[StockLog]) -> str | None:
    return next((log.path if log.name == name else posixpath.dirname(log.path) for log in logs if log.path), None)


def _courses(logs: list[StockLog], by_keras: bool) -> Iterator[SeriesCourse]:
    for log in logs:
        for tag, tracks in log.tracks.items():
            counts_epochs = by_keras and (tag.startswith("epoch_") or tracks[0].type == "histogram")
            if course := course_of(log, tag, counts_epochs):
                yield course


def _weakness(course: SeriesCourse) -> tuple[int, ...]:
    """A loss that stays bad speaks for the run. A metric's passing 0/0 must not hide it."""
    series, moment = course.series, course.moment
    return not series.lasting, not series.is_loss, series.split != "train", moment.counts_epochs, moment.step


def _urgency(run: UnwatchedRun) -> tuple[bool, bool, int, str]:
    failures = [each.lasting_from for each in run.series if each.is_loss and each.lasting_from is not None]
    return not failures, not run.series, min(failures or [each.step for each in run.series], default=0), run.run


def _stories(courses: list[SeriesCourse]) -> Iterator[str]:
    """Series that fared alike share a sentence."""
    alike = defaultdict(list)
    for course in courses:
        alike[course.series.type, course.series.lasting, course.story].append(course.name)
    groups = list(alike.items())
    for (series_type, lasting, story), names in groups[:_STORIES_TOLD]:
        yield f"{listing(names, _NAMES_IN_A_STORY)} {verb(series_type, lasting, len(names) > 1)} {story}"
    if more := sum(len(names) for _, names in groups[_STORIES_TOLD:]):
        yield f"{more:,} more went bad later; `report --json` lists them"


def _next_time(directory: str, by_keras: bool, by_tensorflow: bool) -> tuple[str, str]:
    """The one line, and the advice around it."""
    logdir, opening = json.dumps(directory, ensure_ascii=False), "to name the cause next time,"
    if by_keras:
        line = f"tb_nanplugin.NanCallback({logdir})"
        return line, f"{opening} add `{line}` to the callbacks of fit"
    if by_tensorflow:
        line = f"step = tb_nanplugin.watch({logdir}, model, optimizer).wrap(step)"
        return line, f"{opening} put `{line}` before the training loop"
    line = f"tb_nanplugin.watch({logdir}, model, optimizer)"
    command = f"tb-nanplugin run --logdir {shlex.quote(directory)} train.py"
    return line, f"{opening} put `{line}` before the training loop, or start the program as `{command}`"
