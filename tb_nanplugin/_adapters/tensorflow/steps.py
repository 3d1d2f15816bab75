"""Runs a watched function and hands its steps to the session."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.fit import FitHooks, describe_keras
from tb_nanplugin._adapters.tensorflow.observe.carried import SLOT_PERIOD
from tb_nanplugin._adapters.tensorflow.observe.observer import StepObserver, Watched
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.replay.replayer import StepCall, replay_step
from tb_nanplugin._adapters.tensorflow.screen.board import Board
from tb_nanplugin._records.model import Split
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.log import describe_error


@dataclass
class Ran:
    """The outcome of one call."""

    result: Any
    call: StepCall
    """Of its last step, which is the only one that can have raised the alarm."""
    steps: int = 1


class StepReporter:
    def __init__(
        self, subject: Variables, fit: FitHooks, compiled: bool, rows: int = 1, split: Split | None = None
    ) -> None:
        """With no `split`, a step is one of training if it takes a gradient."""
        self.watched = Watched(subject, Board(rows))
        self.stopped = False
        self._subject = subject
        self._fit = fit
        self._compiled = compiled
        self._rows = rows
        self._split = split
        self._opaque = False
        self._described = False

    def run(self, watched: Callable[[], Ran], plain: Callable[[], Ran]) -> Ran:
        """Calls `watched`, or from the first time that only it fails, `plain`. Raises what `on_nan` raises."""
        subject, session = self._subject, self._subject.session
        if session.closed:
            return plain()
        self._fit.start_counting()
        try:
            ran = self._run_opaque(plain) if self._opaque else self._run_watched(watched, plain)
        except BaseException:
            subject.skip_ticks(self._rows)
            raise
        ticks, subject.tick = range(subject.tick, subject.tick + ran.steps), subject.tick + ran.steps
        steps: list[Step] = []
        with session.contained("a step could not be read"):
            steps = self.watched.board.read(ticks)
            if not self._described:
                self._describe(steps[0])
        for tick, step in zip(ticks, steps, strict=False):
            step.split = self._split or step.split
            step.number = session.step
            step.epoch, step.batch = self._fit.next_batch(step.split)
            if self.watched.history.samples_slots and tick % SLOT_PERIOD == 1 < tick:
                step.slots_clean_at = max(0, step.number - SLOT_PERIOD)
            replay = functools.partial(replay_step, self.watched, ran.call, tick, self._compiled)
            session.step += step.split == "train"
            if session.observe(step, replay if tick == ticks[-1] else None):
                self.stopped = True
                self._fit.stop()
        return ran

    def _run_watched(self, watched: Callable[[], Ran], plain: Callable[[], Ran]) -> Ran:
        traces = self.watched.traces
        try:
            return watched()
        except Exception as error:
            if self.watched.traces == traces or isinstance(error, StopIteration | tf.errors.OutOfRangeError):
                raise
            reason = describe_error(error)
        # A new trace has failed. If the fault is the user's own, the plain step raises it, free of our frames.
        self._subject.skip_ticks(self._rows)
        ran = self._run_opaque(plain)
        self._opaque = True
        guard = ", and on_nan cannot keep a step out" * self._subject.session.options.guards
        self._subject.session.warn_once(
            f"only the inputs, results and variables of this step are watched{guard}: "
            f"it does not run with the screening inside ({reason})"
        )
        return ran

    def _run_opaque(self, plain: Callable[[], Ran]) -> Ran:
        ran = plain()
        history, replica = self.watched.history, self._subject.replicas[0]
        history.trains |= self._split == "train"
        StepObserver(self.watched, replica).survey(ran.call.inputs(), ran.result, logs=self._split is not None)
        advance_ticks(self._subject)
        return ran

    def _describe(self, step: Step) -> None:
        self._described = True
        subject, replica = self._subject, self._subject.replicas[0]
        replicas = replica.strategy.num_replicas_in_sync if replica.strategy else 1
        setting = describe_keras(subject.models, list(subject.optimizers.values())) | _describe_device(replica.label)
        setting |= {"framework": "tensorflow", "devices": len(subject.replicas), "replicas": replicas}
        if (self._split or step.split) == "train":
            setting |= {"compiled": self._compiled, "batch_size": step.batch_size and step.batch_size * replicas}
            if subject.session.options.guards and not self.watched.history.optimizers and not self._opaque:
                subject.session.warn_once("this step calls no Keras optimizer, so on_nan cannot keep its update out")
        subject.session.describe(setting)


def advance_ticks(subject: Variables) -> None:
    for replica in subject.replicas:
        replica.tick.assign_add(1, read_value=False)


def _describe_device(label: str) -> dict[str, Any]:
    kind = label.partition(":")[0]
    if kind != "GPU":
        return {"device_kind": kind}
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    build = tf.sysconfig.get_build_info()
    driver = (
        f"CUDA {build.get('cuda_version')}, cuDNN {build.get('cudnn_version')}" if build.get("is_cuda_build") else None
    )
    return {"device_kind": details.get("device_name", kind), "driver": driver}
