"""The learning rate of a step whose update went bad. A bad rate always spoils the weights, so it is read only then."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Optimizer, batch_counter, learning_rate_as_given
from tb_nanplugin._adapters.keras.names import Inventory, without_loss_scaler
from tb_nanplugin._adapters.keras.rates import schedule_frames
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.replay.sandbox import Sandbox, Scene
from tb_nanplugin._adapters.tensorflow.replay.tracer import OpTracer
from tb_nanplugin._adapters.tensorflow.screen.host import HostReadings
from tb_nanplugin._records.model import LEARNING_RATE, Replay
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._watch.protocol import Inquiry, Rerun
from tb_nanplugin._watch.replay.lineage import Site


@dataclass(frozen=True)
class BadRate:
    """A learning rate that was not finite, with what it takes to compute it again."""

    optimizer: Optimizer
    scene: Scene
    value: tf.Tensor

    def add_to(self, step: Step) -> None:
        """As one more reading, just before the weights in the order."""
        tensors, earlier = step.layout.tensors, replace(step)
        weight = next(tensor for tensor in tensors if tensor.role == "weight")
        readings = HostReadings()
        readings.add(LEARNING_RATE, "learning_rate", weight.device, self.value)
        own, position = readings.to_step(0), len(tensors)
        feeds = earlier.layout.feeds or dict
        tensor = replace(own.layout.tensors[0], order=weight.order - 1)
        step.layout = Layout([*tensors, tensor], lambda: {**feeds(), position: ()})
        step.magnitudes, step.kinds = np.append(step.magnitudes, np.nan), np.append(step.kinds, own.kinds)  # type: ignore[arg-type]
        step.measure = lambda at: own.measure(0) if at == position else earlier.measure(at)
        step.part = lambda at: None if at == position else earlier.part(at)

    def rerun(self, inquiry: Inquiry) -> Rerun:
        tracer = OpTracer(self.scene, inquiry, Inventory([]), Site(LEARNING_RATE, "update"), compiled=False)
        with tracer.tracing({}):
            tracer.found = blame_rate(tracer, self.optimizer)
        return Rerun(tracer.found, doubt=None if tracer.found else "its schedule may depend on Python state")


def find_bad_rate(watched: Watched, before: Mapping[int, tf.Tensor]) -> BadRate | None:
    scene = Scene(watched.variables.coordinator.device, before=with_counts(watched, before))
    for optimizer in map(without_loss_scaler, watched.optimizers.values()):
        with Sandbox(scene).isolated():
            rate = _rate_of(optimizer)
        if rate is not None and not tf.reduce_all(tf.math.is_finite(rate)):
            return BadRate(optimizer, scene, rate)
    return None


def blame_rate(tracer: OpTracer, optimizer: Optimizer) -> Replay | None:
    """Call it inside `tracer.tracing`."""
    with tracer.sites.inside(Site(LEARNING_RATE, "update")):
        values = tracer.values(_rate_of(optimizer := without_loss_scaler(optimizer)), screens=True)
    if (found := tracer.lineage.blame(values)) and found.op:
        return found
    for value in values:  # It was bad before TensorFlow saw it.
        frames = schedule_frames(learning_rate_as_given(optimizer))
        tracer.lineage.give(value, LEARNING_RATE, "learning_rate", frames=frames)
    return tracer.lineage.blame(values)


def with_counts(watched: Watched, before: Mapping[int, tf.Tensor]) -> dict[int, tf.Tensor]:
    """Adds the optimizers' counts from before a step that has updated, where those were not kept."""
    counts: dict[int, tf.Tensor] = {}
    for optimizer in watched.optimizers.values():
        parts = watched.variables.parts(batch_counter(without_loss_scaler(optimizer))).values()
        count = next((before[id(part)] for part in parts if id(part) in before), None)
        counts |= {id(part): part.read_value() - 1 if count is None else count for part in parts}
    return {**counts, **before}


def _rate_of(optimizer: Optimizer) -> tf.Tensor | None:
    if callable(rate := learning_rate_as_given(optimizer)):
        is_schedule = any(cls.__name__ == "LearningRateSchedule" for cls in type(rate).__mro__)
        rate = rate(batch_counter(optimizer)) if is_schedule else rate()
    rate = tf.convert_to_tensor(rate)
    return rate if rate.dtype.is_floating else None
