"""What a step's graph and arguments tell about the run's setting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._adapters.jax.observe.marks import is_inexact
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._watch.protocol import TrainingSetting

_OPTIMIZERS_BY_SLOTS = (
    ({"mu", "nu"}, "adam"),
    ({"nu"}, "rmsprop"),
    ({"v_row", "v_col"}, "adafactor"),
    ({"sum_of_squares"}, "adagrad"),
    ({"trace"}, "momentum"),
)


def describe_program(program: Program, leaves: Sequence[Any]) -> TrainingSetting:
    plan, devices = program.plan, program.placement.devices
    slots = {part for tap in program.variables if tap.role == "slot" for part in tap.name.split("/")}
    injected = {
        name.rpartition("/")[2]: np.asarray(leaf).item()
        for name, leaf in zip(plan.ports.inputs, leaves, strict=False)
        if name.endswith(("hyperparams/learning_rate", "hyperparams/eps")) and np.size(leaf) == 1
    }
    rows, replicas = program.batch_axes.division()
    return TrainingSetting(
        framework="jax",
        device_kind=devices[0].platform.upper() if devices[0].platform == "cpu" else devices[0].device_kind,
        driver=None if devices[0].platform == "cpu" else " ".join(devices[0].client.platform_version.split()),
        devices=len(devices),
        replicas=replicas,
        rows_per_replica=rows,
        dtype_policy=_dtype_policy(program),
        compiled=program.is_compiled,
        optimizer=next((name for needed, name in _OPTIMIZERS_BY_SLOTS if needed <= slots), None),
        learning_rate=injected.get("learning_rate", _only(_learning_rates(program))),
        epsilon=injected.get("eps", _only(_epsilons(program))),
    )


def _dtype_policy(program: Program) -> str | None:
    """In Keras's words, so that runs of both compare."""
    graph = program.plan.graph
    weights = _only(graph.avals[tap.value].dtype.name for tap in program.variables if tap.role == "weight")
    products = [value for value in range(len(graph)) if graph.op(value) in ("dot_general", "conv_general_dilated")]
    operands = [graph.avals[graph.parents[value][0]] for value in products]
    narrowest = min((aval.dtype for aval in operands if is_inexact(aval)), key=lambda d: d.itemsize, default=None)
    return weights if narrowest is None or narrowest.name == weights else f"mixed_{narrowest.name}"


def _learning_rates(program: Program) -> Iterator[float | None]:
    """The constant in `weight - constant * direction`, for each weight."""
    graph, learned = program.plan.graph, program.plan.derivatives.learned
    for tap in program.variables:
        if tap.role == "weight" and tap.value in learned:
            value = graph.origin(tap.value)
            value = graph.parents[value][0] if graph.op(value) == "convert_element_type" else value
            change = graph.parents[value][1] if graph.op(value) in ("add", "sub") else value
            rate = _constant_in(graph, change) if graph.op(change) == "mul" else None
            yield rate and abs(rate)


def _epsilons(program: Program) -> Iterator[float | None]:
    """The constant in `direction / (sqrt(slot) + constant)`, as its dtype has left it."""
    graph = program.plan.graph
    for value in program.plan.derivatives.learned:
        if graph.op(value) == "add" and graph.op(graph.parents[value][0]) == "sqrt" and graph.avals[value].ndim:
            yield _constant_in(graph, value)


def _constant_in(graph: Graph, value: int) -> float | None:
    maker = graph.makers[value]
    constants = [var.val for var in maker.eqn.invars if isinstance(var, core.Literal)] if maker else []
    return float(np.real(constants[0]).item()) if constants else None


def _only(values: Iterator[Any]) -> Any:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
