"""Traces a watched step as far as the harm that its screens saw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.names import NamedVariable
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.updates import OptimizerCall
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.replay.sandbox import Scene, StepCall
from tb_nanplugin._adapters.tensorflow.replay.tracer import OpTracer
from tb_nanplugin._records.model import Replay, Role
from tb_nanplugin._watch.protocol import Inquiry
from tb_nanplugin._watch.replay.lineage import Site, Value


class HarmTracer(OpTracer):
    """This tracer stops at the first bad value that its inquiry traces. It applies no optimizer."""

    def __init__(self, watched: Watched, scene: Scene, inquiry: Inquiry) -> None:
        self.variables, self.inquiry, self.spell = watched.variables, inquiry, inquiry.spell
        self._is_in_result = inquiry.traces("output") and not self.spell.raised
        outside = Site(watched.name, "forward") if self._is_in_result else Site("loss", "loss")
        super().__init__(scene, inquiry, self.variables.inventory, outside, watched.compiled)
        others = [*self.variables.of_metrics(), *self.variables.slots(watched.optimizers.values())]
        self._others = {id(part): named for named in others for part in self.variables.parts(named.variable).values()}
        self._watched_was_bad: bool | None = None
        self._last_output: list[Value] = []

    def run(self, call: StepCall) -> Replay | None:
        """The birth of the harm, or None if the harm does not come again."""
        try:
            with self.tracing(call.inputs()):
                result = call.function(*call.args, **call.kwargs)
                if self._is_in_result:
                    self.found = self.lineage.blame_result(self.values(result) or self._last_output)
                self.look_at(result, "metric", "loss")
        except Exception:
            if not self.spell.raised:
                raise
            self.lineage.check_time()
            return self.lineage.blame(self.last_bad)
        is_another_fault = self._watched_was_bad is False and not (self.found and self.found.phase == "update")
        return None if is_another_fault else self.found

    def look_at(self, nest: Any, *roles: Role) -> None:
        self._blame(self.values(nest), roles)

    def named(self, variable: tf.Variable) -> NamedVariable:
        return self.variables.named(variable) or self._others.get(id(variable)) or super().named(variable)

    def on_layer(self, proceed: Proceed, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_watched(self.sites.name) and tf.executing_eagerly():  # A layer's input bears its caller's name.
            self._watched_was_bad = self._is_bad((args, kwargs)) or self._watched_was_bad
        return super().on_layer(proceed, layer, *args, **kwargs)

    def on_output(self, name: str, outputs: Any) -> None:
        """A replay that fails somewhere else has found another fault, not this one."""
        if self._is_in_result:
            self._last_output = self.values(outputs) or self._last_output
        if self._is_watched(name):
            self._watched_was_bad = self._watched_was_bad or self._is_bad(outputs)

    def add_loss(self, loss: Any) -> None:
        self.look_at(loss, "loss")

    def on_gradient(self, proceed: Proceed, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        target, sources = hooks.gradient_call(*args, **kwargs)
        trains = all(hasattr(source, "assign") for source in sources)
        if trains:
            self.add_loss(target)
        gradients = super().on_gradient(proceed, tape, *args, **kwargs)
        if trains and self.spell.tensor.occurrence == 0:
            self.look_at(gradients, "gradient")
        return gradients

    def on_apply(self, proceed: Proceed, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.look_at(OptimizerCall(proceed, optimizer, args, kwargs).gradients, "gradient")
        return super().on_apply(proceed, optimizer)

    def on_merge(self, values: list[Any]) -> None:
        self.look_at(values, "state", "metric")

    def on_spoiled(self, named: NamedVariable, values: list[Value]) -> None:
        # Where a variable was the first to go bad, another that is written before it has been bad all along.
        if named.role != "weight" and (self.spell.tensor.role != named.role or self.spell.tensor.name == named.name):
            self._blame(values, (named.role,))

    def _blame(self, values: Sequence[Value], roles: Sequence[Role]) -> None:
        if any(map(self.inquiry.traces, roles)) and (found := self.lineage.blame(values)):
            self.stop(found)

    def _is_watched(self, name: str) -> bool:
        return (name, "output") == (self.spell.tensor.name, self.spell.tensor.role)

    def _is_bad(self, nest: Any) -> bool:
        return any(value.bad for value in self.values(nest, screens=True))
