"""`explain` for Keras on the torch backend: PyTorch's, under Keras's names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tb_nanplugin._adapters.keras.names import Inventory, outermost_layers
from tb_nanplugin._adapters.keras.nodes import stack_with_builders
from tb_nanplugin._adapters.keras.on_torch.names import PLUMBING, owner_of
from tb_nanplugin._adapters.torch.explain.call import Call
from tb_nanplugin._adapters.torch.explain.tracer import CallTracer
from tb_nanplugin._adapters.torch.observe.attention import all_deafened
from tb_nanplugin._adapters.torch.observe.micro_batches import MicroBatch
from tb_nanplugin._records.model import Role
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, TracedCall, nearest_first


def trace_call(inquiry: Inquiry, function: Callable[..., Any], args: Any, kwargs: Any) -> TracedCall:
    with all_deafened():
        return _KerasCall(inquiry, function, args, kwargs).trace()


class _KerasCall(Call):
    """A call, with the Keras layers that its function and its arguments lead to."""

    def __init__(self, inquiry: Inquiry, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__(inquiry, function, args, kwargs)
        models = outermost_layers(nearest_first((function, *args, *kwargs.values())))
        if unbuilt := next((model for model in models if not model.built), None):
            raise CannotReplayError(f"{unbuilt.name} is not built yet, and this call would make its weights")
        self._layers = Inventory(models)

    def new_tracer(self, batch: MicroBatch) -> CallTracer:
        tracer = CallTracer(self._inquiry, functools.partial(owner_of, self._layers), self._undo, batch, PLUMBING)
        tracer.stack = stack_with_builders
        return tracer

    def variables(self) -> Iterator[tuple[Role, str, torch.Tensor]]:
        return ((named.role, named.name, named.variable.value) for named in self._layers.variables())
