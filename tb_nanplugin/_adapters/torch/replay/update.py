"""Runs an optimizer's update again, on a twin of the optimizer, to find the op that made a weight or a slot bad.

An update overwrites what it reads. Unless a copy was held, the twin starts from what the update has left, with the bad
elements replaced by guesses. A guess counts only if the same elements go bad again.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.optimizers import Optimizer, family, groups_of, is_stock, states_of, updated_by
from tb_nanplugin._adapters.torch.replay import sandbox
from tb_nanplugin._adapters.torch.replay.tape import callers_of, frames_of
from tb_nanplugin._adapters.torch.replay.tracer import OpTracer
from tb_nanplugin._adapters.torch.screen.counting import is_finite
from tb_nanplugin._adapters.torch.snapshot import UpdateCopy
from tb_nanplugin._adapters.torch.tensors import is_ordinary, stored_bytes
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, Rerun, UpdateEvidence
from tb_nanplugin._watch.replay.lineage import ReplayTimeoutError, Site

BAD_BEFORE_UPDATE = "the gradient went bad between the backward pass and the update"

_TWIN_BYTES = 256 << 20
"""Of the weights of an optimizer that is copied whole."""
_KERNELS = ("foreach", "fused")
_NOT_COPIED = ("step", "grad_scale", "found_inf")
"""A scheduler binds `step` to the real optimizer. The others are a loss scaler's, and the gradients are unscaled."""


class UpdateCall:
    """What an optimizer's `step` is about to be given. Nothing is copied but the groups' settings."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.weights = optimizer, updated_by(optimizer)
        self.gradients: list[torch.Tensor | None] = list(map(attrgetter("grad"), self.weights))
        self.groups = list(map(dict, groups_of(optimizer)))
        self.callers = callers_of(sys._getframe())

    def copy_gradients(self) -> None:
        """Before another backward pass adds to them."""
        self.gradients = [None if gradient is None else gradient.clone() for gradient in self.gradients]


class _Guess(NamedTuple):
    """What the bad elements held before."""

    weight: float
    are_slots_full: bool = False
    """An infinite slot was at its dtype's limit, like a sum that has grown. Otherwise it was zero."""
    is_at_rest: bool = False
    """With no gradient the slots stay near to what the update made of them, such as a variance below zero."""


class UpdateSearch:
    """The search for a birth in one weight, or in its `slot`. `held` has what the update changed, as it was."""

    def __init__(
        self,
        call: UpdateCall,
        inquiry: Inquiry,
        name: str,
        weight: torch.Tensor,
        slot: str | None,
        held: UpdateCopy | None,
    ) -> None:
        self._call, self._inquiry, self._held = call, inquiry, held
        self._name, self._weight, self._slot = name, weight, slot
        self._gradient = next((g for w, g in zip(call.weights, call.gradients, strict=True) if w is weight), None)

    def find(self, accelerators: Sequence[torch.device]) -> Rerun:
        came_bad = self._gradient is not None and not is_finite(self._gradient)
        if came_bad and is_stock(self._call.optimizer):  # Others may have written to it.
            raise CannotReplayError(BAD_BEFORE_UPDATE)
        near, has_run = None, False
        for weights, unfused, guess in self._attempts():
            with sandbox.undisturbed((), accelerators), _unless_it_raises():
                rerun, is_alike = self._attempt(_Twin(self._call, weights, unfused, self._held, guess), came_bad)
                if is_alike:
                    return rerun
                near, has_run = near or (rerun if rerun.birth else None), True
        if came_bad and not near:
            raise CannotReplayError(BAD_BEFORE_UPDATE)
        return near or Rerun(includes_update=has_run, update=UpdateEvidence(reconstructed=True))

    def _attempts(self) -> Iterator[tuple[list[torch.Tensor], bool, _Guess | None]]:
        """The cheapest first. PyTorch's own optimizers update each weight by itself."""
        trend = self._inquiry.spell.trend
        size = trend.magnitudes[-1] if trend and trend.magnitudes and not self._slot else 1.0
        guesses = (
            [None]
            if self._held
            else [_Guess(size), _Guess(0.0), _Guess(size, are_slots_full=True), _Guess(size, is_at_rest=True)]
        )
        ways = [([self._weight], True)]
        if not is_stock(self._call.optimizer) and sum(map(stored_bytes, self._call.weights)) <= _TWIN_BYTES:
            ways.append((self._call.weights, True))
        if any(group.get("fused") for group in self._call.groups):
            ways.append(([self._weight], False))
        return ((weights, unfused, guess) for weights, unfused in ways for guess in guesses)

    def _attempt(self, twin: _Twin, came_bad: bool) -> tuple[Rerun, bool]:
        """With whether just the same elements have gone bad."""
        weight = twin.of(self._weight)
        gradient = None if weight.grad is None else weight.grad.clone()
        if twin.is_at_rest and weight.grad is not None:
            weight.grad.zero_()
        tracer = OpTracer(self._inquiry, lambda modules, op: None)
        tracer.outer = Site(self._inquiry.spell.tensor.name, "update", frames=frames_of(self._call.callers))
        with tracer.tracing():
            tracer.base = sys._getframe()
            twin.optimizer.step()
        slots = _slots_of(twin.optimizer, weight)
        made = slots[self._slot] if self._slot else weight
        birth = tracer.blame([made], spare_masks=True)
        if birth is None or (came_bad and (weight.grad is None or is_finite(weight.grad))):
            return Rerun(), False
        is_alike = True
        if not self._held:
            left = _slots_of(self._call.optimizer, self._weight)[self._slot] if self._slot else self._weight
            bad_now, bad_then = ~made.isfinite(), ~left.isfinite()
            is_alike = torch.equal(bad_now, bad_then)
            # A gradient of zero may fail in a way of its own, so only a pattern proves that guess.
            if not (is_alike and not bad_then.all() if twin.is_at_rest else (bad_now & bad_then).any()):
                return Rerun(), False
        spoiled = (key for key, slot in slots.items() if tracer.blame([slot], spare_masks=True) == birth)
        first_slot = None if self._slot else next((f"{self._name}.{key}" for key in spoiled), None)
        is_exact = self._held is not None and not (twin.has_other_kernel or came_bad)
        evidence = UpdateEvidence(None if gradient is None else tracer.value_of(gradient), first_slot, not is_exact)
        return Rerun(birth, includes_update=True, update=evidence), is_alike


class _Twin:
    """A deep copy of an optimizer as it was before its update, with only these weights, and with no hooks."""

    def __init__(
        self,
        call: UpdateCall,
        weights: list[torch.Tensor],
        unfused: bool,
        held: UpdateCopy | None,
        guess: _Guess | None,
    ) -> None:
        self._held, self._chosen = held, set(map(id, weights))
        self._memo: dict[int, Any] = {}
        self.has_other_kernel = False
        members = family(call.optimizer)
        self._memo |= {id(member): object.__new__(type(member)) for member in members}
        for weight, gradient in zip(call.weights, call.gradients, strict=True):
            if id(weight) in self._chosen:
                self._copy_tensor(weight).grad = None if gradient is None else gradient.clone()
        for state in states_of(call.optimizer):
            self._copy_state(state)
        then = dict(zip(map(id, groups_of(call.optimizer)), call.groups, strict=False))
        for group in (group for member in members for group in groups_of(member)):
            self._copy_group(group, then.get(id(group), group), unfused)
        for member in members:
            self._copy_attributes(member)
        self.optimizer: Optimizer = self.of(call.optimizer)
        self.is_at_rest = bool(guess and guess.is_at_rest)
        self._mend(guess)

    def of(self, original: Any) -> Any:
        return self._memo[id(original)]

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._memo:
            value = (self._held.buffers.get(id(tensor), tensor) if self._held else tensor).detach().clone()
            is_weight = isinstance(tensor, torch.nn.Parameter)
            twin = torch.nn.Parameter(value, tensor.requires_grad) if is_weight else value
            vars(twin).update(vars(tensor))  # Some optimizers keep their settings on the weights.
            self._memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
        return self.of(tensor)

    def _copy_state(self, state: dict[Any, Any]) -> None:
        twin = self._memo[id(state)] = defaultdict(dict)
        for key, slots in self._as_held(state).items():
            if isinstance(key, torch.Tensor) and id(key) not in self._chosen:
                continue
            if isinstance(slots, dict):
                slots = self._as_held(slots)
                for slot in slots.values():
                    if isinstance(slot, torch.Tensor):
                        self._copy_tensor(slot)
            twin[self._copy(key)] = own = self._copy(slots)
            if not self._held and isinstance(own, dict) and "step" in own:
                own["step"] = own["step"] - 1
                if not own["step"]:
                    own.clear()

    def _copy_group(self, group: dict[str, Any], then: dict[str, Any], unfused: bool) -> None:
        chosen = [id(weight) in self._chosen for weight in then["params"]]
        twin = self._memo[id(group)] = {key: self._copy(value) for key, value in then.items() if key != "params"}
        twin["params"] = [self.of(weight) for weight, is_in in zip(then["params"], chosen, strict=True) if is_in]
        if unfused and twin["params"]:
            is_default = "foreach" in twin and twin["foreach"] is None and not twin["params"][0].is_cpu
            self.has_other_kernel |= is_default or any(map(twin.get, _KERNELS))
            twin.update({key: False for key in _KERNELS if key in twin})

    def _copy_attributes(self, member: Optimizer) -> None:
        for key, value in vars(member).items():
            if key in internals.OPTIMIZER_HOOKS:
                vars(self.of(member))[key] = OrderedDict()
            elif key not in _NOT_COPIED or isinstance(value, int):
                vars(self.of(member))[key] = self._copy(value)

    def _copy(self, value: Any) -> Any:
        try:
            return copy.deepcopy(value, self._memo)
        except TypeError:  # A lock or a file, say.
            return value

    def _as_held(self, table: dict[Any, Any]) -> dict[Any, Any]:
        return self._held.table(table) if self._held else table

    def _mend(self, guess: _Guess | None) -> None:
        for key, twin in self._memo.items():
            if isinstance(twin, torch.Tensor) and is_ordinary(twin) and twin.is_floating_point():
                if twin.grad is not None and is_ordinary(twin.grad):
                    twin.grad.nan_to_num_(0.0, 0.0, 0.0)
                if guess and key in self._chosen:
                    twin.data.nan_to_num_(guess.weight, guess.weight, -guess.weight)
                elif guess:
                    twin.data.nan_to_num_(0.0, *((None, None) if guess.are_slots_full else (0.0, 0.0)))


def _slots_of(optimizer: Optimizer, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    tables = (state.get(weight, {}) for state in states_of(optimizer))
    return {key: slot for table in tables for key, slot in table.items() if isinstance(slot, torch.Tensor)}


@contextlib.contextmanager
def _unless_it_raises() -> Iterator[None]:
    """An optimizer may need all of its weights, or a closure."""
    try:
        yield
    except (ReplayTimeoutError, CannotReplayError):
        raise
    except Exception:
        return
