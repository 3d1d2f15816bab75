"""Every private TensorFlow API that the adapter uses, each with its reason.

tests/on_tensorflow/test_internals.py fails when one moves, and tests/on_oldest for those of Keras 2.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.distribute.distribute_lib import StrategyBase
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.framework import op_callbacks, ops, random_seed
from tensorflow.python.ops import gen_random_ops
from tensorflow.python.ops.control_flow_util_v2 import maybe_set_lowering_attr
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable

from tb_nanplugin._adapters.keras.internals import Model, Optimizer, Variable
from tb_nanplugin._watch.patching import patched

__all__ = ["Function", "StrategyBase", "gen_random_ops", "stop_recording"]
"""The classes and the module whose calls are hooked, and a way to keep our ops off the user's tapes."""


BUILD_METHOD = "_maybe_build"
"""Of a Keras layer. Nothing public comes between building and calling."""
NOT_INLINED = {"_noinline": True}
"""Attributes for a `tf.function` that seldom runs. Inlined, its idle ops would cost every step time."""
SLICE_ASSIGNMENT = "_strided_slice_assign"
"""The method of a variable that `variable[index].assign` calls."""


def new_variable(initial: Callable[[], Any], device: str, shape: tf.TensorShape | None = None) -> tf.Variable:
    """A plain variable on one device, even during a trace: `tf.Variable` would be mirrored, or refused."""
    with tf.init_scope(), tf.device(device):
        return ResourceVariable(initial(), trainable=False, name="tb_nanplugin", shape=shape)


def backend_variable(variable: Variable) -> Any:
    """The TensorFlow variable behind a Keras 3 variable or an autocasting one of Keras 2."""
    # The public `value` gives a cast copy inside a mixed-precision layer.
    return vars(variable).get("_value", vars(variable).get("_variable", variable))


def weights_built_for(optimizer: Optimizer) -> Sequence[Variable]:
    """Those that a Keras 3 optimizer updates when it is given only gradients. It does not tell them in public."""
    return getattr(optimizer, "_trainable_variables", ())


def is_metric_made(metric: Any) -> bool:
    """Keras 2 asks for a metric's methods in `__new__`, before it has so much as a name."""
    return bool({"name", "_name"} & vars(metric).keys())


def copy_keras_mask(source: tf.Tensor, target: tf.Tensor) -> None:
    """A mask travels as an attribute of its tensor, so a copy would lose it."""
    if (mask := getattr(source, "_keras_mask", None)) is not None:
        target._keras_mask = mask


def keras_2_steps_per_call(model: Model) -> tf.Variable | None:
    """Keras 2 keeps the number in a variable, which it lowers for an epoch's last call. None in Keras 3."""
    return getattr(model, "_steps_per_execution", None)


def one_keras_2_step_per_call(model: Model) -> contextlib.AbstractContextManager[None]:
    """A step function that Keras 2 makes in the block runs one step. The public setter would write the variable."""
    return patched(model, "_steps_per_execution", None)


def is_default(strategy: tf.distribute.Strategy) -> bool:
    """Whether it is the one that stands in for none. Its class is private."""
    return type(strategy).__name__.startswith("_DefaultDistributionStrategy")


def replica_number() -> int:
    """That of the running replica among those of all workers. The public property is a tensor, even in a trace."""
    return int(tf.distribute.get_replica_context()._replica_id)


def tensor_id(tensor: tf.Tensor) -> int:
    """Unlike `id`, it is never given to a later tensor, so a replay need not hold every value that it has seen."""
    return tensor._id


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def unconverted(function: Any) -> Any:
    """Keeps AutoGraph off `function` alone. `do_not_convert` would switch it off for all that `function` calls."""
    function.autograph_info__ = None
    return function


def with_autograph(function: Callable[..., Any], by_default: bool = True) -> Callable[..., Any]:
    """`function` as AutoGraph would have run it, had ours not come between."""
    status = tf.__internal__.autograph.control_status_ctx()
    return tf.__internal__.autograph.tf_convert(function, status, convert_by_default=by_default)


def twin_of(
    function: Function, around: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
) -> Function:
    """A `tf.function` with the same options and no traces, whose body runs inside `around(body, args, kwargs)`."""
    body, converts = function.python_function, function._autograph

    def twin(*args: Any, **kwargs: Any) -> Any:
        return around(with_autograph(body) if converts else body, args, kwargs)

    twin.__signature__ = inspect.signature(body)  # type: ignore[attr-defined]
    return unconverted(function._clone(unconverted(twin)))


def flat_caller(trace: Any) -> Callable[[list[tf.Tensor]], Any]:
    """Calls a concrete function on its flattened arguments, without matching them against its signature again."""
    return lambda tensors: trace._call_flat(tensors, trace.captured_inputs)


def order_before_later_writes(variables: Sequence[tf.Variable]) -> None:
    """XLA copies a variable at every step if a branch reads it and nothing orders that branch before the update."""
    values = xla.optimization_barrier(*(variable.value() for variable in variables))
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value, read_value=False)


def behind_barrier(values: tf.Tensor) -> tf.Tensor:
    """XLA would share the square of a gradient with the optimizer's, and write it to memory to do so."""
    return xla.optimization_barrier(values)[0]


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    """`control_dependencies` would hold back every op of a block, and keep Grappler from rewriting them as usual."""
    op._add_control_input(earlier)


def cond_of_traces(condition: tf.Tensor, then: Any, otherwise: Any, operands: Sequence[tf.Tensor]) -> tf.Tensor:
    """`tf.cond` on concrete functions with one result. The public one traces both branches anew at each use."""
    (like,) = otherwise.outputs
    (result,) = tf.raw_ops.If(
        cond=condition,
        input=operands,
        Tout=[like.dtype],
        then_branch=then,
        else_branch=otherwise,
        output_shapes=[like.shape],
    )
    maybe_set_lowering_attr(result.op)
    return tf.identity(result)


def is_taping() -> bool:
    """Whether a `GradientTape` is recording on this thread."""
    return record.could_possibly_record()


def is_compiled(function: Any) -> bool:
    return bool(getattr(function, "_jit_compile", False))


def tracing_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_control_flow(graph: tf.Graph | None) -> bool:
    """Whether it is the body of a `tf.cond` or a `tf.while_loop`."""
    return getattr(graph, "is_control_flow_graph", False)


@contextlib.contextmanager
def watching_ops(callback: Callable[..., None]) -> Iterator[None]:
    """Calls `callback(op_type, inputs, attrs, outputs, ...)` after each op of this thread."""
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def differentiated_attrs(frame: FrameType | None) -> Any:
    """The `attrs` of the forward op whose derivative is running: the very tuple that its callback was given."""
    while frame is not None:
        if frame.f_code.co_name == "_gradient_function":
            return frame.f_locals.get("attr_tuple")
        frame = frame.f_back
    return None


def wrapping_custom_gradients(
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> contextlib.AbstractContextManager[None]:
    """`wrap` is given the derivative of each `tf.custom_gradient` on this thread, as its forward call ends."""
    thread, own = threading.get_ident(), record.record_operation

    def record_wrapped(*args: Any, **kwargs: Any) -> None:
        is_custom = threading.get_ident() == thread and sys._getframe(1).f_code.co_name == "_eager_mode_decorator"
        own(*((*args[:-1], wrap(args[-1])) if is_custom else args), **kwargs)

    return patched(record, "record_operation", record_wrapped)


def hearing_op_errors(
    hear: Callable[[str, dict[str, Any], Exception], None],
) -> contextlib.AbstractContextManager[None]:
    """`hear` gets the name in `tf.raw_ops` and the arguments of an eager op that fails, which no op callback does."""
    thread, own = threading.get_ident(), ops.raise_from_not_ok_status

    def raise_heard(status: Exception, name: str | None) -> None:
        caller = sys._getframe(1)
        code, spelling = caller.f_code, caller.f_code.co_name.replace("_", "")
        op = next((each for each in code.co_consts if isinstance(each, str) and each.lower() == spelling), None)
        try:
            own(status, name)
        except tf.errors.OpError as error:
            if op and threading.get_ident() == thread:
                hear(op, {each: caller.f_locals[each] for each in code.co_varnames[: code.co_argcount]}, error)
            raise

    return patched(ops, "raise_from_not_ok_status", raise_heard)


def differentiated_op(op: tf.Operation) -> tf.Operation | None:
    """The forward op, for one that `tf.gradients` has added to a graph."""
    return op._original_op


def plain_session(session: Any) -> tf.compat.v1.Session | None:
    """It, or the one inside a `MonitoredSession`. None for what is neither."""
    session = session._tf_sess() if hasattr(type(session), "_tf_sess") else session
    return session if isinstance(session, tf.compat.v1.Session | tf.compat.v1.InteractiveSession) else None


@contextlib.contextmanager
def adding_to(graph: tf.Graph) -> Iterator[None]:
    """Even if it is finalized."""
    was_finalized = graph.finalized
    graph._unsafe_unfinalize()
    try:
        with graph.as_default(), tf.control_dependencies(None), tf.name_scope("tb_nanplugin"):
            yield
    finally:
        if was_finalized:
            graph.finalize()


def graph_variable_like(variable: tf.Variable) -> tf.Variable:
    """One that no saver or initializer of a TF1 graph finds. It takes no memory until it is assigned to."""
    with tf.device(variable.device):
        zeros = tf.zeros(variable.shape, variable.dtype.base_dtype)
        return ResourceVariable(zeros, trainable=False, collections=[])


def join_keras_outputs(is_keras_2: bool, parts: Sequence[Any]) -> Any:
    """As `predict` joins the outputs of several batches, be they dense, sparse, ragged or scalar."""
    home = "tf_keras.src.engine.training" if is_keras_2 else "keras.src.backend.tensorflow.trainer"
    return tf.nest.map_structure(lambda *tensors: sys.modules[home].concat(list(tensors)), *parts)


def diverting_variables(stand_in: Callable[[tf.Variable], tf.Variable]) -> contextlib.AbstractContextManager[None]:
    """Every read and write of a variable asks for its handle, and so goes to `stand_in(variable)` instead."""

    def set_handle(variable: tf.Variable, handle: Any) -> None:
        vars(variable)["_handle"] = handle

    # Not the public `handle`, which the C code that runs eager ops passes by.
    diverted = property(lambda variable: vars(stand_in(variable))["_handle"], set_handle)
    return patched(BaseResourceVariable, "_handle", diverted)


def is_complete(variable: tf.Variable) -> bool:
    """False for one that is still being made, and for the view of one that `assign` returns."""
    is_made = not isinstance(variable, BaseResourceVariable) or hasattr(variable, "_cached_value")
    return is_made and type(variable).__name__ != "_UnreadVariable"


def separate_random_streams() -> contextlib.AbstractContextManager[None]:
    """Stateful random ops share a stream by their seeds, so with other seeds they leave the user's streams alone."""
    thread, own = threading.get_ident(), random_seed.get_seed
    seeds = (0x7E9_1A7, 0x5EED)
    return patched(random_seed, "get_seed", lambda seed: seeds if threading.get_ident() == thread else own(seed))


def call_body(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a `tf.function`'s Python code in place, with arrays made tensors as it would have."""
    args, kwargs = tensors_for_arrays((args, kwargs))
    converts = function._autograph and not tf.executing_eagerly()
    return (with_autograph(function.python_function) if converts else function.python_function)(*args, **kwargs)


def tensors_for_arrays(nest: Any) -> Any:
    return tf.nest.map_structure(
        lambda leaf: tf.constant(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf, nest
    )
