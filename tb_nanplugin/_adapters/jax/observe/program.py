"""One traced step, compiled again with its screens and, where `on_nan` asks for it, a guard."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tb_nanplugin._adapters.jax.guard import StateGuard
from tb_nanplugin._adapters.jax.internals import Array, JitOptions
from tb_nanplugin._adapters.jax.observe.batch import BatchAxes
from tb_nanplugin._adapters.jax.observe.placement import Placement, copy_of
from tb_nanplugin._adapters.jax.observe.plan import Plan, Tap
from tb_nanplugin._adapters.jax.screen.instrument import Instrumented, speaks
from tb_nanplugin._adapters.jax.screen.reduction import KINDS, screen, screen_on_host
from tb_nanplugin._records.kinds import KIND_NAMES
from tb_nanplugin._records.model import PHASE_OF_ROLE, VARIABLE_ROLES, Tensor
from tb_nanplugin._records.step import Layout
from tb_nanplugin._watch.protocol import Guard

READINGS, LEFT, DROPPED = -3, -2, -1
"""Where these stand in a program's results, after the step's own. The last two are None without a guard."""

Revealed = tuple[dict[int, Array], dict[int, Array]]
"""Values by their numbers in the graph: those that are whole, and those that have a row for each device."""

_LEAST_GROUP_BYTES = 16 << 20


class Program:
    """A program takes the step's flat arguments and then, if it latches, the `DROPPED` of the step before."""

    def __init__(
        self, plan: Plan, options: JitOptions, leaves: Sequence[Array], rule: Guard | None, is_compiled: bool
    ) -> None:
        self.plan, self.options, self.is_compiled = plan, options, is_compiled
        self.placement = Placement(plan.graph, leaves, options)
        can_guard = plan.split == "train" and plan.has_state
        self.guard = StateGuard(rule, plan, self.placement) if rule and rule.is_on and can_guard else None
        self.latches = bool(self.guard and self.guard.latches)
        self.speaks = any(map(speaks, plan.graph.nodes.values()))
        self.variables = [
            tap for tap in plan.taps if tap.output in plan.ports.carried and tap.role not in ("output", "learning_rate")
        ]
        self.passing_results = [
            tap.output for tap in plan.taps if tap.output is not None and tap.role not in VARIABLE_ROLES
        ]
        self.orders = {tap: order for order, tap in enumerate(plan.taps)}
        self.layout = self.layout_of(plan.taps, self._feeds if is_compiled else None)
        starts = range(0, len(self.layout.tensors), len(plan.taps) or 1)
        self.results = [start + self.orders[tap] for start in starts for tap in plan.results]
        """The positions of the plan's."""
        self.state = set(plan.ports.carried.values())
        constant = {i: source for i, source in plan.ports.carried.items() if plan.is_returned_unchanged(i)}
        self.state_bytes = self._bytes_of(self.state.difference(constant.values()))
        """Of what a step changes, on each device."""
        self.frozen = constant if self._bytes_of(constant.values()) > self.state_bytes else {}
        """For each result that is an argument unchanged, that argument. Empty where they are the smaller part of the
        state: a copy is then worth its memory, since it outlasts a donation to a function that is not watched."""
        self.consumed = tuple(index for index in options.donated if index not in self.frozen.values())
        """The donated arguments whose values are gone after a step."""
        self.run = self._compile(is_rerun=False)
        self._revealers: dict[tuple[Tap, ...], Callable[..., Revealed]] = {}

    @functools.cached_property
    def batch_axes(self) -> BatchAxes:
        return BatchAxes(self.plan, self.placement)

    @functools.cached_property
    def open_latch(self) -> Array:
        return self.placement.replicate(np.False_)

    @functools.cached_property
    def learning(self) -> list[int]:
        """The positions of the weights and slots that an update changes."""
        taps, learned = self.plan.taps, self.plan.derivatives.learned
        return [
            position
            for position in range(len(self.layout.tensors))
            if (tap := taps[position % len(taps)]).role in ("weight", "slot") and tap.value in learned
        ]

    def run_again(self, leaves: Sequence[Array], spare: Iterable[int] = ()) -> Sequence[Array]:
        """`run`, without what the step prints or logs. Of `leaves` it consumes only those at the `spare` indices."""
        consumed = set(self.consumed).difference(spare)
        results = self._rerun(*(copy_of(leaf) if index in consumed else leaf for index, leaf in enumerate(leaves)))
        return [leaves[self.frozen[index]] if index in self.frozen else result for index, result in enumerate(results)]

    def unguarded_results(self, leaves: Sequence[Array]) -> Sequence[Array]:
        """What the step would have returned, had it not been dropped."""
        return self._unguarded(leaves[: self._arity])

    def layout_of(self, taps: Sequence[Tap], feeds: Callable[[], dict[int, list[int]]] | None = None) -> Layout:
        """All taps on the first device, then all on the second, as the readings have them."""
        avals = self.plan.graph.avals
        tensors = [
            Tensor(
                tap.name,
                tap.role,
                tap.phase or PHASE_OF_ROLE[tap.role],
                device,
                avals[tap.value].dtype.name,
                self.orders.get(tap, number),
                tap.occurrence,
                tap.expected,
                layer_type=tap.layer_type,
            )
            for device in self.placement.names
            for number, tap in enumerate(taps)
        ]
        return Layout(tensors, feeds and functools.cache(feeds))

    def read_variables(self, taps: Sequence[Tap], leaves: Sequence[Array]) -> np.ndarray:
        """Screens the state as it is given, on each local device."""
        placement, sources = self.placement, [tap.like for tap in taps if tap.like is not None]
        if placement.mesh is None and placement.devices[0].platform == "cpu":  # That takes no copy and no compilation.
            return np.array([[screen_on_host(leaves[source]) for source in sources]])
        specs = [*map(placement.input_spec, sources)]
        read = jax.jit(lambda values: placement.on_each_device(lambda *parts: screen(parts), values, specs))
        return placement.rows(read([leaves[source] for source in sources]))

    def read_more(self, taps: Sequence[Tap], leaves: Sequence[Array]) -> np.ndarray:
        """The kinds in other values of the step, from a compiled rerun."""
        readings = jax.jit(lambda operands: self._screened(taps, operands, quiet=True)[1])(leaves[: self._arity])
        return np.asarray(_any_device(readings))

    def reveal(self, tap: Tap, leaves: Sequence[Array]) -> Revealed:
        """The values of an inner tap and its neighbours, from a compiled rerun."""
        taps = next(group for group in self._groups if tap in group)
        staged = Instrumented(self.plan, self.placement, taps, quiet=True, keeps_values=True)

        def reveal(operands: Sequence[Array]) -> Revealed:
            _, values, sights = staged(operands)
            return values, {key: sight.value for key, sight in sights.items()}

        return self._revealers.setdefault(taps, jax.jit(reveal))(leaves[: self._arity])

    @property
    def _arity(self) -> int:
        return len(self.plan.graph.inputs)

    @functools.cached_property
    def _rerun(self) -> Callable[..., Sequence[Array]]:
        return self._compile(is_rerun=True) if self.speaks or self.frozen else self.run

    @functools.cached_property
    def _unguarded(self) -> Callable[..., Sequence[Array]]:
        return jax.jit(lambda operands: self._screened((), operands, quiet=True)[0])

    @functools.cached_property
    def _groups(self) -> list[tuple[Tap, ...]]:
        """Each takes a compilation to reveal, and all together could take several times the step's own memory."""
        groups: list[list[Tap]] = []
        room = 0.0
        for tap in (tap for tap in self.plan.taps if tap.is_inner):
            aval = self.plan.graph.avals[tap.value]
            if (size := aval.size * aval.dtype.itemsize) > room:
                groups.append([])
                room = max(_LEAST_GROUP_BYTES, self.state_bytes / 4)
            groups[-1].append(tap)
            room -= size
        return [*map(tuple, groups)]

    def _bytes_of(self, arguments: Iterable[int]) -> int:
        graph, shape_of = self.plan.graph, self.placement.local_shape
        return sum(graph.avals[graph.inputs[index]].dtype.itemsize * math.prod(shape_of(index)) for index in arguments)

    def _compile(self, is_rerun: bool) -> Callable[..., Array]:
        def watched(*operands: Array) -> tuple[Array, ...]:
            results, readings = self._screened(self.plan.taps, operands[: self._arity], quiet=is_rerun)
            # `jax_debug_nans` looks at every result, and would take a NaN of ours for the step's.
            readings = jnp.nan_to_num(readings)
            left = dropped = None
            if self.guard:
                dropped = self.guard.decide(readings, operands[self._arity :])
                results = self.guard.withhold(dropped, operands, results)
                left = self.guard.read_back(dropped, results)
            if is_rerun:  # As results they would be copies.
                results = [None if index in self.frozen else result for index, result in enumerate(results)]
            return *results, readings, left, dropped

        watched.__name__ = self.plan.graph.jaxpr.jaxpr.debug_info.func_name
        options, shardings = self.options, {}
        if any(options.in_shardings or ()):
            shardings["in_shardings"] = (*(options.in_shardings or ()), *[None] * self.latches)
        if any(options.out_shardings or ()):
            shardings["out_shardings"] = (*(options.out_shardings or ()), None, None, None)
        donated = self.consumed if is_rerun else options.donated
        return jax.jit(watched, donate_argnums=donated, compiler_options=options.compiler_options, **shardings)

    def _screened(self, taps: Sequence[Tap], operands: Sequence[Array], quiet: bool) -> tuple[list[Array], Array]:
        placement = self.placement
        results, values, sights = Instrumented(self.plan, placement, taps, quiet)(operands)
        results = [jnp.asarray(result) for result in results]
        read = [tap for tap in taps if tap.is_inner and tap.value in sights]
        unread = [tap for tap in taps if not (tap.is_inner and tap.value in sights)]
        position = {tap: index for index, tap in enumerate(unread + read)}

        def value_of(tap: Tap) -> Array:
            if tap.input is not None:
                return operands[tap.input]
            return values[tap.value] if tap.output is None else results[tap.output]

        def finish(*parts: Array) -> Array:
            rows = jnp.concatenate([screen(parts[: len(unread)]), *parts[len(unread) :]])
            return rows[np.array([position[tap] for tap in taps])] if read else rows

        given = [*map(value_of, unread), *(sights[tap.value].row for tap in read)]
        specs = [*map(placement.spec_of, unread), *[placement.stacked] * len(read)]
        return results, placement.on_each_device(finish, given, specs)

    def _feeds(self) -> dict[int, list[int]]:
        # The compiler may move any value between devices.
        starts = range(0, len(self.layout.tensors), len(self.plan.taps))
        feeds: dict[int, list[int]] = {}
        for index, sources in enumerate(self.plan.sources()):
            everywhere = [start + source for start in starts for source in sources]
            feeds |= {start + index: everywhere for start in starts}
        return feeds


def _any_device(readings: Array) -> Array:
    kinds = readings[..., KINDS].astype(np.int32)
    return sum((kinds & kind).max(0) for kind in KIND_NAMES)
