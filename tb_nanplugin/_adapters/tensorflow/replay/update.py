"""Traces a step through its update, which has overwritten what it was given.

Under a guard all of that was kept. Otherwise only the gradients and the optimizer's count were, and the update is
reconstructed on the weights and slots that it left, with their bad values replaced.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Optimizer, Variable
from tb_nanplugin._adapters.keras.names import NamedVariable, without_loss_scaler
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.updates import OptimizerCall
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.replay.harm import HarmTracer
from tb_nanplugin._adapters.tensorflow.replay.sandbox import Scene
from tb_nanplugin._adapters.tensorflow.screen.reduction import is_suspicious
from tb_nanplugin._records.model import Replay
from tb_nanplugin._watch.protocol import Inquiry, UpdateEvidence
from tb_nanplugin._watch.replay.lineage import Site, Value

LOST_WEIGHTS = (0.01, 0.0)
"""What is tried in place of a weight's bad values. Zero comes last: it makes faults of its own in a ratio of norms."""


class UpdateTracer(HarmTracer):
    """This tracer applies the optimizers to the stand-ins, and stops when a weight or a slot goes bad."""

    def __init__(
        self, watched: Watched, scene: Scene, inquiry: Inquiry, gradients: Mapping[int, tf.Tensor], lost_weight: float
    ) -> None:
        """`gradients`: those that were kept, by the `id` of their weight."""
        super().__init__(watched, scene, inquiry)
        self._gradients, self._lost_weight = gradients, lost_weight
        self._is_exact = watched.undo is not None and self.variables.replicas_in_sync == 1
        self._is_guarded = watched.undo is not None
        self._given: dict[str, Any] = {}
        """By the weight's name, the gradient that the step itself had."""
        self._first_slots: dict[str, str] = {}
        self._harmed = self.spell.tensor.name if inquiry.is_in_update else None

    @property
    def evidence(self) -> UpdateEvidence | None:
        if self.found and self.found.phase != "update":
            return None
        gradient = None if self.variables.has_other_workers else self._given.get(self._harmed_weight)
        values = [] if gradient is None else self.values(tf.convert_to_tensor(gradient))
        return UpdateEvidence(next(iter(values), None), self._first_slots.get(self._harmed or ""), not self._is_exact)

    @property
    def _harmed_weight(self) -> str:
        name = self._harmed or ""
        return name.rpartition("/")[0] if self.spell.tensor.role == "slot" else name

    def stop(self, found: Replay) -> NoReturn:
        # What the step computes between its gradients and its weights is part of the update, be it clipping or all.
        if self._harmed and found.op and found.phase in ("loss", "update"):
            found = replace(found, name=self._harmed, phase="update")
        super().stop(found)

    def value_before(self, variable: tf.Variable) -> tf.Tensor | None:
        if (kept := super().value_before(variable)) is not None or self._is_guarded:
            return kept
        if not variable.dtype.is_floating or not is_suspicious(variable):
            return None
        filler = {"weight": self._lost_weight, "slot": 0.0}.get(self.named(variable).role)
        return None if filler is None else tf.where(tf.math.is_finite(variable), variable, filler)

    def on_gradient(self, proceed: Proceed, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        sources = args[1] if len(args) > 1 else kwargs["sources"]
        _, flat = hooks.gradient_call(*args, **kwargs)
        if is_kept := any(self._kept(source) is not None for source in flat):
            gradients = tf.nest.map_structure(self._kept, sources)
        else:
            gradients = super().on_gradient(proceed, tape, *args, **kwargs)
        for source, gradient in zip(flat, tf.nest.flatten(gradients), strict=False):
            if (is_kept or self._is_exact) and hasattr(source, "assign") and (named := self.variables.named(source)):
                self._given[named.name] = gradient
        return gradients

    def on_apply(self, proceed: Proceed, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        update = OptimizerCall(proceed, optimizer, args, kwargs)
        self.look_at(update.gradients, "gradient")
        names = [getattr(self.variables.named(weight), "name", "") for weight in update.variables]
        harmed = [index for index, name in enumerate(names) if name == self._harmed_weight]
        for index in harmed if self._harmed_weight in self._given else ():
            self._given[self._harmed_weight] = update.gradients[index]
        with self.sites.inside(Site("", "update")):
            if not self.variables.strategy:
                # Each variable that is written before the harmed one takes a copy.
                return update.apply_first(harmed)
            for index in harmed:
                _update_alone(optimizer, update.gradients[index], update.variables[index])
        return optimizer.iterations

    def on_merge(self, values: list[Any]) -> None:
        self.look_at(values, "weight", "state", "metric")

    def on_spoiled(self, named: NamedVariable, values: list[Value]) -> None:
        if named.name == self._harmed or (self._harmed is None and named.role == "weight"):
            self._harmed = named.name
            if found := self.lineage.blame(values):
                self.stop(found)
        elif named.role == "slot":
            self._first_slots.setdefault(named.name.rpartition("/")[0], named.name)
        elif not self.inquiry.is_in_update:
            super().on_spoiled(named, values)

    def _kept(self, source: Any) -> tf.Tensor | None:
        return self._gradients.get(id(internals.backend_variable(source))) if hasattr(source, "assign") else None


def _update_alone(optimizer: Optimizer, gradient: Any, weight: Variable) -> None:
    """The rule of a Keras 3 optimizer for one weight. Its `apply` would ask the other replicas, on other threads."""
    if not hasattr(optimizer, "apply"):
        return
    rule, scale = without_loss_scaler(optimizer), getattr(optimizer, "dynamic_scale", None)
    gradient, rate = gradient if scale is None else gradient / tf.cast(scale, gradient.dtype), rule.learning_rate

    def update(strategy: tf.distribute.Strategy) -> None:
        variable = internals.backend_variable(weight)
        strategy.extended.update(variable, lambda part: rule.update_step(gradient, part, rate), group=False)

    tf.distribute.ReplicaContext.merge_call(tf.distribute.get_replica_context(), update)
