"""Runs one replica's part of a step again and leaves no trace: every variable has a stand-in, no update is applied,
no other replica or worker is asked for anything, and no random stream moves."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica, is_default


class Interruption(BaseException):
    """Leaves the user's step. It is no `Exception`, so that neither their code nor Keras catches it."""


class CannotRerun(Interruption):
    pass


class Sandbox(hooks.Listener):
    def __init__(self, replica: Replica, before: Mapping[int, tf.Tensor], device: str) -> None:
        """`before`: the values from before the step, by the `id` of their variable. Others are taken as they are."""
        self._replica = replica
        self._before = before
        self._device = device
        self._stand_ins: dict[int, tuple[tf.Variable, tf.Variable]] = {}

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with (
                hooks.listening(self),
                internals.separate_random_streams(),
                tf.summary.record_if(False),
                tf.device(self._device),
            ):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def on_variable(self, variable: tf.Variable) -> tf.Variable:
        if id(variable) not in self._stand_ins:
            # It shares the original's memory until the step writes to it.
            value = self._before.get(id(variable))
            stand_in = internals.new_variable(variable.value if value is None else lambda: value, self._device)
            self._stand_ins[id(variable)] = self._stand_ins[id(stand_in)] = (variable, stand_in)
            self.on_stand_in(variable, stand_in)
        return self._stand_ins[id(variable)][1]

    def on_stand_in(self, variable: tf.Variable, stand_in: tf.Variable) -> None:
        pass

    def on_merge(self, values: list[Any]) -> None:
        """These were to be assigned to a variable of all replicas."""

    def on_apply(self, proceed: Proceed, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return optimizer.iterations

    def on_function(self, proceed: Proceed, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return internals.call_body(function, args, kwargs)

    def on_next_batch(self, proceed: Proceed, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise CannotRerun("the step draws its own batch from an iterator; pass it the batch instead")

    def on_reduce(self, proceed: Proceed, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_default(strategy):
            return proceed(*args, **kwargs)
        raise Interruption

    def on_strategy_run(
        self, proceed: Proceed, strategy: Any, /, fn: Any, args: Any = (), kwargs: Any = None, **_: Any
    ) -> Any:
        args, kwargs = part_of(self._replica, (args, kwargs or {}))
        self.on_replica_start(fn, args, kwargs)
        if is_default(strategy):
            return fn(*args, **kwargs)
        with strategy.scope(), _LoneReplica(strategy, self._replica.index, self), tf.device(self._device):
            return fn(*args, **kwargs)

    def on_replica_start(self, fn: Any, args: Any, kwargs: Any) -> None:
        pass


def part_of(replica: Replica, nest: Any) -> Any:
    def part(value: Any) -> Any:
        shared_out = isinstance(value, tf.distribute.DistributedValues) and not isinstance(value, tf.Variable)
        return value.values[replica.index] if shared_out else value

    return tf.nest.map_structure(part, nest)


class _LoneReplica(tf.distribute.ReplicaContext):
    def __init__(self, strategy: tf.distribute.Strategy, index: int, rerun: Sandbox) -> None:
        super().__init__(strategy, index)
        self._rerun = rerun

    def merge_call(self, merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Replicas merge to assign a shared variable, and nothing in the same step depends on that.
        self._rerun.on_merge(tf.nest.flatten(args))
        return next(iter(args), None)

    def all_reduce(self, *args: Any, **kwargs: Any) -> Any:
        raise CannotRerun("the step needs a value from the other replicas, and a replay joins no collective")

    all_gather = all_reduce
