"""The replay's tracer, for a call whose modules and variables show only as it runs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.explain.undo import CallUndo
from tb_nanplugin._adapters.torch.names import is_sharded
from tb_nanplugin._adapters.torch.observe.micro_batches import MicroBatch
from tb_nanplugin._adapters.torch.optimizers import Optimizer
from tb_nanplugin._adapters.torch.replay.tracer import PLUMBING, OpTracer, Owner
from tb_nanplugin._adapters.torch.tensors import is_inexact, results_in, tensors_in
from tb_nanplugin._records.model import Measurement, Replay
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry
from tb_nanplugin._watch.replay.lineage import Site

_CHOICES = (torch.ops.aten.argmax, torch.ops.aten.argmin)


class CallTracer(OpTracer):
    """This tracer also tells an undo of all that the call is about to change."""

    def __init__(
        self, inquiry: Inquiry, owner: Owner, undo: CallUndo, batch: MicroBatch, plumbing: Sequence[str] = PLUMBING
    ) -> None:
        super().__init__(inquiry, owner, plumbing)
        self.outer, self.keeps_latest = Site(inquiry.spell.tensor.name, "forward"), True
        self.in_prediction: Replay | None = None
        """The first birth that has reached what a model returned, or what an index was chosen from."""
        self.has_prediction = False
        self._undo, self._batch = undo, batch
        self._around_updates: list[Site] = []
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._meet),
            register_optimizer_step_pre_hook(self._begin_update),
            register_optimizer_step_post_hook(self._end_update),
            super().tracing(),
            register_module_forward_hook(self._leave),
        ):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_looking:
            return op(*args, **(kwargs or {}))
        kwargs, operands = kwargs or {}, tensors_in((args, kwargs))
        self._undo.hold_leaves(operand for operand in operands if isinstance(operand, nn.Parameter))
        written = [*internals.written_arguments(op, args, kwargs), *internals.training_statistics(op, args, kwargs)]
        for tensor in tensors_in(written):
            self._undo.before_write(tensor)
        if op.overloadpacket in _CHOICES:
            self._note_prediction(operands)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self._undo.note_results(tensors_in(result), operands)
        return result

    def _wants_output(self, layer: str) -> bool:
        """Nothing has been screened, so any layer may turn out to be the one."""
        return True

    def _watched_measurement(self, birth: Replay) -> Measurement | None:
        return self._bad_outputs.get(birth.name)

    def _meet(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if is_sharded(module):
            raise CannotReplayError(
                "each rank holds only a shard of the weights, and explain cannot run collective ops"
            )
        if any(map(torch.nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise CannotReplayError("a lazy module has no weights yet, and this call would make them")
        if vars(module).get("batch_first") is False:
            self._batch.meet_time_major(args)
        if module not in self._undo.modules:
            with self.looking():
                self._undo.hold_module(module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread and not self._modules:
            self._note_prediction(results_in(output))

    def _note_prediction(self, tensors: list[torch.Tensor]) -> None:
        self.has_prediction |= any(map(is_inexact, tensors))
        self.in_prediction = self.in_prediction or self.blame_result(tensors)

    def _begin_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            with self.looking():
                self._undo.hold_optimizer(optimizer)
            self._around_updates.append(self.outer)
            self.outer = replace(self.outer, name=type(optimizer).__name__, phase="update")

    def _end_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            self.outer = self._around_updates.pop()
