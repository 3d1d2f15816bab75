"""Programs that call Keras's `fit`, on any backend."""

from __future__ import annotations

import keras
import numpy as np

import tb_nanplugin
from tests.generated.data import make_batch
from tests.generated.drivers import keras_model
from tests.generated.oracle.truth import Ending
from tests.generated.program import ROWS, STEPS


class StepCounter(keras.callbacks.Callback):
    """The callback counts the steps that were begun."""

    steps = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.steps += 1


class Diarist(StepCounter):
    """The callback keeps the twin's diary, and puts everything back after a step that must be dropped."""

    def __init__(self, diary):
        super().__init__()
        self.diary, self.saved = diary, []

    def on_train_batch_begin(self, batch, logs=None):
        self.diary.begin(self.steps, "train")
        self.steps += 1
        model = self.model
        everything = [*model.weights, *model.optimizer.variables, *model.metrics_variables]
        self.saved = [(variable, keras_model.to_numpy(variable)) for variable in everything]

    def on_train_batch_end(self, batch, logs=None):
        self.diary.see("score", logs["score"])
        if self.diary.end(self._variables()):
            for variable in self.model.metrics_variables:  # The first step makes some.
                variable.assign(np.zeros(variable.shape))
            for variable, value in self.saved:
                variable.assign(value)
            self.diary.put_back(self._variables())
        self.model.stop_training = self.diary.must_halt

    def on_test_batch_begin(self, batch, logs=None):
        self.is_too_late = self.diary.must_halt
        self.diary.begin(self.steps, "validation")

    def on_test_batch_end(self, batch, logs=None):
        self.diary.see("score", logs["score"])
        self.diary.end(self._variables())
        if self.is_too_late:  # Keras validates once more after it was told to stop.
            self.diary.entries.pop()

    def _variables(self):
        return keras_model.read_variables(self.model, [self.model.optimizer])


class KerasDriver:
    """The driver's twin is a `fit` too, so that Keras shuffles both alike."""

    def run_twin(self, program, diary):
        model = _compiled(program, diary)
        _show_gradients(model)
        _fit(program, model, [Diarist(diary)])

    def run_watched(self, program, logdir):
        model, counter, error = _compiled(program, None), StepCounter(), None
        callback = tb_nanplugin.NanCallback(logdir, on_nan=program.on_nan, replay="auto" if program.replay else False)
        try:
            _fit(program, model, [counter, callback])
        except tb_nanplugin.NonFiniteError as caught:
            error = type(caught).__name__
        return Ending(keras_model.read_variables(model, [model.optimizer]), counter.steps, error)


def _compiled(program, diary):
    mode = "eager" if diary else program.mode
    with keras_model.replica_scope(program, diary):
        model = keras_model.make_model(program, diary)
        model.compile(
            keras_model.make_optimizer(program),
            loss=model.formulas.loss,
            metrics=[keras.metrics.MeanMetricWrapper(model.formulas.score, name="score")],
            run_eagerly=mode == "eager",
            jit_compile=mode == "xla",
        )
        model.optimizer.build(model.trainable_variables)
    return model


def _show_gradients(model):
    is_stateless = keras.backend.backend() == "jax"
    name = "stateless_apply" if is_stateless else "apply"
    apply = getattr(model.optimizer, name)

    def show_and_apply(*args):
        keras_model.see_gradients(model, args[is_stateless])
        return apply(*args)

    setattr(model.optimizer, name, show_and_apply)


def _fit(program, model, callbacks):
    epochs = 2 if program.loop == "epochs" else 1
    x, y = map(
        np.concatenate, zip(*(make_batch(program, step) for step in range(program.steps // epochs)), strict=True)
    )
    keras.utils.set_random_seed(program.seed)
    model.fit(
        x,
        y,
        batch_size=ROWS,
        epochs=epochs,
        shuffle=program.loop == "shuffled",
        validation_data=make_batch(program, STEPS, "validation") if program.loop == "validation" else None,
        callbacks=callbacks,
        verbose=0,
    )


DRIVER = KerasDriver()
