"""Stages a jaxpr anew so that it also yields readings of values inside it, however deep in loops and branches."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.sharding import PartitionSpec

from tb_nanplugin._adapters.jax.internals import Array, Equation, Jaxpr, Spec, as_sharding, bind_again, varying_over
from tb_nanplugin._adapters.jax.observe.graph import Node, Path, bodies, split_scan, split_while
from tb_nanplugin._adapters.jax.observe.placement import Placement
from tb_nanplugin._adapters.jax.observe.plan import Plan, Tap
from tb_nanplugin._adapters.jax.screen.reduction import KINDS, TURN, screen, worst
from tb_nanplugin._records.kinds import ANY, NEGINF

Found = dict[int, Array]
"""By the value's number in the graph."""

_CALLBACKS = {"debug_callback", "debug_print", "io_callback"}


class Sighting(NamedTuple):
    """What was seen of a value that lies in a loop, a branch or a `shard_map`, with a row for each device."""

    row: Array
    value: Array | None
    """From its first bad turn, if values are kept."""


def bind(eqn: Equation, operands: Sequence[Array]) -> list[Array]:
    """Applies one equation, under its own source location so that profiles and errors still point there."""
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=stack), eqn.ctx.manager:
        results = bind_again(eqn, operands)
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

    def __init__(
        self, plan: Plan, placement: Placement, taps: Sequence[Tap], quiet: bool, keeps_values: bool = False
    ) -> None:
        graph = self._graph = plan.graph
        self._derivatives, self._placement = plan.derivatives, placement
        self._quiet, self._keeps_values = quiet, keeps_values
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
        """The results; the tapped values that lie in no loop, branch or `shard_map`; sightings of the rest."""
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

    def _read(self, key: int, value: Array) -> Sighting:
        mapping = _enclosing_shard_map(self._graph.makers[key])
        if mapping is None:
            spec = self._placement.spec_of(self._taps[key]) if jnp.ndim(value) else PartitionSpec()
            return self._placement.on_each_device(self._look, [value], [spec])
        if mapping.eqn.params["check_vma"]:  # All readings must be of one type to be carried through loops.
            value = varying_over(value, mapping.eqn.params["mesh"].axis_names)
        return jax.tree.map(lambda part: part[None], self._look(value))

    def _look(self, part: Array) -> Sighting:
        return Sighting(screen([part])[0], part if self._keeps_values else None)

    def _blanks(self, node: Node) -> Found:
        """The readings from a body that does not run."""
        blanks = {}
        for key in self._within[node.path]:
            aval = self._graph.avals[key]
            zeros = jnp.zeros(aval.shape if self._keeps_values else (), aval.dtype)
            if zeros.ndim and any(aval.sharding.spec):
                zeros = jax.sharding.reshard(zeros, aval.sharding)
            mapping = _enclosing_shard_map(self._graph.makers[key])
            if mapping and mapping is not _enclosing_shard_map(node):  # The mapping begins inside this node.
                blanks[key] = self._placement.on_each_device(self._look, [zeros], [PartitionSpec()])
            else:
                blanks[key] = self._read(key, zeros)
        return blanks

    def _joined(self, earlier: Found, later: Mapping[int, Array]) -> Found:
        return earlier | {key: self._join(self._taps[key], earlier[key], sight) for key, sight in later.items()}

    def _join(self, tap: Tap, earlier: Sighting, later: Sighting) -> Sighting:
        """The first bad turn stands for them all. One with only a mask, which is there from the start, gives way."""
        before, after = (sight.row[..., KINDS].astype(np.int32) for sight in (earlier, later))
        masks = jnp.where((earlier.row[..., TURN] == 0) & (tap.role == "output"), NEGINF, 0)
        telling = ANY & ~tap.expected & ~masks
        stands = jnp.where(after & telling, before & telling, before) != 0
        row = worst(earlier.row, later.row, stands)
        if earlier.value is None:
            return Sighting(row, None)
        return Sighting(
            row, jnp.where(jnp.expand_dims(stands, range(1, earlier.value.ndim)), earlier.value, later.value)
        )

    def _dated(self, scan: Node, number: Array, sights: Found) -> Found:
        dated = {}
        for key, (row, value) in sights.items():
            scans = self._derivatives.scans_around(key)
            inner_turns = math.prod(each.eqn.params["length"] for each in scans[: scans.index(scan)])
            dated[key] = Sighting(row + number * (inner_turns * np.eye(3, dtype=row.dtype)[TURN])[None], value)
        return dated

    def _scan(self, node: Node, operands: list[Array]) -> tuple[list[Array], Found]:
        constants, initial, scanned = split_scan(node.eqn, operands)
        options = {name: node.eqn.params[name] for name in ("length", "reverse", "unroll")}
        numbers = jnp.arange(options["length"], dtype=float) if node in self._derivatives.training_scans else None

        def turn(carry: tuple[list[Array], Found], given: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            number, slices = given
            results, sights = self._body(node, 0, [*constants, *carry[0], *slices])
            sights = sights if number is None else self._dated(node, number, sights)
            return (results[: len(initial)], self._joined(carry[1], sights)), results[len(initial) :]

        (final, sights), stacked = lax.scan(turn, (initial, self._blanks(node)), (numbers, scanned), **options)
        return final + stacked, sights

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
    return next((caller for caller in node.callers if caller.op == "shard_map"), None) if node else None


def _constrained(values: list[Array], shardings: Sequence[object] | None) -> list[Array]:
    """What a nested `jit` asked for still holds when its body is staged in line."""
    if shardings is None:
        return values
    return [
        lax.with_sharding_constraint(value, sharding) if as_sharding(sharding) else value
        for value, sharding in zip(values, shardings, strict=True)
    ]
