"""Keeps variables as they were before a step, for its replay. The copy is made only in a step that raised the alarm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.replicas import Flag, Replica
from tb_nanplugin._adapters.tensorflow.screen.branches import seldom


class SpareVariables:
    """These hold the variables' earlier values. A variable has one copy, however many functions save it."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[tf.Variable, tf.Variable]] = {}

    def __getitem__(self, key: int) -> tf.Variable:
        return self._copies[key][1]

    def of(self, variable: tf.Variable) -> tf.Variable:
        if id(variable) not in self._copies:
            shape = variable.shape
            lengths = [length or 0 for length in shape] if shape.rank is not None else []
            copy = internals.new_variable(lambda: tf.zeros(lengths, variable.dtype), variable.device, shape)
            self._copies[id(variable)] = (variable, copy)
        return self[id(variable)]


class Snapshots:
    """These are the snapshots of one replica, where no guard keeps the variables at every step."""

    def __init__(self, replica: Replica, copies: SpareVariables) -> None:
        self._replica = replica
        self._copies = copies
        self._saved: dict[tuple[int, ...], Flag] = {}
        self._gradients: dict[tuple[int, ...], Flag] = {}

    def save_if_alarmed(self, variables: Sequence[tf.Variable], values: Sequence[tf.Tensor] | None = None) -> None:
        """Saves `values`, or else what the variables hold now. Only a step's first call for them counts."""
        if not variables:
            return
        key = tuple(map(id, variables))
        if key not in self._saved:
            self._saved[key] = Flag(self._replica)
        saved, copies = self._saved[key], [self._copies.of(variable) for variable in variables]

        args = copies, list(variables if values is None else values), saved.variable, self._replica.tick
        due = self._replica.alarm.is_set() & ~saved.is_set()
        if values is not None or not internals.tracing_for_xla():
            seldom(due, _save, *args, otherwise=False)
            return
        # XLA would turn so plain a branch into a select, which copies at every step. A loop it leaves alone.
        tf.while_loop(lambda due: due, lambda due: [_save(*args)], [due])
        internals.order_before_later_writes([*copies, *variables])

    def save_gradients_if_alarmed(self, weights: Sequence[tf.Variable], gradients: Sequence[Any]) -> None:
        """After the update. An alarm that came too late to save the weights saves these in their place."""
        key = tuple(map(id, weights))
        if key not in self._gradients:
            self._gradients[key] = Flag(self._replica)
        due = self._replica.alarm.is_set()
        for earlier, saved in self._saved.items():
            due = due if set(key).isdisjoint(earlier) else due & ~saved.is_set()
        copies = [self._copies.of(weight) for weight in weights]
        parts = [(each.values, each.indices) if isinstance(each, tf.IndexedSlices) else (each,) for each in gradients]
        args = copies, parts, self._gradients[key].variable, self._replica.tick
        if internals.tracing_for_xla():
            tf.while_loop(lambda due: due, lambda due: [_save_gradients(*args)], [due])
        else:
            seldom(due, _save_gradients, *args, otherwise=False)

    def saved_at(self, tick: int) -> dict[int, tf.Tensor]:
        """By the `id` of the variable."""
        return self._held(self._saved, tick)

    def gradients_at(self, tick: int) -> dict[int, tf.Tensor]:
        """By the `id` of the weight."""
        return self._held(self._gradients, tick)

    def _held(self, flags: Mapping[tuple[int, ...], Flag], tick: int) -> dict[int, tf.Tensor]:
        keys = [key for key, saved in flags.items() if saved.variable.numpy() == tick]
        return {variable: self._copies[variable].read_value() for key in keys for variable in key}


def _save(copies: Sequence[tf.Variable], values: Sequence[Any], saved_at: tf.Variable, tick: tf.Variable) -> tf.Tensor:
    # Read inside the branch: a read that outlives the update makes TensorFlow copy the weight at every step.
    for copy, value in zip(copies, values, strict=True):
        copy.assign(value, read_value=False)
    saved_at.assign(tick, read_value=False)
    return tf.constant(False)


def _save_gradients(copies: Sequence[tf.Variable], parts: Sequence[Any], *flag: tf.Variable) -> tf.Tensor:
    """A sparse one is given as its values and indices."""
    dense = [
        tf.math.unsorted_segment_sum(*part, copy.shape[0]) if len(part) == 2 else part[0]
        for copy, part in zip(copies, parts, strict=True)
    ]
    return _save(copies, dense, *flag)


def when(condition: tf.Tensor, action: Callable[[], object]) -> None:
    def act() -> bool:
        action()
        return True

    tf.cond(condition, act, lambda: False)
