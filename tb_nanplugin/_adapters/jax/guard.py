"""Withholds a harmful step's results. The decision is part of the compiled step, so the host need not wait for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from tb_nanplugin._adapters.jax.internals import Array
from tb_nanplugin._adapters.jax.observe.placement import Placement
from tb_nanplugin._adapters.jax.observe.plan import Plan
from tb_nanplugin._adapters.jax.screen.reduction import KINDS, screen
from tb_nanplugin._watch.protocol import Guard


class StateGuard:
    """The guard of one program makes a dropped step return the state that it was given."""

    def __init__(self, rule: Guard, plan: Plan, placement: Placement) -> None:
        self.latches = rule.halts
        """Whether all steps after a dropped one are dropped too, until the host has looked."""
        self._rule, self._plan, self._placement = rule, plan, placement
        ports = plan.ports
        self._restored = {result: source for result, source in ports.carried.items() if result not in ports.going_on}
        self.replaced = {*self._restored, *ports.stand_ins}
        """The results that a dropped step does not return as it computed them."""
        self.reread = [index for index, tap in enumerate(plan.taps) if tap.output in self.replaced]
        """The positions of their taps."""

    def decide(self, readings: Array, latch: Sequence[Array]) -> Array:
        """Whether the step is dropped. Trace it only after the core has seen the variables."""
        forbidden = [self._rule.forbidden(tap.name, tap.role) & ~tap.expected for tap in self._plan.taps]
        is_harmful = (readings[..., KINDS].astype(np.int32) & np.array(forbidden, np.int32)).any()
        return functools.reduce(jnp.logical_or, latch, is_harmful)

    def withhold(self, dropped: Array, operands: Sequence[Array], results: Sequence[Array]) -> list[Array]:
        """What the step returns."""
        instead = {result: operands[source] for result, source in self._restored.items()}
        instead |= {result: results[other] for result, other in self._plan.ports.stand_ins.items()}
        return [
            jnp.where(dropped, _as_type(instead[index], result), result) if index in instead else result
            for index, result in enumerate(results)
        ]

    def read_back(self, dropped: Array, returned: Sequence[Array]) -> Array:
        """The kinds at `reread` in what a dropped step returns, with a row for each device."""
        placement, taps = self._placement, [self._plan.taps[index] for index in self.reread]

        def read(is_dropped: Array, *parts: Array) -> Array:
            def kinds() -> Array:
                return screen(parts)[:, KINDS].astype(np.uint8)

            if placement.devices[0].platform == "gpu":  # There a branch would make the host wait for every step.
                return kinds()
            return lax.cond(is_dropped, kinds, lambda: jnp.zeros(len(parts), np.uint8))

        values = [returned[tap.output] for tap in taps if tap.output is not None]
        return placement.on_each_device(read, [dropped, *values], [PartitionSpec(), *map(placement.spec_of, taps)])


def _as_type(value: Array, like: Array) -> Array:
    return value if value.dtype == like.dtype else value.astype(like.dtype)
