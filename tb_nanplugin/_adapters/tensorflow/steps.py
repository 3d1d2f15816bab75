"""Runs a watched function and hands its steps to the core."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.fit import FitHooks
from tb_nanplugin._adapters.keras.names import metrics_in
from tb_nanplugin._adapters.tensorflow.names import named_leaves, positions_of
from tb_nanplugin._adapters.tensorflow.observe.carried import SLOT_PERIOD
from tb_nanplugin._adapters.tensorflow.observe.observer import StepObserver
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.replay.inquest import RaisedSteps, comes_from_a_check
from tb_nanplugin._adapters.tensorflow.replay.rates import BadRate, find_bad_rate
from tb_nanplugin._adapters.tensorflow.replay.replayer import StepReplayer, scene_of
from tb_nanplugin._adapters.tensorflow.replay.sandbox import StepCall
from tb_nanplugin._adapters.tensorflow.screen.board import micro_batch_of
from tb_nanplugin._adapters.tensorflow.setting import describe_tensorflow
from tb_nanplugin._records.model import BatchPart, Split
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.protocol import NonFiniteError, describe_error

END_OF_DATA = (StopIteration, tf.errors.OutOfRangeError)


@dataclass
class Ran:
    """The outcome of one call."""

    result: Any
    call: StepCall
    """Of its last step, which is the only one that can have raised the alarm."""
    steps: int = 1
    dropped: bool = False


class StepReporter:
    """The reporter of one watched function numbers its steps, has the forbidden ones undone, and hands them over."""

    def __init__(
        self, variables: Variables, fit: FitHooks, name: str, compiled: bool, rows: int = 1, split: Split | None = None
    ) -> None:
        """With no `split`, a step is one of training if it takes a gradient or writes a weight."""
        self.watched = Watched(variables, rows, compiled, name)
        self.watched.trains = split == "train"
        self.stopped = False
        self._variables, self._core = variables, variables.core
        self._fit = fit
        self._rows = rows
        self._split = split
        self._raised = RaisedSteps(self.watched)
        self._is_opaque = False
        self._described: set[Split] = set()
        self._slots_read_at: int | None = None
        self._next_tick = 0
        self._rate: BadRate | None = None
        self._bad_weights = 0
        """How many the last step has left."""

    def run(self, call: StepCall, watched: Callable[[], Ran], plain: Callable[[], Any]) -> Ran:
        """Calls `watched`, or from the first time that only it fails, `plain`. Raises what `on_nan` raises."""
        variables = self._variables
        if not variables.is_watched:
            return Ran(plain(), call)
        self._prepare()
        variables.is_in_step, self.watched.draws.inputs = True, lambda: call.part(0).inputs()
        try:
            ran = self._run_opaque(call, plain) if self._is_opaque else self._run_watched(call, watched, plain)
        except BaseException as error:
            try:
                if _ended_a_step(error, call):
                    with contextlib.suppress(NonFiniteError):  # The user's own exception ends the loop, or not.
                        self._report_raised(error, call)
            finally:
                variables.skip_ticks(self._rows)  # Nobody knows how far the devices came.
            raise
        finally:
            variables.is_in_step, self.watched.draws.inputs = False, dict
            variables.has_trained |= self.watched.trains
        self._report(ran)
        return ran

    def _prepare(self) -> None:
        variables = self._variables
        if not self._next_tick:
            self._fit.start_counting()
            variables.add_optimizers(self._fit.optimizers)
        if variables.is_traced_once and self._next_tick != variables.tick:  # Keras does not count the coordinator's.
            variables.skip_ticks()
        if self.watched.undo:
            with self._core.reading("on_nan cannot undo a step, since the variables could not be kept"):
                self.watched.undo.begin()

    def _run_watched(self, call: StepCall, watched: Callable[[], Ran], plain: Callable[[], Any]) -> Ran:
        traces = self.watched.traces
        try:
            return watched()
        except Exception as error:
            if self.watched.traces == traces or isinstance(error, END_OF_DATA) or comes_from_a_check(error):
                raise
            reason = describe_error(error)
        # A new trace has failed. If the fault is the user's own, the plain step raises it, free of our frames.
        self._variables.skip_ticks(self._rows)
        ran = self._run_opaque(call, plain)
        self._is_opaque = True
        guard = ", and on_nan undoes only the variables of the model and the optimizer" * self._core.guard.is_on
        self._core.narrow(
            f"only the inputs, results and variables of this step are watched{guard}: "
            f"it does not run with the screening inside ({reason})"
        )
        return ran

    def _run_opaque(self, call: StepCall, plain: Callable[[], Any]) -> Ran:
        watched, variables = self.watched, self._variables
        with watched.our_ops():
            variables.refresh()
            watched.begin()
            for metric in metrics_in(variables.models):
                watched.note_metric(metric)
            for optimizer in list(variables.optimizers.values()):
                watched.note_optimizer(optimizer)
            watched.keep(named.variable for named in variables.with_role("weight"))
        result, has_logs = plain(), self._split is not None and not watched.predicts
        for replica in [variables.coordinator] if variables.is_traced_once else variables.replicas:
            StepObserver(watched, replica).survey(call.on(replica).inputs(), result, logs=has_logs)
        variables.advance_ticks()
        return Ran(result, call)

    def _report(self, ran: Ran) -> None:
        variables = self._variables
        ticks = range(variables.tick, variables.tick + ran.steps)
        variables.tick = self._next_tick = ticks.stop
        fetched: dict[Any, Any] = {}
        for tick in ticks:
            step, call = None, ran.call if tick == ticks[-1] else None
            with self._core.reading("a step could not be read"):
                step = self.watched.board.read(tick, fetched)
                step.split = self._split or step.split
            if step and step.split == "train":
                with self._core.contained("the learning rate of a bad step could not be read"):
                    self._read_rate(step, tick, call is not None)
            if call and self.watched.undo:
                ran.dropped = self._guard(step, with_workers=self.watched.trains)
                self._bad_weights *= not ran.dropped
            if self._hand_over(step, tick, call):
                self.stopped = True
                self._fit.stop()

    def _read_rate(self, step: Step, tick: int, is_latest: bool) -> None:
        tensors, earlier = step.layout.tensors, self._bad_weights
        self._rate, self._bad_weights = None, sum(tensors[at].role == "weight" for at in step.bad_positions())
        if self._bad_weights > earlier and is_latest:
            before = scene_of(self.watched, self._variables.replicas[0], tick).before
            self._rate = find_bad_rate(self.watched, before)
            if self._rate:
                self._rate.add_to(step)

    def _report_raised(self, error: BaseException, call: StepCall) -> None:
        variables, step = self._variables, None
        with self._core.reading("a step that raised an exception could not be read"):
            done = int(variables.tick_variables()[0]) - variables.tick if self._rows > 1 else 0
            for tick in range(variables.tick, variables.tick + done):
                self._hand_over(replace(self.watched.board.read(tick, {}), split=self._usual_split()), tick, None)
            variables.tick += done
            step = self._raised.read(error, None if done else call, variables.tick)
            step.raised, step.split = describe_error(error), self._usual_split(step.split == "train")
            if self.watched.undo:
                self._guard(step, with_workers=False)
        self._hand_over(step, variables.tick, None if step is None or done else call)

    def _guard(self, step: Step | None, with_workers: bool) -> bool:
        dropped = False
        with self._core.reading("on_nan could not undo a step"):
            dropped = self.watched.undo.drop_if_forbidden(step, with_workers)  # type: ignore[union-attr]
        if dropped and not (step and step.raised):
            self._variables.skip_ticks()
        return dropped

    def _hand_over(self, step: Step | None, tick: int, call: StepCall | None) -> bool:
        """Returns whether to stop. `call` is None if the step's batch is gone."""
        split = step.split if step else self._usual_split()
        number, position = self._core.steps.take(split), self._fit.next_batch(split)
        if step is None:
            return False
        step.number, (step.epoch, step.batch) = number, position
        if split not in self._described:
            self._described.add(split)
            with self._core.contained("the run's setting could not be read"):
                self._core.describe(describe_tensorflow(self.watched, step))
        if self.watched.samples_slots and tick % SLOT_PERIOD == 1 and split == "train":
            step.slots_clean_at, self._slots_read_at = self._slots_read_at, number
        if results := self.watched.results:
            tensors = enumerate(step.layout.tensors)
            step.results = [
                at for at, each in tensors if each.role == "output" and (each.name, each.occurrence) in results
            ]
        if step.kinds is None:
            return self._core.observe(step)
        self._add_details(step, call)
        return self._core.observe(step, StepReplayer(self.watched, call, tick, self._rate) if call else None)

    def _add_details(self, step: Step, call: StepCall | None) -> None:
        tensors, of_device = step.layout.tensors, step.part

        def part(position: int) -> BatchPart | None:
            found = of_device(position)
            given = dict(named_leaves("", call.inputs())).get(tensors[position].name) if call else None
            if found is None or isinstance(given, tf.SparseTensor | tf.RaggedTensor):  # Its stored values have no rows.
                return found and BatchPart()
            if call and step.results:
                found = replace(found, positions=positions_of(call.part(0).inputs()))
            if not self.watched.splits_batch:
                found = replace(found, first_row=0, whole_rows=found.rows)
            if (share := micro_batch_of(step, position, found)) or self._split is None:
                return share or found
            index = self._variables.labels.index(tensors[position].device) if self.watched.splits_batch else 0
            return self._fit.locate(found, step.split, (step.epoch, step.batch), call and call.part(index).args[0])

        step.part = part
        if not self._is_opaque:
            step.is_constant = lambda position: tensors[position].name not in self._variables.changed

    def _usual_split(self, trains: bool = False) -> Split:
        return self._split or ("train" if trains or self.watched.trains else "validation")


def _ended_a_step(error: BaseException, call: StepCall) -> bool:
    """A `tf.function` that raises anything but an op's error has not begun to run."""
    is_fault = isinstance(error, tf.errors.OpError if call.traced else Exception)
    return is_fault and not isinstance(error, (*END_OF_DATA, NonFiniteError))
