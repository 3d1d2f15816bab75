"""Reruns a step eagerly and reports each op to a `Lineage`. Its subclasses say what the harm is."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.names import Inventory, NamedVariable
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.names import bound_arguments, is_float_data, named_leaves
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.replay.sandbox import CannotRerun, Interruption, Sandbox, Scene
from tb_nanplugin._adapters.tensorflow.replay.sites import PLUMBING, Sites
from tb_nanplugin._adapters.tensorflow.screen.host import TensorElements
from tb_nanplugin._adapters.tensorflow.screen.reduction import is_suspicious, stored_values
from tb_nanplugin._records.model import BatchPart, Replay
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, describe_error, role_of_argument
from tb_nanplugin._watch.replay.lineage import Site, Value

_WRITES = re.compile(r"Assign(Add|Sub)?VariableOp|Resource(Scatter|(Sparse)?Apply|StridedSliceAssign)\w*")


class OpTracer(Sandbox):
    """The tracer runs one replica's step once, on one device."""

    def __init__(self, scene: Scene, inquiry: Inquiry, inventory: Inventory, outside: Site, compiled: bool) -> None:
        """`outside`: see `Sites`. `compiled`: by XLA, when the step itself ran."""
        super().__init__(scene)
        self.lineage = inquiry.lineage(PLUMBING)
        self.sites = Sites(outside)
        self.found: Replay | None = None
        self.error: str | None = None
        """What the op that was found raises, where it is not compiled."""
        self.last_bad: list[Value] = []
        self._inventories = [inventory]
        """That of the models, then one for each other model that the step calls, such as a teacher."""
        self._compiled = compiled
        self._bad: set[int] = set()
        self._entered: set[object] = set()
        self._bad_arrays: list[tuple[np.ndarray, Value]] = []
        """The inputs that the step is given as NumPy arrays."""
        self._by_handle: dict[int, tuple[tf.Variable, tf.Variable]] = {}
        self._held: dict[int, list[Value]] = {}
        """What each variable holds now, by its `id`."""

    @contextlib.contextmanager
    def tracing(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """The block calls the step. `stop` leaves it."""
        self.sites.outermost = sys._getframe(2)
        self._enter(inputs)
        try:
            with (
                self.isolated(),
                internals.watching_ops(self._on_op),
                internals.wrapping_custom_gradients(self.sites.with_origin),
                internals.hearing_op_errors(self._on_error),
            ):
                yield
        except CannotRerun as obstacle:
            raise CannotReplayError(str(obstacle)) from None
        except Interruption:
            pass

    def stop(self, found: Replay) -> NoReturn:
        self.found = found
        raise Interruption

    def values(self, nest: Any, screens: bool = False) -> list[Value]:
        """The floating-point tensors in `nest`. Without `screens`, only those seen to be bad before count as bad."""
        values = []
        with self.muted():
            for tensor in map(stored_values, filter(is_float_data, tf.nest.flatten(nest))):
                key = internals.tensor_id(tensor)
                if screens and is_suspicious(tensor):
                    self._bad.add(key)
                fetch = functools.partial(TensorElements, tensor)
                values.append(Value(key, tensor.dtype.name, key in self._bad, fetch))
        return values

    def named(self, variable: tf.Variable) -> NamedVariable:
        """Ask only where it is bad, since this looks through all the models."""
        for named in (named for inventory in self._inventories for named in inventory.variables()):
            if internals.backend_variable(named.variable) is variable:
                return named
        return NamedVariable(variable.name.partition(":")[0], "weight" if variable.trainable else "state", variable)

    def on_output(self, name: str, outputs: Any) -> None:
        """Of a layer, a bare op or a probe."""

    def on_spoiled(self, named: NamedVariable, values: list[Value]) -> None:
        """The step has written the variable, which now holds these bad values."""

    def on_replica_start(self, fn: Any, args: Any, kwargs: Any) -> None:
        self._enter(bound_arguments(getattr(fn, "python_function", fn), args, kwargs))

    def on_layer(self, proceed: Proceed, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._name_of(layer) is None and hasattr(layer, "variables") and not self.sites.is_in_layer:
            is_alone = not any(inventory.prefixes() for inventory in self._inventories)
            self._inventories.append(Inventory([layer], is_alone))
        if (name := self._name_of(layer)) is None:
            return proceed(*args, **kwargs)
        with self.sites.inside(Site(name, "forward")):
            outputs = proceed(*args, **kwargs)
        if tf.executing_eagerly():
            self.on_output(name, outputs)
        return outputs

    on_operation = on_layer

    def on_probe(self, name: str, value: Any, expected: int) -> None:
        self.on_output(name, value)
        for probed in self.values(value):
            self.lineage.excuse(probed, expected)
            self.lineage.name_after_probe(probed, name, self.sites.name)

    def on_gradient(self, proceed: Proceed, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.sites.backward():
            return proceed(*args, **kwargs)

    def on_function(self, proceed: Proceed, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_compiled, self._compiled = self._compiled, self._compiled or internals.is_compiled(function)
        try:
            return super().on_function(proceed, function, *args, **kwargs)
        finally:
            self._compiled = was_compiled

    def on_stand_in(self, variable: tf.Variable, stand_in: tf.Variable) -> None:
        self._by_handle[id(stand_in.handle)] = (variable, stand_in)
        if not (variable.dtype.is_floating or variable.dtype.is_complex):
            return
        with self.muted(), tf.init_scope():
            held = [value for value in self.values(stand_in.value(), screens=True) if value.bad]
            for value in held:
                named = self.named(variable)
                self.lineage.give(value, named.name, named.role)
        self._held[id(variable)] = held

    def _name_of(self, layer: Any) -> str | None:
        return next(filter(None, (inventory.name_of(layer) for inventory in self._inventories)), None)

    def _enter(self, inputs: Mapping[str, Any]) -> None:
        for name, value in named_leaves("", inputs):
            part = None if isinstance(value, np.ndarray | tf.Tensor) else BatchPart()  # Stored values have no rows.
            for given in self.values(value, screens=True):
                if given.key not in self._entered:
                    self._entered.add(given.key)
                    self.lineage.give(given, name, role_of_argument(name), _on_any_device(part))
                if given.bad and isinstance(value, np.ndarray):
                    self._bad_arrays.append((value, given))

    def _on_op(
        self, op_type: str | bytes, inputs: Sequence[Any], attrs: Any, outputs: Sequence[Any], *_: Any, **__: Any
    ) -> None:
        if self.is_muted or not tf.executing_eagerly():
            return
        op = op_type.decode() if isinstance(op_type, bytes) else op_type
        op = "PartitionedCall" if op.startswith("__") else op  # A graph goes by the name of its function.
        self.lineage.check_time()
        with self.muted():
            used = [self._by_handle[id(each)] for each in inputs if id(each) in self._by_handle]
            if used and (_WRITES.fullmatch(op) or op == "RngReadAndSkip"):
                self.repeatable &= all(id(variable) in self.scene.before for variable, _ in used)
                self._write(op, used, inputs)
            elif used and op == "ReadVariableOp":
                self._read(used[0][0], outputs[0])
            else:
                self._follow(op, attrs, inputs, self.values(outputs, screens=True), [each for each, _ in used])

    def _follow(
        self, op: str, attrs: Any, inputs: Sequence[Any], results: list[Value], variables: Sequence[tf.Variable] = ()
    ) -> None:
        """`variables`: those that the op reads through their handles."""
        if not results:
            return
        site, bad = self.sites.of_op(op, attrs), [result for result in results if result.bad]
        if bad:
            self._recognise_reads(inputs)
        operands = [*self.values(inputs), *(value for each in variables for value in self._held.get(id(each), ()))]
        if site.phase == "backward" or self.lineage.wants_every_op or bad or any(value.bad for value in operands):
            self.lineage.follow(site, operands, results)
        self.last_bad = bad or self.last_bad

    def _write(self, op: str, used: Sequence[tuple[tf.Variable, tf.Variable]], inputs: Sequence[Any]) -> None:
        """A fused update writes a weight and its slots at once."""
        written = [(variable, self.values(stand_in.value(), screens=True)) for variable, stand_in in used]
        read = [] if op == "AssignVariableOp" else [variable for variable, _ in used]
        self._follow(op, None, inputs, [value for _, values in written for value in values], read)
        for variable, values in reversed(written):
            self._held[id(variable)] = bad = [value for value in values if value.bad]
            if bad:
                self.on_spoiled(self.named(variable), bad)

    def _read(self, variable: tf.Variable, tensor: tf.Tensor) -> None:
        if held := self._held.get(id(variable)):
            self.lineage.follow(Site("", None, kind="pointwise"), held, self.values(tensor, screens=True))

    def _recognise_reads(self, inputs: Sequence[Any]) -> None:
        """A variable or an array that is handed straight to an op has no callback, so it is known by its value."""
        for tensor in filter(is_float_data, inputs):
            if internals.tensor_id(tensor) in self._bad or not (read := self.values(tensor, screens=True))[0].bad:
                continue
            variables = ((own, held) for each, own in self._by_handle.values() for held in self._held.get(id(each), ()))
            for source, value in (*self._bad_arrays, *variables):
                if tuple(source.shape) == tuple(tensor.shape) and _holds_the_same(source, tensor.numpy()):
                    self.lineage.follow(Site("", None, kind="pointwise"), [value], read)
                    break

    def _on_error(self, op: str, arguments: dict[str, Any], error: Exception) -> None:
        """XLA cannot raise, and fills with NaN where TensorFlow's own kernel rejects an argument."""
        if self.is_muted or not self._compiled or not isinstance(error, tf.errors.InvalidArgumentError):
            return
        with self.muted(), contextlib.suppress(tf.errors.OpError):
            tensors = {name: value for name, value in arguments.items() if isinstance(value, tf.Tensor)}
            run = functools.partial(getattr(tf.raw_ops, op), **arguments)
            outputs = tf.function(lambda given: run(**given), autograph=False, jit_compile=True)(tensors)
            self._follow(op, None, list(tensors.values()), results := self.values(outputs, screens=True))
            if found := self.lineage.blame(results):
                self.error = describe_error(error)
                self.stop(found)


def _on_any_device(part: BatchPart | None) -> Callable[[str | None], BatchPart | None]:
    """A replica's replay runs on one device."""
    return lambda device: part


def _holds_the_same(source: Any, values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.asarray(source).astype(values.dtype).tobytes() == values.tobytes()
