"""Finds the models and optimizers of a PyTorch loop, and keeps a watch standing over them.

The watch begins when an optimizer is made, so that it also hears of a step that is compiled as a whole. At the next
call of a module the search is repeated, since the model may have been wrapped in between.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import traceback
import warnings
import weakref
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from tb_nanplugin._run.lookout import Lookout

Site = tuple[str, int]
"""The line of the program that makes an optimizer."""


def look_out(lookout: Lookout, module: Any) -> None:
    scout, initialise = TorchScout(lookout), Optimizer.__init__

    @functools.wraps(initialise)
    def initialise_and_tell(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling():
            scout.meet_optimizer(optimizer, sys._getframe(1))

    Optimizer.__init__ = initialise_and_tell
    register_module_parameter_registration_hook(scout.meet_weight)
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    scout.await_call()


class TorchScout:
    """The scout follows the optimizers that are in use. A new model takes the watch over from one that has trained."""

    def __init__(self, lookout: Lookout) -> None:
        self._lookout = lookout
        self._call_hook: RemovableHandle | None = None
        self._step_hook: RemovableHandle | None = None
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._weights: set[int] = set()
        """The ids of those under the standing watch."""
        self._has_stepped = False
        self._left_at: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """The next step of each optimizer from which the watch has been taken over."""
        self._returned: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._returning: int | None = None
        """The next step of one of those, which has turned out to be still in use."""
        self._usurper: Site | None = None
        self._side_sites: set[Site | None] = set()
        """Their optimizers train something small beside the main model, as for a linear probe."""

    def await_call(self) -> None:
        self._call_hook = self._call_hook or register_module_forward_pre_hook(self._before_call)

    def meet_weight(self, module: nn.Module, name: str, weight: Any) -> None:
        if not (self._call_hook or self._optimizers or self._lookout.has_trained):
            self.await_call()

    def meet_optimizer(self, optimizer: Optimizer, caller: FrameType) -> None:
        lookout = self._lookout
        if not lookout.is_free or _is_within(caller, "forward"):
            return
        with lookout.contained():
            self._step_hook = self._step_hook or register_optimizer_step_post_hook(
                torch.compiler.disable(self._after_step)
            )
            is_watched = lookout.standing is not None and self._weights >= _weights_of(optimizer)
            if self._has_stepped and lookout.standing:
                if is_watched or not self._weights.isdisjoint(_weights_of(optimizer)):
                    return  # The adapter takes it up by itself.
                if not self._takes_over(_site_of(caller)):
                    return
            elif not lookout.standing:
                self._optimizers = []
            self._optimizers.append(weakref.ref(optimizer))
            if not is_watched:
                self._stand(*_search().trained_by(self._in_use()))
            self.await_call()

    def _takes_over(self, site: Site) -> bool:
        assert self._lookout.standing
        if site in self._side_sites:
            self._lookout.say(f"the optimizers that {site[0]}:{site[1]} makes beside the main one are not watched")
            return False
        self._left_at.update(dict.fromkeys(self._in_use(), self._lookout.standing.session.steps.current))
        self._optimizers, self._usurper = [], site
        self._lookout.stand_down()
        return True

    def _before_call(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        lookout, caller = self._lookout, sys._getframe(1)
        if not lookout.is_free or torch.utils.data.get_worker_info():
            self._stop_awaiting()
        elif any(True for _ in module.parameters()) and not _is_within(caller, "__init__"):
            self._stop_awaiting()
            before = lookout.standing
            with lookout.contained():
                self._settle(module)
            standing = lookout.standing
            if standing and standing is not before and hasattr(standing.adapter, "hear_call"):
                standing.adapter.hear_call(module, args, caller)

    def _settle(self, called: nn.Module) -> None:
        lookout, search = self._lookout, _search()
        if self._returning is not None:
            lookout.stand_down()
            self._stand(*search.trained_by(self._in_use(), called), initial_step=self._returning)
            self._returning = None
        elif optimizers := self._in_use():
            if not (self._has_stepped and lookout.standing) and not self._serves(
                *(found := search.trained_by(optimizers, called))
            ):
                self._stand(*found)
        elif not lookout.has_trained and not (lookout.standing and self._weights >= search.weights_of([called], [])):
            if search.package_of(called) != "torch":
                return
            lookout.stand_down()
            self._stand(search.in_use(called), [])
        self._announce()

    def _serves(self, models: list[nn.Module], optimizers: list[Any]) -> bool:
        """Whether the standing watch is as good as a new one. One that began with no optimizer takes up any."""
        from tb_nanplugin._adapters.torch.optimizers import updates_so_far

        standing = self._lookout.standing
        if standing is None or standing.thread != threading.get_ident():
            return False
        if standing.optimizers:
            return (standing.models, standing.optimizers) == (models, optimizers)
        is_plain = all(isinstance(each, Optimizer) and not updates_so_far(each) for each in optimizers)
        is_same = list(map(_search().unwrap, models)) == standing.models
        return is_plain and is_same and self._lookout.options["on_nan"] != "skip"

    def _stand(self, models: list[nn.Module], optimizers: list[Any], **overrides: Any) -> None:
        if not optimizers and self._lookout.options["on_nan"] == "skip":
            self._lookout.say('on_nan="skip" drops updates, so it does nothing until the program makes an optimizer')
            overrides["on_nan"] = "continue"
        self._has_stepped = False
        self._lookout.stand(models, optimizers, **overrides)
        self._weights = _search().weights_of(models, self._in_use())

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """PyTorch is going through its hooks, so here no watch can begin or end."""
        lookout = self._lookout
        if self._left_at and optimizer in self._left_at and lookout.is_free:
            self._give_back(optimizer)
        elif not self._has_stepped and lookout.standing and self._returning is None:
            self._has_stepped = lookout.has_trained = True
            self._stop_awaiting()
            self._announce()

    def _give_back(self, optimizer: Optimizer) -> None:
        """It shares the watch with those that have come back before. The others must show that they are in use too."""
        missed, standing = self._left_at.pop(optimizer), self._lookout.standing
        current = standing.session.steps.current if standing else 0
        staying = [other for other in self._in_use() if other in self._returned]
        self._left_at.update({other: current for other in self._in_use() if other not in staying})
        self._returning = self._returning or (current if staying else missed + 1)
        self._optimizers = [*map(weakref.ref, staying), weakref.ref(optimizer)]
        self._returned.add(optimizer)
        self._side_sites.add(self._usurper)
        self._lookout.say(f"step {missed:,} was not watched, since another model had taken the watch over")
        self.await_call()

    def _announce(self) -> None:
        if standing := self._lookout.standing:
            self._lookout.announce(list(map(_search().unwrap, standing.models)), standing.optimizers or self._in_use())

    def _in_use(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def _stop_awaiting(self) -> None:
        hook, self._call_hook = self._call_hook, None
        if hook:
            hook.remove()


def _search() -> Any:
    """Late, since it brings in the adapter, which a program that only imports PyTorch can do without."""
    return importlib.import_module("tb_nanplugin._run.torch_models")


def _weights_of(optimizer: Optimizer) -> set[int]:
    return _search().weights_of([], [optimizer])


def _is_within(caller: FrameType, method: str) -> bool:
    """Whether that method of some module is running."""
    frames = (frame for frame, _ in traceback.walk_stack(caller) if frame.f_code.co_name == method)
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in frames)


def _site_of(caller: FrameType) -> Site:
    frames = traceback.walk_stack(caller)
    frame, line = next(each for each in frames if not isinstance(each[0].f_locals.get("self"), Optimizer))
    return frame.f_code.co_filename, line
