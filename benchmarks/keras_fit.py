"""What watching costs through Keras's real `fit`, beside TensorFlow's two debuggers.

Each contender is one `fit` in a thread of its own, and they take turns step by step.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import queue
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator

from paired import print_row, ratio, restart_with_steady_malloc, take_turns

restart_with_steady_malloc()

import keras  # noqa: E402
import keras_models  # noqa: E402
import tensorflow as tf  # noqa: E402

import tb_nanplugin  # noqa: E402

STEPS_PER_TURN = {"tiny": 64}
"""Handing over between threads would drown a step this short."""


class Turns(keras.callbacks.Callback):
    """Holds a `fit` between its steps. Calling it lets the next ones run."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._steps = steps
        self._go: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[None] = queue.SimpleQueue()

    def __call__(self) -> None:
        self._go.put(None)
        self._done.get(timeout=600)

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if batch % self._steps == 0:
            self._go.get()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        if (batch + 1) % self._steps == 0:
            self._done.put(None)


@contextlib.contextmanager
def check_numerics(logdir: str) -> Iterator[None]:
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


@contextlib.contextmanager
def debugger_v2(logdir: str) -> Iterator[None]:
    tf.debugging.experimental.enable_dump_debug_info(logdir, tensor_debug_mode="FULL_HEALTH")
    yield
    tf.debugging.experimental.disable_dump_debug_info()


def start_fit(name: str, xla: bool, contender: str, scratch: str) -> Callable[[], None]:
    keras.utils.set_random_seed(0)
    model, x, y = getattr(keras_models, name)()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=xla)
    logdir, turns = tempfile.mkdtemp(dir=scratch), Turns(STEPS_PER_TURN.get(name, 1))
    callbacks = [turns, tb_nanplugin.NanCallback(logdir)] if contender in ("watched", "gone NaN") else [turns]
    peer = {"check_numerics": check_numerics, "Debugger V2": debugger_v2}.get(contender, contextlib.nullcontext)

    def fit() -> None:
        with peer(logdir):
            model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(), shuffle=False, verbose=0, callbacks=callbacks)

    threading.Thread(target=fit, daemon=True).start()
    turns()
    if contender == "gone NaN":
        for weight in model.trainable_weights:
            weight.assign(weight * float("nan"))
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "transformer", "tiny"])
    parser.add_argument("--rounds", type=int, default=96)
    parser.add_argument("--xla", choices=["no", "yes"], nargs="+", default=["no", "yes"])
    parser.add_argument("--only", nargs="+", default=["watched", "gone NaN", "check_numerics", "Debugger V2"])
    options = parser.parse_args()
    logging.getLogger("tb_nanplugin").setLevel(logging.ERROR)
    columns = ["twin", *options.only]
    print_row("model", "XLA", "ms a step", *columns)
    watched = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            for xla in options.xla:
                # Both debuggers raise under XLA.
                runnable = [c for c in columns if xla == "no" or c not in ("check_numerics", "Debugger V2")]
                fits = {c: start_fit(name, xla == "yes", c, scratch) for c in ("unwatched", *runnable)}
                times = take_turns(fits, options.rounds)
                ratios = {contender: ratio(times[contender], times["unwatched"]) for contender in runnable}
                milliseconds = 1e3 * statistics.median(times["unwatched"]) / STEPS_PER_TURN.get(name, 1)
                print_row(name, xla, milliseconds, *(f"{ratios[c]:.3f}" if c in ratios else "raises" for c in columns))
                watched += [ratios["watched"]] if name != "tiny" and "watched" in ratios else []
    if watched:
        print(f"\nwatched, geometric mean without the tiny model: {statistics.geometric_mean(watched):.3f}")


if __name__ == "__main__":
    main()
