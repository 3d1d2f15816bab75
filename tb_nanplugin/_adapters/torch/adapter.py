"""Puts the parts together, and takes them out again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch import nn

from tb_nanplugin._adapters.torch.deepspeed import DeepSpeedZero, is_engine
from tb_nanplugin._adapters.torch.guard import UpdateGuard
from tb_nanplugin._adapters.torch.names import Inventory
from tb_nanplugin._adapters.torch.observe.attention import Attention
from tb_nanplugin._adapters.torch.observe.checks import RoundChecker
from tb_nanplugin._adapters.torch.observe.hooks import Hooks
from tb_nanplugin._adapters.torch.observe.loop import Loop
from tb_nanplugin._adapters.torch.observe.outside import OutsideReader
from tb_nanplugin._adapters.torch.observe.passes import PassReader
from tb_nanplugin._adapters.torch.observe.skips import SkipFinder
from tb_nanplugin._adapters.torch.observe.tripwire import Tripwire
from tb_nanplugin._adapters.torch.observe.turns import Turns
from tb_nanplugin._adapters.torch.observe.updates import OptimizerHooks, Updates
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.optimizers import optimizers_in
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.routine.calls import CallRoutine
from tb_nanplugin._adapters.torch.routine.journal import Journal
from tb_nanplugin._adapters.torch.routine.listener import RoutineListener
from tb_nanplugin._adapters.torch.routine.steps import StepRoutine
from tb_nanplugin._adapters.torch.screen.reduction import Screen
from tb_nanplugin._adapters.torch.steps import StepReporter, Trainer
from tb_nanplugin._watch.protocol import Core, StepFunction


class TorchAdapter:
    """The adapter watches from its making until `close`. A `trainer` says where steps end, by calling `end_step`."""

    def __init__(
        self, core: Core, models: Sequence[Any], optimizers: Sequence[Any], trainer: Trainer | None = None
    ) -> None:
        for model in models:
            if not isinstance(model, nn.Module):
                raise TypeError(f"watch got a {type(model).__name__} among its models; give only torch.nn.Modules")
        if core.guard.is_on and not core.guard.halts and not optimizers:
            raise ValueError('on_nan="skip" drops updates, so it needs the optimizer: watch(logdir, model, optimizer)')
        stepping = [inner for given in optimizers for inner in optimizers_in(given)]
        if any(isinstance(optimizer, DeepSpeedZero) for optimizer in stepping):
            core.schedule.read_everything()  # ZeRO takes each gradient away as it is made, so only a hook sees it.
        inventory = Inventory(models, stepping, trainer.helpers if trainer else None)
        attention, variables, ranks = Attention(core), Variables(inventory, Screen()), Ranks(core)
        guard, keeper = UpdateGuard(core, variables, ranks), ReplayKeeper(core, variables)
        tripwire = Tripwire(core, variables, keeper, ranks, attention)
        reporter = StepReporter(core, variables, guard, keeper, ranks, attention, tripwire, trainer)
        checker = RoundChecker(core, variables, guard, keeper, ranks, tripwire, reporter)
        turns = Turns(core, variables, checker, keeper, reporter, infers_steps=trainer is None)
        skips = SkipFinder(core, inventory, turns, checker, guard, ranks)
        self._ranks, self._loop = ranks, Loop(core, variables, turns, skips, keeper, reporter, tripwire)
        updates = Updates(core, variables, self._loop, turns, checker, reporter)
        self._outside = OutsideReader(self._loop, updates, skips, attention)
        passes = PassReader(core, inventory, self._loop, self._outside.gradients)
        self._trainer, self._turns, self._closed = trainer, turns, False
        journal = Journal(passes, self._outside, keeper, attention)
        steps = StepRoutine(core, variables, self._loop, turns, checker.slots, keeper, journal)
        calls = CallRoutine(core, variables, self._loop, journal)
        self._routine = RoutineListener(passes, self._outside, updates, journal, steps, calls, keeper, attention)
        self._hooks = Hooks(
            core, self._routine, self._routine.run_op, attention, self._admits, inventory.models.__contains__
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._hooks.remove)
            self._optimizer_hooks = OptimizerHooks(updates, self._routine, self._hooks)
            on_failure.pop_all()

    @property
    def has_updated(self) -> bool:
        """Whether the step under way has come as far as an update, for a trainer that does not count them all."""
        return bool(self._turns.waiting or self._turns.current.updated or self._turns.current.scaling.overflows)

    def wrap(self, step: StepFunction, state: Any) -> StepFunction:
        """The loop is watched as it is, so there is nothing to build in."""
        return step

    def hear_call(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> None:
        """For an adapter that was made in a global pre-hook of this very call, too late for its own to run."""
        self._hooks.hear_call(module, args, caller)

    def end_step(self) -> None:
        self._paused(self._loop.end_step)

    def end_validation(self) -> None:
        self._paused(self._loop.end_validation)

    def close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        self._optimizer_hooks.remove()
        self._outside.gradients.remove()
        self._hooks.remove()
        try:
            self._hooks.drain()
            self._routine.catch_up()
            self._hooks.safely(self._loop.close, error)
        finally:
            self._ranks.leave()

    def _admits(self, module: nn.Module) -> bool:
        return (self._trainer is None or self._trainer.admits(module)) and not is_engine(module)

    def _paused(self, action: Callable[[], object]) -> None:
        self._hooks.pause()
        try:
            self._hooks.drain()
            self._routine.catch_up()
            self._hooks.safely(action)
        finally:
            self._hooks.resume()
