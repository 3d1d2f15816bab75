"""A step's jaxpr as one graph of values, with all calls, branches and loops opened up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend import core

from tb_nanplugin._adapters.jax.internals import Equation, Jaxpr, mapped_axes, scan_counts, scopes_and_transforms

Path = tuple[int, ...]
"""An equation's index, then that of one of its bodies, then an equation's in that body, and so on."""

_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_REWRAPPING = ("broadcast_in_dim", "squeeze", "reshape", "copy", "sharding_constraint", "stop_gradient")


def bodies(eqn: Equation) -> list[Jaxpr]:
    """The closed jaxprs that we look into. Any other equation counts as one op, whatever it holds."""
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
        found = [params[_CALLS[name]]]
    elif name == "scan" or (name == "shard_map" and set(params["mesh"].axis_names) == mapped_axes(eqn)):
        found = [params["jaxpr"]]
    elif name == "while":
        found = [params["cond_jaxpr"], params["body_jaxpr"]]
    else:
        found = list(params["branches"]) if name == "cond" else []
    return [body if isinstance(body, core.ClosedJaxpr) else core.ClosedJaxpr(body, []) for body in found]


def split_while(eqn: Equation, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The condition's constants, the body's constants, and the carry."""
    return _split(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def split_scan(eqn: Equation, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the carry, and what is scanned over."""
    return _split(operands, *scan_counts(eqn))


def _split(items: Sequence[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return list(items[:first]), list(items[first : first + second]), list(items[first + second :])


@dataclass(eq=False)
class Node:
    """One equation at one place of call."""

    eqn: Equation
    path: Path
    caller: Node | None
    differentiated: bool
    """It lies inside a function whose derivative is taken, or inside that derivative."""
    transposed: bool
    """It lies in the backward pass proper. The factors of a derivative are computed earlier, beside the forward op."""
    vmaps: int
    """How many it lies in."""
    results: Sequence[int] = ()

    @property
    def op(self) -> str:
        return self.eqn.primitive.name

    @property
    def callers(self) -> list[Node]:
        """From the inside out."""
        return [self.caller, *self.caller.callers] if self.caller else []

    @property
    def is_in_loop(self) -> bool:
        return any(caller.op in ("scan", "while") for caller in self.callers)


class Graph:
    """The graph numbers its values in execution order, so a value's parents come before it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        self.avals: list[Any] = []
        self.makers: list[Node | None] = []
        self.parents: list[list[int]] = []
        self.children: list[list[int]] = []
        self.nodes: dict[Path, Node] = {}
        self.carried: dict[int, int] = {}
        """For a loop's carry, the value that it takes on in the next turn."""
        self.specs: dict[int, Any] = {}
        """The partition of the values that enter or leave a `shard_map`."""
        self.inputs = [self._add(aval, None, []) for aval in jaxpr.in_avals]
        self.outputs = self._walk(jaxpr, self.inputs, None, ())

    def __len__(self) -> int:
        return len(self.avals)

    def descendants(self, sources: Iterable[int], through: Callable[[int], bool] = lambda value: True) -> set[int]:
        """The sources, and all that is computed from them by way of values that `through` accepts."""
        return _reach(sources, self.children, through)

    def ancestors(self, sinks: Iterable[int], through: Callable[[int], bool] = lambda value: True) -> set[int]:
        return _reach(sinks, self.parents, through)

    def is_differentiated(self, value: int) -> bool:
        return (maker := self.makers[value]) is not None and maker.differentiated

    def is_transposed(self, value: int) -> bool:
        return (maker := self.makers[value]) is not None and maker.transposed

    def is_number(self, value: int) -> bool:
        """Whether it has one element, for each member of a `vmap`."""
        maker, shape = self.makers[value], getattr(self.avals[value], "shape", ())
        return sum(length != 1 for length in shape) <= (maker.vmaps if maker else 0)

    def op(self, value: int) -> str | None:
        return maker.op if (maker := self.makers[value]) else None

    def is_passed_on(self, value: int) -> bool:
        """Whether it is only another value that enters or leaves a call, a branch or a loop."""
        return (maker := self.makers[value]) is not None and bool(bodies(maker.eqn))

    def origin(self, value: int) -> int:
        """The value that this one is, from before it was passed on."""
        while self.is_passed_on(value) and len(self.parents[value]) == 1 and value not in self.carried:
            value = self.parents[value][0]
        return value

    def unreshaped(self, value: int) -> int:
        """Like `origin`, but also from before an axis of length 1 was added or removed, as `pmap` does."""
        value = self.origin(value)
        while self.op(value) in _REWRAPPING and self.avals[self.parents[value][0]].size == self.avals[value].size:
            value = self.origin(self.parents[value][0])
        return value

    def _add(self, aval: Any, maker: Node | None, parents: list[int]) -> int:
        value = len(self.avals)
        self.avals.append(aval)
        self.makers.append(maker)
        self.parents.append(parents)
        self.children.append([])
        for parent in parents:
            self.children[parent].append(value)
        return value

    def _walk(self, closed: Jaxpr, operands: Sequence[int], caller: Node | None, path: Path) -> list[int]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values |= {var: self._add(var.aval, None, []) for var in jaxpr.constvars}

        def read(var: Any) -> int:
            return self._add(var.aval, None, []) if isinstance(var, core.Literal) else values[var]

        for index, eqn in enumerate(jaxpr.eqns):
            transforms = scopes_and_transforms(eqn)[1]
            transposed = "transpose" in transforms or bool(caller and caller.transposed)
            differentiated = transposed or "jvp" in transforms or bool(caller and caller.differentiated)
            vmaps = transforms.count("vmap") + (caller.vmaps if caller else 0)
            node = self.nodes[(*path, index)] = Node(eqn, (*path, index), caller, differentiated, transposed, vmaps)
            sources = self._open(node, [read(var) for var in eqn.invars])
            node.results = [self._add(var.aval, node, list(own)) for var, own in zip(eqn.outvars, sources, strict=True)]
            values.update(zip(eqn.outvars, node.results, strict=True))
            if node.op == "shard_map":
                self.specs.update(zip(node.results, eqn.params["out_specs"], strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _open(self, node: Node, operands: list[int]) -> list[Sequence[int]]:
        """The parents of each of the node's results."""
        inner = bodies(node.eqn)
        if not inner:
            return [operands] * len(node.eqn.outvars)

        def walk(body: int, given: Sequence[int]) -> list[int]:
            return self._walk(inner[body], given, node, (*node.path, body))

        def enter(given: Sequence[int], avals: Sequence[Any]) -> list[int]:
            return [self._add(aval, node, [value]) for value, aval in zip(given, avals, strict=True)]

        if node.op == "cond":
            return list(zip(*(walk(branch, operands[1:]) for branch in range(len(inner))), strict=True))
        if node.op == "while":
            for_condition, for_body, carry = split_while(node.eqn, operands)
            carry = enter(carry, inner[1].out_avals)
            walk(0, for_condition + carry)
            results = walk(1, for_body + carry)
            self.carried.update(zip(carry, results, strict=True))
        elif node.op == "scan":
            constants, carry, scanned = split_scan(node.eqn, operands)
            given = enter(carry + scanned, inner[0].in_avals[len(constants) :])
            results = walk(0, constants + given)
            self.carried.update(zip(given[: len(carry)], results, strict=False))
        elif node.op == "shard_map":
            self.specs.update(zip(operands, node.eqn.params["in_specs"], strict=True))
            results = walk(0, enter(operands, inner[0].in_avals))
        else:
            results = walk(0, operands)
        return [[result] for result in results]


def _reach(start: Iterable[int], edges: list[list[int]], through: Callable[[int], bool]) -> set[int]:
    reached = set(start)
    frontier = list(reached)
    while frontier:
        for value in edges[frontier.pop()]:
            if value not in reached and through(value):
                reached.add(value)
                frontier.append(value)
    return reached
