"""What one replica carries from step to step: screened after it, saved for a replay, restored on a drop."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.names import NamedVariable, dtype_name, is_float, variables_of_metric
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.replay.snapshots import when
from tb_nanplugin._adapters.tensorflow.screen.counting import flatten
from tb_nanplugin._adapters.tensorflow.screen.scopes import GraphScope, current_graph
from tb_nanplugin._records.model import Phase

SLOT_PERIOD = 16
"""Large slots are most of what there is to screen. Those of Keras's optimizers cannot go bad unless a gradient is
huge or a weight goes bad with them, so they are screened in such steps, and otherwise only this often."""
_LARGE_SLOTS = 1 << 18
_HUGE_GRADIENT_SCREEN = 1e30
_SMALL_VARIABLE = 1 << 20

UNREPEATABLE_OPS = {
    "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomGamma", "RandomPoissonV2",
    "RandomShuffle", "Multinomial", "ParameterizedTruncatedNormal", "PyFunc", "EagerPyFunc",
}  # fmt: skip


@dataclass
class CarriedHistory:
    """What earlier traces and calls of a function have shown, since a cached trace shows nothing again."""

    trains: bool = False
    samples_slots: bool = False
    repeatable: bool = True
    optimizers: dict[int, Any] = field(default_factory=dict)
    metrics: dict[int, Any] = field(default_factory=dict)
    others: dict[Replica, dict[int, tf.Variable]] = field(default_factory=dict)
    """Counters, generators and whatever else the step uses that no model owns."""
    bad_state: dict[Replica, tf.Variable] = field(default_factory=dict)

    def note_graph(self, graph: tf.Graph | None) -> None:
        if graph is not None and any(op.type in UNREPEATABLE_OPS for op in graph.get_operations()):
            self.repeatable = False


class Carried:
    """Made at the start of a step, where it reads what must be known from before."""

    def __init__(self, subject: Variables, replica: Replica, history: CarriedHistory) -> None:
        self._subject = subject
        self._replica = replica
        self._history = history
        self._options = subject.session.options
        self._graph = current_graph()
        self._before: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
        if self._graph is not None:
            subject.refresh()
        optimizers = list(subject.optimizers.values())
        subject.observe_unseen([*subject.variables, *(slot for each in optimizers for slot in subject.slots(each))])
        for metric in list(history.metrics.values()):
            self.add_metric(metric)
        state = [named.variable for named in subject.variables if named.role == "state"]
        counters = [getattr(getattr(each, "inner_optimizer", each), "_iterations", None) for each in optimizers]
        for variable in (*state, *counters, *history.others.get(replica, {}).values()):
            if variable is not None:
                self._remember(replica.own_copy(variable))

    def add_metric(self, metric: Any) -> None:
        self._history.metrics[id(metric)] = metric
        variables = variables_of_metric(metric)
        self._subject.observe_unseen(variables)
        for named in variables:
            self._remember(self._replica.own_copy(named.variable))

    def add_variable(self, variable: tf.Variable) -> None:
        """The step is about to use it."""
        if id(variable) in self._before or self._subject.named(variable):
            return
        if variable.shape.is_fully_defined() and math.prod(variable.shape) <= _SMALL_VARIABLE:
            self._history.others.setdefault(self._replica, {})[id(variable)] = variable
            self._remember(variable)

    def before_update(self, weights: Sequence[NamedVariable]) -> None:
        """The gradients of `weights` are screened. This is the last moment at which they are as the step found them."""
        keeps_weights = not self._options.guards and self._subject.decide_on_replay()
        if keeps_weights or self._options.guards:
            self._check_state()
        if keeps_weights:
            copies = [self._replica.own_copy(weight.variable) for weight in weights]
            self._subject.snapshots[self._replica].save_if_alarmed(copies)

    def finish(
        self,
        add: Callable[[list[NamedVariable], Phase], None],
        scope_here: Callable[[], contextlib.AbstractContextManager[None]],
        scope: GraphScope,
        logs: Sequence[tuple[str, tf.Tensor]],
    ) -> None:
        subject, history = self._subject, self._history
        metrics = [named for metric in history.metrics.values() for named in variables_of_metric(metric)]
        slots = [slot for optimizer in history.optimizers.values() for slot in subject.slots(optimizer)]
        history.samples_slots = bool(scope.gradient_screens) and _may_sample(slots, list(history.optimizers.values()))
        if history.trains:
            add(subject.with_role("weight") + ([] if history.samples_slots else slots), "update")
        if history.samples_slots:
            scope.flush()
            huge = ~(tf.reduce_sum(tf.concat(scope.gradient_screens, 0)) < _HUGE_GRADIENT_SCREEN)

            def add_slots() -> None:
                with scope_here():
                    add(slots, "update")

            when(huge | self._replica.alarm.is_set() | (self._replica.tick % SLOT_PERIOD == 1), add_slots)
        add(subject.with_role("state"), "state")
        add([named for named in metrics if is_float(named.variable)], "metric")
        add([NamedVariable(name, "metric", value) for name, value in logs], "metric")
        scope.flush()

        if self._options.guards and history.trains:
            self._restore_if_dropped([*subject.with_role("state"), *metrics])
        if self._options.replay is not False and self._before:
            subject.snapshots[self._replica].save_if_alarmed(*zip(*self._before.values(), strict=True))

    def _remember(self, variable: tf.Variable) -> None:
        needed = self._options.guards or self._options.replay is not False
        if needed and id(variable) not in self._before and current_graph() is self._graph and variable.dtype.is_numeric:
            self._before[id(variable)] = (variable, variable.read_value())

    def _check_state(self) -> None:
        """The forward pass has updated the state by now, and may have spoiled it with everything else finite."""
        state = [self._replica.own_copy(named.variable) for named in self._subject.with_role("state")]
        if not (state := [variable for variable in state if math.prod(variable.shape) <= _SMALL_VARIABLE]):
            return
        if self._replica not in self._history.bad_state:
            values = [value for value in map(self._subject.current_value, state) if value is not None]
            initial = sum(np.count_nonzero(~np.isfinite(value)) for value in values)
            self._history.bad_state[self._replica] = self._replica.new_variable([], tf.int64, int(initial))
        flat = tf.concat([flatten(variable) for variable in state], 0)
        known, bad = self._history.bad_state[self._replica], tf.math.count_nonzero(~tf.math.is_finite(flat))
        worse = bad > known
        self._replica.alarm.set_if(worse)
        self._replica.harmed.set_if(worse)
        known.assign(tf.minimum(known, bad) if self._options.guards else bad)  # A guard will undo the damage.

    def _restore_if_dropped(self, variables: Sequence[NamedVariable]) -> None:
        copies = [id(self._replica.own_copy(named.variable)) for named in variables]
        if restorable := [self._before[copy] for copy in copies if copy in self._before]:
            when(self._replica.dropped.is_set(), lambda: [variable.assign(value) for variable, value in restorable])


def _may_sample(slots: Sequence[NamedVariable], optimizers: Sequence[Any]) -> bool:
    inner = [getattr(optimizer, "inner_optimizer", optimizer) for optimizer in optimizers]
    return (
        all(type(optimizer).__module__.startswith(("keras.", "tf_keras.")) for optimizer in inner)
        and all(dtype_name(slot.variable) == "float32" for slot in slots)
        and sum(math.prod(slot.variable.shape) for slot in slots) > _LARGE_SLOTS
    )
