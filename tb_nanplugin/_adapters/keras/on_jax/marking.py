"""While Keras code is traced, writes into its jaxpr which layer each op is in, and marks what is to be watched."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from tb_nanplugin._adapters.jax.observe.marks import LAYER_SCOPE, RATE_SCOPE, Mark, mark
from tb_nanplugin._adapters.keras.internals import Layer, Model, Optimizer
from tb_nanplugin._adapters.keras.names import Inventory
from tb_nanplugin._adapters.keras.nodes import running_builders
from tb_nanplugin._records.model import LEARNING_RATE
from tb_nanplugin._watch.patching import patched
from tb_nanplugin._watch.replay.source import Frame

_BY_THE_LOOP = Mark("loss", phase="loss")


@contextlib.contextmanager
def marking(models: Sequence[Model], model: Model | None, data: Any) -> Iterator[None]:
    """Marks each layer's outputs, the learning rate, and the loss that `model` computes. `data` is watched already."""
    marker, thread = _Marker(Inventory(models), data), threading.current_thread()

    def hook(own: Callable[..., Any], marked: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            proceed = functools.partial(own, owner, *args, **kwargs)
            return marked(proceed, owner, (args, kwargs)) if threading.current_thread() is thread else proceed()

        return hooked

    rate = keras.optimizers.Optimizer.learning_rate
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(keras.Layer, "__call__", hook(keras.Layer.__call__, marker.call_layer)))
        stack.enter_context(
            patched(keras.Layer, "stateless_call", hook(keras.Layer.stateless_call, marker.call_statelessly))
        )
        stack.enter_context(patched(keras.Operation, "__call__", hook(keras.Operation.__call__, marker.call_op)))
        stack.enter_context(
            patched(keras.optimizers.Optimizer, "learning_rate", rate.getter(hook(rate.fget, marker.read_rate)))
        )
        if model is not None:
            compute_loss = model.compute_loss
            stack.enter_context(
                patched(model, "compute_loss", lambda *a, **k: mark(compute_loss(*a, **k), Mark("loss", "loss")))
            )
        yield


class _Marker:
    """The marker hears the calls of one trace."""

    def __init__(self, inventory: Inventory, data: Any) -> None:
        self._inventory = inventory
        self._marked = {id(leaf): leaf for leaf in jax.tree.leaves(data)}
        self._running: list[tuple[Mark, bool]] = []
        """The layers, each with whether it is one of the watched models'."""
        self._builders = 0
        self._optimizers: set[int] = set()

    def call_op(self, proceed: Callable[[], Any], op: Any, given: Any) -> Any:
        is_bare = not isinstance(op, keras.Layer) and self._inventory.name_of(op) is not None
        return self.call_layer(proceed, op, ()) if is_bare else proceed()

    def call_layer(self, proceed: Callable[[], Any], layer: Layer, given: Any) -> Any:
        outer, is_in_watched = self._running[-1] if self._running else (_BY_THE_LOOP, False)
        if (name := self._inventory.name_of(layer)) is None and is_in_watched:
            return proceed()
        builders = running_builders()
        if len(builders) > self._builders:
            proceed = functools.partial(_call_at, builders[0], proceed)
        else:  # Plain code has made its inputs, and the layer is not to blame for them.
            self._mark(given, outer)
        label = Mark(name or (f"{outer.name}/" if self._running else "") + layer.name, layer_type=type(layer).__name__)
        self._running.append((label, name is not None))
        outside, self._builders = self._builders, len(builders)
        try:
            with jax.named_scope(LAYER_SCOPE + label.name):
                self._mark(outputs := proceed(), label)
        finally:
            self._running.pop()
            self._builders = outside
        return outputs

    def call_statelessly(self, proceed: Callable[[], Any], layer: Layer, given: Any) -> Any:
        """Keras's step enters the model in this way, which passes `__call__` by."""
        if (name := self._inventory.name_of(layer)) is None:
            return proceed()
        self._running.append((Mark(name, layer_type=type(layer).__name__), True))
        try:
            with jax.named_scope(LAYER_SCOPE + name):
                return proceed()
        finally:
            self._running.pop()

    def read_rate(self, proceed: Callable[[], Any], optimizer: Optimizer, given: Any) -> Any:
        with jax.named_scope(RATE_SCOPE):
            rate = proceed()
            if id(optimizer) not in self._optimizers:  # Weight decay asks again for each weight.
                self._optimizers.add(id(optimizer))
                mark(jnp.copy(keras.ops.convert_to_tensor(rate)), Mark(LEARNING_RATE, "learning_rate"))
        return rate

    def _mark(self, tree: Any, label: Mark) -> None:
        """On the side, since a new tensor would lack the Keras mask that this one carries."""
        for leaf in keras.tree.flatten(tree):
            if id(leaf) not in self._marked and isinstance(leaf, jax.Array):
                self._marked[id(leaf)] = leaf
                mark(leaf, label)


def _call_at(line: Frame, function: Callable[[], Any]) -> Any:
    """Calls it from a frame that has this file and line, so that the stack of each op inside has them."""
    code = compile("\n" * (line.line - 1) + "function()", line.file, "eval")
    return eval(code.replace(co_name=line.function), {"function": function})
