"""A `tf.function` with a tape, passed through `wrap`; and Keras on TensorFlow."""

import contextlib
import functools
import os
from types import SimpleNamespace

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow as tf

import tb_nanplugin
from tests.conformance.drivers import on_keras
from tests.conformance.programs import LEARNING_RATE

tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
# Rewriting graphs that run five times takes a third of the time. tests/on_tensorflow leaves it on.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})

OPS = SimpleNamespace(
    log=tf.math.log,
    exp=tf.exp,
    sqrt=tf.sqrt,
    where=tf.where,
    isnan=tf.math.is_nan,
    minimum=tf.minimum,
    sum=tf.reduce_sum,
    mean=tf.reduce_mean,
    softmax=tf.nn.softmax,
    stop_gradient=tf.stop_gradient,
    require_finite=functools.partial(tf.debugging.check_numerics, message="must be finite"),
)


@functools.cache
def _mirrored():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


class PlainLoop(on_keras.KerasVariables):
    """This driver takes its layers and its optimizer from Keras, as TensorFlow's users do, and nothing else."""

    name = "tensorflow"
    assertion_error = tf.errors.InvalidArgumentError

    def __init__(self, program):
        super().__init__(program)
        with _mirrored().scope() if program.halves else contextlib.nullcontext():
            self.model, self.metrics = on_keras.build_model(OPS, program), on_keras.build_metrics(OPS, program)
            self.rebuild_optimizer()

    def rebuild_optimizer(self):
        self.optimizer = on_keras.build_optimizer(self.program, self.model)

    def watch(self, logdir, **options):
        return tb_nanplugin.watch(logdir, self.model, self.optimizer, **options)

    def training(self, wrap):
        def step(x, y, mask=None):
            weights = self.model.trainable_variables
            with tf.GradientTape() as tape:
                loss = self._loss(x, y, mask, training=True)
                scaled = self.optimizer.scale_loss(loss) if self.program.scales_loss else loss
            gradients = tape.gradient(scaled, weights)
            if self.program.updates_by_hand:
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.assign_sub(LEARNING_RATE * gradient)
            else:
                self.optimizer.apply(gradients, weights)
            return {"loss": loss} | {metric.name: metric.result() for metric in self.metrics}

        self.step = step
        return self._over_batches(step, wrap)

    def evaluation(self, wrap):
        return self._over_batches(lambda x, y, mask=None: {"loss": self._loss(x, y, mask, training=False)}, wrap)

    def predict(self, logdir, data, **options):
        with tb_nanplugin.watch(logdir, self.model, **options) as watcher:
            serve = watcher.wrap(tf.function(lambda x: self.model(x), autograph=False))
            for batch in data:
                serve(tf.constant(batch.x))

    def explain_again(self, capsule):
        self.restore(capsule)
        self.training(lambda step: step)
        return tb_nanplugin.explain(self.step, *capsule.args, **capsule.kwargs)

    def _loss(self, x, y, mask, training):
        prediction = self.model(x if mask is None else [x, mask], training=training)
        for metric in self.metrics:
            metric.update_state(y, prediction)
        return self.program.loss(OPS, y, prediction)

    def _over_batches(self, function, wrap):
        if not self.program.halves:
            step = wrap(tf.function(function, autograph=False))
            return lambda batch: step(*map(tf.constant, self.arguments(batch)))

        def distribute(array):
            return _mirrored().experimental_distribute_values_from_function(
                lambda context: tf.split(array, 2)[context.replica_id_in_sync_group]
            )

        step = wrap(tf.function(lambda x, y: _mirrored().run(function, (x, y)), autograph=False))
        return lambda batch: step(*map(distribute, self.arguments(batch)))


class KerasFit(on_keras.Fit):
    """Keras on TensorFlow."""

    name = "keras-tensorflow"
    assertion_error = PlainLoop.assertion_error
    require_finite = staticmethod(OPS.require_finite)

    def on_replicas(self):
        return _mirrored().scope()

    def as_step(self, function):
        return tf.function(function, autograph=False)
