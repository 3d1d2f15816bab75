"""Runs a step op by op, into every call, branch and loop, and reports the ops to a lineage."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tb_nanplugin._adapters.jax.internals import Array, Jaxpr, concrete_array
from tb_nanplugin._adapters.jax.observe.graph import Node, Path, bodies, split_scan, split_while
from tb_nanplugin._adapters.jax.observe.marks import is_inexact, read_mark
from tb_nanplugin._adapters.jax.observe.placement import device_name, is_finite, shards_of
from tb_nanplugin._adapters.jax.observe.program import Program
from tb_nanplugin._adapters.jax.replay.sites import Sites, calls_library
from tb_nanplugin._adapters.jax.screen.instrument import bind, keep_finished, map_over_devices, speaks
from tb_nanplugin._records.model import BatchPart
from tb_nanplugin._watch.replay.lineage import Lineage, Value

_RESHAPING = ("broadcast_in_dim", "reshape", "squeeze", "transpose")


@dataclass(eq=False)
class Held:
    """A value of the rerun, with what the lineage is told about it."""

    array: Array
    value: Value | None
    """None unless it is floating-point."""
    is_literal: bool = False

    @property
    def is_bad(self) -> bool:
        return self.value is not None and self.value.bad


class _AllFound(Exception):
    """Nothing that comes later can matter."""


class OpTracer:
    """The tracer makes one rerun."""

    def __init__(
        self,
        lineage: Lineage,
        program: Program,
        sites: Sites,
        wanted: Collection[int],
        locate: Callable[[BatchPart], BatchPart],
        *,
        keeps: int | None = None,
        selects: bool = False,
        device: jax.Device | None = None,
    ) -> None:
        """`selects`: whether to multiply by a boolean mask as XLA may, with a select, so that 0 × Inf is 0."""
        self._lineage, self._program = lineage, program
        self.found: dict[int, list[Held]] = {value: [] for value in wanted}
        """The `wanted` values of the graph, each time that they were bad."""
        self.bad: set[int] = set()
        self.kept: Value | None = None
        """The value that it `keeps`, as that was when the first wanted one went bad."""
        self._keeps = keeps
        self.multiplied_by_mask = False
        self._graph, self._sites, self._selects, self._device = program.plan.graph, sites, selects, device
        self._last_wanted = max(wanted, default=0)
        self._keys = itertools.count()
        self._turns: dict[Node, int] = {}
        """Of the scans that are running."""
        self._locate = functools.cache(locate)

    def _hold(self, array: Array, is_literal: bool = False) -> Held:
        if self._device is not None and isinstance(array, jax.Array):
            array = jax.device_put(array, self._device)
        if not isinstance(array, float) and not is_inexact(array):
            return Held(array, None)
        whole, key = concrete_array(array), next(self._keys)

        def shards() -> dict[str, np.ndarray]:
            has_device_axis = whole is not array or (self._program.plan.ports.has_device_axis and whole.ndim)
            return {name: np.asarray(shard)[0 if has_device_axis else ()] for name, shard in shards_of(whole).items()}

        is_spread = isinstance(whole, jax.Array) and len(whole.devices()) > 1
        is_bad = not is_finite(whole)
        dtype = jax.typeof(array).dtype.name
        held = Held(
            array, Value(key, dtype, is_bad, lambda: np.asarray(whole), shards if is_spread else None), is_literal
        )
        if is_bad:
            weakref.finalize(held, self._lineage.forget, key)
        return held

    def run(self, leaves: Sequence[Array]) -> None:
        """As far as the last of the wanted values."""
        plan, operands = self._program.plan, []
        for index, value in enumerate(self._graph.inputs):
            operands.append(held := self._hold(self._program.placement.as_given(index, leaves[index])))
            if held.value and held.is_bad:
                part_on = functools.partial(self._part, value, held)
                frames = plan.ports.rate_frames() if plan.role_of(index) == "learning_rate" else ()
                self._lineage.give(held.value, plan.name_of(index), plan.role_of(index), part_on, frames)
                self._note(value, held)
        with contextlib.suppress(_AllFound):
            self._walk(self._graph.jaxpr, operands, ())

    def _walk(self, closed: Jaxpr, operands: Sequence[Held], path: Path) -> list[Held]:
        jaxpr = closed.jaxpr
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self._hold, closed.consts), *operands], strict=True))
        last_use = {id(var): index for index, eqn in enumerate(jaxpr.eqns) for var in (*eqn.outvars, *eqn.invars)}
        last_use |= {id(var): -1 for var in jaxpr.outvars}

        def read(var: Array) -> Held:
            return self._hold(var.val, is_literal=True) if isinstance(var, core.Literal) else known[var]

        for index, eqn in enumerate(jaxpr.eqns):
            self._lineage.check_time()
            node = self._graph.nodes[(*path, index)]
            results = [] if speaks(node) else self._apply(node, [read(var) for var in eqn.invars])
            for var, value, result in zip(eqn.outvars, node.results, results, strict=True):
                known[var] = result
                self._note(value, result)
            if node.results and node.results[-1] >= self._last_wanted and not node.is_in_loop:
                raise _AllFound
            for var in (*eqn.invars, *eqn.outvars):
                if last_use[id(var)] == index and not isinstance(var, core.Literal):
                    known.pop(var, None)
        return [read(var) for var in jaxpr.outvars]

    def _note(self, value: int, held: Held) -> None:
        if value == self._keeps and not any(self.found.values()):
            self.kept = held.value
        if held.is_bad:
            self.bad.add(value)
            self.found.get(value, []).append(held)

    def _apply(self, node: Node, operands: list[Held]) -> list[Held]:
        if not bodies(node.eqn):
            return self._op(node, operands)
        opener = {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}
        return opener[node.op](node, operands) if node.op in opener else self._body(node, 0, operands)

    def _body(self, node: Node, number: int, operands: Sequence[Held]) -> list[Held]:
        return self._walk(bodies(node.eqn)[number], operands, (*node.path, number))

    def _op(self, node: Node, operands: list[Held]) -> list[Held]:
        arrays = bind(node.eqn, [operand.array for operand in operands])
        if node.op == "mul" and any(operand.is_bad for operand in operands):
            for operand, source in zip(operands, self._graph.parents[node.results[0]], strict=True):
                if self._is_boolean_mask(source):
                    self.multiplied_by_mask = True
                    arrays = [jnp.where(operand.array == 0, 0, arrays[0])] if self._selects else arrays
        results = self._follow(node, operands, arrays, node.results)
        if (mark := read_mark(node.eqn)) and (value := results[0].value) and value.bad:
            self._lineage.excuse(value, mark.expected)
            if mark.role == "output" and mark.layer_type is None:
                self._lineage.name_after_probe(value, mark.name, self._sites.of(node).name)
        return results

    def _follow(
        self, node: Node, operands: Sequence[Held], arrays: Sequence[Array], values: Sequence[int] = ()
    ) -> list[Held]:
        """`values` are the numbers of `arrays` in the graph, if the op has computed them."""
        results = [self._hold(array) for array in arrays]
        # JAX's own functions write down a NaN or an Inf in case of need. Until it gets into a result it is nobody's.
        is_spread = node.op in (*_RESHAPING, "convert_element_type") and node.caller and calls_library(node.caller)
        if is_spread and operands[0].is_literal and operands[0].is_bad:
            results[0].is_literal = True
            return results
        if not any(held.is_bad for held in results):
            operands = [held for held in operands if not (held.is_literal and held.is_bad)]
        if any(held.is_bad for held in (*operands, *results)) or self._sites.phase_of(node) == "backward":
            bad = ((value, held) for value, held in zip(values, results, strict=False) if held.is_bad)
            site = replace(self._sites.of(node), part=next(itertools.starmap(self._part, bad), BatchPart()))
            # With a row for each device, a scalar no longer lines up with the elements that it is combined with.
            if any(held.is_bad and _is_mapped_scalar(held.array) for held in operands) and np.ndim(arrays[0]):
                site = replace(site, kind="other")
            given, made = ([held.value for held in side if held.value] for side in (operands, results))
            self._lineage.follow(site, given, made)
        return results

    def _part(self, value: int, held: Held, on: str | None = None) -> BatchPart:
        """By default on the first device on which it is bad, since that one's part is what the lineage measures."""
        device, window = self._program.placement.names[0], ()
        if held.value and held.value.shards:
            device = on or next(name for name, shard in held.value.shards().items() if not is_finite(shard))
            if concrete_array(held.array) is held.array:
                window = next(
                    each.index for each in held.array.addressable_shards if device_name(each.device) == device
                )
        part = self._program.batch_axes.part_of(value, device, window, self._turns)
        return self._locate(part) if part.rows else part

    def _move(self, node: Node, sources: Sequence[Held], array: Array) -> Held:
        """A value that was only sliced, stacked or split among devices."""
        return self._follow(node, sources, [array])[0]

    def _is_boolean_mask(self, value: int) -> bool:
        graph = self._graph
        while (graph.op(value) in _RESHAPING or graph.is_passed_on(value)) and graph.parents[value]:
            value = graph.parents[value][0]
        return graph.op(value) == "convert_element_type" and graph.avals[graph.parents[value][0]].dtype == bool

    def _scan(self, node: Node, operands: list[Held]) -> list[Held]:
        constants, carry, scanned = split_scan(node.eqn, operands)
        indices = range(node.eqn.params["length"])[:: -1 if node.eqn.params["reverse"] else 1]
        if not indices:
            return self._op(node, operands)
        turns: dict[int, list[Held]] = {}
        for index in indices:
            self._turns[node] = index
            slices = [
                self._move(node, [whole], lax.dynamic_index_in_dim(whole.array, np.int32(index), keepdims=False))
                for whole in scanned
            ]
            results = self._body(node, 0, constants + carry + slices)
            carry, turns[index] = results[: len(carry)], results[len(carry) :]
        columns = zip(*(turns[index] for index in sorted(turns)), strict=True)
        return carry + [self._move(node, column, jnp.stack([held.array for held in column])) for column in columns]

    def _while(self, node: Node, operands: list[Held]) -> list[Held]:
        for_condition, for_body, carry = split_while(node.eqn, operands)
        while True:
            goes_on = self._body(node, 0, for_condition + carry)[0].array
            if (agreed := _on_all_devices(goes_on)) is None:
                return self._op(node, for_condition + for_body + carry)
            if not agreed.any():
                return carry
            results = self._body(node, 1, for_body + carry)
            if not agreed.all():
                kept = keep_finished(goes_on, *([held.array for held in side] for side in (results, carry)))
                results = [self._move(node, pair, array) for *pair, array in zip(results, carry, kept, strict=True)]
            carry = results

    def _cond(self, node: Node, operands: list[Held]) -> list[Held]:
        branch = _on_all_devices(operands[0].array)
        return self._op(node, operands) if branch is None else self._body(node, int(branch), operands[1:])

    def _shard_map(self, node: Node, operands: list[Held]) -> list[Held]:
        inner: list[Held] = []

        def body(*parts: Array) -> list[Array]:
            given = [self._move(node, [whole], part) for whole, part in zip(operands, parts, strict=True)]
            inner.extend(self._body(node, 0, given))
            return [held.array for held in inner]

        arrays = map_over_devices(node.eqn, body, list(node.eqn.params["out_specs"]))(*(o.array for o in operands))
        return [self._move(node, [part], array) for part, array in zip(inner, arrays, strict=True)]


def _is_mapped_scalar(array: Array) -> bool:
    return concrete_array(array) is not array and not array.ndim


def _on_all_devices(array: Array) -> np.ndarray | None:
    """A predicate's value, or None where the devices of a `shard_map` go different ways."""
    rows = np.asarray(concrete_array(array))
    if concrete_array(array) is array:
        return rows
    return rows[0] if (rows == rows[0]).all() else None
