"""What the watcher keeps on each of this process's replicas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals


class Flag:
    """True for the rest of the step in which it is set. It stores that step's tick, so it needs no clearing."""

    def __init__(self, replica: Replica) -> None:
        self._tick = replica.tick
        self.variable = replica.new_variable([], tf.int64, -1)

    def set_if(self, condition: Any) -> None:
        self.variable.assign(tf.where(condition, self._tick, self.variable))

    def is_set(self) -> tf.Tensor:
        return tf.equal(self.variable, self._tick)


class Replica:
    def __init__(self, strategy: tf.distribute.Strategy | None, index: int, device: str) -> None:
        self.strategy = strategy
        self.index = index
        self.device = device
        self.label = _label(device)
        self.tick = self.new_variable([], tf.int64, 1)
        """Counts the watched steps of both splits."""
        self.alarm = Flag(self)
        """Something has gone bad that was not bad in the step before."""
        self.harmed = Flag(self)
        self.dropped = Flag(self)

    def new_variable(self, shape: Sequence[int], dtype: tf.DType, value: int = 0) -> tf.Variable:
        return internals.new_variable(lambda: tf.cast(tf.fill(shape, value), dtype), self.device)

    def own_copy(self, variable: Any) -> tf.Variable:
        """This replica's component of a Keras or TensorFlow variable."""
        variable = backend_variable(variable)
        return variable.values[self.index] if isinstance(variable, tf.distribute.DistributedValues) else variable


def backend_variable(variable: Any) -> Any:
    """The TensorFlow variable behind a Keras 3 variable or an autocasting one of Keras 2."""
    # The public `value` gives a cast copy inside a mixed-precision layer.
    return vars(variable).get("_value", vars(variable).get("_variable", variable))


def local_replicas(variables: Sequence[Any], models: Sequence[Any]) -> list[Replica]:
    owners = [*map(backend_variable, variables[:1]), *models]
    strategies = [owner.distribute_strategy for owner in owners if hasattr(owner, "distribute_strategy")]
    strategy = next((s for s in strategies if s is not None and not is_default(s)), None)
    if strategy is not None:
        return [Replica(strategy, index, device) for index, device in enumerate(strategy.extended.worker_devices)]
    return [Replica(None, 0, backend_variable(variables[0]).device if variables else tf.zeros([]).device)]


def replica_here(replicas: Sequence[Replica]) -> Replica:
    """The one whose code is running, inside `strategy.run`."""
    label = _label(tf.identity(0.0).device) if len(replicas) > 1 else ""
    return next((replica for replica in replicas if replica.label == label), replicas[0])


def is_default(strategy: tf.distribute.Strategy) -> bool:
    return type(strategy).__name__.startswith("_DefaultDistributionStrategy")


def _label(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type or 'CPU'}:{spec.device_index or 0}"
