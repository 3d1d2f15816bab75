"""One attempt of one process: the `Core` that an adapter reports to."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import uuid
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from tb_nanplugin._diagnosis.error import NonFiniteError
from tb_nanplugin._diagnosis.live import masks
from tb_nanplugin._diagnosis.live.drafts import is_unplaced
from tb_nanplugin._diagnosis.wording import printable
from tb_nanplugin._records import model
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._records.write.event_writer import EventWriter
from tb_nanplugin._watch.announcer import Announcer, message_for
from tb_nanplugin._watch.environment import launched_worker, library_versions
from tb_nanplugin._watch.guard import GuardRule
from tb_nanplugin._watch.log import Voice
from tb_nanplugin._watch.notes import NoteKeeper
from tb_nanplugin._watch.numbering import StepCounter
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.plain import plain_hparams
from tb_nanplugin._watch.protocol import Inquiry, Replayer, TrainingSetting
from tb_nanplugin._watch.recording.recorder import Outcome, Recorder
from tb_nanplugin._watch.replay.inquiry import SpellInquiry
from tb_nanplugin._watch.replay.policy import ReplayPolicy
from tb_nanplugin._watch.replay.time_limit import reserve_thread
from tb_nanplugin._watch.schedule import ReadingSchedule
from tb_nanplugin._watch.settings import setting_values

_HIDDEN_RESULT = (
    "a call returns no floating-point value and no loss, so a NaN inside it is not judged. Return the scores too"
)
_NOTED_STEPS = 64
"""Of the passing spells. A grave one always has its notes."""


class StopTraining(NonFiniteError):
    """This leaves a hand-written loop under `on_nan="stop"`. The `with` block of its own watcher swallows it."""

    session: Session | None = None


class Session:
    """A session writes the records, speaks, and applies `on_nan`. `protocol.Core` has its methods' contracts."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.closed = False
        self._voice = Voice()
        self._notes = NoteKeeper()
        self.steps = StepCounter(options.initial_step, self._notes)
        self.guard = GuardRule(options)
        self.replays = ReplayPolicy(options, self._voice)
        self.schedule = ReadingSchedule(options)
        self._announcer = Announcer(options.logdir)
        self._worker = launched_worker()
        self._id = uuid.uuid4().hex[:12]
        self._lock = threading.RLock()
        self._recorder: Recorder | None = None
        self._layouts: weakref.WeakKeyDictionary[Layout, Layout] = weakref.WeakKeyDictionary()
        self._noted_steps: dict[int, int | None] = {}
        """The steps whose notes are written, each with its bad micro-batch."""
        self.has_observed = False
        self._ending: model.Ending = "closed"
        self._pid = os.getpid()
        atexit.register(self.close)
        _sessions.add(self)

    def join(self, rank: int, ranks: int) -> None:
        self._worker = self._worker._replace(rank=rank, ranks=ranks)

    def describe(self, setting: TrainingSetting) -> None:
        with self._recording("the run's setting could not be recorded") as recorder:
            known = recorder.writer.log.setting.values
            given = setting_values(setting)
            if values := {key: given[key] for key in given if given[key] not in (None, known.get(key))}:
                recorder.add_record(model.Setting(values))

    def note(self, notes: Mapping[str, Any]) -> None:
        """For the current step."""
        with self._lock:
            self._notes.add(self.steps.current, self.steps.micro_batch, notes)
            if self.steps.current in self._noted_steps:
                self._write_notes(self.steps.current)

    def observe_initial(self, step: Step) -> None:
        self.guard.note_initial(step)
        with self._recording("the variables could not be recorded", step.number) as recorder:
            self._announce(recorder, recorder.add_initial(self._with_expected(step)), None)

    def observe(self, step: Step, replayer: Replayer | None = None) -> bool:
        outcome, self.has_observed = Outcome(), True
        with self._recording("a step could not be recorded", step.number) as recorder:
            self._announcer.introduce(step)
            if self.steps.follows_trainer:
                recorder.judge.leap_to(step.number)
            step = self._with_expected(step)
            if step.hides_result:
                self.narrow(_HIDDEN_RESULT)
            if step.results and step.kinds is not None:
                self._look_for_mask(recorder, step, replayer)
            outcome = recorder.add_step(step)
            if step.received:  # This stream alone would blame its own weights.
                if outcome.opened:
                    self.warn_once(self._elsewhere)
            elif outcome.opened:
                self._announce(recorder, outcome, replayer)
            elif outcome.harm is not None:
                self._announcer.remind(recorder.writer.log, outcome.harm, step.number)
        if self.replays.wanted:
            reserve_thread()  # By now the framework has started its own.
        self.guard.note_step(step, outcome.harm is not None)
        self.schedule.note_step(step, outcome.harm is not None)
        own = Outcome() if step.received else outcome
        if self.options.on_nan == "skip" and self.guard.gives_up:
            self._raise(own, f'on_nan="skip" gave up after {self.guard.lost_in_a_row} dropped steps in a row; ')
        # Workers validate apart, and one that left alone would make the others hang.
        if step.split == "validation" and self._worker.rank is not None:
            return False
        return (outcome.harm is not None or step.update == "dropped") and self._halt(own)

    def foresee(self, step: Step) -> SpellInquiry | None:
        with self._recording("a step could not be looked at before its update") as recorder:
            spell = recorder.foresee(self._with_expected(step)) if self.replays.wanted else None
            if spell and self.replays.has_room_for(spell):
                return self._inquiry(recorder, spell, recorder.judge.steps == 0)
        return None

    def replay_ahead(self, inquiry: Inquiry, replayer: Replayer) -> None:
        assert isinstance(inquiry, SpellInquiry)
        self.replays.replay_ahead(replayer, inquiry)

    def observe_logged(
        self, name: str, device: str, dtype: str, expected: int, step: int, seen: model.Measurement
    ) -> bool:
        """Like `observe`, for one tensor outside a watched step."""
        outcome, self.has_observed = Outcome(), True
        with self._recording("a tensor could not be recorded", step) as recorder:
            outcome = recorder.add_logged(name, device, dtype, expected | self.options.expected_in(name), step, seen)
            self._announce(recorder, outcome, None)
        return outcome.harm is not None and self._halt(outcome)

    def is_harmless(self, tensor: model.Tensor, kinds: int) -> bool:
        kinds &= ~self.options.expected_in(tensor.name)
        return not (self._recorder.judge.known.unmasked(tensor, kinds) if self._recorder else kinds)

    def await_validation(self) -> None:
        with self._recording("a validation batch could not be recorded") as recorder:
            recorder.await_validation(self.steps.current)

    def halt_with_others(self) -> bool:
        return self._halt(Outcome())

    def leave_loop(self) -> NoReturn:
        stop = StopTraining('on_nan="stop" ends the training; only `with watch(...)` can turn that into a normal end')
        stop.session = self
        raise stop

    def warn_once(self, message: str, topic: str | None = None) -> None:
        self._voice.warn_once(message, topic)

    def narrow(self, limit: str, topic: str | None = None) -> None:
        if self._voice.warn_once(limit, topic) and not self.closed:
            with self._recording("a note on what is not watched could not be recorded") as recorder:
                recorder.narrow(limit)

    def contained(self, consequence: str) -> contextlib.AbstractContextManager[None]:
        return self._voice.contained(consequence)

    def reading(self, consequence: str, number: int | None = None) -> contextlib.AbstractContextManager[None]:
        risk = f'. on_nan="{self.options.on_nan}" cannot act on what is not seen' if self.guard.is_on else ""
        return self._voice.contained(
            consequence, lambda: self._miss(self.steps.current if number is None else number), risk
        )

    def excuse_faults(self, reason: str) -> None:
        """Gives one warning in the place of all about faults."""
        self.narrow(reason)
        self._voice.is_excused = True

    def close(self, interrupted: bool = False) -> None:
        with self._lock:
            if self.closed:
                return
            if not (self.has_observed or interrupted) and os.getpid() == self._pid:
                self.narrow(
                    "no step was seen. Give watch the model and the optimizer that the loop uses, wrap the step "
                    "function in TensorFlow and JAX, and train before the watcher is closed"
                )
            self.closed = True
            atexit.unregister(self.close)
            if self._recorder is None:
                return
            with self.contained("the last records could not be written"):
                if self.guard.last_was_dropped and self._ending == "closed":
                    self._recorder.judge.end_after_drop(self.steps.current)
                self._recorder.close("interrupted" if interrupted and self._ending == "closed" else self._ending)

    @contextlib.contextmanager
    def _recording(self, consequence: str, number: int | None = None) -> Iterator[Recorder]:
        """With a `number`, a fault in the block means that this step is missed."""
        with self._lock:
            self._recorder = self._recorder or self._open_stream()
            with self.contained(consequence) if number is None else self.reading(consequence, number):
                yield self._recorder

    def _open_stream(self) -> Recorder:
        sink = EventWriter(self.options.logdir, self._worker.rank, self.warn_once)
        self._announcer.attempt = lambda: sink.predecessors + 1
        recorder = Recorder(
            sink,
            self._worker,
            on_nan=self.options.on_nan,
            capsule=self.options.capsule,
            session=self._id,
            gaps=sink.gaps,
            file_stamp=lambda: sink.stamp,
            voice=self._voice,
        )
        recorder.add_record(model.Setting(library_versions(), plain_hparams(self.options.hparams)))
        return recorder

    def _miss(self, number: int) -> None:
        self.has_observed = True
        if not self.closed:
            with self._recording("a missed step could not be recorded") as recorder:
                recorder.miss(number)

    def _with_expected(self, step: Step) -> Step:
        if not self.options.expected:
            return step
        if (layout := self._layouts.get(step.layout)) is None:
            tensors = [replace(t, expected=t.expected | self.options.expected_in(t.name)) for t in step.layout.tensors]
            layout = self._layouts[step.layout] = Layout(tensors, step.layout.feeds)
        return replace(step, layout=layout)

    @property
    def _elsewhere(self) -> str:
        return f"a step was harmful on another worker; `tb-nanplugin report {self.options.logdir}` says where"

    def _announce(self, recorder: Recorder, outcome: Outcome, replayer: Replayer | None) -> None:
        for spell in outcome.opened:
            if is_unplaced(spell):  # A fault that does not come again can only be caught in the act.
                self.schedule.read_everything()
            is_news = self._announcer.is_news(spell)
            has_room = is_news or len(self._noted_steps) < _NOTED_STEPS
            if spell.split == "train" and spell.step not in self._noted_steps and has_room:
                self._noted_steps[spell.step] = spell.part.micro_batch if spell.part else None
                self._write_notes(spell.step)
            elif spell.split == "validation" and spell.batch and is_news:
                self._write_notes(spell.step, spell.batch)
            if not is_news:
                continue
            if replayer and self.replays.wanted and not spell.inherited:
                inquiry = self._inquiry(recorder, spell, recorder.judge.steps <= 1)
                recorder.add_record(replay := self.replays.replay(replayer, inquiry))
                if replay.outcome == "differs":
                    self.schedule.read_everything()
            with self.contained("a verdict's text could not be made"):
                self._announcer.announce(recorder.writer.log, spell)

    def _look_for_mask(self, recorder: Recorder, step: Step, replayer: Replayer | None) -> None:
        if draft := recorder.judge.untried_mask(step):
            is_first_call = not recorder.coverage.calls
            if self.replays.finds_mask(replayer, self._inquiry(recorder, draft, is_first_call), is_first_call):
                recorder.judge.accept_mask(step)

    def _inquiry(self, recorder: Recorder, spell: model.Spell, is_first_step: bool) -> SpellInquiry:
        def standing(name: str, role: model.Role, kinds: int) -> masks.Standing:
            known = self.options.expected_in(name) | recorder.judge.known.under_name(name, role)
            known |= kinds if recorder.judge.held_before(spell.id, name, role) else 0
            return masks.standing(role, kinds, known, is_first_step)

        return SpellInquiry(spell, standing)

    def _write_notes(self, step: int, call: int | None = None) -> None:
        with self._recording("the notes could not be recorded") as recorder:
            keeper = self._notes
            if (
                notes := keeper.record_for_call(step, call)
                if call
                else keeper.record_for(step, self._noted_steps[step])
            ):
                recorder.add_record(notes)

    def _halt(self, outcome: Outcome) -> bool:
        if self.options.on_nan == "raise":
            self._raise(outcome, "")
        if self.options.on_nan == "stop":
            self._ending = "stopped"
            self.warn_once('training stops here, as on_nan="stop" asks')
        return self.options.on_nan == "stop"

    def _raise(self, outcome: Outcome, preamble: str) -> NoReturn:
        self._ending = "raised"
        incident = None
        with self._recording("the last records could not be written") as recorder:
            recorder.flush("raised")
            incident = self._announcer.incident_of(recorder.writer.log, outcome.harm)
        if incident:
            raise NonFiniteError(preamble + message_for(incident), incident.origin)
        unknown = "a step was harmful, but it could not be recorded"
        raise NonFiniteError(preamble + printable(unknown if self._worker.rank is None else self._elsewhere))


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _restart_after_fork() -> None:
    """A child that records gets a stream of its own. The lock may have been copied while another thread held it."""
    for session in _sessions:
        session._lock, session._recorder = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
