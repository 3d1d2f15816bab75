"""Turns one stream's steps into records. Every way of logging ends here."""

from __future__ import annotations

import functools
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tb_nanplugin._diagnosis.growth import Forecaster, forecast_message
from tb_nanplugin._diagnosis.live.drops import as_left
from tb_nanplugin._diagnosis.live.harm import HarmJudge, Judgement
from tb_nanplugin._diagnosis.live.logged import LoggedJudge
from tb_nanplugin._diagnosis.live.spells import SpellBook
from tb_nanplugin._diagnosis.wording import printable
from tb_nanplugin._records import model, roster
from tb_nanplugin._records.history.windows import HistoryBuffer
from tb_nanplugin._records.series import Steps
from tb_nanplugin._records.step import Step
from tb_nanplugin._records.write.stream_writer import Sink, StreamWriter
from tb_nanplugin._watch.environment import Worker
from tb_nanplugin._watch.log import Voice, say
from tb_nanplugin._watch.recording.coverage import Coverage
from tb_nanplugin._watch.recording.pace import Pace
from tb_nanplugin._watch.recording.registry import TensorRegistry
from tb_nanplugin._watch.recording.sampler import FindingSampler
from tb_nanplugin._watch.recording.trends import TrendKeeper

_MASK_BYTES_IN_SPELL = 4096
_HARMLESS_RECORDS = 256


@dataclass
class Outcome:
    """What a step has changed in the stream."""

    harm: int | None = None
    """The spell that harmed more than a metric in this step."""
    opened: list[model.Spell] = field(default_factory=list)


class Recorder:
    """One stream. A new spell has reached the sink when a call returns. Not thread-safe.

    Args:
        own_directory: False for a sink that is the user's own writer. That may be closed at any moment, so nothing
            that the verdict needs is left for later.
        gaps: the steps whose history the sink has given up.
        file_stamp: the time in the name of the sink's first file.
    """

    def __init__(
        self,
        sink: Sink,
        worker: Worker,
        *,
        own_directory: bool = True,
        on_nan: str = "continue",
        capsule: bool = False,
        session: str | None = None,
        gaps: Callable[[], tuple[Steps, ...]] = tuple,
        file_stamp: Callable[[], int | None] = lambda: None,
        voice: Voice | None = None,
    ) -> None:
        host, (rank, ranks, local_ranks) = socket.gethostname(), worker
        start = model.Start(
            time.time(), host, rank, own_directory, on_nan, session, ranks, local_ranks, model.REVISION, capsule
        )
        self.writer = StreamWriter(sink, start)
        self._own_directory = own_directory
        self._gaps, self._file_stamp = gaps, file_stamp
        self._voice = voice or Voice()
        self.coverage = Coverage()
        self._roster = b""
        self._harmless_records = 0
        self._pace = Pace()
        self._registry = TensorRegistry()
        self._book = SpellBook()
        self.judge = HarmJudge(self._book)
        self._logged_judge = LoggedJudge(self._book)
        self._logged_names: set[str] = set()
        self._logged_step: int | None = None
        self._logged_order: dict[str, int] = {}
        self._history: dict[model.Split, HistoryBuffer] = {
            split: HistoryBuffer(split) for split in ("train", "validation")
        }
        self._sampler = FindingSampler()
        self._trends = TrendKeeper(self._registry.tensors)
        self._forecaster = Forecaster()
        self._was_in_full = True
        self._forerunner: model.Spell | None = None
        self._first_step: int | None = None
        self._last_steps: dict[model.Split, int] = {}
        self._advanced = False
        """Whether the range of steps has grown since the last progress."""
        self._pid = os.getpid()

    def add_initial(self, step: Step) -> Outcome:
        """The variables before the first step."""
        self._trends.set_initial(step.number, self._registry.ids(step.layout), step.magnitudes)
        step = self._with_safe_details(step)
        return Outcome(opened=self._write_verdict(step, self.judge.judge_initial(step)))

    def add_step(self, step: Step) -> Outcome:
        step = self._with_safe_details(as_left(step))
        self._remember(step)
        was_pending = self.coverage.note_step(step)
        outcome = self._settle(step, self.judge.judge(step))
        if was_pending:
            self._commit()
        self._write_what_is_due(step.split)
        return outcome

    def foresee(self, step: Step) -> model.Spell | None:
        """Harm that is certain, whatever the update does, is on disk when this returns."""
        draft = self.judge.foresee(step)
        if draft and draft.reached != ("gradient",) and self.judge.is_quiet:
            self._forerunner = draft
            self.writer.add_forerunner(draft)
            self._commit(durable=True)
        return draft

    def miss(self, number: int) -> None:
        """A step could not be read, or not in full."""
        self.judge.miss(number)
        if (draft := self._forerunner) and (draft.step, draft.id) == (number, len(self._book.spells)):
            self.judge.open_foreseen(draft)
        if self.coverage.miss(number) or self._pace.wants_progress():
            self._commit()

    def narrow(self, limit: str) -> None:
        self.coverage.narrow(limit)
        self._commit()

    def await_validation(self, number: int) -> None:
        self.coverage.pending_validation = number
        if not self.writer.log.progress or self.writer.log.progress.pending_validation is None:
            self._commit()

    def add_logged(
        self,
        name: str,
        device: str,
        dtype: str,
        expected: int,
        number: int,
        seen: model.Measurement,
        order: int | None = None,
    ) -> Outcome:
        """One tensor that was logged outside a watched step. By default `order` is that of the calls in its step."""
        known = len(self._registry.tensors)
        outcome = self.catch_up(name, device, dtype, expected, number, seen, order)
        self._write_what_is_due("train")
        if not self._own_directory:
            (tensor,) = self._registry.logged_layout(name, device, dtype, expected).tensors
            self.writer.add_reading(number, self._registry.id_of(tensor), seen.magnitude, seen.counts.kinds)
            if self._sampler.pending and self._pace.wants_findings():
                self._queue_findings()
            if self._advanced or len(self._registry.tensors) > known:
                self._queue_catalogue()
                self._queue_progress()
            elif seen.counts.total:
                self._queue_courses()
            self.writer.commit(number)
        return outcome

    def catch_up(
        self,
        name: str,
        device: str,
        dtype: str,
        expected: int,
        number: int,
        seen: model.Measurement,
        order: int | None = None,
    ) -> Outcome:
        """`add_logged` for a healthy call whose reading the caller has written already."""
        layout, kinds = self._registry.logged_layout(name, device, dtype, expected), seen.counts.kinds
        if name not in self._logged_names:
            self._logged_names.add(name)
            self._roster = roster.with_name(self._roster, name)
        if self._logged_step != number:
            self._logged_step, self._logged_order = number, {}
        if order is None:
            order = self._logged_order.setdefault(name, len(self._logged_order))
        magnitudes = np.array([seen.magnitude], np.float64)
        step = Step(number, layout, magnitudes, np.array([kinds], np.uint8) if kinds else None, lambda _: seen)
        self._remember(step)
        return self._settle(step, self._logged_judge.judge(step, order))

    def add_record(self, record: model.Setting | model.Notes | model.Replay) -> None:
        self.writer.add(record)
        self._commit(durable=not isinstance(record, model.Setting))

    def flush(self, ended: model.Ending | None = None) -> None:
        self._queue_history()
        self._commit(ended is not None, ended)

    def close(self, ended: model.Ending = "closed") -> None:
        try:
            if os.getpid() == self._pid:  # A forked child holds a copy of the parent's unwritten records.
                self.judge.end_validation()
                self.flush(ended)
                if self.writer.log.progress and self.writer.log.progress.gaps != self._gaps():
                    self.flush(ended)  # That very write found the files gone.
        finally:
            self.writer.close()

    def _remember(self, step: Step) -> None:
        number, ids, history = step.number, self._registry.ids(step.layout), self._history[step.split]
        if step.split == "train" and history.recent and history.recent[-1].first_step != number:
            self._forecast(history)
        self._was_in_full = step.in_full if step.split == "train" else self._was_in_full
        history.add(number, len(self._registry.tensors), ids, step.magnitudes, step.kinds)
        self._pace.note_step()
        if self._first_step is None or number < self._first_step:
            self._first_step, self._advanced = number, True
        if number > self._last_steps.get(step.split, number - 1):
            self._last_steps[step.split], self._advanced = number, True

    def _settle(self, step: Step, judgement: Judgement) -> Outcome:
        """Writes what the judgement changed: the verdict first, and then what may fail or take time."""
        opened = self._write_verdict(step, judgement) if self._book.turned or judgement.harmless else []
        if step.kinds is not None:
            self._sampler.add(step, self._registry.ids(step.layout))
        history = self._history[step.split]
        if opened and history.recent and self._pace.wants_lead_up(step.number):
            self._queue_history()
            self.writer.add_bulk(history.lead_up())
            self._commit()
        return Outcome(judgement.spell, opened)

    def _write_verdict(self, step: Step, judgement: Judgement) -> list[model.Spell]:
        """Returns the spells that have opened."""
        drafts = self._book.spells[len(self.writer.log.spells) :]
        is_durable = bool(drafts) and self._pace.wants_durable(drafts)
        if is_durable and drafts[0].tensor.role != "logged":  # Counting needs memory, and may be the process's end.
            self._commit(durable=True)
        opened = [self._with_evidence(draft, step, judgement.births.get(draft.id)) for draft in drafts]
        for spell in opened:
            self.writer.add(spell)
        harmless = _packed(judgement.harmless)[: _HARMLESS_RECORDS - self._harmless_records]
        self._harmless_records += len(harmless)
        for sight in harmless:
            self.writer.add(sight)
        if opened or (self._book.turned and not (self._own_directory and self._pace.flapping)):
            self._commit(is_durable if opened else self._pace.wants_durable(()))
        elif harmless:
            self._commit()
        return opened

    def _with_safe_details(self, step: Step) -> Step:
        """A detail that fails costs only itself."""
        if step.kinds is None:
            return step

        def safely(detail: Callable[[int], Any], consequence: str) -> Callable[[int], Any]:
            def call(position: int) -> Any:
                with self._voice.contained(consequence):
                    return detail(position)
                return None

            return functools.cache(call)

        return replace(
            step,
            measure=safely(step.measure, "the counts and the mask of a bad tensor could not be taken"),
            part=safely(step.part, "the rows of a bad tensor could not be found"),
            is_constant=safely(step.is_constant, "it could not be checked whether a variable is constant"),
        )

    def _write_what_is_due(self, split: model.Split) -> None:
        if self._pace.wants_history(self._history[split].pending, len(self._registry.tensors)):
            self.flush()
        elif self._pace.wants_progress():
            self._commit()

    def _forecast(self, history: HistoryBuffer) -> None:
        forecast = self._forecaster.add(history.recent[-1], self._registry.tensors, self._was_in_full)
        # Beside a failure, a warning of one is noise.
        if forecast and all(c.healthy_at is not None or c.reached == ("metric",) for c in self._book.courses):
            self.writer.add(forecast)
            self._commit(durable=True)
            say(printable(forecast_message(forecast, self.writer.log.setting.values)))

    def _with_evidence(self, spell: model.Spell, step: Step, position: int | None) -> model.Spell:
        """A spell lies in metadata, which TensorBoard sends whole with every listing, so it must stay small."""
        if position is not None:
            part = step.part(position)
            rows = part.rows if part else spell.batch_size
            spell = replace(spell, measurement=step.measure(position), part=part, batch_size=rows)
        early, measurement = self._pace.wants_mask(spell), spell.measurement
        if measurement and measurement.mask and not (early and len(measurement.mask.cells) <= _MASK_BYTES_IN_SPELL):
            spell = replace(spell, measurement=replace(measurement, mask=None))
        if not early and spell.tensor.role == "logged":
            return spell
        recent = self._history[spell.split].recent
        return replace(
            spell,
            trend=self._trends.of_tensor(recent, self._registry.id_of(spell.tensor), spell.step),
            weight_trend=self._trends.of_fastest_weight(self._history["train"].recent, spell.step),
            input_trend=self._trends.of_largest_input(self._history["train"].recent, spell.step),
        )

    def _queue_catalogue(self) -> None:
        if catalogue := self._registry.take():
            self.writer.add_bulk(catalogue)

    def _queue_findings(self) -> None:
        if findings := self._sampler.take():
            self.writer.add_bulk(findings)

    def _queue_history(self) -> None:
        self._queue_catalogue()
        self._queue_findings()
        for buffer in self._history.values():
            if history := buffer.take():
                self.writer.add_routine_history(history)

    def _queue_courses(self) -> None:
        for draft in self._book.spells[len(self.writer.log.spells) :]:
            self.writer.add(draft)
        for spell, course in self._book.take_changes().items():
            self.writer.add_course(spell, course)

    def _queue_progress(self, ended: model.Ending | None = None) -> None:
        self._queue_courses()
        self._advanced = False
        if self._roster != self.writer.log.roster:
            self.writer.add_roster(self._roster)
        self.writer.add_progress(
            model.Progress(
                time=self._pace.last_step_time,
                first_step=self._first_step,
                last_step=self._last_steps.get("train"),
                last_validation_step=self._last_steps.get("validation"),
                tensors=self._registry.places,
                ended=ended,
                gaps=self._gaps(),
                missed=self.coverage.missed,
                limits=self.coverage.limits,
                pending_validation=self.coverage.pending_validation,
                last_trained_step=self.coverage.last_trained_step,
                tripwire_steps=self.coverage.tripwire_steps,
                steps_in_full=self.coverage.steps_in_full,
                read_in_full=tuple(self.coverage.read_in_full),
                file_stamp=self._file_stamp(),
                calls=self.coverage.calls,
                tripwire_calls=self.coverage.tripwire_calls,
            )
        )

    def _commit(self, durable: bool = False, ended: model.Ending | None = None) -> None:
        self._queue_progress(ended)
        self.writer.commit(max(self._last_steps.values(), default=0), durable)


def _packed(sights: list[model.Harmless]) -> list[model.Harmless]:
    """One record for each reason, since one overflow reaches hundreds of gradients and each record opens a series."""
    by_reason: dict[str, list[model.Harmless]] = {}
    for sight in sights:
        by_reason.setdefault(sight.reason, []).append(sight)
    return [
        replace(first, others=tuple((each.tensor, each.kinds) for each in rest)) for first, *rest in by_reason.values()
    ]
