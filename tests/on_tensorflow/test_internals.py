"""Each use of TensorFlow's private API still does what the adapter takes it to do."""

import sys

import keras
import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow import internals
from tests.on_tensorflow.support import mirrored


def test_a_variable_of_ours_is_plain_even_in_a_trace_under_a_strategy():
    made = []
    with mirrored(2).scope():
        tf.function(lambda: made.append(internals.new_variable(lambda: tf.ones(2), "CPU:1")))()
    assert not isinstance(made[0], tf.distribute.DistributedValues)
    assert (made[0].device[-5:], made[0].numpy().tolist()) == ("CPU:1", [1, 1])


def absolute(value):
    if value < 0:  # Only AutoGraph can trace this.
        value = -value
    return value


def test_autograph_passes_over_our_frames_and_still_converts_the_users():
    def ours(value):
        names.append(sys._getframe().f_code.co_name)
        return internals.with_autograph(absolute)(value)

    names = []
    assert tf.function(internals.unconverted(ours))(tf.constant(-2)) == 2
    assert names == ["ours"]


def test_a_twin_has_the_options_but_not_the_traces():
    function = tf.function(absolute, jit_compile=True)
    twin = internals.twin_of(function, lambda body, args, kwargs: body(*args, **kwargs) + 1)
    assert twin(tf.constant(-2)) == 3
    assert (internals.is_compiled(twin), function.experimental_get_tracing_count()) == (True, 0)
    assert not internals.is_compiled(tf.function(absolute))


def test_a_trace_and_a_body_can_be_called_directly():
    offset = tf.Variable(1.0)
    function = tf.function(lambda pair: {"sum": pair[0] + pair[1] + offset})
    pair = (tf.constant(2.0), tf.constant(3.0))
    assert internals.flat_caller(function.get_concrete_function(pair))(list(pair))["sum"] == 6
    assert internals.call_body(tf.function(tf.is_tensor), (np.ones(2),), {})


def test_xla_and_branches_are_recognised_and_barriers_change_no_value():
    seen, variable = [], tf.Variable(2.0)

    def look():
        seen.append((internals.tracing_for_xla(), internals.is_control_flow(tf.compat.v1.get_default_graph())))
        return 0

    @tf.function(jit_compile=True)
    def step(value):
        look(), tf.cond(value > 0, look, lambda: 0)
        internals.order_before_later_writes([variable])
        return internals.behind_barrier(value) * variable

    assert step(tf.constant(3.0)) == 6
    look()
    assert seen == [(True, False), (True, True), (False, False)]


def test_a_replica_knows_its_number_and_the_default_strategy_is_told_apart():
    numbers = []
    tf.function(lambda: mirrored(2).run(lambda: numbers.append(internals.replica_number())), autograph=False)()
    assert numbers == [0, 1]
    assert internals.is_default(tf.distribute.get_strategy()) and not internals.is_default(mirrored(2))


def test_a_tensors_id_is_not_given_again():
    assert len({internals.tensor_id(tf.ones(2) * 2) for _ in range(20)}) == 20


def test_the_hooked_private_methods_are_still_called(monkeypatch):
    called, variable = [], tf.Variable([1.0, 2.0])
    monkeypatch.setattr(type(variable), internals.SLICE_ASSIGNMENT, lambda *_, **__: called.append("slice"))
    monkeypatch.setattr(keras.layers.Layer, internals.BUILD_METHOD, lambda *_: called.append("build"))
    variable[0].assign(3.0)
    keras.layers.Lambda(tf.identity)(tf.ones(2))
    assert called == ["slice", "build"]


def test_what_keras_keeps_to_itself():
    weight, optimizer = keras.Variable([1.0]), keras.optimizers.SGD()
    optimizer.build([weight])
    assert isinstance(internals.backend_variable(weight), tf.Variable)
    assert [each is weight for each in internals.weights_built_for(optimizer)] == [True]
    assert internals.is_metric_made(keras.metrics.Mean())

    masked = keras.layers.Masking()(tf.constant([[[1.0], [0.0]]]))
    internals.copy_keras_mask(masked, copy := tf.identity(masked))
    assert keras.layers.GlobalAveragePooling1D()(copy) == 1


def test_a_backward_op_leads_to_its_forward_op():
    def on_op(op_type, inputs, attrs, outputs, *_, **__):
        name = op_type.decode() if isinstance(op_type, bytes) else op_type
        ops[name] = attrs, internals.differentiated_attrs(sys._getframe())

    ops, value = {}, tf.Variable(4.0)
    with internals.watching_ops(on_op):
        with tf.GradientTape() as tape:
            root = tf.sqrt(value)
        tape.gradient(root, value)
    tf.exp(root)
    assert ops["SqrtGrad"][1] is ops["Sqrt"][0]
    assert ops["Sqrt"][1] is None and "Exp" not in ops


def test_our_ops_stay_off_the_tape():
    value = tf.Variable(4.0)
    with tf.GradientTape() as tape, internals.stop_recording():
        root = tf.sqrt(value)
    assert tape.gradient(root, value) is None


def test_reads_and_writes_can_be_diverted():
    own, stand_in = tf.Variable(1.0), tf.Variable(10.0)
    with internals.diverting_variables(lambda variable: stand_in if variable is own else variable):
        view = own.assign_add(1.0)
        assert own + 0 == 11
    assert (own.numpy(), stand_in.numpy()) == (1, 11)
    assert internals.is_complete(own) and not internals.is_complete(view)


def test_our_random_ops_leave_the_users_streams_alone():
    def draw(disturbed):
        tf.random.set_seed(1)
        if disturbed:
            with internals.separate_random_streams():
                tf.random.uniform([], seed=2), tf.random.uniform([])
        return tf.random.uniform([], seed=2).numpy(), tf.random.uniform([]).numpy()

    assert draw(disturbed=True) == draw(disturbed=False)
