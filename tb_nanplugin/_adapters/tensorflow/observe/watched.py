"""What all traces and eager calls of one watched function share."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Optimizer, Variable
from tb_nanplugin._adapters.keras.names import (
    Metric,
    NamedVariable,
    is_float,
    is_seed,
    variables_of_metric,
    variables_of_optimizer,
)
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.guard import Undo
from tb_nanplugin._adapters.tensorflow.observe import hooks
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.observe.scaler import scales_loss
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.replay.draws import Draws
from tb_nanplugin._adapters.tensorflow.screen.board import Board
from tb_nanplugin._watch.protocol import role_of_argument


class Watched:
    """One watched function, with what it has shown so far: a cached trace shows nothing again."""

    def __init__(self, variables: Variables, rows: int, compiled: bool, name: str = "call") -> None:
        """`rows`: how many steps may run before the host reads them."""
        self.variables = variables
        self.core = variables.core
        self.name = name
        """For its results and its own code, where no loss follows."""
        self.results: set[tuple[str, int]] = set()
        """The names and occurrences of the outputs that it returns, where no loss follows."""
        self.draws = Draws()
        self.compiled = compiled
        """By XLA."""
        self.board = Board(rows, variables.labels)
        self.undo = Undo(variables) if variables.core.guard.is_on else None
        self.twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.order_after: dict[Any, int] = {}
        """Where each twin's tensors end, for the calls that do not trace it again."""
        self.traces = 0
        self.trains = self.differentiates = self.predicts = False
        self.samples_slots = False
        self.splits_batch = False
        """Each replica gets a part of the batch, and not all of it."""
        self.repeatable = True
        """Its graphs call no Python."""
        self.checks_numerics = False
        self.optimizers: dict[int, Optimizer] = {}
        """Those of the latest trace or eager call."""
        self.metrics: dict[int, Metric] = {}
        self.written: set[str] = set()
        self.others: dict[Replica, dict[int, tf.Variable]] = {}
        """Counters, generators and whatever else the step uses that no model owns."""
        self.bad_state: dict[Replica, tf.Variable] = {}
        self._inner_optimizers: dict[int, Optimizer] = {}
        self._outermost: tf.Graph | None = None

    def begin(self) -> None:
        """The function's Python code is about to run, eagerly or for a trace."""
        variables = self.variables
        self._outermost, self.optimizers = internals.current_graph(), dict(self._inner_optimizers)
        variables.may_have_grown = True
        self.draws.begin()
        if self._outermost is None and not self.traces:
            self.results = set()
        if self._outermost is not None:
            variables.refresh()
        variables.observe_unseen([*variables.named_variables, *variables.slots(variables.optimizers.values())])
        self.keep(named.variable for named in variables.with_role("state"))

    def expects_loss(self, arguments: Iterable[str]) -> bool:
        """Whether a scalar that it returns is a loss, as far as the names and the watcher's other steps tell."""
        is_training = self.trains or bool(self.variables.optimizers)
        has_labels = any(role_of_argument(name) == "target" for name in arguments)
        return not self.predicts and (is_training or has_labels or "loss" in self.name)

    @contextlib.contextmanager
    def our_ops(self) -> Iterator[None]:
        with hooks.unheard(), internals.stop_recording(), self.core.reading("some tensors are not watched"):
            yield

    def keep(self, variables: Iterable[Variable], restore: bool = True) -> None:
        """The step may be about to write them."""
        if self.undo:
            self.undo.keep(variables, restore)

    def note_graph(self, graph: tf.Graph | None) -> None:
        op_types = {op.type for op in graph.get_operations()} if graph else set()
        self.repeatable &= op_types.isdisjoint(("PyFunc", "EagerPyFunc"))
        self.checks_numerics |= not op_types.isdisjoint(("CheckNumerics", "CheckNumericsV2"))

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """The step uses it, whether or not the user has listed it. A loss scale is not undone."""
        self.optimizers[id(optimizer)] = optimizer
        if internals.current_graph() is not self._outermost:
            self._inner_optimizers[id(optimizer)] = optimizer
        self.variables.add_optimizers([optimizer])
        self.variables.observe_unseen(self.variables.slots([optimizer]))
        self.keep(variables_of_optimizer(optimizer.inner_optimizer if scales_loss(optimizer) else optimizer))

    def note_metric(self, metric: Metric) -> list[NamedVariable]:
        """Returns its variables."""
        self.metrics[id(metric)] = self.variables.metrics[id(metric)] = metric
        own = variables_of_metric(metric)
        self.variables.observe_unseen(own)
        self.keep(named.variable for named in own)
        return own

    def note_write(self, variable: tf.Variable) -> NamedVariable | None:
        """Returns it if it is a weight or state. A seed goes on after a dropped step, like the user's own counters."""
        variables = self.variables
        if variables.is_of_optimizer_or_metric(variable):
            self.keep([variable])
            return None
        if not (is_float(variable) or variables.named(variable)):
            return None
        named = variables.adopt(variable, "state")
        self.written.add(named.name)
        self.keep([named.variable], restore=not is_seed(named.variable))
        return named if is_float(variable) else None
