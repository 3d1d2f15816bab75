"""Decides which values of a step are watched, and what each of them is to the training."""

from __future__ import annotations

import functools
import re
from collections import Counter
from dataclasses import dataclass, replace

from tb_nanplugin._adapters.jax.names import Ports
from tb_nanplugin._adapters.jax.observe.derivatives import Derivatives
from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._adapters.jax.observe.marks import is_inexact, read_mark
from tb_nanplugin._records.model import LEARNING_RATE, PHASE_OF_ROLE, VARIABLE_ROLES, Phase, Role, Split
from tb_nanplugin._watch.protocol import role_of_argument

_STAGES = ("input", "forward", "loss", "backward", "update", "state", "metric")
_ROLES_BY_NAME: list[tuple[Role, re.Pattern[str]]] = [
    ("slot", re.compile(r"(^|/)opt(imi[sz]er)?(_?state)?(/|$)")),
    ("metric", re.compile(r"(^|[/_])metrics?(/|$)")),
    ("state", re.compile(r"(^|/)batch_stats(/|$)")),
]
_RATE_NAME = re.compile(r"(^|/)(lr|learning_rate|step_size)$")
_LOSS_NAME = re.compile(r"(^|[/_])loss(es)?$")


@dataclass(eq=False)
class Tap:
    """One watched value."""

    name: str
    role: Role
    value: int
    input: int | None = None
    output: int | None = None
    """Like `input`, its flat index, if it is one of the step's."""
    like: int | None = None
    """The argument that it is probably sharded like."""
    expected: int = 0
    layer_type: str | None = None
    phase: Phase | None = None
    occurrence: int = 0

    @property
    def is_inner(self) -> bool:
        return self.input is None and self.output is None


class Plan:
    """The plan of a step lists its taps, in the order in which the verdict takes them to have run."""

    def __init__(self, graph: Graph, derivatives: Derivatives, ports: Ports, split: Split) -> None:
        self.graph, self.derivatives, self.ports, self.split = graph, derivatives, ports, split
        marked = self._marked()
        self.losses = [tap.value for tap in marked if tap.role == "loss"] or derivatives.losses
        variables = self._variables()
        self._roles = {tap.like: tap.role for tap in variables}
        self.has_state = bool(ports.carried) and (not derivatives.gradients or "weight" in self._roles.values())
        """Whether what the step trains is among its results."""
        results = self._results(has_loss=any(tap.role == "loss" for tap in marked))
        scores = [] if results or variables or self.losses or split == "train" else self._scores()
        taps = [*self._inputs(), *marked, *self._gradients(variables), *variables, *results, *scores]
        tapped = [graph.avals[tap.value].ndim for tap in taps if tap.role == "loss"]
        # It may leave the step only as part of a running mean, or of a mean over the turns of a scan.
        for value in filter(derivatives.is_used, self.losses):
            axes = graph.avals[value].ndim + len(scans := derivatives.scans_around(value))
            if not tapped or (scans and max(tapped) < axes and not any(tap.value == value for tap in taps)):
                taps.append(Tap("loss", "loss", value))
        self.taps = sorted(taps, key=self._order)
        seen: Counter[tuple[str, Role]] = Counter()
        for tap in self.taps:
            tap.occurrence = seen[tap.name, tap.role]
            seen[tap.name, tap.role] += 1
        has_loss = split == "train" or any(tap.role == "loss" for tap in taps)
        returned = [tap for tap in self.taps if tap.role == "output" and tap.output is not None]
        self.results = [] if has_loss else returned or scores
        """What a call returns, where no loss follows."""

    def given_variables(self) -> list[Tap]:
        """The weights and the state among the arguments, for a look before the step."""
        ports, inputs = self.ports, self.graph.inputs
        return [
            Tap(
                ports.inputs[index],
                role,
                inputs[index],
                input=index,
                like=index,
                layer_type=ports.layer_types.get(index),
            )
            for index in range(ports.arity)
            if (role := self.role_of(index)) in VARIABLE_ROLES and self._can_be_bad(inputs[index])
        ]

    def name_of(self, argument: int) -> str:
        return LEARNING_RATE if self.role_of(argument) == "learning_rate" else self.ports.inputs[argument]

    def role_of(self, argument: int) -> Role:
        ports = self.ports
        if self._is_rate(argument):
            return "learning_rate"
        if argument in ports.batch:
            return ports.input_roles.get(argument) or role_of_argument(ports.inputs[argument])
        return self._roles.get(argument) or ports.input_roles.get(argument, "state")

    def is_constant(self, tap: Tap) -> bool:
        """Whether a variable leaves the step as it came."""
        if tap.output is None:
            return tap.role == "state"
        return tap.output in self.ports.unchanged or self.is_returned_unchanged(tap.output)

    def is_returned_unchanged(self, result: int) -> bool:
        graph, source = self.graph, self.ports.carried.get(result)
        return source is not None and graph.unreshaped(graph.outputs[result]) == graph.inputs[source]

    def sources(self) -> list[set[int]]:
        """For each tap, those that it is computed from with no other tap in between."""
        graph, anchors = self.graph, [self.anchor(tap) for tap in self.taps]
        at_value: dict[int, int] = {}
        for index, anchor in enumerate(anchors):
            at_value[anchor] = at_value.get(anchor, 0) | 1 << index
        given, changed = [0] * len(graph), True
        while changed:  # Once more for each turn that a value needs to get around a loop.
            changed = False
            for value, parents in enumerate(graph.parents):
                bits = 0
                for parent in (*parents, graph.carried[value]) if value in graph.carried else parents:
                    bits |= at_value.get(parent) or given[parent]
                changed |= bits != given[value] and bool(graph.carried)
                given[value] = bits
        every = range(len(self.taps))
        return [
            {other for other in every if (given[anchor] | at_value[anchor]) >> other & 1 and other != index}
            for index, anchor in enumerate(anchors)
        ]

    def anchor(self, tap: Tap) -> int:
        """Where the tap lies in the flow of data. A mark whose result is not used lies at what it was given."""
        is_aside = self.graph.op(tap.value) == "name" and not self.derivatives.is_used(tap.value)
        return self.graph.parents[tap.value][0] if is_aside else tap.value

    def _is_rate(self, argument: int) -> bool:
        value = self.graph.inputs[argument]
        is_named = self.split == "train" and _RATE_NAME.search(self.ports.inputs[argument])
        return bool(is_named) and self.graph.is_number(value) and value not in self.derivatives.feeding

    def _order(self, tap: Tap) -> tuple[int, int]:
        """The forward pass and the loss as they ran; weights before slots, and layers before a call's results."""
        in_forward = tap.role in ("output", "loss")
        stage = _STAGES.index("forward" if in_forward else PHASE_OF_ROLE[tap.role])
        if tap.role == "output" and tap.value in self.derivatives.learned:
            stage = _STAGES.index("backward")
        is_result = tap.role == "output" and tap.output is not None and self.split == "validation"
        return 2 * stage + (tap.role == "slot" or is_result), tap.value

    def _can_be_bad(self, value: int) -> bool:
        return is_inexact(aval := self.graph.avals[value]) and aval.size > 0

    def _inputs(self) -> list[Tap]:
        return [
            Tap(self.name_of(index), self.role_of(index), value, input=index, like=index)
            for index in self.ports.batch
            if self._can_be_bad(value := self.graph.inputs[index])
        ]

    def _marked(self) -> list[Tap]:
        return [
            Tap(
                mark.name,
                mark.role,
                node.results[0],
                expected=mark.expected,
                layer_type=mark.layer_type,
                phase=mark.phase,
            )
            for node in self.graph.nodes.values()
            # Rematerialisation repeats a mark in the backward pass.
            if (mark := read_mark(node.eqn)) and not node.transposed and self._can_be_bad(node.results[0])
        ]

    def _variables(self) -> list[Tap]:
        graph, ports = self.graph, self.ports
        taps = []
        for index, source in ports.carried.items():
            value, layer_type = graph.outputs[index], ports.layer_types.get(source)
            if not self._can_be_bad(value) or (self.split != "train" and graph.origin(value) == graph.inputs[source]):
                continue
            name, role = ports.outputs[index], self._variable_role(index)
            if self._is_rate(source) and self.is_returned_unchanged(index):  # So it is this step's, and not the next's.
                name, role = LEARNING_RATE, "learning_rate"
            taps.append(Tap(name, role, value, output=index, like=source, layer_type=layer_type))
        return taps

    def _variable_role(self, index: int) -> Role:
        graph, derivatives = self.graph, self.derivatives
        if known := self.ports.output_roles.get(index):
            return known
        old, new = graph.inputs[self.ports.carried[index]], graph.outputs[index]
        is_used, is_scalar = old in derivatives.feeding, graph.avals[graph.origin(new)].size == 1
        if new in derivatives.learned and is_used:
            return "weight"
        if named := next((role for role, pattern in _ROLES_BY_NAME if pattern.search(self.ports.outputs[index])), None):
            return named
        if self.split == "validation":
            return "metric" if is_scalar else "output"
        if new in derivatives.learned:
            return "slot"
        if is_scalar and new in derivatives.decided:
            return "gradient"  # A loss scale, which may double as fast as it likes.
        if new in derivatives.forward:
            return "metric" if is_scalar and not is_used else "state"
        return "weight" if is_used or not derivatives.gradients else "slot"

    def _gradients(self, variables: list[Tap]) -> list[Tap]:
        weights = {tap.value: tap for tap in variables if tap.role == "weight"}
        return [
            Tap(weights[weight].name, "gradient", gradient, like=weights[weight].like)
            for gradient in self.derivatives.gradients
            if self._can_be_bad(gradient) and (weight := self.derivatives.weight_of(gradient, weights)) is not None
        ]

    def _results(self, has_loss: bool) -> list[Tap]:
        graph, ports = self.graph, self.ports
        taps = [
            Tap(ports.outputs[index], ports.output_roles.get(index) or self._result_role(index), value, output=index)
            for index, value in enumerate(graph.outputs)
            if index not in ports.carried and index not in ports.stand_ins.values() and self._can_be_bad(value)
        ]
        is_hidden = any(map(self.derivatives.is_used, self.losses))
        if not has_loss and not is_hidden and not any(tap.role == "loss" for tap in taps):
            # With no derivative to go by, the first number is the loss; with no state either, the results are all.
            numbers = [tap for tap in taps if tap.role == "metric" and tap.output not in ports.output_roles]
            if not ports.may_hide_loss:
                return [replace(tap, role="output") if tap in numbers else tap for tap in taps]
            unnamed = [tap for tap in numbers if tap.name.partition("/")[0] == "output"]
            for tap in unnamed[:1] or (taps if self.split == "train" and not ports.carried else []):
                tap.role = "loss"
        for tap in taps:
            is_number = graph.avals[tap.value].ndim <= 1 or tap.value in self.derivatives.averaged_losses
            if tap.role == "loss" and is_number and tap.name.partition("/")[0] == "output":
                tap.name = "loss"
                break
        return taps

    def _scores(self) -> list[Tap]:
        """What the classes that a call returns were chosen from."""
        graph = self.graph
        choices = [graph.origin(value) for value in graph.outputs if graph.op(graph.origin(value)) == "argmax"]
        values = dict.fromkeys(graph.parents[choice][0] for choice in choices)
        return [Tap("scores", "output", value) for value in values if self._can_be_bad(value)]

    def _result_role(self, index: int) -> Role:
        graph, derivatives, value = self.graph, self.derivatives, self.graph.outputs[index]
        if _LOSS_NAME.search(self.ports.outputs[index]):
            return "loss"
        if value in derivatives.averaged_losses and value not in derivatives.learned:
            return "loss"
        source = graph.origin(value)
        if graph.op(source) == "broadcast_in_dim":  # As `pmap` does to each result.
            source = graph.parents[source][0]
        if value in derivatives.learned and not self.has_state and graph.avals[value].ndim:
            return "weight"  # The update is applied out of sight, so this is the last look at it.
        if graph.avals[source].size > 1:
            return "output"
        # The norm of gradients that a loss scaler throws away is no broken metric.
        return "gradient" if value in derivatives.learned and value not in self._after_update else "metric"

    @functools.cached_property
    def _after_update(self) -> set[int]:
        return self.graph.descendants(self.graph.origin(self.graph.outputs[index]) for index in self.ports.carried)
