"""`wrap` for JAX: takes a step in any of its usual forms."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from tb_nanplugin._adapters.jax import internals
from tb_nanplugin._adapters.jax.names import Ports, StatePairs, list_arguments, parse_state
from tb_nanplugin._adapters.jax.observe.calls import Knowledge
from tb_nanplugin._adapters.jax.observe.wrapping import watched_step
from tb_nanplugin._adapters.jax.steps import StepReporter
from tb_nanplugin._watch.protocol import Core, StepFunction

_STAGES = ("trace", "lower", "eval_shape", "clear_cache")
_UNSEEN = (
    "a step that is called under jit, scan or vmap, or with jax_disable_jit, is not watched{}; "
    "wrap the outermost compiled function"
)


class JaxAdapter:
    """The adapter finds the `jit` in a step, whatever is wrapped around it."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._reporter = StepReporter(core)
        self._steps: list[StepFunction] = []

    def wrap(self, step: StepFunction, state: Any) -> StepFunction:
        core = self._core
        pairs = parse_state(state)
        inner = step.func if isinstance(step, functools.partial) else step
        skips = core.guard.is_on and not core.guard.halts
        if skips and not (pairs or self._steps or internals.nnx_inner_jit(inner)):
            raise ValueError(
                'on_nan="skip" must be told which argument and which output carry the state: '
                "wrap(step, state=(0, 0)) for `state, loss = step(state, batch)`. "
                "An evaluation step needs none if it is wrapped after the training step"
            )
        if step not in self._steps:
            self._steps.append(step)
        call, prepare = self._stand_in(step, pairs)

        @functools.wraps(step, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            if jax.config.jax_disable_jit or internals.is_tracing():
                core.narrow(_UNSEEN.format(" or protected by on_nan" if core.guard.is_on else ""))
                return step(*args, **kwargs)
            if prepare():
                core.leave_loop()
            result = call(*args, **kwargs)
            if self._reporter.settle_call():
                core.leave_loop()
            return result

        vars(watched).update({name: getattr(step, name) for name in _STAGES if hasattr(step, name)})
        return watched

    def close(self, error: BaseException | None) -> None:
        self._reporter.close(error)

    def _stand_in(
        self, step: StepFunction, pairs: StatePairs, bound: int = 0
    ) -> tuple[StepFunction, Callable[[], bool]]:
        """The user does not give the first `bound` arguments."""
        knowledge = Knowledge(pairs, is_alone=lambda: len(self._steps) == 1, bound=bound)
        if inspect.ismethod(step) and internals.static_arguments(step.__func__):
            step = functools.partial(step.__func__, step.__self__)
        if isinstance(step, functools.partial):
            shifted = tuple((argument + len(step.args), output) for argument, output in pairs)
            call, prepare = self._stand_in(step.func, shifted, len(step.args))
            return functools.partial(call, *step.args, **step.keywords), prepare
        if jitted := internals.nnx_inner_jit(step):
            return self._nnx_stand_in(step, jitted, replace(knowledge, state=()))
        with self._core.contained("this pmap could not be looked into"):
            if jitted := internals.pmap_as_jit(step):
                knowledge.amend = lambda ports, leaves: setattr(ports, "has_device_axis", True)
        return watched_step(self._reporter, jitted or step, knowledge)

    def _nnx_stand_in(
        self, step: StepFunction, jitted: StepFunction, knowledge: Knowledge
    ) -> tuple[StepFunction, Callable[[], bool]]:
        """Flax hands the inner `jit` bare lists of arrays, so the names come from the modules themselves."""
        given: list[Any] = []

        def amend(ports: Ports, leaves: Sequence[Any]) -> None:
            arguments = list_arguments(step, given[0], given[1], lambda leaf: True)
            names = ["/".join((argument.name, *leaf.keys)) for argument in arguments for leaf in argument.leaves]
            by_identity = {id(leaf): name for leaf, name in zip(jax.tree.leaves(given), names, strict=True)}
            for index, name in enumerate(ports.inputs):
                ports.inputs[index] = by_identity.get(id(leaves[index]), name)
            for index, source in ports.carried.items():
                ports.outputs[index] = ports.inputs[source]
            ports.state_of = lambda results: None  # The modules are updated in place, and stay finite.
            own, structure = jax.tree.flatten(tuple(given))
            indices = {id(leaf): index for index, leaf in enumerate(leaves)}
            sources = [(indices[id(leaf)], None) if id(leaf) in indices else (None, leaf) for leaf in own]
            ports.places = {each.name: each.place for each in arguments}
            ports.call_of = lambda flat: structure.unflatten([leaf if at is None else flat[at] for at, leaf in sources])

        inner, prepare = watched_step(self._reporter, jitted, replace(knowledge, amend=amend))

        def call(*args: Any, **kwargs: Any) -> Any:
            given[:] = args, kwargs
            try:
                with internals.nnx_inner_jit_replaced(step, inner):
                    return step(*args, **kwargs)
            finally:
                given.clear()

        return call, prepare
