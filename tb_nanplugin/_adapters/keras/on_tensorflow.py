"""A watched `train_function`, `test_function` or `predict_function`, for Keras 3 and Keras 2."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.fit import FitHooks
from tb_nanplugin._adapters.keras.internals import Model
from tb_nanplugin._adapters.keras.logs import logs_without_step
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import is_shared_out, keras_arguments
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.dispatch import DirectCalls, Inliner
from tb_nanplugin._adapters.tensorflow.observe.observer import StepObserver
from tb_nanplugin._adapters.tensorflow.observe.replicas import replica_here
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.replay.sandbox import StepCall
from tb_nanplugin._adapters.tensorflow.steps import END_OF_DATA, Ran, StepReporter
from tb_nanplugin._records.model import Split
from tb_nanplugin._watch.patching import patched


class KerasSteps:
    """The function draws the batches itself, so that a failing one is still at hand, and runs Keras's own on each."""

    def __init__(
        self, variables: Variables, fit: FitHooks, model: Model, method: str, make_plain: Callable[[], Any]
    ) -> None:
        self._variables = variables
        self._fit = fit
        self._model = model
        self._make_plain = make_plain
        self._is_keras_2 = internals.keras_2_steps_per_call(model) is not None
        self._method = method
        self._own_step = getattr(model, self._method)
        self._in_graph = not model.run_eagerly
        self._predicts = method == "predict_step"
        self._most_steps = 1 if self._predicts else self._steps_per_call()
        split: Split = "train" if method == "train_step" else "validation"
        is_compiled = bool(model.jit_compile) and self._in_graph
        self._reporter = StepReporter(variables, fit, model.name, is_compiled, self._most_steps, split)
        self._reporter.watched.predicts = self._predicts
        self._watched = self._function_of(internals.unconverted(lambda data: self._watched_step(data)))
        self._direct = DirectCalls(self._watched) if self._in_graph else self._watched
        self._logs: Any = None
        self._loop: tuple[Any, Callable[..., Any]] | None = None

    def __call__(self, iterator: Iterator[Any]) -> Any:
        try:
            return self._run_steps(iterator)
        except END_OF_DATA:
            raise
        except BaseException:
            self._fit.fail()
            raise

    def _run_steps(self, iterator: Iterator[Any]) -> Any:
        left, ran = self._steps_per_call(), None
        # Workers would have to agree on when to leave the loop.
        loops = self._most_steps > 1 and self._in_graph and not self._variables.has_other_workers
        loops = loops and isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator)
        self._reporter.stopped = False
        while left and not self._reporter.stopped:
            if (call := self._next_call(iterator, is_first=ran is None)) is None:
                break
            if loops:
                watched = functools.partial(self._run_several, call.args[0], iterator, min(left, self._most_steps))
            else:
                watched = functools.partial(self._run_one, call)
            ran = self._run(call, watched)
            left -= ran.steps
            self._logs = self._logs_of(ran)
        return self._logs if ran else None

    def _next_call(self, iterator: Iterator[Any], is_first: bool) -> StepCall | None:
        try:
            return self._call(next(iterator))
        except END_OF_DATA:
            if is_first:
                raise
        return None

    def _run(self, call: StepCall, watched: Callable[[], Ran]) -> Ran:
        self._reporter.watched.splits_batch = bool(self._variables.strategy) and is_shared_out(call.args)
        return self._reporter.run(call, watched, lambda: self._plain(*call.args))

    def _logs_of(self, ran: Ran) -> Any:
        if ran.dropped and self._method == "train_step":
            with self._variables.core.contained("the logs of a dropped step still hold its values"):
                return logs_without_step(self._model, ran.result, self._logs)
        return ran.result

    def _run_one(self, call: StepCall) -> Ran:
        return Ran(self._direct(*call.args), call)

    def _run_several(self, first: Any, iterator: Any, most: int) -> Ran:
        # Traced for the iterator's shapes and not for this batch's, as Keras's own loop is: the rounding can differ.
        spec = iterator.element_spec
        if self._loop is None or self._loop[0] != spec:
            signature = [spec, tf.type_spec_from_value(iterator), tf.TensorSpec([], tf.int32)]
            self._loop = spec, tf.function(self._run_until_alarm, signature, autograph=False)
        logs, tensors, steps = self._loop[1](first, iterator, most)
        last, leaves = iter(tensors), tf.nest.flatten(first, expand_composites=True)
        leaves = [next(last) if tf.is_tensor(leaf) else leaf for leaf in leaves]
        return Ran(logs, self._call(tf.nest.pack_sequence_as(first, leaves, expand_composites=True)), int(steps))

    def _run_until_alarm(self, first: Any, iterator: Any, most: Any) -> tuple[Any, list[tf.Tensor], tf.Tensor]:
        """`steps_per_execution` steps in one graph, but back to the host at once when something goes bad.

        Returns the last step's logs and the tensors of its batch, and the number of steps.
        """
        replicas, watched = self._variables.replicas, self._reporter.watched

        def step_on(data: Any, steps: tf.Tensor) -> tuple[Any, ...]:
            with hooks.listening(Inliner()) if len(replicas) > 1 else contextlib.nullcontext():
                logs = tf.experimental.Optional.from_value(self._watched(data))
            alarms = [alarm.value() for replica in replicas for alarm in replica.parts(replica.alarm.variable)]
            calm = tf.reduce_max(alarms) < replicas[0].parts(replicas[0].tick)[0] - 1
            return logs, list(filter(tf.is_tensor, tf.nest.flatten(data, expand_composites=True))), steps + 1, calm

        def next_step_on(data: Any, steps: tf.Tensor) -> tuple[Any, ...]:
            if watched.undo:
                watched.undo.save()
            return step_on(data, steps)

        def body(logs: Any, tensors: list[tf.Tensor], steps: tf.Tensor, calm: tf.Tensor) -> tuple[Any, ...]:
            batch = iterator.get_next_as_optional()
            at_end = (logs, tensors, steps, tf.constant(False))
            return tf.cond(batch.has_value(), lambda: next_step_on(batch.get_value(), steps), lambda: at_end)

        logs, tensors, *_ = start = step_on(first, tf.constant(0))
        if watched.checks_numerics:  # Its exception would take with it a batch that was drawn in here.
            most = 1
        shapes = (tf.type_spec_from_value(logs), [tf.TensorShape(None)] * len(tensors), *[tf.TensorShape([])] * 2)
        logs, tensors, steps, _ = tf.while_loop(lambda _, __, steps, calm: calm & (steps < most), body, start, shapes)
        return logs.get_value(), tensors, steps

    def _watched_step(self, data: Any) -> Any:
        watched, replica = self._reporter.watched, replica_here(self._variables.replicas)
        watched.traces += not tf.executing_eagerly()
        step = internals.with_autograph(self._own_step, by_default=False)
        observer, inputs = StepObserver(watched, replica), keras_arguments(data)
        logs = observer.run(lambda: self._hearing_the_loss(step, data), inputs, outermost=True, logs=not self._predicts)
        replica.tick.assign_add(1, read_value=False)
        return logs

    def _hearing_the_loss(self, step: Callable[[Any], Any], data: Any) -> Any:
        """Validation has no tape to tell which tensor is the loss."""
        if self._method != "test_step" or "compute_loss" in vars(self._model):  # Another replica's is in place.
            return step(data)
        compute_loss = internals.with_autograph(self._model.compute_loss, by_default=False)

        def report_loss(*args: Any, **kwargs: Any) -> Any:
            loss = compute_loss(*args, **kwargs)
            if (listener := hooks.current_listener()) and loss is not None:
                listener.add_loss(loss)
            return loss

        with patched(self._model, "compute_loss", internals.unconverted(report_loss)):
            return step(data)

    @functools.cached_property
    def _plain(self) -> Callable[[Any], Any]:
        return self._function_of(self._own_step)

    def _function_of(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Keras's own function for one batch, with `step` as the model's."""
        model = self._model
        if not (self._is_keras_2 or self._predicts):
            with patched(model, self._method, step):
                function = self._make_plain()
            return lambda data: function(iter([data]))
        with internals.one_keras_2_step_per_call(model) if self._is_keras_2 else contextlib.nullcontext():
            function = self._make_plain()

        def run(data: Any) -> Any:
            body = internals.with_autograph(function.python_function) if self._in_graph else function
            with patched(model, self._method, step):  # These look the method up when they are traced.
                return body(iter([data]) if self._is_keras_2 else [data])

        return tf.function(internals.unconverted(run), reduce_retracing=True) if self._in_graph else run

    def _call(self, data: Any) -> StepCall:
        def step(data: Any) -> Any:
            return self._model.distribute_strategy.run(
                functools.partial(self._hearing_the_loss, self._own_step), (data,)
            )

        return StepCall(step, (data,), {}, lambda args, _: keras_arguments(*args), self._in_graph, is_of_keras=True)

    def _steps_per_call(self) -> int:
        variable = internals.keras_2_steps_per_call(self._model) if self._is_keras_2 else None
        return self._model.steps_per_execution if variable is None else int(variable.numpy())


class KerasPredictions(KerasSteps):
    """The function for `predict` runs its batches one by one, and joins their outputs."""

    def _run_steps(self, iterator: Iterator[Any]) -> Any:
        outputs: list[Any] = []
        self._reporter.stopped = False
        batches = iter(iterator)  # Keras 3 has drawn them, and gives a list.
        while len(outputs) < self._steps_per_call() and not self._reporter.stopped:
            if (call := self._next_call(batches, is_first=not outputs)) is None:
                break
            outputs.append(self._run(call, functools.partial(self._run_one, call)).result)
        return outputs[0] if len(outputs) == 1 else internals.join_keras_outputs(self._is_keras_2, outputs)
