"""What the graph tells about a step's update: which values make its learning rate, and what a weight is made from."""

from __future__ import annotations

from collections.abc import Collection

from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._adapters.jax.observe.plan import Plan


def rate_values(plan: Plan) -> set[int]:
    """The numbers that go into the weights' update, and neither come from the model nor go into it."""
    graph, derivatives = plan.graph, plan.derivatives
    weights = [tap.value for tap in plan.taps if tap.role == "weight" and tap.value in derivatives.learned]
    arrays = (value for value in graph.inputs if not graph.is_number(value))
    from_arrays = graph.descendants(value for value in arrays if value in derivatives.feeding)
    others = derivatives.forward | derivatives.feeding | from_arrays
    return {value for value in graph.ancestors(weights) - others if graph.is_number(value)}


def gradient_behind(plan: Plan, variable: int) -> int | None:
    """The gradient that reaches a weight or a slot element by element."""
    gradients = (
        each for each in plan.derivatives.gradients if plan.graph.avals[each].size == plan.graph.avals[variable].size
    )
    return next((each for each in gradients if plan.derivatives.weight_of(each, [variable]) is not None), None)


def slot_before(plan: Plan, weight: int, bad: Collection[int]) -> str | None:
    """The first slot whose new value is bad, and has gone into the weight."""
    inputs = plan.graph.ancestors([weight], lambda value: value in bad) - {weight}
    slots = (tap for tap in plan.taps if tap.role == "slot" and tap.value in plan.derivatives.learned)
    found = [(min(made), tap.name) for tap in slots if (made := _made_as(plan.graph, tap.value) & inputs)]
    return min(found)[1] if found else None


def _made_as(graph: Graph, value: int) -> set[int]:
    """What it was in the calls and branches that it has come out of."""
    if not graph.is_passed_on(value):
        return {value}
    return {value}.union(*(_made_as(graph, parent) for parent in graph.parents[value]))
