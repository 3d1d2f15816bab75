"""Follows the call of an optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Optimizer
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.hooks import Proceed
from tb_nanplugin._adapters.tensorflow.observe.scaler import scales_loss
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched


class UpdateListener(hooks.Listener):
    """The listener inside one optimizer hears what a wrapper adds: other optimizers, and variables of its own."""

    def __init__(self, watched: Watched, optimizer: Optimizer) -> None:
        self._watched = watched
        self._optimizer = optimizer

    def run(self, apply: Callable[[], Any]) -> Any:
        with self._watched.our_ops():
            self._watched.note_optimizer(self._optimizer)
        with hooks.listening(self), self._keeping_new_variables():
            result = apply()
        with self._watched.our_ops():  # Its first call has made its slots.
            if tf.executing_eagerly():
                self._watched.variables.mark_seen(self._watched.variables.slots([self._optimizer]))
            self._watched.note_optimizer(self._optimizer)
        return result

    def on_apply(self, proceed: Proceed, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return UpdateListener(self._watched, optimizer).run(lambda: proceed(*args, **kwargs))

    def on_write(self, variable: tf.Variable) -> None:
        if not scales_loss(self._optimizer):  # All that a scaler writes itself is its scale.
            with self._watched.our_ops():
                self._watched.note_write(variable)

    def _keeping_new_variables(self) -> contextlib.AbstractContextManager[None]:
        """In eager code a slot is made and written in one call, and Keras 2 writes it by ops that nobody hears."""

        def create(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
            variable = next_creator(**options)
            with self._watched.our_ops():
                self._watched.keep([variable], restore=False)
            return variable

        is_needed = self._watched.undo and tf.executing_eagerly() and not self._watched.variables.strategy
        return tf.variable_creator_scope(create) if is_needed else contextlib.nullcontext()


class OptimizerCall:
    """A call of an optimizer, in Keras 3's form or in Keras 2's, that can be made with other gradients."""

    def __init__(self, proceed: Proceed, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._proceed, self._rest, self._options = proceed, args[1:], dict(kwargs)
        self._is_of_keras = getattr(getattr(proceed, "func", None), "__module__", "").startswith(
            ("keras.", "tf_keras.")
        )
        self._paired = not hasattr(optimizer, "apply")
        given = args[0] if args else self._options.pop("grads_and_vars" if self._paired else "grads")
        if self._paired:
            pairs = list(given)
            self.gradients, self.variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        else:
            variables = args[1] if len(args) > 1 else kwargs.get("trainable_variables")
            self.gradients = list(given)
            self.variables = list(internals.weights_built_for(optimizer) if variables is None else variables)
            self._rest = (self.variables,) if len(args) > 1 and variables is not None else self._rest

    def apply(self, gradients: list[Any]) -> Any:
        given = list(zip(gradients, self.variables, strict=True)) if self._paired else gradients
        return self._proceed(given, *self._rest, **self._options)

    def apply_first(self, first: Collection[int]) -> Any:
        """With the variables at these indices ahead of the others, unless the user's code may count on the order."""
        if not self._is_of_keras:
            return self.apply(self.gradients)
        order = sorted(range(len(self.variables)), key=lambda index: index not in first)
        gradients, variables = ([each[index] for index in order] for each in (self.gradients, self.variables))
        if self._paired:
            return self._proceed(list(zip(gradients, variables, strict=True)), *self._rest, **self._options)
        return self._proceed(gradients, variables)
