"""What one replica carries from step to step: screened after the step, and saved for a replay."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Optimizer, Variable, batch_counter
from tb_nanplugin._adapters.keras.names import (
    Metric,
    NamedVariable,
    dtype_name,
    variables_of_metric,
    variables_of_optimizer,
)
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.scopes import Scopes
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.replay.draws import MOST_KEPT
from tb_nanplugin._adapters.tensorflow.replay.snapshots import when
from tb_nanplugin._adapters.tensorflow.screen.slabs import flatten

SLOT_PERIOD = 16
"""Large slots are most of what there is to screen. Those of Keras's optimizers cannot go bad unless a gradient is
huge or a weight goes bad with them, so they are screened in such steps, and otherwise only this often."""
_LARGE_SLOTS = 1 << 18
_HUGE_GRADIENT_SCREEN = 1e30
_SMALL_VARIABLE = 1 << 20


class Carried:
    """The carried variables of one replica in one step. Make it first: it reads what must be known from before."""

    def __init__(self, watched: Watched, scopes: Scopes) -> None:
        self._watched, self._variables = watched, watched.variables
        self._scopes, self._replica = scopes, scopes.replica
        self._graph = internals.current_graph()
        self._may_replay = watched.core.replays.wanted and not watched.variables.is_traced_once
        self._before: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
        self._gradients: list[dict[int, tuple[tf.Variable, Any]]] = []
        """Of each backward pass, by the `id` of the weight."""
        self._draws = self._drawn_elements = 0
        for metric in list(watched.metrics.values()):
            self.add_metric(metric)
        state = [named.variable for named in self._variables.named_variables if named.role == "state"]
        optimizers = self._variables.optimizers.values()
        counters = [batch_counter(getattr(each, "inner_optimizer", each)) for each in optimizers]
        for variable in (*state, *counters, *watched.others.get(self._replica, {}).values()):
            self._remember(variable)

    def add_metric(self, metric: Metric) -> None:
        for named in self._watched.note_metric(metric):
            self._remember(named.variable)

    def add_variable(self, variable: tf.Variable) -> None:
        """The step is about to use it."""
        if id(variable) in self._before or self._variables.named(variable) or not self._may_replay:
            return
        if variable.shape.is_fully_defined() and math.prod(variable.shape) <= _SMALL_VARIABLE:
            self._watched.others.setdefault(self._replica, {})[id(variable)] = variable
            self._remember(variable)

    def add_draw(self, op: str, values: tf.Tensor) -> None:
        if self._may_replay:
            place, room = (self._scopes.order, self._draws), MOST_KEPT - self._drawn_elements
            self._drawn_elements += self._watched.draws.keep(self._replica, place, op, values, room)
            self._draws += 1

    def before_update(self, weights: Sequence[NamedVariable], gradients: Sequence[Any]) -> None:
        """The gradients of `weights` are screened. This is the last moment at which they are as the step found them."""
        if self._variables.replay_refusal is None and not self._watched.undo:
            self._check_state()
            copies = [self._replica.own_copy(weight.variable) for weight in weights]
            self._variables.snapshots[self._replica].save_if_alarmed(copies)
            pairs = zip(copies, gradients, strict=False) if internals.current_graph() is self._graph else ()
            self._gradients.append({id(copy): (copy, each) for copy, each in pairs if each is not None})

    def before_apply(self, optimizer: Optimizer) -> None:
        """Only a capsule needs the slots."""
        if self._watched.core.replays.saves_capsules and not (self._variables.replay_refusal or self._watched.undo):
            own = [self._replica.own_copy(variable) for variable in variables_of_optimizer(optimizer)]
            self._variables.snapshots[self._replica].save_if_alarmed([v for v in own if id(v) not in self._before])

    def finish(self, logs: Sequence[tuple[str, tf.Tensor]]) -> None:
        watched, variables, scopes = self._watched, self._variables, self._scopes
        optimizers, screens = list(watched.optimizers.values()), scopes.innermost.gradient_screens
        weights = [named for named in variables.with_role("weight") if watched.trains or named.name in watched.written]
        slots = variables.slots(optimizers)
        watched.samples_slots = bool(screens) and _may_sample(slots, optimizers)
        scopes.add_variables(weights if watched.samples_slots else weights + slots)
        if watched.samples_slots:
            scopes.innermost.flush()
            huge = ~(tf.reduce_sum(tf.concat(screens, 0)) < _HUGE_GRADIENT_SCREEN)

            def add_slots() -> None:
                with scopes.here():
                    scopes.add_variables(slots)

            when(huge | self._replica.alarm.is_set() | (self._replica.tick % SLOT_PERIOD == 1), add_slots)
        scopes.add_variables(variables.with_role("state"))
        scopes.add_variables([named for metric in watched.metrics.values() for named in variables_of_metric(metric)])
        for name, value in logs:
            scopes.add(name, "metric", value)
        scopes.innermost.flush()
        if self._before:
            variables.snapshots[self._replica].save_if_alarmed(*zip(*self._before.values(), strict=True))
        for own in self._gradients:  # A weight has room for one gradient only.
            if own and all(other is own or own.keys().isdisjoint(other) for other in self._gradients):
                variables.snapshots[self._replica].save_gradients_if_alarmed(*zip(*own.values(), strict=True))

    def _remember(self, variable: Variable) -> None:
        if not self._may_replay or not (copy := self._replica.own_copy(variable)).dtype.is_numeric:
            return
        if self._watched.undo:
            self._watched.keep([copy], restore=False)
        elif id(copy) not in self._before and internals.current_graph() is self._graph:
            self._before[id(copy)] = (copy, copy.read_value())

    def _check_state(self) -> None:
        """The forward pass has updated the state by now, and may have spoiled it with everything else finite."""
        state = [self._replica.own_copy(named.variable) for named in self._variables.with_role("state")]
        if not (state := [each for each in state if (each.shape.num_elements() or math.inf) <= _SMALL_VARIABLE]):
            return
        if self._replica not in self._watched.bad_state:
            with tf.init_scope():
                values = [value for value in map(self._variables.current_value, state) if value is not None]
                initial = sum(int(_count_bad(flatten(value))) for value in values)
            self._watched.bad_state[self._replica] = self._replica.new_variable([], tf.int64, initial)
        flat = tf.concat([flatten(variable) for variable in state], 0)
        known, bad = self._watched.bad_state[self._replica], _count_bad(flat)
        self._replica.alarm.set_if(bad > known)
        known.assign(bad)


def _count_bad(values: tf.Tensor) -> tf.Tensor:
    return tf.math.count_nonzero(~tf.math.is_finite(values))


def _may_sample(slots: Sequence[NamedVariable], optimizers: Sequence[Optimizer]) -> bool:
    return (
        all(type(optimizer).__module__.startswith(("keras.", "tf_keras.")) for optimizer in optimizers)
        and all(dtype_name(slot.variable) == "float32" for slot in slots)
        and sum(math.prod(slot.variable.shape) for slot in slots) > _LARGE_SLOTS
    )
