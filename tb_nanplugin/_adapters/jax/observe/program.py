"""One traced step, compiled again with its screens and, where `on_nan` asks for it, a guard."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from tb_nanplugin._adapters.jax.internals import JitOptions
from tb_nanplugin._adapters.jax.observe.placement import Placement
from tb_nanplugin._adapters.jax.observe.plan import PHASES, VARIABLE_ROLES, Plan, Tap
from tb_nanplugin._adapters.jax.screen.instrument import Instrumented, Reader, speaks
from tb_nanplugin._adapters.jax.screen.reduction import KINDS, screen, worst
from tb_nanplugin._records.kinds import INFINITE, KIND_NAMES, NAN
from tb_nanplugin._records.model import Tensor
from tb_nanplugin._records.step import Layout

Guard = Literal["skip", "latch"] | None
"""Both keep the old state after a harmful step. A latch keeps it in all later steps too, until the host has looked."""

READINGS, DROPPED = -2, -1
"""Where these stand in a program's results, after the step's own."""


class Program:
    """Takes the step's flat arguments and then, under a latch, the `DROPPED` of the step before."""

    def __init__(self, plan: Plan, options: JitOptions, leaves: Sequence[Any], guard: Guard) -> None:
        self.plan, self.options = plan, options
        self.placement = Placement(plan.graph, leaves, options)
        self.guard = guard if plan.split == "train" and plan.ports.carried else None
        self.variables = [tap for tap in plan.taps if tap.output in plan.ports.carried and tap.role != "output"]
        self.layout = self.layout_of(plan.taps, self._feeds)
        self.batch_size = self._batch_size()
        self.run = self._compile(quiet=False)
        self._initial_infinities: dict[Tap, int] = {}

    @functools.cached_property
    def rerun(self) -> Callable[..., Any]:
        """`run`, without what the step prints or logs."""
        return self._compile(quiet=True) if any(map(speaks, self.plan.graph.nodes.values())) else self.run

    def layout_of(self, taps: Sequence[Tap], feeds: Callable[[], dict[int, list[int]]] | None = None) -> Layout:
        """All taps on the first device, then all on the second, as the readings have them."""
        avals, order = self.plan.graph.avals, {tap: order for order, tap in enumerate(self.plan.taps)}
        tensors = [
            Tensor(
                tap.name,
                tap.role,
                PHASES[tap.role],
                device,
                avals[tap.value].dtype.name,
                order[tap],
                tap.occurrence,
                tap.expected,
                layer_type=tap.layer_type,
            )
            for device in self.placement.names
            for tap in taps
        ]
        return Layout(tensors, feeds and functools.cache(feeds))

    def read_variables(self, leaves: Sequence[Any]) -> np.ndarray:
        """Screens the state as it is given, on each local device. TapedCall it before the first `run` of a guard."""
        placement, carried = self.placement, self.plan.ports.carried

        @functools.partial(jax.jit, static_argnums=1)  # One by one, since most variables share their shapes.
        def read(value: Any, spec: Any) -> tuple[Any, Any]:
            readings = placement.on_each_device(lambda part: screen([part]), [value], [spec])
            return readings, _any_device(readings)

        sources = [carried[tap.output] for tap in self.variables if tap.output is not None]
        screens = [read(leaves[source], placement.input_spec(source)) for source in sources]
        for tap, (_, kinds) in zip(self.variables, screens, strict=True):
            self._initial_infinities[tap] = 0 if tap.role == "slot" else np.asarray(kinds).item() & INFINITE
        return np.concatenate([placement.rows(readings) for readings, _ in screens], axis=1)

    def read_more(self, taps: Sequence[Tap], leaves: Sequence[Any]) -> np.ndarray:
        """The kinds in other values of the step, from a compiled rerun."""
        readings = jax.jit(lambda operands: self._screened(taps, operands, quiet=True)[1])(leaves[: self._arity])
        return np.asarray(_any_device(readings))

    def reveal(self, leaves: Sequence[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
        """The inner taps' values from a compiled rerun: whole, or else with a row for each device."""
        return self._reveal(leaves[: self._arity])

    @property
    def _arity(self) -> int:
        return len(self.plan.graph.inputs)

    @functools.cached_property
    def _reveal(self) -> Callable[..., Any]:
        def first_bad(earlier: Any, later: Any) -> Any:
            is_finite = jnp.isfinite(earlier).all(tuple(range(1, earlier.ndim)), keepdims=True)
            return jnp.where(is_finite, later, earlier)

        reader = Reader(lambda part: part, first_bad, is_shaped=True)
        staged = Instrumented(self.plan.graph, self.placement, self.plan.taps, reader, quiet=True)
        return jax.jit(lambda operands: staged(operands)[1:])

    def _compile(self, quiet: bool) -> Callable[..., Any]:
        def watched(*operands: Any) -> tuple[Any, ...]:
            results, readings = self._screened(self.plan.taps, operands[: self._arity], quiet)
            if not self.guard:
                return *results, readings, None
            dropped = functools.reduce(jnp.logical_or, operands[self._arity :], self._is_harmful(readings))
            for index, source in self.plan.ports.carried.items():
                new = results[index]
                old = operands[source] if operands[source].dtype == new.dtype else operands[source].astype(new.dtype)
                results[index] = jnp.where(dropped, old, new)
            return *results, readings, dropped

        watched.__name__ = self.plan.graph.jaxpr.jaxpr.debug_info.func_name
        options, shardings = self.options, {}
        if any(options.in_shardings or ()):
            shardings["in_shardings"] = (*(options.in_shardings or ()), *[None] * (self.guard == "latch"))
        if any(options.out_shardings or ()):
            shardings["out_shardings"] = (*(options.out_shardings or ()), None, None)
        return jax.jit(watched, donate_argnums=options.donated, compiler_options=options.compiler_options, **shardings)

    def _screened(self, taps: Sequence[Tap], operands: Sequence[Any], quiet: bool) -> tuple[list[Any], Any]:
        placement = self.placement
        reader = Reader(lambda part: screen([part])[0], worst, is_shaped=False)
        results, values, readings = Instrumented(self.plan.graph, placement, taps, reader, quiet)(operands)
        results = [jnp.asarray(result) for result in results]
        read = [tap for tap in taps if tap.is_inner and tap.value in readings]
        unread = [tap for tap in taps if not (tap.is_inner and tap.value in readings)]
        position = {tap: index for index, tap in enumerate(unread + read)}

        def value_of(tap: Tap) -> Any:
            if tap.input is not None:
                return operands[tap.input]
            return values[tap.value] if tap.output is None else results[tap.output]

        def finish(*parts: Any) -> Any:
            rows = jnp.concatenate([screen(parts[: len(unread)]), *parts[len(unread) :]])
            return rows[np.array([position[tap] for tap in taps])] if read else rows

        given = [*map(value_of, unread), *(readings[tap.value] for tap in read)]
        specs = [*map(placement.spec_of, unread), *[placement.stacked] * len(read)]
        return results, placement.on_each_device(finish, given, specs)

    def _is_harmful(self, readings: Any) -> Any:
        harmful = [
            (NAN | INFINITE) & ~tap.expected & ~self._initial_infinities.get(tap, 0)
            if tap.role in ("loss", *VARIABLE_ROLES)
            else 0
            for tap in self.plan.taps
        ]
        return (readings[..., KINDS].astype(np.int32) & np.array(harmful, np.int32)).any()

    def _feeds(self) -> dict[int, list[int]]:
        # The compiler may move any value between devices.
        starts = range(0, len(self.layout.tensors), len(self.plan.taps))
        feeds: dict[int, list[int]] = {}
        for index, sources in enumerate(self.plan.sources()):
            everywhere = [start + source for start in starts for source in sources]
            feeds |= {start + index: everywhere for start in starts}
        return feeds

    def _batch_size(self) -> int | None:
        """The rows of the largest argument that is no variable."""
        ports = self.plan.ports
        variables = {*ports.carried.values(), *(i for i, role in ports.input_roles.items() if role in VARIABLE_ROLES)}
        shapes = [self.placement.local_shape(index) for index in range(self._arity) if index not in variables]
        largest = max(shapes, key=np.prod, default=())[ports.has_device_axis :]
        return largest[0] if largest else None


def _any_device(readings: Any) -> Any:
    kinds = readings[..., KINDS].astype(np.int32)
    return sum((kinds & kind).max(0) for kind in KIND_NAMES)
