"""Stages a jaxpr anew so that it also yields readings of values inside it, however deep in loops and branches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util
from jax.sharding import PartitionSpec

from tb_nanplugin._adapters.jax.internals import Array, Equation, Jaxpr, Spec, as_sharding
from tb_nanplugin._adapters.jax.observe.graph import Graph, Node, Path, bodies, split_scan, split_while
from tb_nanplugin._adapters.jax.observe.placement import Placement
from tb_nanplugin._adapters.jax.observe.plan import Tap

Found = dict[int, Array]
"""By the value's number in the graph."""

_CALLBACKS = {"debug_callback", "debug_print", "io_callback"}


class Reader(NamedTuple):
    """A way to read a value that lies in a loop, a branch or a `shard_map`."""

    read: Callable[[Array], Array]
    """Takes one device's part of a value."""
    join: Callable[[Array, Array], Array]
    """Takes the readings of an earlier and a later turn of a loop, with a row for each device."""
    is_shaped: bool
    """Whether a reading has the shape of the value."""


def bind(eqn: Equation, operands: Sequence[Array]) -> list[Array]:
    """Applies one equation, under its own source location so that profiles and errors still point there."""
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=stack), eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def speaks(node: Node) -> bool:
    """Whether it prints or calls back for no result, which a rerun must leave out."""
    return node.op in _CALLBACKS and not node.results


def map_over_devices(eqn: Equation, function: Callable[..., Array], out_specs: Spec) -> Callable[..., Array]:
    """`function` in the place of a `shard_map` equation's body."""
    params = eqn.params
    in_specs = tuple(params["in_specs"])
    return jax.shard_map(
        function, mesh=params["mesh"], in_specs=in_specs, out_specs=out_specs, check_vma=params["check_vma"]
    )


class Instrumented:
    """A step's jaxpr as a function that also returns what its inner taps saw."""

    def __init__(self, graph: Graph, placement: Placement, taps: Sequence[Tap], reader: Reader, quiet: bool) -> None:
        self._graph, self._placement, self._reader, self._quiet = graph, placement, reader, quiet
        self._taps = {tap.value: tap for tap in taps if tap.is_inner}
        self._within: dict[Path, list[int]] = {}
        """The equations that must be opened, and the tapped values in each."""
        for node in graph.nodes.values():
            tapped = [value for value in node.results if value in self._taps]
            caller = node.caller if tapped or (quiet and speaks(node)) else None
            while caller:
                self._within.setdefault(caller.path, []).extend(tapped)
                caller = caller.caller

    def __call__(self, operands: Sequence[Array]) -> tuple[list[Array], Found, Found]:
        """The results; the tapped values that lie in no loop, branch or `shard_map`; the readings of the rest."""
        return self._run(self._graph.jaxpr, operands, ())

    def _run(self, closed: Jaxpr, operands: Sequence[Array], path: Path) -> tuple[list[Array], Found, Found]:
        jaxpr = closed.jaxpr
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))
        values: Found = {}
        readings: Found = {}

        def read(var: core.Var | core.Literal) -> Array:
            return var.val if isinstance(var, core.Literal) else known[var]

        for index, eqn in enumerate(jaxpr.eqns):
            node, given = self._graph.nodes[(*path, index)], [read(var) for var in eqn.invars]
            if self._quiet and speaks(node):
                continue
            if node.path not in self._within:
                results = bind(eqn, given)
            elif opener := self._OPENERS.get(node.op):
                results, inner = opener(self, node, given)
                readings |= inner
            else:
                given = _constrained(given, eqn.params.get("in_shardings"))
                results, inner_values, inner = self._run(bodies(eqn)[0], given, (*node.path, 0))
                results = _constrained(results, eqn.params.get("out_shardings"))
                values |= inner_values
                readings |= inner
            known.update(zip(eqn.outvars, results, strict=True))
            values |= {key: result for key, result in zip(node.results, results, strict=True) if key in self._taps}
        return [read(var) for var in jaxpr.outvars], values, readings

    def _body(self, node: Node, number: int, operands: Sequence[Array]) -> tuple[list[Array], Found]:
        results, values, readings = self._run(bodies(node.eqn)[number], operands, (*node.path, number))
        return results, readings | {key: self._read(key, value) for key, value in values.items()}

    def _read(self, key: int, value: Array) -> Array:
        mapping = _enclosing_shard_map(self._graph.makers[key])
        if mapping is None:
            spec = self._placement.spec_of(self._taps[key]) if jnp.ndim(value) else PartitionSpec()
            return self._placement.on_each_device(self._reader.read, [value], [spec])
        if mapping.eqn.params["check_vma"]:  # All readings must be of one type to be carried through loops.
            varying = jax.typeof(value).manual_axis_type.varying
            axes = tuple(axis for axis in mapping.eqn.params["mesh"].axis_names if axis not in varying)
            value = lax.pcast(value, axes, to="varying") if axes else value
        return self._reader.read(value)[None]

    def _blanks(self, node: Node) -> Found:
        """The readings from a body that does not run."""
        blanks = {}
        for key in self._within[node.path]:
            aval = self._graph.avals[key]
            zeros = jnp.zeros(aval.shape if self._reader.is_shaped else (), aval.dtype)
            if zeros.ndim and any(aval.sharding.spec):
                zeros = jax.sharding.reshard(zeros, aval.sharding)
            mapping = _enclosing_shard_map(self._graph.makers[key])
            if mapping and mapping is not _enclosing_shard_map(node):  # The mapping begins inside this node.
                blanks[key] = self._placement.on_each_device(self._reader.read, [zeros], [PartitionSpec()])
            else:
                blanks[key] = self._read(key, zeros)
        return blanks

    def _joined(self, earlier: Found, later: Mapping[int, Array]) -> Found:
        return earlier | {key: self._reader.join(earlier[key], reading) for key, reading in later.items()}

    def _scan(self, node: Node, operands: list[Array]) -> tuple[list[Array], Found]:
        constants, initial, scanned = split_scan(node.eqn, operands)

        def turn(
            carry: tuple[list[Array], Found], slices: list[Array]
        ) -> tuple[tuple[list[Array], Found], list[Array]]:
            results, readings = self._body(node, 0, [*constants, *carry[0], *slices])
            return (results[: len(initial)], self._joined(carry[1], readings)), results[len(initial) :]

        options = {name: node.eqn.params[name] for name in ("length", "reverse", "unroll")}
        (final, readings), stacked = lax.scan(turn, (initial, self._blanks(node)), scanned, **options)
        return final + stacked, readings

    def _while(self, node: Node, operands: list[Array]) -> tuple[list[Array], Found]:
        for_condition, for_body, initial = split_while(node.eqn, operands)

        def decide(values: list[Array], seen: Found) -> tuple[Array, list[Array], Found]:
            (goes_on,), readings = self._body(node, 0, for_condition + values)
            return goes_on, values, self._joined(seen, readings)

        def turn(carry: tuple[Array, list[Array], Found]) -> tuple[Array, list[Array], Found]:
            goes_on, values, seen = carry
            results, readings = self._body(node, 1, for_body + values)
            return decide(keep_finished(goes_on, results, values), self._joined(seen, readings))

        _, final, readings = lax.while_loop(lambda carry: jnp.any(carry[0]), turn, decide(initial, self._blanks(node)))
        return final, readings

    def _cond(self, node: Node, operands: list[Array]) -> tuple[list[Array], Found]:
        def branch(number: int) -> tuple[list[Array], Found]:
            results, readings = self._body(node, number, operands[1:])
            return results, self._blanks(node) | readings

        return lax.switch(operands[0], [functools.partial(branch, number) for number in range(len(bodies(node.eqn)))])

    def _shard_map(self, node: Node, operands: list[Array]) -> tuple[list[Array], Found]:
        out_specs = (list(node.eqn.params["out_specs"]), PartitionSpec(node.eqn.params["mesh"].axis_names))
        return map_over_devices(node.eqn, lambda *parts: self._body(node, 0, parts), out_specs)(*operands)

    _OPENERS: Mapping[str, Callable[..., tuple[list[Array], Found]]] = {
        "scan": _scan,
        "while": _while,
        "cond": _cond,
        "shard_map": _shard_map,
    }


def keep_finished(goes_on: Array, results: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    """Under `vmap`, a `while` runs until its last member is done, and the others keep their values."""
    if not jnp.ndim(goes_on):
        return list(results)
    axes = tuple(range(goes_on.ndim))
    return [
        lax.select(lax.broadcast_in_dim(goes_on, result.shape, axes), result, before)
        for result, before in zip(results, old, strict=True)
    ]


def _enclosing_shard_map(node: Node | None) -> Node | None:
    caller = node.caller if node else None
    while caller and caller.op != "shard_map":
        caller = caller.caller
    return caller


def _constrained(values: list[Array], shardings: Sequence[object] | None) -> list[Array]:
    """What a nested `jit` asked for still holds when its body is staged in line."""
    if shardings is None:
        return values
    return [
        lax.with_sharding_constraint(value, sharding) if as_sharding(sharding) else value
        for value, sharding in zip(values, shardings, strict=True)
    ]
