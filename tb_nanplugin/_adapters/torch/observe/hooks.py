"""Where PyTorch calls us: around every module, and at every op outside the modules.

The module hooks are global, and not the model's own, because hooks on a model turn off its fast paths, which changes
its results, and because they would go into every `deepcopy` and pickle of it. For the first reason too, the function
mode is off inside modules.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.observe import chores
from tb_nanplugin._adapters.torch.observe.attention import Attention
from tb_nanplugin._adapters.torch.observe.compiled import UNSEEN_IN_COMPILED, Traced, is_exporting
from tb_nanplugin._adapters.torch.observe.device_asserts import asserts_inside, raise_before_module
from tb_nanplugin._adapters.torch.observe.forks import remove_in_children
from tb_nanplugin._adapters.torch.observe.ops import OpKind, kind_of
from tb_nanplugin._adapters.torch.observe.suspension import Suspension, can_suspend, is_running
from tb_nanplugin._watch import probes
from tb_nanplugin._watch.protocol import Core

_GLOBAL_HOOK_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"
_OTHER_THREAD = "the model is called on another thread, where it is not watched. Call `watch` on that thread"
_GRAD: Any = torch.Tensor.grad
_SET_GRAD = _GRAD.__set__


class Listener(Protocol):
    """A listener is told what the hooks see."""

    def begin_call(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> bool | None:
        """The loop calls a module. True: the modules inside it need not be heard."""

    def enter(self, module: nn.Module, args: Any) -> None:
        """That module begins, or one inside it."""

    def between_own_hooks(self, module: nn.Module) -> None:
        """A module that has forward hooks has run, and they have not."""

    def leave(self, module: nn.Module, output: Any) -> None: ...

    def end_call(self, output: Any) -> None: ...

    def take_traced(self, traced: list[Traced]) -> None: ...

    def take_probe(self, name: str, value: torch.Tensor, expected: int) -> None: ...


OpHandler = Callable[[Any, Any, Any, FrameType], Any]


class Hooks:
    """The hooks listen on the thread that made them, from then until `remove`.

    `admits` is asked before each call that the loop makes to a module. What it refuses counts as the loop's code.
    """

    def __init__(
        self,
        core: Core,
        listener: Listener,
        run_op: OpHandler | None = None,
        attention: Attention | None = None,
        admits: Callable[[nn.Module], bool] = lambda module: True,
        is_model: Callable[[nn.Module], bool] = lambda module: False,
    ) -> None:
        self.attention = attention or Attention(core)
        self.safely = self.attention.safely
        self._core, self._listener, self._admits, self._is_model = core, listener, admits, is_model
        self._thread = threading.get_ident()
        self._stack: list[tuple[nn.Module, RemovableHandle | None]] = []
        self._outside = True
        self._outermost: FrameType | None = None
        self._compiled = self.attention.compiled
        self._mode = _OutsideMode(self, run_op) if run_op else None
        self._lifted_from_below: list[TorchFunctionMode] | None = []
        """None while the mode is on."""
        self._is_installed = True
        self._handles = [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ]
        self._switch = internals.HookSwitch(self._handles)
        self._suspension: Suspension | None = None
        self._spares_chores = bool(run_op) and not core.schedule.is_always
        if self._spares_chores:
            chores.spare(self)
        warnings.filterwarnings("ignore", _GLOBAL_HOOK_WARNING)
        self._filter = warnings.filters[0]
        probes.receivers.append(self.probe)
        remove_in_children(self)
        self.resume()

    def pause(self) -> None:
        if self._mode and self._lifted_from_below is None:
            self._lifted_from_below = internals.lift_mode(self._mode)

    def resume(self) -> None:
        if self._mode and self._lifted_from_below is not None and self._is_installed and not self._stack:
            internals.insert_mode(self._mode, self._lifted_from_below)
            self._lifted_from_below = None

    def drain(self) -> None:
        if self._compiled.traced:
            self._core.schedule.read_everything()  # Hooks that came and went would have the code compiled anew.
            self.safely(self._listener.take_traced, self._compiled.take())
            if self._compiled.met_subgraph:
                self._core.narrow(
                    "the modules inside a compiled checkpoint or branch cannot be seen. A replay still finds them",
                    UNSEEN_IN_COMPILED,
                )

    def remove(self) -> None:
        self.pause()
        self._unwind()
        if self._is_installed:
            self._is_installed = False
            while self._handles:
                self._handles.pop().remove()
            self._switch.forget()
            if self._spares_chores:
                chores.stop_sparing(self)
            probes.receivers.remove(self.probe)
            with contextlib.suppress(ValueError):
                warnings.filters.remove(self._filter)  # type: ignore[attr-defined]

    def unheard(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.listens or self._lifted_from_below is not None:
            return function(*args, **kwargs)
        self.pause()
        try:
            return function(*args, **kwargs)
        finally:
            self.resume()

    @contextlib.contextmanager
    def unregistered(self) -> Iterator[None]:
        """For a backward pass, in which a checkpoint calls its modules again. Compiled code would be compiled anew."""
        if not self._core.schedule.is_always:
            self._switch.turn_off()
        try:
            yield
        finally:
            self._switch.turn_on()

    @property
    def inside_module(self) -> bool:
        return not self._outside

    @property
    def listens(self) -> bool:
        return not self.attention.is_deaf and threading.get_ident() == self._thread and self._is_installed

    def is_capturing(self) -> bool:
        """While a CUDA graph is captured nothing may be brought to the host, and its replays call no hook."""
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return False
        self._core.narrow("a CUDA graph is captured, and what runs in it is not watched. To watch it, run it eagerly")
        return True

    @internals.never_compile_alone
    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_dynamo_compiling():
            if not is_exporting():
                self._compiled.enter(module, args, self._outside)
            return
        if self.listens:
            self._entered(module, args, sys._getframe(1))
        elif self._is_installed and not self.attention.is_deaf and self._is_model(module):
            self._core.narrow(_OTHER_THREAD)

    def _entered(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> None:
        if self._stack and module is self._stack[0][0] and not is_running(self._outermost):
            self._unwind()  # Ctrl-C ended its last call, and that runs no hooks.
        if self._stack:
            if asserts_inside(module, args):
                self._core.schedule.read_everything()
        elif _is_tracing() or self.is_capturing() or not self._admits(module):
            return
        elif self._begin(module, args, caller) and can_suspend(module):
            self._suspension = Suspension(module, self._handles[0].id, caller, self._left, self.hear_call)
            self._switch.turn_off()
        late = None
        if internals.has_forward_hooks(module) and not self._suspension:
            late = module.register_forward_hook(self._leave_late, always_call=True)
        self._stack.append((module, late))
        self.drain()
        self.safely(self._listener.enter, module, args)
        raise_before_module(module, args)

    def hear_call(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> None:
        if self.listens:
            self._entered(module, args, caller)

    def _begin(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> bool | None:
        self.pause()
        try:
            self.drain()
            kwargs = self.safely(internals.call_keywords, caller) or {}
            spares_inner = self.safely(self._listener.begin_call, module, args, kwargs, caller)
        except BaseException:
            self.resume()
            raise
        self._outside, self._outermost = False, caller
        return spares_inner

    @internals.never_compile_alone
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            if not is_exporting():
                self._compiled.leave(module, output, self._outside)
        elif self._stack and self._stack[-1][0] is module and self.listens:
            if self._stack[-1][1]:
                self.safely(self._listener.between_own_hooks, module)
            else:
                self._left(module, output)

    @internals.never_compile_alone
    def _leave_late(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._stack and self._stack[-1][0] is module and self.listens:
            self._left(module, output)

    def _left(self, module: nn.Module, output: Any) -> None:
        if late := self._stack.pop()[1]:
            late.remove()
        self._end_suspension()
        self.drain()
        self.safely(self._listener.leave, module, output)
        if not self._stack:
            self._outside, self._outermost = True, None
            try:
                self.safely(self._listener.end_call, output)
            finally:
                self.resume()

    def _unwind(self) -> None:
        while self._stack:
            if late := self._stack.pop()[1]:
                late.remove()
        self._end_suspension()
        self._outside, self._outermost = True, None

    def _end_suspension(self) -> None:
        if self._suspension:
            self._suspension.remove()
            self._suspension = None
            self._switch.turn_on()

    @internals.never_compile_alone
    def probe(self, name: str, value: Any, expected: int) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        if torch.compiler.is_dynamo_compiling():
            self._compiled.probe(name, value, expected)
            return value
        if not self.listens:
            return None
        if internals.is_transforming() or self.is_capturing():
            return value
        was_on = self._lifted_from_below is None
        self.pause()
        self.drain()
        self.safely(self._listener.take_probe, name, value, expected)
        if was_on:
            self.resume()
        return value


class _OutsideMode(TorchFunctionMode):
    """The mode sees each op that the loop runs outside the modules."""

    def __init__(self, hooks: Hooks, run_op: OpHandler) -> None:
        super().__init__()
        self._hooks, self._run_op = hooks, run_op

    @internals.never_compile_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, hooks = kwargs or {}, self._hooks
        if torch.compiler.is_dynamo_compiling() or (kind := kind_of(func)) is OpKind.QUERY:
            return func(*args, **kwargs)
        is_clearing = kind is OpKind.ASSIGNMENT and func == _SET_GRAD and args[1] is None  # As `zero_grad` does.
        if is_clearing or not hooks.listens or internals.is_recording() or hooks.is_capturing():
            return func(*args, **kwargs)
        if hooks.attention.compiled.traced:
            hooks.drain()
        if kind is OpKind.BACKWARD or kind is OpKind.GRAD:
            with hooks.unregistered():
                return self._run_op(func, args, kwargs, sys._getframe(1))
        return self._run_op(func, args, kwargs, sys._getframe(1))


def _is_tracing() -> bool:
    """Whatever we did with a tensor would end up in the traced or exported model."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()
