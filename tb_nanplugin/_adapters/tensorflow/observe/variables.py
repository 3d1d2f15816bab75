"""The models and optimizers under watch, with what the watcher keeps for them on the devices."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.names import (
    PHASE_OF_VARIABLE,
    Inventory,
    NamedVariable,
    dtype_name,
    is_float,
    slots_of,
)
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.replicas import backend_variable, local_replicas
from tb_nanplugin._adapters.tensorflow.replay.snapshots import Snapshots
from tb_nanplugin._records.measure import as_numeric, measure
from tb_nanplugin._records.model import Tensor
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._watch.session import Session


class Variables:
    def __init__(self, session: Session, models: Sequence[Any]) -> None:
        self.session = session
        self.models = models
        self.inventory = Inventory(models)
        self.variables: list[NamedVariable] = []
        self.optimizers: dict[int, Any] = {}
        self._strays: list[NamedVariable] = []
        self._by_id: dict[int, NamedVariable] = {}
        self._slots: dict[int, tuple[int, list[NamedVariable]]] = {}
        self._seen: set[int] = set()
        self._first_values: dict[int, Any] = {}
        self.refresh()
        self.replicas = local_replicas([named.variable for named in self.variables], models)
        self.snapshots = {replica: Snapshots(replica) for replica in self.replicas}
        self.keeps_weights: bool | None = None
        self.tick = 1
        """That of the next step; the replicas' own counters keep up with it."""

    def refresh(self) -> None:
        self.variables = [*self.inventory.variables(), *self._strays]
        self._by_id = {}
        for named in self.variables:
            variable = backend_variable(named.variable)
            copies = variable.values if isinstance(variable, tf.distribute.DistributedValues) else ()
            self._by_id |= dict.fromkeys(map(id, (named.variable, variable, *copies)), named)

    def named(self, variable: Any) -> NamedVariable | None:
        return self._by_id.get(id(variable)) or self._by_id.get(id(backend_variable(variable)))

    def adopt(self, variable: Any) -> NamedVariable:
        """A trained variable, which may belong to none of the models."""
        if self.named(variable) is None or self.named(variable).frozen:  # type: ignore[union-attr]
            self.refresh()
        if (named := self.named(variable)) is None:
            named = NamedVariable(getattr(variable, "path", variable.name).partition(":")[0], "weight", variable)
            self._strays.append(named)
            self.refresh()
        return named

    def with_role(self, role: str) -> list[NamedVariable]:
        """The floating-point ones that a step may change."""
        return [
            named for named in self.variables if named.role == role and not named.frozen and is_float(named.variable)
        ]

    def slots(self, optimizer: Any) -> list[NamedVariable]:
        count = len(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)
        if self._slots.get(id(optimizer), (None,))[0] != count:
            self._slots[id(optimizer)] = (count, slots_of(optimizer, self.variables))
        return self._slots[id(optimizer)][1]

    def decide_on_replay(self) -> bool:
        """Whether the weights are copied before a suspicious update. Settled once they are built."""
        if self.keeps_weights is None:
            self.keeps_weights = self.session.arms_replay(self._weight_bytes())
        return self.keeps_weights

    def _weight_bytes(self) -> int:
        weights = (backend_variable(named.variable) for named in self.with_role("weight"))
        return sum(math.prod(weight.shape) * weight.dtype.size for weight in weights)

    def current_value(self, variable: tf.Variable) -> np.ndarray | None:
        """None for a weight that was made during a trace: it has no value until that trace first runs."""
        with tf.init_scope():
            has_value = tf.raw_ops.VarIsInitializedOp(resource=variable.handle)
            value = variable.numpy() if has_value else self._first_values.get(id(variable))
        return None if value is None else as_numeric(value, variable.name)[0]

    def noting_first_values(self) -> contextlib.AbstractContextManager[None]:
        """For a layer that is built during a trace. Its buffers may start at ±Inf, which is no harm."""

        def create(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
            variable, initial = next_creator(**options), options.get("initial_value")
            if not variable.trainable and variable.dtype.is_floating and not tf.is_symbolic_tensor(initial):
                with tf.init_scope(), internals.separate_random_streams():
                    self._first_values[id(variable)] = initial() if callable(initial) else initial
            return variable

        return contextlib.nullcontext() if tf.executing_eagerly() else tf.variable_creator_scope(create)

    def mark_seen(self, variables: Iterable[NamedVariable]) -> None:
        self._seen.update(id(named.variable) for named in variables)

    def observe_unseen(self, variables: Iterable[NamedVariable]) -> None:
        """Tells the session what variables held before any watched step touched them."""
        tensors, measurements, replica = [], [], self.replicas[0]
        for named in variables:
            if id(named.variable) in self._seen or not is_float(named.variable):
                continue
            self._seen.add(id(named.variable))
            if (array := self.current_value(replica.own_copy(named.variable))) is None:
                continue
            phase = PHASE_OF_VARIABLE[named.role]
            tensors.append(Tensor(named.name, named.role, phase, replica.label, dtype_name(named.variable)))
            measurements.append(measure(array))
        if tensors:
            magnitudes = np.array([measurement.magnitude for measurement in measurements], np.float64)
            kinds = np.array([measurement.counts.kinds for measurement in measurements], np.uint8)
            self.session.observe_initial(
                Step(self.session.step, Layout(tensors), magnitudes, kinds, measurements.__getitem__)
            )

    def skip_ticks(self, steps: int) -> None:
        """After an exception nobody knows how far the devices came, so all start afresh."""
        self.tick += steps + 1
        for replica in self.replicas:
            replica.tick.assign(self.tick)
