"""Turns one stream's steps into records. Every way of logging ends here."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tb_nanplugin._diagnosis.growth import Forecaster, forecast_message
from tb_nanplugin._diagnosis.live.harm import HarmJudge, Judgement
from tb_nanplugin._diagnosis.live.logged import LoggedJudge
from tb_nanplugin._diagnosis.live.spells import SpellBook
from tb_nanplugin._diagnosis.wording import printable
from tb_nanplugin._records import model
from tb_nanplugin._records.history.windows import HistoryBuffer
from tb_nanplugin._records.series import Steps
from tb_nanplugin._records.step import Step
from tb_nanplugin._records.write.stream_writer import Sink, StreamWriter
from tb_nanplugin._watch.log import say
from tb_nanplugin._watch.recording.pace import Pace
from tb_nanplugin._watch.recording.registry import TensorRegistry
from tb_nanplugin._watch.recording.sampler import FindingSampler
from tb_nanplugin._watch.recording.trends import TrendKeeper

_SPELLS_WITH_MASK = 64
_MASK_BYTES_IN_SPELL = 4096
_HARMLESS_RECORDS = 64


@dataclass
class Outcome:
    harm: int | None = None
    """The spell that harmed more than a metric in this step."""
    opened: list[model.Spell] = field(default_factory=list)


class Recorder:
    """One stream. A new spell has reached the sink when a call returns. Not thread-safe.

    Args:
        own_directory: False for a sink that is the user's own writer. That may be closed at any moment, so nothing
            that the verdict needs is left for later.
        gaps: the steps whose history the sink has given up.
    """

    def __init__(
        self,
        sink: Sink,
        *,
        rank: int | None,
        own_directory: bool = True,
        on_nan: str = "continue",
        session: str | None = None,
        gaps: Callable[[], tuple[Steps, ...]] = tuple,
    ) -> None:
        start = model.Start(time.time(), socket.gethostname(), rank, own_directory, on_nan, session)
        self.writer = StreamWriter(sink, start)
        self._own_directory = own_directory
        self._gaps = gaps
        self._pace = Pace()
        self._registry = TensorRegistry()
        self._book = SpellBook()
        self.judge = HarmJudge(self._book)
        self._logged_judge = LoggedJudge(self._book)
        self._logged_step: int | None = None
        self._logged_order: dict[str, int] = {}
        self._history: dict[model.Split, HistoryBuffer] = {
            split: HistoryBuffer(split) for split in ("train", "validation")
        }
        self._sampler = FindingSampler()
        self._trends = TrendKeeper(self._registry.tensors)
        self._forecaster = Forecaster()
        self._first_step: int | None = None
        self._last_steps: dict[model.Split, int] = {}
        self._advanced = False
        """Whether the range of steps has grown since the last progress."""
        self._pid = os.getpid()

    def add_initial(self, step: Step) -> Outcome:
        """The variables before the first step."""
        self._trends.set_initial(step.number, self._registry.ids(step.layout), step.magnitudes)
        return self._settle(step, self.judge.judge_initial(step))

    def add_step(self, step: Step) -> Outcome:
        self._remember(step)
        outcome = self._settle(step, self.judge.judge(step))
        self._write_what_is_due(step.split)
        return outcome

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
        history.add(number, len(self._registry.tensors), ids, step.magnitudes, step.kinds)
        self._sampler.add(step, ids)
        self._pace.note_step()
        if self._first_step is None or number < self._first_step:
            self._first_step, self._advanced = number, True
        if number > self._last_steps.get(step.split, number - 1):
            self._last_steps[step.split], self._advanced = number, True

    def _settle(self, step: Step, judgement: Judgement) -> Outcome:
        """Writes what the judgement changed: the first offender before anything larger."""
        if not (self._book.turned or judgement.harmless):
            return Outcome(judgement.spell)
        opened = self._queue_spells()
        harmless = judgement.harmless[: _HARMLESS_RECORDS - len(self.writer.log.harmless)]
        for sight in harmless:
            self.writer.add(sight)
        if opened or (self._book.turned and not (self._own_directory and self._pace.flapping)):
            self._commit(self._pace.wants_durable(opened))
        elif harmless:
            self._commit()
        history = self._history[step.split]
        if opened and history.recent and self._pace.wants_lead_up(step.number):
            self._queue_history()
            self.writer.add_bulk(history.lead_up())
            self._commit()
        return Outcome(judgement.spell, opened)

    def _write_what_is_due(self, split: model.Split) -> None:
        if self._pace.wants_history(self._history[split].pending, len(self._registry.tensors)):
            self.flush()
        elif self._pace.wants_progress():
            self._commit()

    def _forecast(self, history: HistoryBuffer) -> None:
        forecast = self._forecaster.add(history.recent[-1], self._registry.tensors)
        # Beside a failure, a warning of one is noise.
        if forecast and all(c.healthy_at is not None or c.reached == ("metric",) for c in self._book.courses):
            self.writer.add(forecast)
            self._commit(durable=True)
            say(printable(forecast_message(forecast, self.writer.log.setting.values)))

    def _queue_spells(self) -> list[model.Spell]:
        spells = [self._with_evidence(spell) for spell in self._book.spells[len(self.writer.log.spells) :]]
        for spell in spells:
            self.writer.add(spell)
        return spells

    def _with_evidence(self, spell: model.Spell) -> model.Spell:
        """A spell lies in metadata, which TensorBoard sends whole with every listing, so it must stay small."""
        early, measurement = spell.id < _SPELLS_WITH_MASK, spell.measurement
        if measurement and measurement.mask and not (early and len(measurement.mask.cells) <= _MASK_BYTES_IN_SPELL):
            spell = replace(spell, measurement=replace(measurement, mask=None))
        if not early and spell.tensor.role == "logged":
            return spell
        recent = self._history[spell.split].recent
        return replace(
            spell,
            trend=self._trends.of_tensor(recent, self._registry.id_of(spell.tensor), spell.step),
            weight_trend=self._trends.of_fastest_weight(self._history["train"].recent, spell.step),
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
        self._queue_spells()  # There are some only if Ctrl-C has cut a step short.
        for spell, course in self._book.take_changes().items():
            self.writer.add_course(spell, course)

    def _queue_progress(self, ended: model.Ending | None = None) -> None:
        self._queue_courses()
        self._advanced = False
        self.writer.add_progress(
            model.Progress(
                time=self._pace.last_step_time,
                first_step=self._first_step,
                last_step=self._last_steps.get("train"),
                last_validation_step=self._last_steps.get("validation"),
                tensors=self._registry.places,
                ended=ended,
                gaps=self._gaps(),
            )
        )

    def _commit(self, durable: bool = False, ended: model.Ending | None = None) -> None:
        self._queue_progress(ended)
        self.writer.commit(max(self._last_steps.values(), default=0), durable)
