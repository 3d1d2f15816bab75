"""What the watcher keeps on each of this process's replicas."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Variable
from tb_nanplugin._adapters.tensorflow import internals


class Flag:
    """A flag is true for the rest of the step in which it is set. It stores that tick, so it needs no clearing."""

    def __init__(self, replica: Replica) -> None:
        self._tick = replica.tick
        self.variable = replica.new_variable([], tf.int64, -1)

    def set_if(self, condition: Any) -> None:
        self.variable.assign(tf.where(condition, self._tick, self.variable))

    def is_set(self) -> tf.Tensor:
        return tf.equal(self.variable, self._tick)


class Replica:
    """A replica is one device for which the step is traced."""

    def __init__(self, index: int, device: str, labels: Sequence[str]) -> None:
        self.index = index
        self.device = device
        self.labels = labels
        """Of the devices that run its trace."""
        self.label = labels[0]
        self.tick = self.new_variable([], tf.int64, 1)
        """Counts the watched steps of both splits."""
        self.alarm = Flag(self)
        """Something has gone bad that was not bad in the step before."""

    def new_variable(self, shape: Sequence[int], dtype: tf.DType, value: int = 0) -> tf.Variable:
        return internals.new_variable(lambda: np.full(shape, value, dtype.as_numpy_dtype), self.device)

    def own_copy(self, variable: Variable) -> tf.Variable:
        """What this replica's trace uses of a Keras or TensorFlow variable."""
        variable = internals.backend_variable(variable)
        return variable.values[self.index] if isinstance(variable, tf.distribute.DistributedValues) else variable

    def parts(self, variable: Variable) -> list[tf.Variable]:
        """What the host sees of it, for each of `labels`."""
        return [self.own_copy(variable)]


class ReplicatedTrace(Replica):
    """This stands for all replicas of a strategy that traces the step once and names no device, as `TPUStrategy` does.

    Each of its variables has a part on every device, so the host tells the replicas apart when it reads them.
    """

    def __init__(self, strategy: tf.distribute.Strategy, labels: Sequence[str]) -> None:
        self._strategy = strategy
        super().__init__(0, strategy.extended.worker_devices[0], labels)

    def new_variable(self, shape: Sequence[int], dtype: tf.DType, value: int = 0) -> tf.Variable:
        def make() -> tf.Variable:
            initial, on_read = np.full(shape, value, dtype.as_numpy_dtype), tf.VariableSynchronization.ON_READ
            with self._strategy.scope():
                return tf.Variable(initial, trainable=False, name="tb_nanplugin", synchronization=on_read)

        with ThreadPoolExecutor(1) as thread:  # A new thread is in no trace and in no replica's context.
            return thread.submit(make).result()

    def own_copy(self, variable: Variable) -> tf.Variable:
        return internals.backend_variable(variable)

    def parts(self, variable: Variable) -> list[tf.Variable]:
        variable = self.own_copy(variable)
        is_distributed = isinstance(variable, tf.distribute.DistributedValues)
        return list(variable.values) if is_distributed else [variable] * len(self.labels)


def strategy_of(owners: Sequence[Any]) -> tf.distribute.Strategy | None:
    """That under which any of these variables or models was made, unless it is the default one."""
    strategies = (getattr(owner, "distribute_strategy", None) for owner in owners)
    return next((each for each in strategies if each is not None and not internals.is_default(each)), None)


def traces_once(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy)


def local_replicas(strategy: tf.distribute.Strategy | None, device: str) -> list[Replica]:
    """`device` is the only one where there is no strategy."""
    devices = strategy.extended.worker_devices if strategy else [device]
    labels = [device_label(device) for device in devices]
    if len(set(labels)) < len(labels):  # One process drives several machines, as in a TPU pod.
        labels = [f"task{tf.DeviceSpec.from_string(device).task}/{device_label(device)}" for device in devices]
    if strategy and traces_once(strategy):
        return [ReplicatedTrace(strategy, labels)]
    return [Replica(index, device, [labels[index]]) for index, device in enumerate(devices)]


def replica_here(replicas: Sequence[Replica]) -> Replica:
    """The one whose code is running, inside `strategy.run`."""
    return replicas[0] if len(replicas) == 1 else replicas[internals.replica_number() % len(replicas)]


def device_label(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type or 'CPU'}:{spec.device_index or 0}"
