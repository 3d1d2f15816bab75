"""Undoes a step that `on_nan` forbids, on all replicas and workers alike.

Before each step, every variable that it may write is kept on its device. The host has the step's readings before the
next one runs, and puts those values back. So it does not matter who made the update, or how.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.internals import Variable
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._adapters.tensorflow.observe.variables import Variables
from tb_nanplugin._adapters.tensorflow.screen.host import read_tensor
from tb_nanplugin._records.model import VARIABLE_ROLES, Tensor
from tb_nanplugin._records.step import Step


class Undo:
    """The undo of one watched function holds the values from before its latest step.

    A value shares its variable's memory until the step writes to that, so the cost is one copy of what changes.
    """

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._traced: dict[int, tuple[tf.Variable, tf.Variable]] = {}
        """Each with its copy. A cached trace does not show them again, so they are saved before every step."""
        self._eager: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
        """Those that eager code has come to in this step, each with its value."""
        self._restored: set[int] = set()
        self._save_traced: Callable[[list[tf.Tensor]], Any] | None = None

    def begin(self) -> None:
        """A step is about to run."""
        self._eager, self._restored = {}, self._restored & self._traced.keys()
        if self._traced:
            if self._save_traced is None:
                trace = tf.function(self.save, autograph=False).get_concrete_function()
                self._save_traced = internals.flat_caller(trace)
            self._save_traced([])

    def save(self) -> None:
        """`begin`, inside a graph that runs several steps."""
        for variable, copy in self._traced.values():
            copy.assign(variable.value(), read_value=False)

    def keep(self, variables: Iterable[Variable], restore: bool = True) -> None:
        """The step has not written them yet, since it runs eagerly or is only being traced.

        Without `restore`, the value is for the replay alone.
        """
        is_tracing = not tf.executing_eagerly()
        with tf.init_scope():
            for part in (part for variable in variables for part in self._variables.parts(variable).values()):
                if restore:
                    self._restored.add(id(part))
                if id(part) in self._traced or (id(part) in self._eager and not is_tracing):
                    continue
                if not is_tracing:
                    self._eager[id(part)] = (part, part.read_value())
                elif tf.raw_ops.VarIsInitializedOp(resource=part.handle):  # Else TensorFlow will trace once more.
                    copy = self._variables.copies.of(part)
                    copy.assign(part.value())
                    self._traced[id(part)], self._save_traced = (part, copy), None

    def values_before(self) -> dict[int, tf.Tensor]:
        """By the `id` of the variable."""
        traced = {key: copy.read_value() for key, (_, copy) in self._traced.items()}
        return traced | {key: value for key, (_, value) in self._eager.items()}

    def drop_if_forbidden(self, step: Step | None, with_workers: bool) -> bool:
        """Returns whether it has undone the step, which is None if it could not be read.

        `with_workers`: every worker makes this call, and all do the same.
        """
        harmed = [] if step is None or step.kinds is None else self._forbidden(step)
        is_dropped = bool(harmed)
        if with_workers and self._variables.has_other_workers:
            roles = {step.layout.tensors[position].role for position in step.bad_positions()} if step else set()
            has_cause = bool(harmed) and not roles.isdisjoint(("loss", "gradient"))
            flags = np.array([is_dropped, has_cause], np.float32)
            is_dropped, any_has_cause = self._sum_over_workers(flags).numpy() > 0
            if step and is_dropped:
                step.received = bool(not harmed or (any_has_cause and not has_cause))
        if is_dropped:
            self._restore(with_metrics=step is None or step.split == "train")
            if step:
                self._read_again(step, harmed)
        return bool(is_dropped)

    def _forbidden(self, step: Step) -> list[Tensor]:
        """Validation has no update to lose, so there only a variable that it has spoiled counts."""
        guard, tensors = self._variables.core.guard, step.layout.tensors
        return [
            tensors[position]
            for position, kinds in step.bad_positions().items()
            if kinds & guard.forbidden(tensors[position].name, tensors[position].role)
            if step.split == "train" or tensors[position].role in VARIABLE_ROLES
        ]

    def _restore(self, with_metrics: bool) -> None:
        parts, values = self._variables.parts, self.values_before()
        metrics = () if with_metrics else self._variables.of_metrics()
        restored = self._restored - {id(part) for named in metrics for part in parts(named.variable).values()}
        for key, (variable, _) in (self._traced | self._eager).items():
            if key in restored:
                variable.assign(values[key], read_value=False)

    def _read_again(self, step: Step, harmed: list[Tensor]) -> None:
        variables, kept = self._variables, self._restored & (self._traced.keys() | self._eager.keys())
        everything = variables.changeable(variables.optimizers.values())
        places = {(tensor.name, tensor.role) for tensor in harmed}
        for named in everything:
            if (named.name, named.role) in places and not kept.issuperset(
                map(id, variables.parts(named.variable).values())
            ):
                variables.core.narrow(
                    f"on_nan could not undo a step: the value that {named.name} had before it is not known",
                    "not undone",
                )
                return
        left: dict[tuple[str, str, str], int] = {}
        after = variables.read(everything)
        for position, kinds in after.bad_positions().items():
            tensor = after.layout.tensors[position]
            place = (tensor.name, tensor.role, tensor.device)
            left[place] = left.get(place, 0) | kinds
        if step.kinds is not None:
            step.left_kinds = step.kinds.copy()
            for position, tensor in enumerate(step.layout.tensors):
                if tensor.role in (*VARIABLE_ROLES, "metric"):
                    kinds = left.get((tensor.name, tensor.role, tensor.device), 0)
                    step.left_kinds[position] = kinds or (step.kinds[position] and self._kinds_of_result(tensor))
        step.update = "dropped"

    def _kinds_of_result(self, tensor: Tensor) -> int:
        metrics = self._variables.metrics.values() if tensor.role == "metric" else ()
        results = (metric.result() for metric in metrics if metric.name == tensor.name)
        return next((read_tensor(tf.convert_to_tensor(result))[1] for result in results if tf.is_tensor(result)), 0)

    @functools.cached_property
    def _sum_over_workers(self) -> Callable[[np.ndarray], tf.Tensor]:
        strategy = self._variables.strategy

        def total(flags: tf.Tensor) -> tf.Tensor:
            # A collective needs its operand on the replica's device, and an argument is on none.
            sums = strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(flags)))
            return strategy.experimental_local_results(sums)[0]

        return tf.function(total, autograph=False)
