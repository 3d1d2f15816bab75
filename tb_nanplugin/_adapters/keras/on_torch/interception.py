"""Hears of a step's losses, backward passes and updates while it runs."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from tb_nanplugin._adapters.keras.internals import Model, Optimizer, Variable
from tb_nanplugin._adapters.torch.observe import device_asserts
from tb_nanplugin._adapters.torch.observe.gradients import DIFFERENTIATIONS
from tb_nanplugin._adapters.torch.tensors import tensors_in
from tb_nanplugin._watch.patching import patched


class LossInterceptor:
    """The interceptor shows each loss to `receive`: what `compute_loss` returns, or else what is differentiated.

    Only with `before_backward` does it look at every op, which Keras's own step does not need.
    """

    def __init__(
        self,
        models: Sequence[Model],
        receive: Callable[[torch.Tensor], object],
        before_backward: Callable[[list[torch.Tensor]], object] | None,
    ) -> None:
        self._models, self._receive, self._before_backward = models, receive, before_backward
        self._has_computed = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._has_computed = False
        with contextlib.ExitStack() as stack:
            for model, compute_loss in self._replacements:
                stack.enter_context(patched(model, "compute_loss", compute_loss))
            if self._before_backward:
                stack.enter_context(_BeforeBackward(self._differentiated))
            yield

    @functools.cached_property
    def _replacements(self) -> list[tuple[Model, Callable[..., Any]]]:
        """Made once, since compiled code is compiled anew for another function."""
        return [(model, self._replace(model.compute_loss)) for model in self._models if hasattr(model, "compute_loss")]

    def _replace(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            at_risk = not torch.compiler.is_dynamo_compiling() and any(
                map(device_asserts.asserts_on_device, tensors_in((args, kwargs)))
            )
            with _BeforeDeviceAssert() if at_risk else contextlib.nullcontext():
                loss = compute(*args, **kwargs)
            if isinstance(loss, torch.Tensor):
                self._has_computed = True
                self._receive(loss)
            return loss

        return compute_loss

    def _differentiated(self, roots: list[torch.Tensor]) -> None:
        has_computed, self._has_computed = self._has_computed, False
        for root in roots:
            if not has_computed and root.numel() == 1:
                self._receive(root)
        if self._before_backward and not torch.compiler.is_dynamo_compiling():
            self._before_backward(roots)


@contextlib.contextmanager
def before_updates(
    receive: Callable[[Optimizer, Sequence[Variable]], object],
    around: Callable[[Optimizer], AbstractContextManager[None]] | None = None,
) -> Iterator[None]:
    """Shows each optimizer of Keras or PyTorch that is about to update on this thread, with Keras's variables.

    `around` encloses the update of one of Keras's.
    """
    thread, apply = threading.get_ident(), keras.optimizers.Optimizer.apply

    def tell(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
        if not torch.compiler.is_dynamo_compiling() and threading.get_ident() == thread:
            receive(optimizer, variables)

    def told_apply(optimizer: Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        variables = None if trainable_variables is None else list(trainable_variables)
        tell(optimizer, variables or ())
        with around(optimizer) if around and threading.get_ident() == thread else contextlib.nullcontext():
            return apply(optimizer, grads, variables)

    with (
        patched(keras.optimizers.Optimizer, "apply", told_apply),
        register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: tell(optimizer, ())),
    ):
        yield


class _BeforeDeviceAssert(TorchFunctionMode):
    """This mode raises where an op would otherwise take the device down."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device_asserts.raise_before_op(getattr(func, "__name__", ""), args)
        return func(*args, **(kwargs or {}))


class _BeforeBackward(TorchFunctionMode):
    """This mode shows the roots of each backward pass to `receive`."""

    def __init__(self, receive: Callable[[list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._receive = receive

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DIFFERENTIATIONS:
            self._receive(tensors_in(args[0]))
        return func(*args, **(kwargs or {}))
