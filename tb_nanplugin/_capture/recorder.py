"""Decides what is written of each step, and when. Every way of logging ends here."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tb_nanplugin._capture.log import say
from tb_nanplugin._capture.registry import TensorRegistry
from tb_nanplugin._capture.sampler import FindingSampler
from tb_nanplugin._capture.trends import TrendKeeper
from tb_nanplugin._diagnosis.growth import Forecaster, forecast_message
from tb_nanplugin._diagnosis.harm import HarmJudge, Judgement
from tb_nanplugin._diagnosis.logged import LoggedJudge
from tb_nanplugin._diagnosis.spells import SpellBook
from tb_nanplugin._diagnosis.wording import printable
from tb_nanplugin._records import model
from tb_nanplugin._records.history import HistoryBuffer
from tb_nanplugin._records.step import Step
from tb_nanplugin._records.stream_writer import Sink, StreamWriter

_PROGRESS_SECONDS = 5.0
_HISTORY_SHARE_OF_AGE = 0.05
"""History is written this far apart, so that even a run of months opens only some hundred series."""
_WINDOWS_PER_RECORD = 256
_SPELLS_WITH_LEAD_UP = 16
_SPELLS_WITH_MASK = 64
_MASK_BYTES_IN_SPELL = 4096
_HARMLESS_RECORDS = 64


@dataclass
class Outcome:
    harm: int | None = None
    """The spell that harmed more than a metric in this step."""
    opened: list[model.Spell] = field(default_factory=list)


class Recorder:
    """One stream. Whatever changes the verdict has reached the sink when a call returns. Not thread-safe."""

    def __init__(self, sink: Sink, *, rank: int | None, own_directory: bool = True, on_nan: str = "continue") -> None:
        self.writer = StreamWriter(sink, model.Start(time.time(), socket.gethostname(), rank, own_directory, on_nan))
        self._registry = TensorRegistry()
        self._names_in_step: tuple[int | None, dict[str, int]] = (None, {})
        self._book = SpellBook()
        self.judge = HarmJudge(self._book)
        self._logged_judge = LoggedJudge(self._book)
        self._history: dict[model.Split, HistoryBuffer] = {
            split: HistoryBuffer(split) for split in ("train", "validation")
        }
        self._sampler = FindingSampler()
        self._trends = TrendKeeper(self._registry.tensors)
        self._forecaster = Forecaster()
        self._lead_up_steps: set[int] = set()
        self._first_step: int | None = None
        self._last_steps: dict[model.Split, int] = {}
        self._born = self._progress_due = self._history_due = time.monotonic()
        self._pid = os.getpid()

    def add_initial(self, step: Step) -> Outcome:
        """The variables before the first step."""
        self._trends.set_initial(step.number, self._registry.ids(step.layout), step.magnitudes)
        return self._settle(step, self.judge.judge_initial(step))

    def add_step(self, step: Step) -> Outcome:
        return self._add(step, self.judge.judge)

    def add_logged(
        self, name: str, device: str, dtype: str, expected: int, number: int, seen: model.Measurement
    ) -> Outcome:
        """One tensor that was logged outside a watched step."""
        layout = self._registry.logged_layout(name, device, dtype, expected)
        if self._names_in_step[0] != number:
            self._names_in_step = (number, {})
        order = self._names_in_step[1].setdefault(name, len(self._names_in_step[1]))
        kinds = seen.counts.kinds
        magnitudes = np.array([seen.magnitude], np.float64)
        step = Step(number, layout, magnitudes, np.array([kinds], np.uint8) if kinds else None, lambda _: seen)
        outcome = self._add(step, lambda step: self._logged_judge.judge(step, order))
        if self.writer.log.start and not self.writer.log.start.own_directory:
            # The user's writer may be closed at any moment, so nothing can be left for later.
            self.writer.add_readings([model.Reading(number, int(self._registry.ids(layout)[0]), seen.magnitude, kinds)])
            self._queue_catalogue()
            self._queue_findings()
            self._commit()
        return outcome

    def add_record(self, record: model.Setting | model.Notes | model.Replay) -> None:
        self.writer.add(record)
        self._commit()

    def flush(self, ended: model.Ending | None = None) -> None:
        self._queue_history()
        self._commit(ended=ended)

    def close(self, ended: model.Ending = "closed") -> None:
        if os.getpid() == self._pid:  # A forked child holds a copy of the parent's unwritten records.
            self.judge.end_validation()
            self.flush(ended)
        self.writer.close()

    def _add(self, step: Step, judge: Callable[[Step], Judgement]) -> Outcome:
        ids, history = self._registry.ids(step.layout), self._history[step.split]
        if step.split == "train" and history.recent and history.recent[-1].first_step != step.number:
            self._forecast(history)
        history.add(step.number, len(self._registry.tensors), ids, step.magnitudes, step.kinds)
        if self._first_step is None or step.number < self._first_step:
            self._first_step = step.number
        self._last_steps[step.split] = max(step.number, self._last_steps.get(step.split, step.number))
        self._sampler.add(step, ids)
        outcome = self._settle(step, judge(step))
        now = time.monotonic()
        if now >= self._history_due or history.pending >= _WINDOWS_PER_RECORD:
            self._history_due = now + max(_PROGRESS_SECONDS, (now - self._born) * _HISTORY_SHARE_OF_AGE)
            self.flush()
        elif now >= self._progress_due:
            self._commit()
        return outcome

    def _settle(self, step: Step, judgement: Judgement) -> Outcome:
        """Writes what the judgement changed: the first offender before anything larger."""
        outcome = Outcome(judgement.spell)
        harmless = judgement.harmless[: _HARMLESS_RECORDS - len(self.writer.log.harmless)]
        if not self._book.turned and not harmless:
            return outcome
        for sight in harmless:
            self.writer.add(sight)
        for spell in self._book.spells[len(self.writer.log.spells) :]:
            outcome.opened.append(self._with_evidence(spell))
            self.writer.add(outcome.opened[-1])
        seen = self._lead_up_steps
        notable = bool(outcome.opened) and len(seen) < _SPELLS_WITH_LEAD_UP and step.number not in seen
        self._commit(durable=notable)
        if notable and self._history[step.split].recent:
            self._lead_up_steps.add(step.number)
            self._queue_history()
            self.writer.add_bulk(self._history[step.split].lead_up())
            self._commit()
        return outcome

    def _with_evidence(self, spell: model.Spell) -> model.Spell:
        measurement = spell.measurement
        if (
            measurement
            and measurement.mask
            and (spell.id >= _SPELLS_WITH_MASK or len(measurement.mask.cells) > _MASK_BYTES_IN_SPELL)
        ):
            measurement = replace(measurement, mask=None)
        if spell.id >= _SPELLS_WITH_MASK and spell.tensor.role == "logged":
            return replace(spell, measurement=measurement)
        recent = self._history[spell.split].recent
        return replace(
            spell,
            measurement=measurement,
            trend=self._trends.of_tensor(recent, self._registry.id_of(spell.tensor), spell.step),
            weight_trend=self._trends.of_fastest_weight(self._history["train"].recent, spell.step),
        )

    def _forecast(self, history: HistoryBuffer) -> None:
        if forecast := self._forecaster.add(history.recent[-1], self._registry.tensors):
            self.writer.add(forecast)
            self._commit()
            say(printable(forecast_message(forecast, self.writer.log.setting.values)))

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
                self.writer.add_bulk(history)

    def _commit(self, durable: bool = False, ended: model.Ending | None = None) -> None:
        for spell, course in self._book.take_changes().items():
            self.writer.add_course(spell, course)
        last_steps = self._last_steps
        self.writer.add_progress(
            model.Progress(
                time=time.time(),
                first_step=self._first_step,
                last_step=last_steps.get("train"),
                last_validation_step=last_steps.get("validation"),
                tensors=self._registry.places,
                ended=ended,
            )
        )
        self.writer.commit(max(last_steps.values(), default=0), durable)
        self._progress_due = time.monotonic() + _PROGRESS_SECONDS
