"""What every adapter reports to: it keeps the step count, writes the records, speaks, and applies `on_nan`."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from tb_nanplugin._diagnosis.error import NonFiniteError
from tb_nanplugin._diagnosis.results import Incident
from tb_nanplugin._diagnosis.verdict.episodes import find_outbreaks
from tb_nanplugin._diagnosis.verdict.runs import describe_incident
from tb_nanplugin._diagnosis.wording import counted, explanation_lines, headline, printable
from tb_nanplugin._records import model
from tb_nanplugin._records.step import Step
from tb_nanplugin._records.write.event_writer import EventWriter
from tb_nanplugin._watch.environment import launcher_rank, library_versions
from tb_nanplugin._watch.log import describe_error, logger, say
from tb_nanplugin._watch.options import REPLAY_BUDGET_BYTES, Options
from tb_nanplugin._watch.plain import plain_mapping, plain_note
from tb_nanplugin._watch.recording.recorder import Outcome, Recorder

MAX_REPLAYS = 5
MAX_DROPS_IN_A_ROW = 20

_MAX_ANNOUNCEMENTS = 20
_FIRST_REMINDER = 100
_NOTED_STEPS_HELD = 256
_NOTED_STEPS_WRITTEN = 64

Replayer = Callable[[model.Spell], model.Replay]


class StopTraining(NonFiniteError):
    """Leaves a hand-written loop under `on_nan="stop"`. The `with` block swallows it."""


class Session:
    """One attempt of one process. No method lets a fault of ours out; only `on_nan` raises."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.step = options.initial_step or 0
        """The number of the next training step. The adapter sets it first, where it knows of a resume."""
        self.rank = launcher_rank()
        """The adapter corrects it, if it knows better, before anything is recorded."""
        self.closed = False
        self._recorder: Recorder | None = None
        self._lock = threading.RLock()
        self._notes: dict[int, dict[str, Any]] = {}
        self._bad_steps: set[int] = set()
        self._warned: set[str] = set()
        self._announced: set[tuple[object, ...]] = set()
        self._introduced = False
        self._id = uuid.uuid4().hex[:12]
        self._sink: EventWriter | None = None
        self._replays = 0
        self._drops = 0
        self._last_was_dropped = False
        self._reminder = _FIRST_REMINDER
        self._ending: model.Ending = "closed"
        atexit.register(self.close)
        _sessions.add(self)

    def describe(self, setting: Mapping[str, Any]) -> None:
        """Adds to the run's setting. docs/compare.md lists the keys that all adapters share."""
        with self._recording() as recorder:
            known = recorder.writer.log.setting.values
            given = plain_mapping(setting)
            values = {key: given[key] for key in given if given[key] not in (None, known.get(key))}
            if values:
                recorder.add_record(model.Setting(values))

    def arms_replay(self, weight_bytes: int) -> bool:
        """Whether to hold a copy of the weights of this size. Says so if the budget forbids it."""
        if self.options.replay == "auto" and weight_bytes > REPLAY_BUDGET_BYTES:
            self.warn_once(
                f"there will be no replay: a copy of the weights takes {weight_bytes / 2**30:.1f} GiB, over the "
                f"budget of {REPLAY_BUDGET_BYTES / 2**30:g} GiB. Pass replay=True to spend it"
            )
            return False
        return self.options.replay is not False

    def note(self, notes: Mapping[str, Any]) -> None:
        """For the current step. Held by its number, since an adapter may observe steps late."""
        with self._lock:
            self._notes.setdefault(self.step, {}).update(notes)
            if len(self._notes) > _NOTED_STEPS_HELD:
                del self._notes[next(iter(self._notes))]
            if self.step in self._bad_steps:
                with self._recording() as recorder:
                    self._write_notes(recorder, self.step)

    def observe_initial(self, step: Step) -> None:
        """The variables as they are before the first step."""
        with self._recording() as recorder:
            self._announce(recorder, recorder.add_initial(step), None)

    def observe(self, step: Step, replay: Replayer | None = None) -> bool:
        """Records a step, and applies `on_nan`: raises, or returns whether to stop. The adapter advances `step`.

        `replay` runs this step again. It is called for a new incident only, after the incident is on disk.
        """
        outcome = Outcome()
        with self._recording() as recorder:
            if not self._introduced:
                self._introduce(step)
            outcome = recorder.add_step(step)
            if step.received:  # This stream alone would blame its own weights.
                if outcome.opened:
                    self.warn_once(self._elsewhere)
            elif outcome.opened:
                self._announce(recorder, outcome, replay)
            elif outcome.harm is not None:
                self._remind(recorder, outcome.harm)
        if step.split == "train":
            lost = step.update == "dropped" or (step.update == "scaler_skipped" and outcome.harm is not None)
            self._drops = self._drops + 1 if lost else 0
            self._last_was_dropped = step.update == "dropped"
        own = Outcome() if step.received else outcome
        if self.options.on_nan == "skip":
            if self._drops >= MAX_DROPS_IN_A_ROW:
                self._raise(own, f'on_nan="skip" gave up after {self._drops} dropped steps in a row; ')
            return False
        # Workers validate apart, and one that left alone would make the others hang.
        if step.split == "validation" and self.rank is not None:
            return False
        return (outcome.harm is not None or step.update == "dropped") and self._halt(own)

    def halt_with_others(self) -> bool:
        """Applies `on_nan` on a worker whose own step was clean while another's was not."""
        return self._halt(Outcome())

    def observe_logged(
        self, name: str, device: str, dtype: str, expected: int, step: int, seen: model.Measurement
    ) -> bool:
        """Like `observe`, for one tensor outside a watched step."""
        outcome = Outcome()
        with self._recording() as recorder:
            outcome = recorder.add_logged(name, device, dtype, expected, step, seen)
            if outcome.opened:
                self._announce(recorder, outcome, None)
        return outcome.harm is not None and self._halt(outcome)

    def leave_loop(self) -> NoReturn:
        """What an adapter calls when `observe` says stop and the framework has no way to."""
        raise StopTraining('on_nan="stop" ends the training; only `with watch(...)` can turn that into a normal end')

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            say(printable(message))

    @contextlib.contextmanager
    def contained(self, consequence: str) -> Iterator[None]:
        """Turns a fault in the block into one warning that says what is missing because of it."""
        try:
            yield
        except NonFiniteError:
            raise
        except Exception as error:
            logger.debug("tb_nanplugin: the fault in full", exc_info=True)
            self.warn_once(f"{consequence}, and training goes on ({describe_error(error)})", consequence)

    def close(self, interrupted: bool = False) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            atexit.unregister(self.close)
            if self._recorder is None:
                return
            with self.contained("the last records could not be written"):
                if self._last_was_dropped and self._ending == "closed":
                    self._recorder.judge.end_after_drop(self.step)
                self._recorder.close("interrupted" if interrupted and self._ending == "closed" else self._ending)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[Recorder]:
        with self._lock:
            if self._recorder is None:
                sink = self._sink = EventWriter(self.options.logdir, self.rank, self.warn_once)
                self._recorder = Recorder(
                    sink, rank=self.rank, on_nan=self.options.on_nan, session=self._id, gaps=sink.gaps
                )
                self._recorder.add_record(model.Setting(library_versions(), plain_mapping(self.options.hparams or {})))
            with self.contained("a step could not be recorded"):
                yield self._recorder

    @property
    def _elsewhere(self) -> str:
        return f"a step was harmful on another worker; `tb-nanplugin report {self.options.logdir}` says where"

    def _introduce(self, step: Step) -> None:
        self._introduced = True
        places = len({(tensor.name, tensor.role, tensor.occurrence) for tensor in step.layout.tensors})
        say(printable(f"watching {counted(places, 'tensor')}, writing to {self.options.logdir}"), logging.INFO)

    def _announce(self, recorder: Recorder, outcome: Outcome, replay: Replayer | None) -> None:
        for spell in outcome.opened:
            if (
                spell.split == "train"
                and spell.step not in self._bad_steps
                and len(self._bad_steps) < _NOTED_STEPS_WRITTEN
            ):
                self._bad_steps.add(spell.step)
                self._write_notes(recorder, spell.step)
            place = (spell.tensor.name, spell.tensor.role, spell.split)
            if place in self._announced or len(self._announced) >= _MAX_ANNOUNCEMENTS:
                continue
            self._announced.add(place)
            if replay and self.options.replay is not False:
                recorder.add_record(replace(self._replay(spell, replay), spell=spell.id))
            incident = self._incident(spell.id)
            if incident and incident.origin.watched_tensor == spell.tensor.name:
                say(_message(incident))

    def _write_notes(self, recorder: Recorder, step: int) -> None:
        if notes := self._notes.get(step):
            recorder.add_record(model.Notes(step, {key: plain_note(value) for key, value in notes.items()}))

    def _replay(self, spell: model.Spell, replay: Replayer) -> model.Replay:
        if self._replays >= MAX_REPLAYS:
            return model.Replay("unavailable", f"only the first {MAX_REPLAYS} incidents of an attempt are replayed")
        try:
            result = replay(spell)
        except Exception as error:
            logger.debug("tb_nanplugin: the replay's fault in full", exc_info=True)
            result = model.Replay("unavailable", describe_error(error))
        self._replays += result.outcome != "unavailable"
        return result

    def _remind(self, recorder: Recorder, spell: int) -> None:
        log = recorder.writer.log
        if "weight" in log.courses[spell].reached and self.step - log.spells[spell].step >= self._reminder:
            self._reminder *= 10
            if incident := self._incident(spell):
                say(
                    printable(
                        f"at step {self.step:,} training still goes on over dead weights: {headline(incident.origin)}"
                    )
                )

    def _incident(self, spell: int | None) -> Incident | None:
        if self._recorder is None or self._sink is None:
            return None
        log = self._recorder.writer.log
        for outbreak in find_outbreaks([log]):
            if any(episode.spell.id == spell for episode in outbreak.episodes):
                return describe_incident(outbreak, self._sink.predecessors + 1, log.setting.values)
        return None

    def _halt(self, outcome: Outcome) -> bool:
        if self.options.on_nan == "raise":
            self._raise(outcome, "")
        if self.options.on_nan == "stop" and self._ending != "stopped":
            self._ending = "stopped"
            say('training stops here, as on_nan="stop" asks')
        return self.options.on_nan == "stop"

    def _raise(self, outcome: Outcome, preamble: str) -> NoReturn:
        self._ending = "raised"
        incident = None
        with self._recording() as recorder:
            recorder.flush("raised")
            incident = self._incident(outcome.harm)
        if incident is None:
            raise NonFiniteError(preamble + printable(self._elsewhere))
        raise NonFiniteError(preamble + _message(incident), incident.origin)


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _restart_after_fork() -> None:
    """A child that records gets a stream of its own. The lock may have been copied while another thread held it."""
    for session in _sessions:
        session._lock, session._recorder = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)


def _message(incident: Incident) -> str:
    return "\n".join(
        [printable(incident.verdict), *explanation_lines(incident.origin, incident.facts, incident.advice)]
    )
