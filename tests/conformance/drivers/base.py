"""What the scenarios ask of a driver, and the part of it that is the same for all."""

import abc
import functools
import inspect
import os

import numpy as np

import tb_nanplugin
from tests.conformance import differences
from tests.manual import examples
from tests.manual import run as run_example


def report(logdir):
    (run,) = tb_nanplugin.report(logdir).runs
    return run


class Driver(abc.ABC):
    """A driver builds a `Program` in one framework, and trains it as that framework's users do."""

    name: str
    """As in differences.py."""
    assertion_error: type[Exception]
    """What `ops.require_finite` raises."""

    def __init__(self, program):
        self.program = program

    @abc.abstractmethod
    def watch(self, logdir, **options):
        """The watcher, for a `with` block."""

    @abc.abstractmethod
    def training(self, wrap):
        """A function that trains on one batch, with the framework's step function passed through `wrap`."""

    @abc.abstractmethod
    def evaluation(self, wrap):
        """Like `training`, with no gradient and no update."""

    @abc.abstractmethod
    def predict(self, logdir, data, **options):
        """Calls the model on each batch under a watcher that knows no optimizer."""

    @abc.abstractmethod
    def explain(self, batch, with_loss=False):
        """`explain` on the model, or on a function that calls it and returns the loss."""

    @abc.abstractmethod
    def rebuild_optimizer(self):
        """Call `training` again afterwards."""

    @abc.abstractmethod
    def weights(self):
        """Copies of the weights and the layers' state, by the watcher's names."""

    @abc.abstractmethod
    def slots(self):
        """Copies of the optimizer's variables, in a list."""

    @abc.abstractmethod
    def hookable(self):
        """The objects that a watcher could leave a hook on."""

    def train(self, logdir, data, validation=None, **options):
        """Trains under a watcher, then validates, and returns the run's report."""
        with self.watch(logdir, **options) as watcher:
            self.run(self.training(watcher.wrap), data)
            if validation:
                self.run(self.evaluation(watcher.wrap), validation)
        return report(logdir)

    def restore(self, capsule):
        capsule.restore(self.model, self.optimizer)

    def explain_again(self, capsule):
        """The README's lines, where the capsule holds a call of the model."""
        source = examples("README.md")[-1].replace('"logs/run1"', "path")
        names = {"model": self.model, "optimizer": self.optimizer, "path": capsule.path, "tb_nanplugin": tb_nanplugin}
        return run_example(source, **names)["found"]

    def infer(self, logdir, data, **options):
        self.predict(logdir, data, **options)
        return report(logdir)

    def train_unwatched(self, data):
        self.run(self.training(lambda step, **options: step), data)
        return self

    def run(self, step, data):
        for batch in data:
            step(batch)

    def arguments(self, batch):
        """Those of a step: `x`, `y`, and `mask` if the model takes one."""
        return (batch.x, batch.y, batch.mask)[: 2 + self.program.has_mask]

    def tensor(self, name):
        return differences.tensor_name(self.name, name, self.program)

    def is_finite(self):
        return all(np.isfinite(value).all() for value in [*self.weights().values(), *self.slots()])

    def hooks(self):
        """The names under which something of the watcher's hangs on the model, the optimizer or their classes."""
        owners = {id(owner): owner for part in self.hookable() for owner in (part, *type(part).__mro__)}
        return [
            name
            for owner in owners.values()
            for name, value in list(getattr(owner, "__dict__", {}).items())
            if any(map(_is_the_watchers, value.values() if isinstance(value, dict) else [value]))
        ]


def _is_the_watchers(value):
    if isinstance(value, functools.partial):
        return _is_the_watchers(value.func)
    if inspect.isfunction(value) or inspect.ismethod(value):
        return value.__code__.co_filename.startswith(os.path.dirname(tb_nanplugin.__file__) + os.sep)
    return callable(value) and type(value).__module__.startswith("tb_nanplugin.")
