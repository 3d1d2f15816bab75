"""The program as a Keras model, and `fit`. The framework's own driver chooses the backend before it imports this."""

import contextlib
import functools
from types import SimpleNamespace

import keras
import numpy as np

import tb_nanplugin
from tests.conformance.drivers.base import Driver, report
from tests.conformance.programs import KERNELS, LEARNING_RATE, LOSS_SCALE, ROWS, WIDTH


class Middle(keras.layers.Layer):
    """The layer that runs the scenario's function."""

    def __init__(self, ops, program, **options):
        super().__init__(**options)
        self.function = functools.partial(program.layer, ops)
        self.update = program.memory and program.memory.update and functools.partial(program.memory.update, ops)
        self.stop_gradient, self.memory = ops.stop_gradient, None
        if program.memory and program.memory.held_as != "recurrent state":
            start = program.memory.initial()
            self.memory = self.add_weight(shape=start.shape, initializer="zeros", trainable=False, name="memory")
            self.memory.assign(start)

    def compute_output_shape(self, h_shape):
        return h_shape

    def call(self, h, bias=None, training=False):
        extras = [keras.ops.convert_to_tensor(extra) for extra in (bias, self.memory) if extra is not None]
        result = self.function(h, *extras)
        if self.update and training:
            self.memory.assign(self.update(extras[-1], self.stop_gradient(h)))
        return result


class MiddleCell(Middle):
    """The same as the cell of a stateful RNN, whose state is the memory."""

    state_size = WIDTH

    def call(self, h, states):
        return self.function(h, states[0]), [self.update(states[0], self.stop_gradient(h))]


def build_model(ops, program):
    def dense(name):
        start = keras.initializers.Constant(KERNELS[name])
        return keras.layers.Dense(KERNELS[name].shape[1], use_bias=False, kernel_initializer=start, name=name)

    is_recurrent = program.memory and program.memory.held_as == "recurrent state"
    inputs = [keras.Input((WIDTH,), ROWS if is_recurrent else None) for _ in range(1 + program.has_mask)]
    h, *mask = inputs
    if program.has_batch_norm:
        h = keras.layers.BatchNormalization(momentum=0.5, center=False, scale=False, name="norm")(h)
    h = dense("hidden")(h)
    if is_recurrent:
        h = keras.layers.RNN(MiddleCell(ops, program), stateful=True, unroll=True, name="middle")(h[:, None])
    else:
        h = Middle(ops, program, name="middle")(h, *mask)
    return keras.Model(inputs if mask else inputs[0], dense("head")(h) if program.has_head else h)


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """The program's schedule, as Keras takes it."""

    def __init__(self, function):
        self.function = function

    def __call__(self, step):
        return self.function(keras.ops, keras.ops.cast(step, "float32"))


def build_optimizer(program, model):
    options = {"momentum": 0.5} if program.optimizer == "SGD" else {"epsilon": program.epsilon}
    rate = Schedule(program.schedule) if program.schedule else LEARNING_RATE
    optimizer = getattr(keras.optimizers, program.optimizer)(rate, **options)
    if program.scales_loss:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=LOSS_SCALE)
    optimizer.build(model.trainable_variables)
    return optimizer


def build_metrics(ops, program):
    if program.metric is None:
        return []
    return [keras.metrics.MeanMetricWrapper(functools.partial(program.metric, ops), name=program.metric.__name__)]


class KerasVariables(Driver):
    """A driver whose `model` and `optimizer` are Keras's."""

    def explain(self, batch, with_loss=False):
        def loss(x, y):
            return self.program.loss(keras.ops, y, self.model(x, training=True))

        x, y = map(keras.ops.convert_to_tensor, (batch.x, batch.y))
        return tb_nanplugin.explain(loss, x, y) if with_loss else tb_nanplugin.explain(self.model, x)

    def weights(self):
        named = {f"{layer.name}/{weight.name}": weight for layer in self.model.layers for weight in layer.weights}
        if isinstance(middle := self.model.get_layer("middle"), keras.layers.RNN):
            named["middle/memory"] = middle.states[0]
        return {name: np.array(variable.numpy()) for name, variable in named.items()}

    def slots(self):
        return [np.array(variable.numpy()) for variable in self.optimizer.variables]

    def hookable(self):
        return [self.model, *self.model.layers, self.optimizer]


class Fit(KerasVariables):
    """This driver trains with `fit` and the callback. Inside `watch` it calls the model's own `train_step`."""

    require_finite = None

    def __init__(self, program):
        super().__init__(program)
        self.ops = SimpleNamespace(**vars(keras.ops), require_finite=self.require_finite)
        with self.on_replicas() if program.halves else contextlib.nullcontext():
            self.model = build_model(self.ops, program)
            self.rebuild_optimizer()

    def on_replicas(self):
        """A context in which a model is built for two devices."""
        raise NotImplementedError

    def as_step(self, function):
        """As the backend's users would hand it to `wrap`."""
        return function

    def rebuild_optimizer(self):
        self.optimizer = build_optimizer(self.program, self.model)
        loss = functools.update_wrapper(functools.partial(self.program.loss, self.ops), self.program.loss)
        self.model.compile(self.optimizer, loss, metrics=build_metrics(self.ops, self.program) or None)

    def train(self, logdir, data, validation=None, shuffle=False, **options):
        callback = tb_nanplugin.NanCallback(logdir, **options)
        self._fit(data, shuffle, validation_data=validation and self._arrays(validation), callbacks=[callback])
        return report(logdir)

    def train_unwatched(self, data):
        self._fit(data, shuffle=False)
        return self

    def predict(self, logdir, data, **options):
        callback = tb_nanplugin.NanCallback(logdir, **options)
        self.model.predict(self._arrays(data)[0], batch_size=ROWS, verbose=0, callbacks=[callback])

    def watch(self, logdir, **options):
        return tb_nanplugin.watch(logdir, self.model, self.optimizer, **options)

    def training(self, wrap):
        return self._over_batches(self.model.train_step, wrap)

    def evaluation(self, wrap):
        return self._over_batches(self.model.test_step, wrap)

    def _over_batches(self, method, wrap):
        step = wrap(self.as_step(lambda x, y: method((x, y))))
        return lambda batch: step(*keras.tree.map_structure(keras.ops.convert_to_tensor, self._arrays(batch)))

    def _fit(self, data, shuffle, **options):
        self.model.fit(*self._arrays(data), batch_size=ROWS, shuffle=shuffle, verbose=0, **options)

    def _arrays(self, data):
        x, y, *mask = (array.reshape(-1, array.shape[-1]) for array in self.arguments(data))
        return [x, *mask] if mask else x, y
