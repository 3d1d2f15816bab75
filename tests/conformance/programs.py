"""One small model, its data and its faults, written once for every framework.

    x -> [norm] -> hidden -> middle -> head -> loss

`hidden` and `head` multiply by a kernel, and `middle` runs the scenario's function. Such functions take `ops`, with
log, exp, sqrt, where, isnan, minimum, sum, mean, softmax, stop_gradient and require_finite in the driver's framework.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

NAN, INF = float("nan"), float("inf")
STEPS, ROWS, WIDTH = 5, 8, 4
STEP, ROW = 2, 5
"""Where most faults are planted."""
LEARNING_RATE = 0.01
LOSS_SCALE = 2.0**50
"""Large enough that the gradient of `steepen` overflows float32."""

_random = np.random.default_rng(0)
KERNELS = {
    "hidden": _random.uniform(0.2, 0.4, (WIDTH, WIDTH)).astype("float32"),
    "head": _random.uniform(0.2, 0.4, (WIDTH, 1)).astype("float32"),
}


@dataclass(frozen=True)
class Data:
    """Batches, stacked. The inputs are positive, and so is the output of `hidden`."""

    x: np.ndarray
    mask: np.ndarray
    y: np.ndarray

    @classmethod
    def healthy(cls, steps=STEPS):
        x = np.random.default_rng(1).uniform(0.5, 1, (steps, ROWS, WIDTH)).astype("float32")
        return cls(x, np.zeros_like(x), x[..., :1] / 10)

    def plant(self, name, index, value):
        """A copy, with `value` at `index`, which is (step, row, column) or the first part of that."""
        array = getattr(self, name).copy()
        array[index] = value
        return replace(self, **{name: array})

    def without(self, step):
        return self[np.arange(len(self)) != step]

    def __getitem__(self, steps):
        return Data(self.x[steps], self.mask[steps], self.y[steps])

    def __len__(self):
        return len(self.x)


def pass_on(ops, h, *unused):
    return h


def take_log(ops, h, *unused):
    return ops.log(h)


def take_root(ops, h):
    return ops.sqrt(h)  # No where(h > 0, ...) stands here, whatever a search of this line may find.


def take_safe_log(ops, h):
    return ops.log(h + 1)


def take_exp(ops, h):
    return ops.exp(h)


def take_power(ops, h):
    return h**1.5


def take_safe_power(ops, h):
    return ops.where(h > 1e-7, h, 1e-7) ** 1.5


def mask_large(ops, h):
    return ops.where(h > 0.9, -INF, h)


def guarded_log(ops, h):
    return ops.where(h > 0, ops.log(h), 0.0)


def guarded_log_in_two_lines(ops, h):
    logarithm = ops.log(h)
    return ops.where(h > 0, logarithm, 0.0)


def attend(ops, h, mask):
    return ops.softmax(h + mask)


def attend_to_unmasked(ops, h, mask):
    """Makes its own -Inf, where the mask is 1."""
    return ops.softmax(ops.where(mask > 0, -INF, h))


def steepen(ops, h, *unused):
    """Changes nothing, but has a derivative of 1e25 at large values."""
    return h + ops.where(h > 50, 1e25, 0.0) * (h - ops.stop_gradient(h))


def insist_on_finite(ops, h):
    return ops.require_finite(h)


def add_memory(ops, h, memory):
    return h + memory


def add_known_memory(ops, h, memory):
    return ops.where(ops.isnan(memory), h, h + memory)


def squared_loss(ops, y, prediction):
    return ops.mean((prediction - y) ** 2)


def log_target_loss(ops, y, prediction):
    return ops.mean((prediction - ops.log(y)) ** 2)


def labelled_loss(ops, y, prediction):
    return ops.mean(ops.where(ops.isnan(y), 0.0, prediction - y) ** 2)


def weighted_mean(ops, y, prediction):
    return ops.sum(y * prediction) / ops.sum(y)


def average(ops, memory, h):
    return 0.5 * memory + 0.5 * ops.mean(h, 0)


def average_of_last_rows(ops, memory, h):
    return average(ops, memory, h[ROWS // 2 :])


def average_of_exp(ops, memory, h):
    return average(ops, memory, ops.exp(h))


def lowest(ops, memory, h):
    return ops.minimum(memory, ops.mean(h, 0))


def amplified(ops, memory, h):
    return 1e9 * memory + 1e-3


def ignore_memory(ops, h, memory):
    return h + 0 * memory


def root_schedule(ops, step):
    return LEARNING_RATE * ops.sqrt(STEP - 0.5 - step)


def bounded_root_schedule(ops, step):
    return LEARNING_RATE * ops.sqrt(STEP - 0.5 - ops.minimum(step, step * 0 + STEP - 1))


def last_seen(ops, memory, h):
    return 0.1 * h


@dataclass(frozen=True)
class Memory:
    """A variable of `middle` that no gradient changes. The layer's function gets it as its last argument."""

    update: Callable | None
    """From `(ops, memory, h)` to its next value, in the forward pass of training. None for a constant."""
    start: float | tuple[float, ...] = 0.0
    held_as: Literal["buffer", "frozen weight", "recurrent state"] = "buffer"

    def initial(self):
        return np.full((ROWS, WIDTH) if self.held_as == "recurrent state" else WIDTH, self.start, "float32")


@dataclass(frozen=True)
class Program:
    """What a driver builds."""

    layer: Callable = pass_on
    loss: Callable = squared_loss
    metric: Callable | None = None
    memory: Memory | None = None
    has_mask: bool = False
    """The model has a second input, which the layer's function gets after `h`."""
    has_batch_norm: bool = False
    has_head: bool = True
    """Without it the model returns what `middle` does."""
    schedule: Callable | None = None
    """From `(ops, step)` to the learning rate, where the step is a tensor of float32."""
    optimizer: Literal["SGD", "Adam", "RMSprop"] = "SGD"
    """SGD has momentum, so that it has slots."""
    updates_by_hand: bool = False
    """The watcher is given the optimizer, but the loop never calls it."""
    epsilon: float = 1e-7
    scales_loss: bool = False
    halves: Literal["replicas", "micro-batches", "members", "turns"] | None = None
    """What the two halves of each batch go to."""
