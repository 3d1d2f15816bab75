"""Runs one replica's part of a step again and leaves no trace: every variable has a stand-in, no update is applied,
no other replica or worker is asked for anything, and no random stream moves."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.replay.draws import Draw, Redraws


@dataclass
class StepCall:
    """A step's Python code, with what it was given."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name_inputs: Callable[[tuple[Any, ...], dict[str, Any]], Mapping[str, Any]]
    traced: bool
    is_of_keras: bool = False
    """Its one argument is the data of one of Keras's steps."""

    def inputs(self) -> Mapping[str, Any]:
        return self.name_inputs(self.args, self.kwargs)

    def part(self, index: int) -> StepCall:
        """With the arguments of one local replica."""
        args, kwargs = _part_of(index, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def on(self, replica: Replica) -> StepCall:
        """As the code on that replica got it."""
        call = self.part(replica.index)
        if self.traced:
            call.args, call.kwargs = internals.tensors_for_arrays((call.args, call.kwargs))
        return call


@dataclass(frozen=True)
class Scene:
    """Where a step runs again, and what was kept of its first run."""

    device: str
    replica_index: int = 0
    before: Mapping[int, tf.Tensor] = field(default_factory=dict)
    """The values from before the step, by the `id` of their variable. Others are taken as they are."""
    draws: Sequence[Draw] = ()


class Interruption(BaseException):
    """This leaves the user's step. It is no `Exception`, so that neither their code nor Keras catches it."""


class CannotRerun(Interruption):
    """This carries the text of a `CannotReplayError` out of the user's step."""


class Sandbox(hooks.Listener):
    """The sandbox is the listener under which a step runs again. Its subclasses say what to find out."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.repeatable = True
        """No op drew anew from a random stream, or used a variable whose value from before the step is lost."""
        self.is_muted = False
        """The ops that run are ours."""
        self._redraws = Redraws(scene.draws)
        self._stand_ins: dict[int, tuple[tf.Variable, tf.Variable]] = {}

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with (
                hooks.listening(self),
                internals.separate_random_streams(),
                tf.summary.record_if(False),
                tf.device(self.scene.device),
            ):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        was_muted, self.is_muted = self.is_muted, True
        try:
            with hooks.unheard(), internals.stop_recording():
                yield
        finally:
            self.is_muted = was_muted

    def on_variable(self, variable: tf.Variable) -> tf.Variable:
        if id(variable) not in self._stand_ins:
            # It shares the original's memory until the step writes to it.
            with self.muted():
                value = self.value_before(variable)
                initial = variable.value if value is None else lambda: value
                stand_in = internals.new_variable(initial, self.scene.device, variable.shape)
            self._stand_ins[id(variable)] = self._stand_ins[id(stand_in)] = (variable, stand_in)
            self.on_stand_in(variable, stand_in)
        return self._stand_ins[id(variable)][1]

    def value_before(self, variable: tf.Variable) -> tf.Tensor | None:
        """None to take it as it is."""
        return self.scene.before.get(id(variable))

    def on_draw(self, proceed: Proceed, op: str, /, *args: Any, **kwargs: Any) -> Any:
        fresh = proceed(*args, **kwargs)
        if not tf.executing_eagerly():
            return fresh
        with self.muted():
            kept = self._redraws.take(op, fresh, args)
        self.repeatable &= kept is not None and op != "random_gamma"  # Its derivative is not kept.
        return fresh if kept is None else kept

    def on_build(self, proceed: Proceed, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.muted():
            return proceed(*args, **kwargs)

    def on_stand_in(self, variable: tf.Variable, stand_in: tf.Variable) -> None:
        """The step is about to use this variable for the first time."""

    def on_merge(self, values: list[Any]) -> None:
        """These were to be assigned to a variable of all replicas."""

    def on_apply(self, proceed: Proceed, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return optimizer.iterations

    def on_function(self, proceed: Proceed, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if ".parallel_for." in (getattr(function.python_function, "__module__", None) or ""):
            return proceed(*args, **kwargs)  # Jacobians and `vectorized_map` work only in a graph.
        return internals.call_body(function, args, kwargs)

    def on_next_batch(self, proceed: Proceed, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise CannotRerun("the step draws its own batch from an iterator; pass it the batch instead")

    def on_reduce(self, proceed: Proceed, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
        if internals.is_default(strategy):
            return proceed(*args, **kwargs)
        raise Interruption

    def on_strategy_run(
        self, proceed: Proceed, strategy: Any, /, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None
    ) -> Any:
        args, kwargs = _part_of(self.scene.replica_index, (args, kwargs or {}))
        self.on_replica_start(fn, args, kwargs)
        if internals.is_default(strategy):
            return fn(*args, **kwargs)
        with strategy.scope(), _LoneReplica(strategy, self.scene.replica_index, self), tf.device(self.scene.device):
            return fn(*args, **kwargs)

    def on_replica_start(self, fn: Any, args: Any, kwargs: Any) -> None:
        """`strategy.run` is about to call this function."""


def _part_of(index: int, nest: Any) -> Any:
    def part(value: Any) -> Any:
        shared_out = isinstance(value, tf.distribute.DistributedValues) and not isinstance(value, tf.Variable)
        return value.values[index] if shared_out else value

    return tf.nest.map_structure(part, nest)


class _LoneReplica(tf.distribute.ReplicaContext):
    """The context of a replica that runs without the others."""

    def __init__(self, strategy: tf.distribute.Strategy, index: int, sandbox: Sandbox) -> None:
        super().__init__(strategy, index)
        self._sandbox = sandbox

    def merge_call(self, merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Replicas merge to assign a shared variable, and nothing in the same step depends on that.
        self._sandbox.on_merge(tf.nest.flatten(args))
        return next(iter(args), None)

    def all_reduce(self, *args: Any, **kwargs: Any) -> Any:
        raise CannotRerun("the step needs a value from the other replicas, and a replay cannot run collective ops")

    all_gather = all_reduce
