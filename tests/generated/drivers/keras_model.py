"""The model and the optimizers of the programs that use Keras's layers, on any backend."""

from __future__ import annotations

import contextlib

import keras
import numpy as np

from tests.generated.data import RATE, WIDTH, constant_of, first_kernels
from tests.generated.formulas import Formulas, unseen
from tests.generated.program import ROWS


class Formula(keras.layers.Layer):
    """The layer applies a formula to its inputs and its constant, if it has one."""

    def __init__(self, formula, constant=None, **options):
        super().__init__(**options)
        self.formula, self.constant = formula, None
        if constant is not None:
            self.constant = self.add_weight(shape=constant.shape, initializer="zeros", trainable=False, name="constant")
            self.constant.assign(constant)

    def call(self, h, x=None):
        return self.formula(h, x if self.constant is None else keras.ops.convert_to_tensor(self.constant))


class Memory(keras.layers.Layer):
    """The layer writes its state in `call`."""

    def __init__(self, formula, **options):
        super().__init__(**options)
        self.formula = formula
        self.level = self.add_weight(shape=(WIDTH,), initializer="zeros", trainable=False, name="level")

    def call(self, h, x, training=False):
        h, level = self.formula(h, x, keras.ops.convert_to_tensor(self.level))
        if training:
            self.level.assign(level)
        return h


class Net(keras.Model):
    """The model of every program."""

    def __init__(self, formulas):
        super().__init__(name="net")
        self.formulas, program = formulas, formulas.program
        self.stem = keras.layers.Dense(WIDTH, kernel_initializer="zeros", name="stem")
        if program.model == "batch_norm":
            self.body = keras.layers.BatchNormalization(name="body")
        elif program.model == "attention":
            self.affinity = Formula(formulas.affinity, constant_of(program), name="affinity")
        elif program.model == "nan_buffer":
            self.body = Formula(formulas.fill, constant_of(program), name="body")
        elif program.model in ("ema", "recurrent"):
            self.body = Memory(formulas.body, name="body")
        self.gate = Formula(formulas.gate, name="gate")
        self.head = keras.layers.Dense(1, kernel_initializer="zeros", name="head")
        for layer in (self, *self.layers):  # Built by hand, which spares a trace of each layer.
            layer.built = not isinstance(layer, keras.layers.Dense | keras.layers.BatchNormalization)
        if program.model == "batch_norm":
            self.body.build((ROWS, WIDTH))
        for name, kernel in first_kernels(program).items():
            getattr(self, name).build((ROWS, len(kernel)))
            getattr(self, name).kernel.assign(kernel)

    def call(self, x, training=False):
        return self.formulas.predict(self, x, training=training)


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """The rate is divided by zero at one count of the optimizer. A dropped step leaves that count as it was."""

    def __init__(self, bad_count):
        self.bad_count = bad_count

    def __call__(self, count):
        return RATE / keras.ops.cast(keras.ops.not_equal(count, self.bad_count), "float32")  # update:div

    def get_config(self):
        return {"bad_count": self.bad_count}


def make_model(program, diary):
    return Net(Formulas(program, keras.ops, _seeing(diary) if diary else unseen))


def _seeing(diary):
    if keras.backend.backend() == "jax":
        from tests.generated.drivers.on_jax import seeing

        return seeing(diary)
    return lambda name, value: diary.is_open and diary.see(name, to_numpy(value))


def make_optimizer(program, may_fail=True):
    fault = program.update_fault if may_fail else None
    options = {"learning_rate": Schedule(fault.steps[0]) if fault else RATE}
    if program.loop == "clipped":
        options["global_clipnorm"] = 1.0
    elif program.loop == "accumulation" and program.keras:
        options["gradient_accumulation_steps"] = 2
    if program.optimizer == "adam":
        # With the default epsilon, the rounding of a gradient that is truly zero decides the update.
        optimizer = keras.optimizers.Adam(epsilon=1e-3, **options)
    else:
        optimizer = keras.optimizers.SGD(momentum=0.9 * (program.optimizer == "momentum"), **options)
    return keras.optimizers.LossScaleOptimizer(optimizer, 1024.0) if program.loop == "scaled" else optimizer


def replica_scope(program, diary):
    """The twin takes the whole batch on one device."""
    if program.loop != "replicas" or diary:
        return contextlib.nullcontext()
    from tests.generated.drivers.on_tensorflow import two_replicas

    return two_replicas().scope()


def to_numpy(value):
    value = getattr(value, "value", value) if isinstance(value, keras.Variable) else value
    return np.array(value.detach().numpy() if keras.backend.backend() == "torch" else value)


def named_weights(model):
    return {f"{layer.name}/{variable.name}": variable for layer in model.layers for variable in layer.weights}


def read_variables(model, optimizers):
    found = {("slot", f"{n} {slot.path}"): slot for n, each in enumerate(optimizers) for slot in each.variables}
    for name, variable in named_weights(model).items():
        found["weight" if variable.trainable else "constant" if name.endswith("constant") else "state", name] = variable
    return {key: to_numpy(variable) for key, variable in found.items()}


def see_gradients(model, gradients):
    names = [name for name, variable in named_weights(model).items() if variable.trainable]
    for name, gradient in zip(names, gradients, strict=True) if model.formulas.see is not unseen else ():
        model.formulas.see(f"gradient {name}", gradient)
