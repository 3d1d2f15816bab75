"""Stands before and after whatever changes the watched weights: any optimizer's `step`, and the loop's own writes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.deepspeed import DeepSpeedZero
from tb_nanplugin._adapters.torch.guard import HiddenGradients
from tb_nanplugin._adapters.torch.observe.attention import UNREAD
from tb_nanplugin._adapters.torch.observe.cadence import Outlook
from tb_nanplugin._adapters.torch.observe.checks import RoundChecker
from tb_nanplugin._adapters.torch.observe.forks import remove_in_children
from tb_nanplugin._adapters.torch.observe.hooks import Hooks
from tb_nanplugin._adapters.torch.observe.loop import Loop
from tb_nanplugin._adapters.torch.observe.round_parts import Fate, Seat, Stage
from tb_nanplugin._adapters.torch.observe.turns import Turns
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.optimizers import Optimizer, updated_by
from tb_nanplugin._adapters.torch.steps import StepReporter
from tb_nanplugin._watch.protocol import Core


class Updates:
    """The updates of the watched weights, each of which ends a round."""

    def __init__(
        self, core: Core, variables: Variables, loop: Loop, turns: Turns, checker: RoundChecker, reporter: StepReporter
    ) -> None:
        self.variables, self.inventory = variables, variables.inventory
        self._core, self._variables, self._loop, self._turns = core, variables, loop, turns
        self._checker, self._reporter = checker, reporter
        self.stepped_in_backward = False

    def begin(self, optimizer: Optimizer) -> Seat | None:
        """None for an optimizer that has no watched weight."""
        if (seat := self.inventory.adopt(optimizer)) is None:
            return None
        turns = self._turns
        self._reporter.start()
        self._loop.end_validation()
        if turns.awaits_writes:
            turns.end_writes()
        turns.end_steps_before([seat])
        turns.cadence.note_update()
        turns.is_stepping = True
        self._checker.begin_update(turns.current, optimizer)
        return seat

    def allows(self, optimizer: Optimizer, seat: Seat, is_inside_module: bool) -> bool:
        rounds, cadence = self._turns.rounds, self._turns.cadence
        if is_inside_module:
            rounds[-1].tape.spoil("the optimizer steps inside a module, so running that again would train it")
        is_last = cadence.outlook(rounds, [seat]) is Outlook.COMPLETE and not cadence.writes_follow
        return self._checker.allows_update(rounds, optimizer, is_last)

    def end(self, optimizer: Optimizer, seat: Seat) -> None:
        self._turns.current.take_turn([seat], updated_by(optimizer))
        if isinstance(optimizer, DeepSpeedZero) and optimizer.has_skipped:
            self._turns.current.meet(Fate.SCALER_SKIPPED)
        with self._core.reading(UNREAD):
            self._checker.end_update(self._turns.rounds, optimizer)
        self._turns.end_round(is_late=False)

    def allows_write(self, weights: list[torch.Tensor]) -> bool:
        """A write is an update if the loop has used the gradients, and belongs to the last if nothing has run since."""
        turns, round_ = self._turns, self._turns.current
        gradients = round_.gradients
        is_update = gradients and gradients.used and any(weight.requires_grad for weight in weights)
        if round_.stage is Stage.WRITING or is_update or (turns.waiting and round_.stage is Stage.EMPTY):
            turns.cadence.note_update()
            return self._checker.allows_write(turns.rounds, weights)
        if self._reporter.has_started:
            self.note_loaded(weights)
            if round_.stage is Stage.EMPTY:
                turns.cadence.note_write_after_step()
        return True

    def note_loaded(self, weights: list[torch.Tensor]) -> None:
        """Before a write that is no update. The last step may yet have to read what it left."""
        self._variables.screen.fetch_if_awaited()
        self._variables.written.update(map(id, weights))

    def note_step_in_backward(self, optimizer: Optimizer) -> None:
        self.stepped_in_backward |= any(map(self.inventory.is_watched, updated_by(optimizer)))

    def after_backward(self) -> None:
        """Optimizers that have stepped from the hooks of a backward pass make one update together."""
        stepped, self.stepped_in_backward = self.stepped_in_backward, False
        if stepped:
            self._core.schedule.read_everything()
            round_ = self._turns.current
            round_.ledger.extend(self._variables.read_state())
            round_.write_by_hand(weight for _, weight in self.inventory.weights() if weight.requires_grad)
            round_.meet(Fate.APPLIED)
            self._turns.cadence.note_update()
            self._core.narrow(
                "an optimizer steps during the backward pass, so its slots are not watched, on_nan cannot prevent its "
                "update, and there will be no replay"
            )
        else:
            round_ = self._turns.current
            expects_more = round_.ended_micro_batches > 1 or len(round_.passes) < self._turns.cadence.accumulated_passes
            self._checker.look_after_backward(self._turns.rounds, expects_more)
            self._loop.after_look()


class Routine(Protocol):
    """A routine may take an update upon itself."""

    def takes_update(self, optimizer: Optimizer, is_plain: bool) -> bool: ...

    def end_update(self, optimizer: Optimizer) -> None: ...


class OptimizerHooks:
    """These hooks are global, so that they hear of an optimizer that was never listed.

    The check before an update is a hook of the optimizer's own, since global ones run before the user's, which may
    still clip the gradients.
    """

    def __init__(self, updates: Updates, routine: Routine, hooks: Hooks) -> None:
        self._updates, self._routine, self._hooks = updates, routine, hooks
        self._hidden = HiddenGradients()
        self._seats: dict[int, Seat | None] = {}
        """Of the optimizers that are stepping, by id. None in a routine."""
        self._own_handles: weakref.WeakKeyDictionary[Optimizer, RemovableHandle] = weakref.WeakKeyDictionary()
        # These must run even where the optimizer is compiled. Its `step` breaks the graph by itself.
        self._own_hook = torch.compiler.disable(self._before)
        self._handles = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._meet)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after)),
        ]
        remove_in_children(self)
        try:
            for optimizer in updates.inventory.optimizers:
                self._hook(optimizer)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        self._hidden.reveal()
        for handle in [*self._handles, *self._own_handles.values()]:
            handle.remove()

    def _hook(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, DeepSpeedZero):
            self._handles.append(optimizer.surround_step(self._before, self._after))
            return
        with contextlib.suppress(AttributeError):  # Some wrappers never call their base class's `__init__`.
            self._own_handles[optimizer] = optimizer.register_step_pre_hook(self._own_hook)

    def _meet(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._hooks.attention.is_deaf:
            self._hooks.safely(self._updates.note_step_in_backward, optimizer)
        elif self._hooks.listens:
            self._hooks.safely(self._hook_if_watched, optimizer)

    def _hook_if_watched(self, optimizer: Optimizer) -> None:
        if optimizer not in self._own_handles and any(map(self._updates.inventory.is_watched, updated_by(optimizer))):
            self._own_handles[optimizer] = optimizer.register_step_pre_hook(self._own_hook)

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._hooks.listens or self._hooks.is_capturing() or internals.is_nested_step():
            return None
        self._hidden.reveal()  # The last update may have ended in an exception.
        self._pause()
        is_plain = len(args) == 1 and not (kwargs or self._hooks.inside_module)
        if self._routine.takes_update(optimizer, is_plain):
            self._seats[id(optimizer)] = None
            return None
        if (seat := self._hooks.safely(self._updates.begin, optimizer)) is None:
            self._hooks.resume()
            return None
        self._seats[id(optimizer)] = seat
        if closure := kwargs.get("closure"):
            return args, kwargs | {"closure": self._checked(optimizer, seat, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._checked(optimizer, seat, args[1]), *args[2:]), kwargs
        self._check(optimizer, seat)
        return None

    def _checked(self, optimizer: Optimizer, seat: Seat, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure the gradients are computed inside `step`."""

        def checked() -> Any:
            self._hidden.reveal()
            self._hooks.resume()
            loss = closure()
            self._pause()
            self._check(optimizer, seat)
            return loss

        return checked

    def _check(self, optimizer: Optimizer, seat: Seat) -> None:
        if self._hooks.safely(self._updates.allows, optimizer, seat, self._hooks.inside_module) is False:
            self._hidden.hide(optimizer)

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if id(optimizer) not in self._seats or internals.is_nested_step():
            return
        self._hooks.pause()
        try:
            self._hidden.reveal()
            if (seat := self._seats.pop(id(optimizer))) is None:
                self._hooks.safely(self._routine.end_update, optimizer)
            else:
                self._hooks.safely(self._updates.end, optimizer, seat)
        finally:
            self._hooks.resume()

    def _pause(self) -> None:
        self._hooks.pause()
        self._hooks.drain()
