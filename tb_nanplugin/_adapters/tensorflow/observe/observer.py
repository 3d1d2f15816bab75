"""Adds the screening to a step while it is traced, or while it runs eagerly."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.names import NamedVariable, dtype_name
from tb_nanplugin._adapters.tensorflow import guard, internals
from tb_nanplugin._adapters.tensorflow.names import TARGET_NAMES, bound_arguments, is_float_data, named_leaves, rows_of
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.carried import Carried, CarriedHistory
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica, is_default, replica_here
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.screen.board import Board
from tb_nanplugin._adapters.tensorflow.screen.groups import Item
from tb_nanplugin._adapters.tensorflow.screen.reduction import stored_values
from tb_nanplugin._adapters.tensorflow.screen.rings import Marks
from tb_nanplugin._adapters.tensorflow.screen.scopes import GraphScope, current_graph
from tb_nanplugin._records.model import Phase, Role, Tensor

# Fewer activations than this may as well wait for the gradients, and save a branch.
_WORTH_FREEING = 1 << 20


@dataclass
class Watched:
    """One watched function: what all its traces and eager calls share."""

    subject: Variables
    board: Board
    history: CarriedHistory = field(default_factory=CarriedHistory)
    twins: weakref.WeakKeyDictionary[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    traces: int = 0
    order_after: dict[Any, int] = field(default_factory=dict)
    """Where each twin's tensors end, for the calls that do not trace it again."""


class StepObserver(hooks.Listener):
    """One replica's part of one step."""

    def __init__(self, watched: Watched, replica: Replica, parent: StepObserver | None = None) -> None:
        self._watched = watched
        self._subject = watched.subject
        self._replica = replica
        self._order: int = parent._order if parent else 0
        self._occurrences: Counter[tuple[str, Role]] = parent._occurrences.copy() if parent else Counter()
        self._scopes: list[GraphScope] = []
        self._carried: Carried | None = None
        self._layers_entered = 0
        self._has_loss = self._loss_was_scaled = False
        self._plain_loss: Any = None
        self._gradients: dict[int, Any] = {}

    def run(self, body: Callable[[], Any], inputs: Mapping[str, Any], *, outermost: bool, logs: bool = False) -> Any:
        """Runs this replica's step. With `logs`, it returns Keras's dict of metrics."""
        with hooks.listening(self), self._scope(outermost):
            with self._our_ops():
                self._carried = Carried(self._subject, self._replica, self._watched.history)
                self._add_inputs(inputs)
            result = body()
            with self._our_ops():
                self._add_results(result, logs, find_loss=not self._has_loss and not self._watched.history.trains)
        return result

    def survey(self, inputs: Mapping[str, Any], result: Any, logs: bool) -> None:
        """Screens what can be seen from outside of a step that has run unwatched."""
        with self._scope(outermost=True), self._our_ops():
            self._scopes[-1].marks = Marks(trains=self._watched.history.trains)
            self._carried = Carried(self._subject, self._replica, self._watched.history)
            self._add_inputs(inputs)
            self._add_results(result, logs, find_loss=True)

    def coordinate(self, body: Callable[[], Any]) -> Any:
        """Runs a step that hands the replicas their parts through `strategy.run`."""
        with hooks.listening(self), self._scope(outermost=True):
            return body()

    def add_loss(self, loss: Any) -> None:
        with self._our_ops_here():
            self._has_loss = True
            self._add("loss", "loss", "loss", loss)
            if self._subject.session.options.guards:
                self._replica.harmed.set_if(guard.holds_nonfinite(list(filter(is_float_data, tf.nest.flatten(loss)))))

    def on_layer(self, proceed: Proceed, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = self._subject.inventory.name_of(layer)
        # Inside a layer's own loop, as in an RNN, screening would cost at every turn. Its output speaks for it.
        if name is None or (
            current_graph() is not self._scopes[-1].graph and (self._layers_entered or not self._can_record())
        ):
            return proceed(*args, **kwargs)
        with self._scope_here():
            self._layers_entered += 1
            try:
                outputs = proceed(*args, **kwargs)
            finally:
                self._layers_entered -= 1
            with self._our_ops():
                self._add(name, "output", "forward", outputs, layer_type=type(layer).__name__)
        return outputs

    def on_build(self, proceed: Proceed, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer.built:
            return proceed(*args, **kwargs)
        with hooks.unheard(), self._subject.noting_first_values():
            result = proceed(*args, **kwargs)
        with self._our_ops():
            self._subject.refresh()
            self._subject.observe_unseen(self._subject.variables)
        return result

    def on_probe(self, name: str, value: Any, expected: int) -> None:
        if self._can_record():
            with self._our_ops_here():
                phase: Phase = "backward" if self._gradients else "forward"
                value = tf.convert_to_tensor(value) if hasattr(value, "assign") else value
                self._add(name, "output", phase, value, expected=expected, again=True)

    def on_next_batch(self, proceed: Proceed, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        with hooks.unheard():
            batch = proceed(*args, **kwargs)
        if self._carried and self._can_record():
            with self._our_ops_here():
                self._add_inputs({"batch": batch})
        return batch

    def on_loss(self, proceed: Proceed, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        value = proceed(*args, **kwargs)
        if current_graph() is self._scopes[0].graph and is_float_data(value) and value.shape.rank == 0:
            self._plain_loss = value
        return value

    def on_scale_loss(self, proceed: Proceed, optimizer: Any, /, loss: Any) -> Any:
        self.add_loss(loss)
        self._loss_was_scaled = True
        return proceed(loss)

    def on_gradient(self, proceed: Proceed, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        target, sources = hooks.gradient_call(*args, **kwargs)
        # Others are inner derivatives, as for a gradient penalty: part of the loss.
        if not all(hasattr(source, "assign") for source in sources) or not self._can_record():
            return proceed(*args, **kwargs)
        with self._scope_here():
            if not self._loss_was_scaled:
                self.add_loss(target)
            self._loss_was_scaled = False
            with self._our_ops():
                self._scopes[-1].flush(_WORTH_FREEING)
            with hooks.unheard():
                gradients = proceed(*args, **kwargs)
            with self._our_ops():
                self._add_gradients(tf.nest.flatten(gradients), sources)
        return gradients

    def on_apply(self, proceed: Proceed, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        update, guards = hooks.OptimizerCall(proceed, optimizer, args, kwargs), self._subject.session.options.guards
        if not self._can_record():
            return update.apply(update.gradients)
        with self._scope_here(), hooks.unheard():
            scope, pairs = self._scopes[-1], list(zip(update.gradients, update.variables, strict=False))
            with self._our_ops():
                self._watched.history.optimizers[id(optimizer)] = self._subject.optimizers[id(optimizer)] = optimizer
                # A dropped step needs its reason on record, which may lie in the user's own clipping.
                if not self._gradients or (
                    guards and any(g is not None and id(g) not in self._gradients for g, _ in pairs)
                ):
                    self._add_gradients(update.gradients, update.variables)
            before = tf.identity(optimizer.iterations) if guard.scales_loss(optimizer) else None
            if guards:
                dropped = guard.apply_unless_harmful(update, optimizer, self._replica)
                scope.marks = scope.marks._replace(dropped=dropped)
                result = None if hasattr(optimizer, "apply") else optimizer.iterations
            else:
                result = update.apply(update.gradients)
            if before is not None:
                skipped = guard.holds_nonfinite(update.gradients) & tf.equal(before, optimizer.iterations)
                scope.marks = scope.marks._replace(
                    scaler_skipped=skipped | tf.cast(scope.marks.scaler_skipped, tf.bool)
                )
        return result

    def on_metric(self, metric: Any) -> None:
        if self._carried:
            with self._our_ops():
                self._carried.add_metric(metric)

    def on_variable(self, variable: tf.Variable) -> tf.Variable:
        if self._carried:
            with self._our_ops():
                self._carried.add_variable(variable)
        return variable

    def on_function(self, proceed: Proceed, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tf.config.functions_run_eagerly():
            return proceed(*args, **kwargs)
        module = getattr(function.python_function, "__module__", None) or ""
        if module.startswith("tensorflow.") or not self._can_record():
            with hooks.unheard():
                return proceed(*args, **kwargs)
        # The user's function keeps its own traces, so that none of ours outlives the watching.
        twins = self._watched.twins.setdefault(function, {})
        if self._replica not in twins:
            twins[self._replica] = internals.twin_of(function, _in_a_scope_of_its_own)
        twin = twins[self._replica]
        result = hooks.unhooked_call(twin)(*args, **kwargs)
        self._order = self._watched.order_after[twin] = max(self._order, self._watched.order_after.get(twin, 0))
        return result

    def on_strategy_run(
        self, proceed: Proceed, strategy: Any, /, fn: Any, args: Any = (), kwargs: Any = None, **options: Any
    ) -> Any:
        if is_default(strategy):
            return proceed(fn, args, kwargs, **options)
        tracers: list[StepObserver] = []
        is_function = isinstance(fn, internals.Function)

        def on_replica(body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self._watched.traces += not tf.executing_eagerly()
            tracers.append(tracer := StepObserver(self._watched, replica_here(self._subject.replicas), self))
            inputs = bound_arguments(inspect.unwrap(body), args, kwargs)
            return tracer.run(lambda: body(*args, **kwargs), inputs, outermost=False)

        if is_function:  # The strategy treats a tf.function differently, so it must get one.
            twins = self._watched.twins.setdefault(fn, {})
            watched_fn = twins.get(None) or twins.setdefault(None, internals.twin_of(fn, on_replica))
        else:
            body = internals.with_autograph(fn, by_default=False)
            watched_fn = internals.unconverted(lambda *args, **kwargs: on_replica(body, args, kwargs))
        with hooks.unheard():
            result = proceed(watched_fn, args, kwargs, **options)
        for tracer in tracers:
            self._order, self._occurrences = max(self._order, tracer._order), self._occurrences | tracer._occurrences
        return result

    def _add_inputs(self, inputs: Mapping[str, Any]) -> None:
        scope = self._scopes[-1]
        scope.marks = scope.marks._replace(batch_size=rows_of(inputs))
        for name, value in named_leaves("", inputs):
            self._add(name, "target" if name.partition("/")[0] in TARGET_NAMES else "input", "input", value)

    def _add_gradients(self, gradients: list[Any], variables: list[Any]) -> None:
        scope, weights = self._scopes[-1], [self._subject.adopt(variable) for variable in variables]
        scope.marks = scope.marks._replace(trains=1)
        self._watched.history.trains = True
        self._gradients |= {id(gradient): gradient for gradient in gradients}
        for gradient, weight in reversed(list(zip(gradients, weights, strict=False))):
            self._add(weight.name, "gradient", "backward", gradient)
        scope.flush()
        if self._carried:
            self._carried.before_update(weights)

    def _add_results(self, result: Any, logs: bool, find_loss: bool) -> None:
        results = [(name, value) for name, value in named_leaves("", result) if is_float_data(value)]
        if find_loss:
            # With no tape to say which tensor is the loss, it is the last loss object's, or goes by its name.
            scalars = [value for name, value in results if value.shape == () and (not logs or "loss" in name)]
            self._add("loss", "loss", "loss", scalars if self._plain_loss is None else self._plain_loss)
        if self._carried:
            self._carried.finish(self._add_variables, self._scope_here, self._scopes[-1], results if logs else [])

    def _add_variables(self, variables: list[NamedVariable], phase: Phase) -> None:
        self._subject.mark_seen(variables)
        for named in variables:
            value = named.variable if is_float_data(named.variable) else self._replica.own_copy(named.variable).value()
            self._add(named.name, named.role, phase, value)

    def _add(self, name: str, role: Role, phase: Phase, nest: Any, again: bool = False, **details: Any) -> None:
        scope = self._scopes[-1]
        for value in filter(is_float_data, tf.nest.flatten(nest)):
            values = stored_values(value)
            if values.shape.num_elements() == 0 or (scope.holds(values, role) and not again):
                continue
            occurrence, label = self._occurrences[name, role], self._replica.label
            scope.add(
                Item(Tensor(name, role, phase, label, dtype_name(values), self._order, occurrence, **details), values)
            )
            self._occurrences[name, role] += 1
            self._order += 1

    def _can_record(self) -> bool:
        """Not in the graphs that Keras builds to infer shapes, nor in a `tf.data` function."""
        graph = current_graph()
        while graph is not self._scopes[-1].graph and internals.is_control_flow(graph):
            graph = graph.outer_graph  # type: ignore[union-attr]
        return graph is self._scopes[-1].graph

    @contextlib.contextmanager
    def _scope(self, outermost: bool = False) -> Iterator[None]:
        self._scopes.append(GraphScope(self._watched.board, self._replica, outermost))
        try:
            yield
            with self._our_ops():
                self._scopes[-1].close()
                self._watched.history.note_graph(self._scopes[-1].graph)
        finally:
            closed = self._scopes.pop()
        if self._scopes and closed.marks.trains:  # A step that may update is one of training, even when it does not.
            self._scopes[-1].marks = self._scopes[-1].marks._replace(trains=1)

    def _scope_here(self) -> contextlib.AbstractContextManager[None]:
        """A branch or a loop's body is a graph of its own, whose tensors cannot leave it."""
        return contextlib.nullcontext() if current_graph() is self._scopes[-1].graph else self._scope()

    @contextlib.contextmanager
    def _our_ops(self) -> Iterator[None]:
        with (
            hooks.unheard(),
            internals.stop_recording(),
            self._subject.session.contained("some tensors are not watched"),
        ):
            yield

    @contextlib.contextmanager
    def _our_ops_here(self) -> Iterator[None]:
        with self._scope_here(), self._our_ops():
            yield


def _in_a_scope_of_its_own(body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tracer = hooks.current_listener()
    if not isinstance(tracer, StepObserver):
        return body(*args, **kwargs)
    tracer._watched.traces += 1
    with tracer._scope():
        return body(*args, **kwargs)
