"""Every use of a private API that Keras's backends share.

tests/conformance/test_keras.py fails when one of Keras's moves, and tests/on_torch/test_keras_tuner.py for KerasTuner.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

Layer = Any
Model = Any
Optimizer = Any
Variable = Any
"""These are of Keras 3, of Keras 2 or of plain TensorFlow, which have no class in common."""

BUILT = {"keras.src.ops.node": "Node", "keras.src.utils.tracking": "Tracker", "tf_keras.src.engine.node": "Node"}
"""By module, the class of a model's nodes, and that of what each layer makes first."""
UPDATE_METHOD = "_backend_update_step"
"""Of an optimizer. It gets the gradients unscaled and clipped, their variables, and the rate."""
_NODE_RUNNERS = ("_run_through_graph", "_run_internal_graph")
_KERAS_2_COUNTERS = ("_steps_per_execution", "_train_counter", "_test_counter", "_predict_counter")


class WithoutBatchHooks:
    """A callback of this class tells Keras 2 that it need not wait for the device after each batch."""

    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks


class LoopCall:
    """A running call of Keras's `fit`, `evaluate` or `predict`, known by its frame.

    Keras tells a callback neither of the data, nor of the other callbacks, nor of an exception that ends the call.
    """

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._decorator = frame, frame.f_back

    @classmethod
    def all_running(cls) -> list[LoopCall]:
        """Those on this thread, outermost first. A `fit` validates through `evaluate`."""
        frames = [
            frame
            for frame in frames_outward(sys._getframe())
            if frame.f_code.co_name in ("fit", "evaluate", "predict") and is_of_keras(frame)
        ]
        return [cls(frame) for frame in reversed(frames)]

    @property
    def has_ended(self) -> bool:
        # No variable may hold the frames: this one is among them, and the cycle would keep `fit`'s iterators alive.
        return not any(self._frame in frames_outward(top) for top in sys._current_frames().values())

    @property
    def is_fit(self) -> bool:
        return self._frame.f_code.co_name == "fit"

    @property
    def model(self) -> Model:
        return self.local("self")

    @property
    def callbacks(self) -> list[Any]:
        return list(getattr(self.local("callbacks"), "callbacks", ()))

    def local(self, name: str) -> Any:
        """Mostly an argument, as the call has left it so far. None if it has no such variable."""
        return self._frame.f_locals.get(name)

    def was_given(self, argument: str) -> bool:
        """Whether the user passed it. The call may have assigned to it since, but not its decorator."""
        outer = self._decorator.f_locals if self._decorator else {}
        by_position = dict(zip(self._frame.f_code.co_varnames, outer.get("args", ()), strict=False))
        return (by_position | outer.get("kwargs", {})).get(argument) is not None


def running_trial() -> Any:
    """KerasTuner's on this thread, or None. It hands a trial only to a callback that is named `TensorBoard`."""
    for frame in frames_outward(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("keras_tuner.") and frame.f_code.co_name == "search":
            return frame.f_locals.get("trial")
    return None


def frames_outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_of_keras(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras."))


def is_of_sequential(frame: FrameType) -> bool:
    return is_of_keras(frame) and frame.f_globals["__name__"].endswith(".sequential")


def node_being_run(frame: FrameType) -> Any:
    """None unless this is the frame in which a functional model walks its graph."""
    return frame.f_locals.get("node") if frame.f_code.co_name in _NODE_RUNNERS and is_of_keras(frame) else None


def tracker_of_layer(node: Any) -> Any:
    """None unless it is the node of a Keras 3 layer."""
    return getattr(getattr(node, "operation", None), "_tracker", None)


def layers_being_called() -> Iterator[Layer]:
    """With the bare ops, innermost first. A layer casts its inputs before any hook on it runs."""
    operation, last = sys.modules["keras"].Operation, None
    for frame in frames_outward(sys._getframe()):
        own = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
        if isinstance(own, operation) and own is not last:
            yield (last := own)


def direct_sublayers(layer: Layer) -> list[Layer] | None:
    """None for what is no Keras layer. Only models list their layers in public."""
    if not hasattr(layer, "_flatten_layers"):
        return None
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_attributes(layer: Layer) -> list[tuple[str, Any]]:
    """What a layer holds, by its public name, without Keras 2's batch counters and TensorFlow's checkpoint tables."""
    return [
        (name.lstrip("_"), value)
        for name, value in list(vars(layer).items())
        if name not in _KERAS_2_COUNTERS and not name.startswith("_self_")
    ]


def was_made_untrainable(layer: Layer, variable: Variable) -> bool:
    """Freezing a layer of Keras 3 clears the public flag of its weights too, so only this list tells state apart."""
    if (made_so := getattr(layer, "_non_trainable_variables", None)) is None:
        return not variable.trainable
    return any(variable is other for other in made_so)


def batch_counter(optimizer: Optimizer) -> Variable:
    """The public counter is divided by `gradient_accumulation_steps`."""
    counter = getattr(optimizer, "_iterations", None)
    return optimizer.iterations if counter is None else counter


def learning_rate_as_given(optimizer: Optimizer) -> Any:
    """A variable, a number, a schedule or a function. The public property runs a schedule, `get_config` saves it."""
    rate = getattr(optimizer, "_learning_rate", None)
    return optimizer.learning_rate if rate is None else rate


def global_seed_state() -> Variable | None:
    """Where `keras.random` keeps the state for calls without a seed, once there has been one."""
    from keras.src.backend.common.global_state import get_global_attribute

    return getattr(get_global_attribute("global_seed_generator"), "state", None)
