"""The variables under watch: those of the models, and whichever others the steps turn out to change."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Model, Optimizer, Variable
from tb_nanplugin._adapters.keras.names import (
    Inventory,
    Metric,
    NamedVariable,
    is_float,
    slots_of,
    variables_of_metric,
    variables_of_optimizer,
)
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica, ReplicatedTrace, local_replicas, strategy_of
from tb_nanplugin._adapters.tensorflow.replay.snapshots import Snapshots, SpareVariables
from tb_nanplugin._adapters.tensorflow.screen.host import HostReadings
from tb_nanplugin._records.model import Role
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.protocol import Core


class Variables:
    """The variables that all watched functions share, with what the watcher keeps for them on the devices."""

    def __init__(self, core: Core, models: Sequence[Model], optimizers: Sequence[Optimizer]) -> None:
        self.core = core
        self.models = models
        self.is_watched = True
        self.is_in_step = self.has_trained = False
        self.inventory = Inventory(models)
        self.named_variables: list[NamedVariable] = []
        """Weights and state."""
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.metrics: dict[int, Metric] = {}
        self.changed: set[str] = set()
        """The names of those that some step writes."""
        self.may_have_grown = True
        """Layers may have been built, or unfrozen, since the last `refresh`."""
        self._adopted: dict[int, NamedVariable] = {}
        self._by_id: dict[int, NamedVariable] = {}
        self._of_others: set[int] = set()
        self._slots: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[NamedVariable]]] = weakref.WeakKeyDictionary()
        self._seen: set[tuple[int, Role]] = set()
        self._first_values: dict[int, Any] = {}
        self.add_optimizers(optimizers)
        self.refresh()

        known = [named.variable for named in self.named_variables[:1]]
        known += [variable for each in self.optimizers.values() for variable in variables_of_optimizer(each)[-1:]]
        known = list(map(internals.backend_variable, known))
        self.strategy: Any = strategy_of([*known, *models])
        self.replicas = local_replicas(self.strategy, known[0].device if known else tf.zeros([]).device)
        self.labels = [label for replica in self.replicas for label in replica.labels]
        self.replicas_in_sync: int = self.strategy.num_replicas_in_sync if self.strategy else 1
        self.has_other_workers = self.replicas_in_sync > len(self.labels)
        self.is_traced_once = isinstance(self.replicas[0], ReplicatedTrace)
        self.coordinator = Replica(0, "CPU:0", ["CPU:0"]) if self.is_traced_once else self.replicas[0]
        """Takes the readings outside `strategy.run`."""
        self.copies = SpareVariables()
        self.snapshots = {replica: Snapshots(replica, self.copies) for replica in self.replicas}
        self.tick = 1
        """That of the next step; the replicas' own counters keep up with it."""

    def refresh(self) -> None:
        self.may_have_grown = False
        own = {id(internals.backend_variable(named.variable)): named for named in self.inventory.variables()}
        self.named_variables, self._by_id = list((own | self._adopted).values()), {}
        for named in self.named_variables:
            self._by_id |= dict.fromkeys(_ids_of(named.variable), named)

    def named(self, variable: Variable) -> NamedVariable | None:
        return self._by_id.get(id(variable)) or self._by_id.get(id(internals.backend_variable(variable)))

    def adopt(self, variable: Variable, role: Role) -> NamedVariable:
        """A step is about to change it. It gets `role` if no model owns it, or if it was taken for frozen."""
        if ((named := self.named(variable)) is None or named.frozen) and self.may_have_grown:
            self.refresh()
            named = self.named(variable)
        if named is None and self.strategy:
            variable = self.strategy.extended.value_container(variable)
        key = id(internals.backend_variable(variable := named.variable if named else variable))
        if named is None or named.frozen or (key in self._adopted and (named.role, role) == ("state", "weight")):
            earlier, named = named, NamedVariable(named.name if named else self._new_name(variable), role, variable)
            self._adopted[key] = named
            self._by_id |= dict.fromkeys(_ids_of(variable), named)
            self.named_variables = [*(other for other in self.named_variables if other is not earlier), named]
        self.changed.add(named.name)
        self.observe_unseen([named])
        return named

    def add_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        """A wrapper of the user's own making is left out: what it calls and writes is heard."""
        self.optimizers |= {
            id(each): each for each in optimizers if hasattr(each, "iterations") and hasattr(each, "variables")
        }

    def is_of_optimizer_or_metric(self, variable: Variable) -> bool:
        if id(variable) not in self._of_others and self.named(variable) is None:
            owned = [named.variable for named in self.of_metrics()]
            owned += [each for optimizer in self.optimizers.values() for each in variables_of_optimizer(optimizer)]
            self._of_others = {key for each in owned for key in _ids_of(each)}
        return id(variable) in self._of_others

    def with_role(self, role: Role) -> list[NamedVariable]:
        """The floating-point ones that a step may change."""
        named_variables = self.named_variables
        return [
            named for named in named_variables if named.role == role and not named.frozen and is_float(named.variable)
        ]

    def slots(self, optimizers: Iterable[Optimizer]) -> list[NamedVariable]:
        """Each once, though a wrapper lists its inner optimizer's."""
        slots: dict[int, NamedVariable] = {}
        for optimizer in optimizers:
            count = len(variables_of_optimizer(optimizer))
            if self._slots.get(optimizer, (None,))[0] != count:
                self._slots[optimizer] = (count, slots_of(optimizer, self.named_variables))
            slots |= {id(slot.variable): slot for slot in self._slots[optimizer][1]}
        return list(slots.values())

    def of_metrics(self) -> list[NamedVariable]:
        return [named for metric in self.metrics.values() for named in variables_of_metric(metric)]

    def changeable(self, optimizers: Iterable[Optimizer]) -> list[NamedVariable]:
        """In the order in which a step's last readings have them."""
        return [*self.with_role("weight"), *self.slots(optimizers), *self.with_role("state"), *self.of_metrics()]

    def parts(self, variable: Variable) -> dict[str, tf.Variable]:
        """By the label of the device."""
        return dict(
            zip(self.labels, (part for replica in self.replicas for part in replica.parts(variable)), strict=True)
        )

    @functools.cached_property
    def replay_refusal(self) -> str | None:
        """Why there is no replay. Ask only once the weights are built."""
        weights = (internals.backend_variable(named.variable) for named in self.with_role("weight"))
        size = sum(math.prod(weight.shape) * weight.dtype.size for weight in weights)
        obstacle = "one replica of a TPUStrategy cannot run alone" if self.is_traced_once else None
        return self.core.replays.refusal(0 if self.core.guard.is_on else size, obstacle)  # The undo has the copy.

    def current_value(self, variable: tf.Variable) -> tf.Tensor | None:
        """None for a weight that was made during a trace: it has no value until that trace first runs."""
        with tf.init_scope():
            has_value = tf.raw_ops.VarIsInitializedOp(resource=variable.handle)
            value = variable.value() if has_value else self._first_values.get(id(variable))
            return None if value is None else tf.convert_to_tensor(value)

    def noting_first_values(self) -> contextlib.AbstractContextManager[None]:
        """For a layer that is built during a trace. Its buffers may start at ±Inf, which is no harm."""

        def create(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
            variable, initial = next_creator(**options), options.get("initial_value")
            if not variable.trainable and variable.dtype.is_floating and not tf.is_symbolic_tensor(initial):
                with tf.init_scope(), internals.separate_random_streams():
                    self._first_values[id(variable)] = initial() if callable(initial) else initial
            return variable

        return contextlib.nullcontext() if tf.executing_eagerly() else tf.variable_creator_scope(create)

    def read(self, variables: Iterable[NamedVariable], readings: HostReadings | None = None) -> Step:
        """What they hold now on every device, after any other `readings`."""
        readings = readings or HostReadings()
        with tf.init_scope():
            for named in variables:
                for label, part in self.parts(named.variable).items() if is_float(named.variable) else ():
                    if (value := self.current_value(part)) is not None:
                        readings.add(named.name, named.role, label, value, layer_type=named.layer_type)
        return readings.to_step(self.core.steps.current)

    def mark_seen(self, variables: Iterable[NamedVariable]) -> None:
        self._seen.update((id(named.variable), named.role) for named in variables)

    def observe_unseen(self, variables: Iterable[NamedVariable]) -> None:
        """Tells the core what variables held before any watched step touched them."""
        unseen = [named for named in variables if (id(named.variable), named.role) not in self._seen]
        self.mark_seen(unseen)
        if unseen and (step := self.read(unseen)).layout.tensors:
            frozen = {named.name for named in unseen if named.frozen}
            step.is_constant = lambda position: step.layout.tensors[position].name in frozen
            self.core.observe_initial(step)

    def tick_variables(self) -> list[tf.Variable]:
        return [
            part
            for replica in dict.fromkeys((*self.replicas, self.coordinator))
            for part in replica.parts(replica.tick)
        ]

    def advance_ticks(self) -> None:
        for tick in self.tick_variables():
            tick.assign_add(1, read_value=False)

    def skip_ticks(self, steps: int = 0) -> None:
        """Makes the devices forget the last step, so that whatever is bad in the next is bad anew."""
        self.tick += steps + 1
        for tick in self.tick_variables():
            tick.assign(self.tick)

    def _new_name(self, variable: Variable) -> str:
        name, taken = getattr(variable, "path", variable.name).partition(":")[0], {n.name for n in self.named_variables}
        candidates = (f"{name}#{number}" if number > 1 else name for number in range(1, len(taken) + 2))
        return next(candidate for candidate in candidates if candidate not in taken)


def _ids_of(variable: Variable) -> list[int]:
    """Of every object that may stand for it."""
    backend = internals.backend_variable(variable)
    copies = backend.values if isinstance(backend, tf.distribute.DistributedValues) else ()
    return list(map(id, (variable, backend, *copies)))
