"""Reads a step that ended in an exception. A graph that fails hands nothing back, so the step is run again."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Layer
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import bound_arguments, is_float_data, named_leaves, rows_of
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.replay.replayer import scene_of
from tb_nanplugin._adapters.tensorflow.replay.sandbox import CannotRerun, Interruption, Sandbox, Scene, StepCall
from tb_nanplugin._adapters.tensorflow.screen.board import part_of_batch
from tb_nanplugin._adapters.tensorflow.screen.host import HostReadings
from tb_nanplugin._adapters.tensorflow.screen.reduction import is_suspicious
from tb_nanplugin._records.model import VARIABLE_ROLES, Phase, Role
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.protocol import CannotReplayError, role_of_argument
from tb_nanplugin._watch.replay import lineage

_FAILED_CHECK = re.compile(r"Tensor had [-+]?(NaN|Inf)|assertion failed")
_NAMES_A_KIND = re.compile(r"\b(nans?|infs?|infinity|finite)\b", re.IGNORECASE)
_MAX_INQUESTS = 20
"""Of one function. A loop may catch an exception at every step, and must not run twice over for that."""


def comes_from_a_check(error: BaseException) -> bool:
    """Whether it looks like the work of the user's own test of a value."""
    if isinstance(error, tf.errors.OpError):
        return bool(_FAILED_CHECK.search(error.message))
    last_line = str(error).strip().rpartition("\n")[2]  # AutoGraph puts the user's code before it.
    return isinstance(error, AssertionError | ArithmeticError) or bool(_NAMES_A_KIND.search(last_line))


class RaisedSteps:
    """This reads the steps of one watched function that raise."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._inquests = 0

    def read(self, error: BaseException, call: StepCall | None, tick: int) -> Step:
        """What the step computed, then the variables as it left them. `call` is None if its batch is gone."""
        watched, variables = self._watched, self._watched.variables
        readings, rows = HostReadings(), {}
        direct = None if call is None or call.traced else watched.board.read(tick, {})
        roles = {direct.layout.tensors[position].role for position in direct.bad_positions()} if direct else set()
        is_whole = direct is not None and not (watched.traces and isinstance(error, tf.errors.OpError))
        is_suspect = isinstance(error, tf.errors.InvalidArgumentError) or comes_from_a_check(error)
        # Even eager code shows nothing of a value that is made and tested outside every layer.
        if call and is_suspect and roles.isdisjoint(("loss", *VARIABLE_ROLES)):
            rows = self._run_again(call, tick, readings)
        if not rows:
            if direct:
                readings.extend(direct)
            elif call:
                self._add_inputs(call, readings)
            if not is_whole:
                with watched.core.reading("only the inputs and the variables of a step that raised were read"):
                    raise CannotReplayError("its graph gave no readings, and the exception could not be repeated")
        step = variables.read(variables.changeable(watched.optimizers.values()), readings)
        tensors = step.layout.tensors
        step.split = "train" if any(tensor.role == "gradient" for tensor in tensors) else "validation"
        if rows:
            step.part = lambda position: part_of_batch(rows, tensors[position].device)
        elif direct:
            step.part = lambda position: direct.part(position) if position < len(direct.layout.tensors) else None
        return step

    def _add_inputs(self, call: StepCall, readings: HostReadings) -> None:
        for index, label in enumerate(self._watched.variables.labels):
            for name, value in named_leaves("", call.part(index).inputs()):
                if is_float_data(value):
                    readings.add(name, role_of_argument(name), label, value)

    def _run_again(self, call: StepCall, tick: int, readings: HostReadings) -> dict[str, int]:
        """Adds the readings of the replicas that raise again. Returns each replica's rows, or nothing if none does."""
        variables, rows, has_raised = self._watched.variables, {}, False
        self._inquests += 1
        if not variables.core.replays.wanted or variables.is_traced_once or self._inquests > _MAX_INQUESTS:
            return {}
        for replica in variables.replicas:
            inquest = Inquest(variables, scene_of(self._watched, replica, tick))
            if inquest.raises(call.on(replica)):
                has_raised = True
                for name, role, phase, value, details in inquest.sights:
                    readings.add(name, role, replica.label, value, phase, **details)
            rows[replica.label] = inquest.rows
        return rows if has_raised else {}


class _Sight(NamedTuple):
    """A tensor that an inquest has seen."""

    name: str
    role: Role
    phase: Phase | None
    value: Any
    details: Mapping[str, Any]


class Inquest(Sandbox):
    """An inquest runs one replica's step eagerly, and gathers the watched tensors as far as the exception.

    What a check rejects is often none of those, so the last bad value and the last of all are among them.
    """

    def __init__(self, variables: Variables, scene: Scene) -> None:
        super().__init__(scene)
        self.sights: list[_Sight] = []
        self.rows = 0
        self._variables = variables
        self._layers: list[str] = []
        self._is_backward = False
        self._last: _Sight | None = None
        self._last_bad: tuple[int, _Sight] | None = None
        self._deadline = time.monotonic() + lineage.REPLAY_SECONDS

    def raises(self, call: StepCall) -> bool:
        self._add_inputs(call.inputs())
        try:
            with contextlib.suppress(Interruption), self.isolated(), internals.watching_ops(self._on_op):
                call.function(*call.args, **call.kwargs)
        except Exception:
            for index, sight in filter(None, (self._last_bad, self._last and (len(self.sights) + 1, self._last))):
                if all(sight.value is not seen.value for seen in self.sights):
                    self.sights.insert(index, sight)
            return True
        return False

    def on_replica_start(self, fn: Any, args: Any, kwargs: Any) -> None:
        if not self.sights:
            self._add_inputs(bound_arguments(getattr(fn, "python_function", fn), args, kwargs))

    def on_layer(self, proceed: Proceed, layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        if (name := self._variables.inventory.name_of(layer)) is None:
            return proceed(*args, **kwargs)
        self._layers.append(name)
        try:
            outputs = proceed(*args, **kwargs)
        finally:
            self._layers.pop()
        self._add(name, "output", outputs, layer_type=type(layer).__name__)
        return outputs

    def on_probe(self, name: str, value: Any, expected: int) -> None:
        self._add(name, "output", value, expected=expected)

    def add_loss(self, loss: Any) -> None:
        if all(sight.role != "loss" for sight in self.sights):
            self._add("loss", "loss", loss)

    def on_scale_loss(self, proceed: Proceed, optimizer: Any, /, loss: Any) -> Any:
        self.add_loss(loss)
        return proceed(loss)

    def on_gradient(self, proceed: Proceed, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        target, sources = hooks.gradient_call(*args, **kwargs)
        if not all(hasattr(source, "assign") for source in sources):
            return proceed(*args, **kwargs)
        self.add_loss(target)
        self._is_backward = True
        gradients = proceed(*args, **kwargs)
        self._is_backward = False
        for gradient, source in reversed(list(zip(tf.nest.flatten(gradients), sources, strict=False))):
            named = self._variables.named(source)
            self._add(named.name if named else source.name, "gradient", gradient)
        return gradients

    def _add_inputs(self, inputs: Mapping[str, Any]) -> None:
        self.rows = int(rows_of(inputs))
        for name, value in named_leaves("", inputs):
            self._add(name, role_of_argument(name), value)

    def _add(self, name: str, role: Role, nest: Any, **details: Any) -> None:
        if tf.executing_eagerly():
            self.sights += [
                _Sight(name, role, None, each, details) for each in tf.nest.flatten(nest) if is_float_data(each)
            ]

    def _on_op(
        self, op_type: Any, inputs: Sequence[Any], attrs: Any, outputs: Sequence[Any], *_: Any, **__: Any
    ) -> None:
        if self.is_muted or not tf.executing_eagerly():
            return
        if time.monotonic() > self._deadline:
            raise CannotRerun("it takes too long")
        phase: Phase = "backward" if self._is_backward else "forward" if self._layers else "loss"
        with self.muted():
            # A test such as `is_finite` has no floating-point result, so there the operands count.
            for value in reversed(list(filter(is_float_data, outputs)) or list(filter(is_float_data, inputs))):
                self._last = _Sight(self._layers[-1] if self._layers else "loss", "output", phase, value, {})
                if is_suspicious(value):
                    self._last_bad = (len(self.sights), self._last)
                    break
