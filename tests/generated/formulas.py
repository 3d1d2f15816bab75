"""The arithmetic of every program, written once for all frameworks.

The model is stem, body, gate and head. `see` shows a value to the twin's diary, and does nothing in a watched run.
The oracle finds the lines that can make a bad value by their comments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tests.generated.data import FEATURES, X_COLUMNS, Y_COLUMNS
from tests.generated.program import Program

Array = Any
See = Callable[[str, Array], None]


def unseen(name: str, value: Array) -> None:
    pass


def _column(array: Array, index: int) -> Array:
    return array[:, index : index + 1]


class Formulas:
    """The formulas compute with `ops`, a namespace that has the few functions of `keras.ops` that they need."""

    def __init__(self, program: Program, ops: Any, see: See) -> None:
        self.program, self.ops, self.see = program, ops, see

    def predict(self, layers: Any, x: Array, **body_options: Any) -> Array:
        self.see("x", x)
        h = self._seen("stem", layers.stem(x[:, :FEATURES]))
        if self.program.model == "batch_norm":
            h = self._seen("body", layers.body(h, **body_options))
        h = self.ops.tanh(h)
        if self.program.model == "attention":
            affinity = self._seen("affinity", layers.affinity(h))
            h = self.ops.sum(self.ops.softmax(affinity, axis=-1) * h[:, None, :], axis=-1)
        elif self.program.model in ("ema", "recurrent", "nan_buffer"):
            h = self._seen("body", layers.body(h, x, **body_options))
        return self._seen("head", layers.head(self._seen("gate", layers.gate(h, x))))

    def affinity(self, h: Array, mask: Array) -> Array:
        return h[:, :, None] * h[:, None, :] + mask

    def fill(self, h: Array, buffer: Array) -> Array:
        return h + self.ops.where(self.ops.isnan(buffer), 0.0, buffer)

    def body(self, h: Array, x: Array, level: Array) -> tuple[Array, Array]:
        """Returns the output and the next state."""
        knob = _column(x, X_COLUMNS["state"])
        low = self.ops.log(knob)  # state:log
        high = self.ops.exp(knob)  # state:exp
        drift = self._term("state", low, high)
        following = 0.9 * level + 0.1 * self.ops.mean(self.ops.stop_gradient(h) + drift, axis=0)
        return (h + level if self.program.model == "recurrent" else h), following

    def gate(self, h: Array, x: Array) -> Array:
        knob = _column(x, X_COLUMNS["forward"])
        low = self.ops.log(knob)  # forward:log
        high = self.ops.exp(knob)  # forward:exp
        energy = (1.0 + self.ops.sum(h * h, axis=1, keepdims=True)) * _column(x, X_COLUMNS["backward"])
        root = self.ops.sqrt(energy)  # backward:sqrt
        self.see("root", root)
        return h + self._term("forward", low, high) + 0.1 * root

    def loss(self, y: Array, prediction: Array) -> Array:
        """For each row."""
        self.see("y", y)
        knob = _column(y, Y_COLUMNS["loss"])
        low = self.ops.log(knob)  # loss:log
        high = self.ops.exp(knob)  # loss:exp
        losses = (self._loss_of_fit(y, prediction) + self._term("loss", low, high))[:, 0]
        if self.see is not unseen:
            self.see("loss", self.ops.mean(losses))
        return losses

    def score(self, y: Array, prediction: Array) -> Array:
        """The metric, for each row."""
        knob = _column(y, Y_COLUMNS["metric"])
        low = self.ops.log(knob)  # metric:log
        high = self.ops.exp(knob)  # metric:exp
        return (self._loss_of_fit(y, prediction) + self._term("metric", low, high))[:, 0]

    def _loss_of_fit(self, y: Array, prediction: Array) -> Array:
        label = _column(y, Y_COLUMNS["target"])
        error = prediction - label
        if self.program.model == "masked_labels":
            error = self.ops.where(self.ops.isnan(label), 0.0, error)
        return error * error

    def _term(self, site: str, low: Array, high: Array) -> Array:
        return 0.1 * (self._seen(f"{site}:log", low) + self._seen(f"{site}:exp", high))

    def _seen(self, name: str, value: Array) -> Array:
        self.see(name, value)
        return value
