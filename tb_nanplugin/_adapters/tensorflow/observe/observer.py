"""Adds the screening to a step while it is traced, or while it runs eagerly."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Layer, Optimizer, Variable
from tb_nanplugin._adapters.keras.names import Metric, NamedVariable
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import bound_arguments, is_float_data, is_shared_out, named_leaves, rows_of
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.carried import Carried
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica, replica_here
from tb_nanplugin._adapters.tensorflow.observe.scaler import scales_loss, with_shared_overflow
from tb_nanplugin._adapters.tensorflow.observe.scopes import Scopes
from tb_nanplugin._adapters.tensorflow.observe.updates import OptimizerCall, UpdateListener
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.screen.reduction import holds_nonfinite
from tb_nanplugin._records.model import Phase
from tb_nanplugin._watch.protocol import LAST_LAYER_STANDS_IN, role_of_argument

# Fewer activations than this may as well wait for the gradients, and save a branch.
_WORTH_FREEING = 1 << 20


class StepObserver(hooks.Listener):
    """The observer hears one replica's part of one step, or the part outside `strategy.run`."""

    def __init__(self, watched: Watched, replica: Replica) -> None:
        self.watched = watched
        self.scopes = Scopes(watched, replica)
        self._variables = watched.variables
        self._carried: Carried | None = None
        self._written: dict[str, NamedVariable] = {}
        self._layers: list[str] = []
        self._expects_loss = True
        self._has_loss = self._loss_was_scaled = self._has_gradients = False
        self._plain_loss: Any = None

    def run(self, body: Callable[[], Any], inputs: Mapping[str, Any], *, outermost: bool, logs: bool = False) -> Any:
        """Runs this replica's step. With `logs`, it returns Keras's dict of metrics."""
        with hooks.listening(self), self.scopes.opened(outermost):
            with self.watched.our_ops():
                if outermost and not self.scopes.replica.index:
                    self.watched.begin()
                self._carried = Carried(self.watched, self.scopes)
                self._add_inputs(inputs)
            result = body()
            with self.watched.our_ops():
                self._add_results(result, logs, find_loss=not self._has_loss and not self.watched.differentiates)
        return result

    def survey(self, inputs: Mapping[str, Any], result: Any, logs: bool) -> None:
        """Screens what can be seen from outside of a step that has run unwatched."""
        with self.scopes.opened(outermost=True), self.watched.our_ops():
            self.scopes.innermost.marks.trains = self.watched.trains
            self._add_inputs(inputs)
            self._add_results(result, logs, find_loss=True)
            self.scopes.add_variables(self._variables.changeable(self._variables.optimizers.values()))

    def coordinate(self, body: Callable[[], Any]) -> Any:
        """Runs a step that hands the replicas their parts through `strategy.run`."""
        with hooks.listening(self), self.scopes.opened(outermost=True):
            with self.watched.our_ops():
                self.watched.begin()
            result = body()
            with self.watched.our_ops():
                self.scopes.add_variables(list(self._written.values()))
        return result

    def add_loss(self, loss: Any) -> None:
        with self._our_ops_here():
            self._has_loss = True
            self.scopes.add("loss", "loss", loss)

    def on_layer(self, proceed: Proceed, layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        name, scopes = self._variables.inventory.name_of(layer), self.scopes
        # Inside a layer's own loop, as in an RNN, screening would cost at every turn. Its output speaks for it.
        if name is None or not (scopes.is_in_innermost() or (not self._layers and scopes.can_record())):
            return proceed(*args, **kwargs)
        with scopes.here():
            with self.watched.our_ops():  # Or else the layer would be blamed for what it was given.
                scopes.add_unread(*self._place(), (args, kwargs))
            self._layers.append(name)
            try:
                outputs = proceed(*args, **kwargs)
            finally:
                self._layers.pop()
            with self.watched.our_ops():
                scopes.add(name, "output", outputs, layer_type=type(layer).__name__)
        return outputs

    def on_operation(self, proceed: Proceed, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = proceed(*args, **kwargs)
        if self.scopes.is_in_innermost() and (name := self._variables.inventory.name_of(operation)):
            self.scopes.name_maker(name, outputs)
        return outputs

    def on_draw(self, proceed: Proceed, op: str, /, *args: Any, **kwargs: Any) -> Any:
        values = proceed(*args, **kwargs)
        if self._carried and self.scopes.is_in_innermost():
            with self.watched.our_ops():
                self._carried.add_draw(op, values)
        return values

    def on_build(self, proceed: Proceed, layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        if layer.built:
            return proceed(*args, **kwargs)
        with hooks.unheard(), self._variables.noting_first_values():
            result = proceed(*args, **kwargs)
        with self.watched.our_ops():
            self._variables.refresh()
            self._variables.observe_unseen(self._variables.named_variables)
        return result

    def on_probe(self, name: str, value: Any, expected: int) -> None:
        if self.scopes.can_record():
            with self._our_ops_here():
                value = tf.convert_to_tensor(value) if hasattr(value, "assign") else value
                phase: Phase = "backward" if self._has_gradients else "forward"
                self.scopes.add(name, "output", value, phase, again=True, expected=expected)

    def on_next_batch(self, proceed: Proceed, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        with hooks.unheard():
            batch = proceed(*args, **kwargs)
        if self._carried and self.scopes.can_record():
            with self._our_ops_here():
                self._add_inputs({"batch": batch})
        return batch

    def on_loss(self, proceed: Proceed, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        screened = self.scopes.innermost.screened_first(_WORTH_FREEING, self.watched.our_ops)
        with screened if self.scopes.is_in_innermost() else contextlib.nullcontext():
            value = proceed(*args, **kwargs)
        if self.scopes.is_in_first() and is_float_data(value) and value.shape.rank == 0:
            self._plain_loss = value
        return value

    def on_scale_loss(self, proceed: Proceed, optimizer: Optimizer, /, loss: Any) -> Any:
        self.add_loss(loss)
        self._loss_was_scaled = True
        return proceed(loss)

    def on_gradient(self, proceed: Proceed, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        target, sources = hooks.gradient_call(*args, **kwargs)
        # Others are inner derivatives, as for a gradient penalty: part of the loss.
        if not all(hasattr(source, "assign") for source in sources) or not self.scopes.can_record():
            return proceed(*args, **kwargs)
        with self.scopes.here():
            if not self._loss_was_scaled:
                self.add_loss(target)
            self._loss_was_scaled = False
            with self.watched.our_ops():
                self.scopes.innermost.flush(_WORTH_FREEING)
            with hooks.unheard():
                gradients = proceed(*args, **kwargs)
            with self.watched.our_ops():
                self._add_gradients(tf.nest.flatten(gradients), sources)
        return gradients

    def on_apply(self, proceed: Proceed, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        update = OptimizerCall(proceed, optimizer, args, kwargs)
        if not self.scopes.can_record():
            return update.apply(update.gradients)
        with self.scopes.here():
            gradients, marks, before = update.gradients, self.scopes.innermost.marks, None
            with self.watched.our_ops():
                if self._has_gradients:
                    self._adopt_weights(update.variables)
                else:
                    self._add_gradients(gradients, update.variables)
                if self._carried:
                    self._carried.before_apply(optimizer)
                if scales_loss(optimizer):
                    before = tf.identity(optimizer.iterations)
                    gradients = with_shared_overflow(gradients) if self.watched.undo else gradients
            result = UpdateListener(self.watched, optimizer).run(lambda: update.apply(gradients))
            if before is not None:
                with self.watched.our_ops():
                    skipped = holds_nonfinite(update.gradients) & tf.equal(before, optimizer.iterations)
                    marks.scaler_skipped = skipped | tf.cast(marks.scaler_skipped, tf.bool)
        return result

    def on_metric(self, metric: Metric) -> None:
        with self.watched.our_ops():
            (self._carried.add_metric if self._carried else self.watched.note_metric)(metric)

    def on_variable(self, variable: tf.Variable) -> tf.Variable:
        if self._carried:
            with self.watched.our_ops():
                self._carried.add_variable(variable)
        return variable

    def on_write(self, variable: tf.Variable) -> None:
        with self.watched.our_ops():
            if named := self.watched.note_write(variable):
                self._written[named.name] = named
                if named.role == "weight" and not self._layers:  # An update that is written by hand.
                    self.watched.trains, self.scopes.innermost.marks.trains = True, 1

    def on_function(self, proceed: Proceed, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tf.config.functions_run_eagerly():
            return proceed(*args, **kwargs)
        module = getattr(function.python_function, "__module__", None) or ""
        if module.startswith("tensorflow.") or not self.scopes.can_record():
            with hooks.unheard():
                return proceed(*args, **kwargs)
        # The user's function keeps its own traces, so that none of ours outlives the watching.
        twins, scopes, order_after = self.watched.twins.setdefault(function, {}), self.scopes, self.watched.order_after
        if scopes.replica not in twins:
            twins[scopes.replica] = internals.twin_of(function, _in_a_scope_of_its_own)
        twin = twins[scopes.replica]
        result = hooks.unhooked_call(twin)(*args, **kwargs)
        scopes.order = order_after[twin] = max(scopes.order, order_after.get(twin, 0))
        return result

    def on_strategy_run(
        self, proceed: Proceed, strategy: Any, /, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None
    ) -> Any:
        if internals.is_default(strategy):
            return proceed(fn, args, kwargs, options)
        self.watched.splits_batch = is_shared_out((args, kwargs))
        observers: list[StepObserver] = []

        def on_replica(body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self.watched.traces += not tf.executing_eagerly()
            observers.append(observer := StepObserver(self.watched, replica_here(self._variables.replicas)))
            observer.scopes.count_on_from(self.scopes)
            inputs = bound_arguments(inspect.unwrap(body), args, kwargs)
            return observer.run(lambda: body(*args, **kwargs), inputs, outermost=False)

        if isinstance(fn, internals.Function):  # The strategy treats a tf.function differently, so it must get one.
            twins = self.watched.twins.setdefault(fn, {})
            watched_fn = twins.get(None) or twins.setdefault(None, internals.twin_of(fn, on_replica))
        else:
            body = internals.with_autograph(fn, by_default=False)
            watched_fn = internals.unconverted(lambda *args, **kwargs: on_replica(body, args, kwargs))
        with hooks.unheard():
            result = proceed(watched_fn, args, kwargs, options)
        for observer in observers:
            self.scopes.count_on_from(observer.scopes)
        return result

    def _add_inputs(self, inputs: Mapping[str, Any]) -> None:
        self.scopes.innermost.marks.batch_size = rows_of(inputs)
        for name, value in named_leaves("", inputs):
            self.scopes.add(name, role_of_argument(name), value)
        self._expects_loss = self.watched.expects_loss(name for name, _ in named_leaves("", inputs))

    def _place(self) -> tuple[str, Phase]:
        """The name and the phase of the code that is running."""
        if self._layers:
            return self._layers[-1], "forward"
        return ("loss", "loss") if self._expects_loss else (self.watched.name, "forward")

    def _adopt_weights(self, variables: list[Variable]) -> list[NamedVariable]:
        weights = [self._variables.adopt(variable, "weight") for variable in variables]
        self.watched.keep(variables)
        return weights

    def _add_gradients(self, gradients: list[Any], variables: list[Variable]) -> None:
        weights = self._adopt_weights(variables)
        self.scopes.innermost.marks.trains = 1
        self.watched.trains = self.watched.differentiates = self._has_gradients = True
        for gradient, weight in reversed(list(zip(gradients, weights, strict=False))):
            self.scopes.add(weight.name, "gradient", gradient)
        self.scopes.innermost.flush()
        if self._carried:
            self._carried.before_update(weights, gradients)

    def _add_results(self, result: Any, logs: bool, find_loss: bool) -> None:
        results = [(name, value) for name, value in named_leaves("", result) if is_float_data(value)]
        if find_loss:
            # With no tape to say which tensor is the loss, it is the last loss object's, or goes by its name.
            is_any_scalar = self._expects_loss and not logs
            losses = [value for name, value in results if value.shape == () and (is_any_scalar or "loss" in name)]
            losses = [] if self.watched.predicts else losses if self._plain_loss is None else [self._plain_loss]
            self.scopes.add("loss", "loss", losses)
            if not (losses or logs or self.watched.trains):
                names = ["/".join(filter(None, (self.watched.name, path))) for path, _ in results]
                places = map(self.scopes.add_result, names, (value for _, value in results))
                self.watched.results.update(filter(None, places))
                if not (results or self._variables.has_trained) and (last := self.scopes.last_output()):
                    self.watched.results.add(last)
                    self._variables.core.narrow(LAST_LAYER_STANDS_IN)
        if self._carried:
            self._carried.finish(results if logs else [])

    @contextlib.contextmanager
    def _our_ops_here(self) -> Iterator[None]:
        with self.scopes.here(), self.watched.our_ops():
            yield


def _in_a_scope_of_its_own(body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    observer = hooks.current_listener()
    if not isinstance(observer, StepObserver):
        return body(*args, **kwargs)
    observer.watched.traces += 1
    with observer.scopes.opened():
        return body(*args, **kwargs)
