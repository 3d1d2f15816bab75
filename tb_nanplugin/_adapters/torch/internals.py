"""Every use of PyTorch's private API, with its reason. tests/on_torch/test_internals.py fails when one moves."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # Documented, though it lives in a private module.
from torch.utils.hooks import RemovableHandle

from tb_nanplugin._watch.patching import patched

__all__ = ["TorchDispatchMode"]

Function = TypeVar("Function", bound=Callable[..., Any])

# GradScaler has no hooks, and a step that it skips shows only in these two ops.
UNSCALE_OP = "_amp_foreach_non_finite_check_and_unscale_"
UPDATE_SCALE_OP = "_amp_update_scale_"
CAST_OP = "_to_copy"

# The profiler's marks around `zero_grad` and `step` come by as ops.
PROFILER_OPS = "_record_function"
# `zero_grad` clears all gradients of a device with this one.
ZERO_TOGETHER_OP = "_foreach_zero_"

# The wrappers that add a segment to a module's path that the user never wrote.
WRAPPED_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

# The first FSDP joins a module's weights in this one.
FLAT_WEIGHT = "_flat_param"

# A twin of an optimizer must not call these.
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")

_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__

MODULE_REGISTRIES = frozenset(vars(nn.Module()))
"""The attributes that `nn.Module` itself keeps."""


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live dict: `named_parameters` is too slow for every step, and hides tied weights."""
    return _as_dict(module._parameters)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._buffers)


def own_modules(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._modules)


def _as_dict(registry: Any) -> dict[str, Any]:
    """TorchScript keeps its own in C++, so for it this is only a copy."""
    return registry if isinstance(registry, dict) else dict(registry.items())


def has_forward_hooks(module: nn.Module) -> bool:
    """Such hooks run after the global ones, and may replace the output."""
    return bool(module._forward_hooks)


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    return has_forward_hooks(module) or has_pre_hooks(module)


def surround(module: nn.Module, key: int, before: Callable[..., None], after: Callable[..., None]) -> None:
    """Gives it a first pre-hook and a last hook that is always called. The public way takes ten times as long."""
    module._forward_pre_hooks[key], module._forward_hooks[key] = before, after
    module._forward_pre_hooks.move_to_end(key, last=False)
    module._forward_hooks_always_called[key] = True


def stop_surrounding(module: nn.Module, key: int) -> None:
    for table in (module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called):
        table.pop(key, None)


class HookSwitch:
    """The switch takes hooks out of their tables and puts them back, which is cheaper than to register them anew."""

    def __init__(self, handles: Sequence[RemovableHandle]) -> None:
        tables: list[Any] = [handle.hooks_dict_ref() for handle in handles]
        self._hooks = [(table, handle.id, table[handle.id]) for table, handle in zip(tables, handles, strict=True)]

    def turn_off(self) -> None:
        for table, key, _ in self._hooks:
            table.pop(key, None)

    def turn_on(self) -> None:
        for table, key, hook in self._hooks:
            table[key] = hook

    def forget(self) -> None:
        self._hooks = []


def gradient_hook_count(weight: torch.Tensor) -> int:
    return len(weight._backward_hooks or ())


def call_keywords(hook_caller: FrameType) -> dict[str, Any]:
    """The keyword arguments of a module call, which a global pre-hook is not given."""
    return hook_caller.f_locals["kwargs"]


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(attrgetter("_version"), tensors))
    except (RuntimeError, ValueError):
        return [-1 if torch.nn.parameter.is_lazy(tensor) else version(tensor) for tensor in tensors]


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """`values` insists on coalescing a sparse gradient first, which sorts it."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def largest_magnitudes(tensors: list[Any]) -> torch.Tensor:
    """Of tensors with one dtype and device, in a few launches. It keeps a NaN. Only their total is public."""
    with torch.no_grad():
        return torch.stack(torch._foreach_norm(tensors, math.inf))


def flatten_together(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Of tensors with one dtype and device, in one launch. DDP fills its buckets this way."""
    return torch._utils._flatten_dense_tensors(tensors)


def copy_together(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In a few launches, where the tensors allow it."""
    torch._foreach_copy_(targets, sources)


def is_transforming() -> bool:
    """Inside `vmap` or `torch.func.grad`, where our own ops would be transformed too."""
    return torch._C._functorch.maybe_current_level() is not None


def is_recording() -> bool:
    """Whether ops are traced, exported or transformed. The public ways take five calls, and this runs for each op."""
    is_traced = torch._C._is_tracing() or torch.compiler._is_compiling_flag
    return is_traced or torch._C._functorch.maybe_current_level() is not None


is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
"""It runs for each op, and the public way asks for one kind of device at a time."""


def outside_transforms() -> AbstractContextManager[Any]:
    return torch._C._DisableFuncTorch()


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """What was passed to the transformed function: with `vmap`, the whole batch."""
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_loading_state(caller: FrameType) -> bool:
    """Whether this frame is `load_state_dict`'s, whose writes are no part of a step."""
    return caller.f_code.co_name == "_load_from_state_dict"


def is_redirected(module: nn.Module) -> bool:
    """Whether Lightning has put a step method in the place of its `forward`."""
    return getattr(vars(module).get("forward"), "__name__", None) == "wrapped_forward"


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Those that run after the update may change the weights once more."""
    return bool(optimizer._optimizer_step_post_hooks)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Inside `vmap` or `torch.func.grad`, where nothing may be written to an outside tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_implied_zero(tensor: torch.Tensor) -> bool:
    """Some derivatives, as that of `sgn`, are zeros with no memory behind them."""
    return tensor._is_zerotensor()


def is_scaling_loss(caller: FrameType) -> bool:
    """Whether this frame is `GradScaler.scale` or its like in DeepSpeed, whose product is not the loss."""
    code = caller.f_code
    return code.co_name in ("scale", "scale_loss") and code.co_filename.endswith(("grad_scaler.py", "loss_scaler.py"))


def part_in_shard(weight: Any) -> slice | None:
    """Where a weight lies in this rank's flat shard of DeepSpeed's ZeRO. None if it is all on other ranks."""
    if (mapping := weight._hp_mapping) is None:
        return None
    return slice(start := mapping.hp_fragment_address.start, start + mapping.hp_fragment_address.numel)


def lift_mode(mode: TorchFunctionMode) -> list[TorchFunctionMode] | None:
    """Takes a mode off this thread's stack, and returns those above it. `__exit__` would pop the top one instead."""
    if torch._C._len_torch_function_stack() == 1 and torch._C._get_function_stack_at(0) is mode:
        torch._C._pop_torch_function_stack()
        return []
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
    for other in stack:
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)
    return stack[stack.index(mode) + 1 :] if mode in stack else None


def insert_mode(mode: TorchFunctionMode, below: list[TorchFunctionMode]) -> None:
    if not torch._C._len_torch_function_stack():
        torch._C._push_on_torch_function_stack(mode)
        return
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
    stack.insert(next((index for index, other in enumerate(stack) if other in below), len(stack)), mode)
    for other in stack:
        torch._C._push_on_torch_function_stack(other)


def running_node() -> Any:
    """The autograd node whose derivative is being computed, or None."""
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    """With `newest_node_number`, this leads from a backward node to the forward op that made it."""
    return node._sequence_nr()


def newest_node_number() -> int:
    return torch.autograd._get_sequence_nr() - 1


def running_function() -> tuple[FrameType, Any, Any, Any] | None:
    """The `apply` of the user's `autograd.Function` whose `forward` is running: its frame, class, args and kwargs.

    No mode hears of it, but only it and inference mode turn off both kinds of gradient.
    """
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _APPLY:
        frame = frame.f_back
    if frame is None or (own := frame.f_locals)["cls"].__module__.startswith("torch."):
        return None
    return frame, own["cls"], own["args"], own["kwargs"]


def is_recomputing(frame: FrameType | None) -> bool:
    """Whether an op that runs during the backward pass belongs to a checkpointed forward pass."""
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_name in ("recompute_fn", "backward") and frame.f_code.co_filename.endswith("checkpoint.py"):
            return True
        frame = frame.f_back
    return False


def wraps_dispatch(frame: FrameType) -> bool:
    """PyTorch puts these frames, which keep Dynamo out, around a dispatch mode's method."""
    return frame.f_globals.get("__name__") in ("torch._compile", "torch._dynamo.eval_frame")


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an aten op declares it changes."""
    given = _by_name(op, args, kwargs)
    return [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def training_statistics(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """In training, batch norm changes these without declaring so, and its results do not depend on them."""
    given = _by_name(op, args, kwargs)
    training = given.get("training", given.get("train")) is True
    return [given[name] for name in ("running_mean", "running_var") if training and given.get(name) is not None]


def _by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def is_compiled(module: nn.Module) -> bool:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return module._compiled_call_impl is not None or (frames is not None and isinstance(module, frames.OptimizedModule))


def runs_compiled(thing: Any) -> bool:
    """A module, or a function that `torch.compile` has returned."""
    if issubclass(type(thing), nn.Module):
        return is_compiled(thing)
    return isinstance(thing, FunctionType) and "_torchdynamo_orig_callable" in vars(thing)


def never_compile_alone(hook: Function) -> Function:
    """Keeps Dynamo from compiling a hook that eager code calls. `torch.compiler.disable` would break the graph."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(hook.__code__, skip)
    else:  # PyTorch 2.6.
        frames.skip_code(hook.__code__)
    return hook


def is_exporting() -> bool:
    """PyTorch 2.6 does not tell, but only its export sets this flag."""
    return (
        torch.compiler.is_exporting() if hasattr(torch.compiler, "is_exporting") else torch.compiler._is_compiling_flag
    )


def is_tracing_subgraph() -> bool:
    """Inside a compiled `checkpoint` or `cond`, where a side effect breaks the graph."""
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return not translator.output.is_root_tracer()


def is_nested_step() -> bool:
    """Whether an optimizer's `step` was called by another's, as by its subclass's or a wrapper's."""
    frame: FrameType | None = sys._getframe()
    wrappers = 0
    while frame is not None:
        wrappers += frame.f_code.co_name == "wrapper" and "profile_name" in frame.f_code.co_varnames
        frame = frame.f_back
    return wrappers > 1


def is_moving_shards(frame: FrameType | None, base: FrameType | None) -> bool:
    """Whether FSDP runs an op of its own here. It also casts a module's inputs, which is part of the pass."""
    while frame is not None and frame is not base:
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.fsdp."):
            return frame.f_code.co_name != "_cast_fp_tensor"
        frame = frame.f_back
    return False


def reduces_gradients(module: nn.Module) -> bool:
    """False after `set_requires_gradient_sync(False)` on a module of `fully_shard`, which has no getter."""
    if not hasattr(module, "_get_fsdp_state"):
        return True
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return all(group.reduce_grads and group.all_reduce_grads for group in groups)


def store_of(group: Any) -> Any:
    """A process group's own store, for which PyTorch 2.6 has no method."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def around_join_rounds(around: Callable[[Callable[[], int]], int]) -> AbstractContextManager[None]:
    """Wraps the count of active ranks that a rank takes at each round of waiting in `Join.__exit__`.

    That method itself has been looked up already when the first step inside the `with` block runs.
    """
    from torch.distributed.algorithms.join import Join

    count = Join._get_num_nonjoined_procs
    return patched(Join, "_get_num_nonjoined_procs", lambda join: around(lambda: count(join)))
