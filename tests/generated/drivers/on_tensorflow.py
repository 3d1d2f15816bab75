"""Programs in TensorFlow with a step function of their own."""

from __future__ import annotations

import contextlib
import functools

import tensorflow as tf

import tb_nanplugin
from tests.generated.data import RATE, ids_of
from tests.generated.drivers import keras_model
from tests.generated.drivers.loop import PlainDriver
from tests.generated.program import HALF


@functools.cache
def two_replicas():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


class TensorFlowTrainer:
    """The trainer's twin runs eagerly, on one device."""

    def __init__(self, program, diary):
        self.program, self.watcher = program, None
        self.replicas = 2 if program.loop == "replicas" and not diary else 1
        with keras_model.replica_scope(program, diary):
            self.model = keras_model.make_model(program, diary)
            self.shares = self._share_out(self.model.trainable_variables)
        self.optimizers = [optimizer for optimizer, _ in self.shares]
        self.count = tf.Variable(0) if program.loop == "by_hand" else None
        self.train_step, self.test_step = self._train_replicas if self.replicas > 1 else self._train, self._test
        if program.mode != "eager" and not diary:
            compiled = tf.function(jit_compile=program.mode == "xla", autograph=False)
            self.train_step, self.test_step = compiled(self.train_step), compiled(self.test_step)

    def _share_out(self, weights):
        """Each optimizer, with its slice of the weights."""
        several = self.program.loop in ("two_optimizers", "two_reversed")
        parts = [] if self.program.loop == "by_hand" else [slice(-2), slice(-2, None)] if several else [slice(None)]
        shares = [(keras_model.make_optimizer(self.program, part is parts[-1]), part) for part in parts]
        for optimizer, part in shares:
            optimizer.build(weights[part])
        return shares

    @contextlib.contextmanager
    def watch(self, logdir, **options):
        listed = self.optimizers[::-1] if self.program.loop == "two_reversed" else self.optimizers
        if self.program.has_idle_optimizer:
            listed = [keras_model.make_optimizer(self.program)]
        with tb_nanplugin.watch(logdir, self.model, listed or None, **options) as self.watcher:
            self.train_step = self.watcher.wrap(self.train_step)
            if self.program.loop == "validation":
                self.test_step = self.watcher.wrap(self.test_step)
            yield

    def train(self, step, x, y):
        if self.watcher:
            self.watcher.note(ids=ids_of(x))
        if self.count is not None:
            self.count.assign(step)
        self.train_step(self._given(x), self._given(y))

    def validate(self, x, y):
        self.test_step(tf.constant(x), tf.constant(y))

    def _given(self, array):
        if self.replicas == 1:
            return tf.constant(array)
        return two_replicas().experimental_distribute_values_from_function(
            lambda context: tf.constant(array[context.replica_id_in_sync_group * HALF :][:HALF])
        )

    def _loss(self, x, y, training):
        return tf.reduce_mean(self.model.formulas.loss(y, self.model(x, training=training)))

    def _test(self, x, y):
        return self._loss(x, y, training=False)

    def _train_replicas(self, x, y):
        return two_replicas().reduce("SUM", two_replicas().run(self._train, (x, y)), axis=None)

    def _train(self, x, y):
        if self.program.loop == "accumulation":
            first, second = (self._differentiate(x[rows], y[rows], 2) for rows in (slice(HALF), slice(HALF, None)))
            loss, gradients = tf.nest.map_structure(tf.add, first, second)
        else:
            loss, gradients = self._differentiate(x, y, self.replicas)
        if self.program.loop == "skipping":
            tf.cond(tf.math.is_finite(loss), lambda: self._update(gradients), lambda: None)
        else:
            self._update(gradients)
        return loss

    def _differentiate(self, x, y, parts):
        with tf.GradientTape() as tape:
            loss = self._loss(x, y, training=True) / parts
            scaled = self.optimizers[0].scale_loss(loss) if self.program.loop == "scaled" else loss
        gradients = tape.gradient(scaled, self.model.trainable_variables)
        keras_model.see_gradients(self.model, gradients)
        return loss, gradients

    def _update(self, gradients):
        pairs = list(zip(gradients, self.model.trainable_variables, strict=True))
        for optimizer, part in self.shares:
            optimizer.apply_gradients(pairs[part])
        if self.count is not None:
            fault = self.program.update_fault
            rate = keras_model.Schedule(fault.steps[0])(self.count) if fault else RATE
            for gradient, weight in pairs:
                weight.assign_sub(rate * gradient)

    def variables(self):
        return keras_model.read_variables(self.model, self.optimizers)

    def save(self):
        slots = [slot for optimizer in self.optimizers for slot in optimizer.variables]
        return [(variable, variable.numpy()) for variable in [*self.model.weights, *slots]]

    def restore(self, saved):
        for variable, value in saved:
            variable.assign(value)


DRIVER = PlainDriver(TensorFlowTrainer)
