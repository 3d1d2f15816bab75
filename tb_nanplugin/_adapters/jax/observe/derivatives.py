"""Finds the losses and the gradients in a step's graph: JAX knows no model and no optimizer to ask."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection

from tb_nanplugin._adapters.jax.internals import call_site_of
from tb_nanplugin._adapters.jax.observe.graph import Graph, Node
from tb_nanplugin._adapters.jax.observe.marks import is_inexact

# Their derivatives are no ops, so they leave no trace in the backward pass.
_TRACELESS = {"add", "sub", "convert_element_type", "name", "pvary", "psum", "psum_invariant"}
_MOVING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "reshard"}
_AVERAGING = _TRACELESS | _MOVING | {"div", "mul", "reduce_sum"}


class Derivatives:
    """The derivatives that a step takes, and what follows from them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._outputs = set(graph.outputs)
        leaving = [value for value in range(len(graph)) if self._leaves_differentiation(value)]
        self.gradients = [value for value in leaving if graph.is_transposed(value) and self.is_used(value)]
        self.learned = graph.descendants(self.gradients, lambda value: is_inexact(graph.avals[value]))
        """All that is computed from a gradient, other than by a decision such as whether it is finite."""
        self.decided = graph.descendants(self.gradients) - self.learned
        """All that depends on a gradient only by such a decision."""
        self._backward_sites = {call_site_of(node.eqn) for node in graph.nodes.values() if node.transposed} - {()}
        self.losses = [value for value in leaving if self._is_loss(value)]
        self.averaged_losses = graph.descendants(
            self.losses, lambda value: graph.op(value) in _AVERAGING or graph.is_passed_on(value)
        )
        makers = (graph.makers[value] for value in self.gradients)
        self.training_scans = {each for maker in makers if maker for each in maker.callers if each.op == "scan"}
        """Those that take a gradient in each turn. A scan inside the model lies inside the gradient instead."""
        inside = [value for value in range(len(graph)) if graph.is_differentiated(value)]
        self.forward = graph.descendants(inside)
        """All that depends on the differentiated function."""
        self.feeding = graph.ancestors(
            [value for value in inside if not graph.is_transposed(value)], lambda value: value not in self.learned
        )
        """All that the differentiated function is given."""

    def is_used(self, value: int) -> bool:
        return value in self._outputs or bool(self._graph.children[value])

    def scans_around(self, value: int) -> list[Node]:
        """The training scans in which it is computed, from the inside out."""
        maker = self._graph.makers[value]
        return [each for each in maker.callers if each in self.training_scans] if maker else []

    def weight_of(self, gradient: int, weights: Collection[int]) -> int | None:
        """The nearest of these results that the gradient reaches element by element, and not by way of a norm."""
        graph, size = self._graph, self._graph.avals[gradient].size
        seen, queue = {gradient}, deque([gradient])
        while queue:
            value = queue.popleft()
            if value in weights and (size > 1 or graph.avals[graph.origin(value)].size == 1):
                return value
            for child in graph.children[value]:
                length = getattr(graph.avals[child], "size", 0)
                if child not in seen and length >= size and not graph.is_differentiated(child):
                    seen.add(child)
                    queue.append(child)
        return None

    def _leaves_differentiation(self, value: int) -> bool:
        graph = self._graph
        maker, children = graph.makers[value], graph.children[value]
        if maker is None or not maker.differentiated or (maker.caller and maker.caller.differentiated):
            return False
        if not is_inexact(graph.avals[value]) or value not in maker.results:
            return False
        return value in self._outputs or not children or not all(map(graph.is_differentiated, children))

    def _is_loss(self, value: int) -> bool:
        """An auxiliary result leaves the differentiated function too, but the backward pass never visits it."""
        graph = self._graph
        maker = graph.makers[value]
        if maker is None or maker.transposed or graph.avals[value].ndim > maker.vmaps:
            return False
        terms = graph.ancestors([value], self._is_traceless) if self._is_traceless(value) else set()
        makers = [graph.makers[source] for source in {value}.union(*(graph.parents[term] for term in terms))]
        return any(maker and call_site_of(maker.eqn) in self._backward_sites for maker in makers)

    def _is_traceless(self, value: int) -> bool:
        return self._graph.op(value) in _TRACELESS or self._graph.is_passed_on(value)
