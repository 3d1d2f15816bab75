"""Lets a replay run on the real modules and leave no trace in them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.replay.ambient import RandomState
from tb_nanplugin._adapters.torch.replay.attributes import all_cells
from tb_nanplugin._adapters.torch.replay.cells import Cell
from tb_nanplugin._adapters.torch.tensors import is_packed
from tb_nanplugin._watch.protocol import CannotReplayError


class Fence:
    """The fence keeps a rerun's ops from the other ranks and from the user's own generators."""

    def __init__(self) -> None:
        self._generators: dict[torch.Generator, torch.Tensor] = {}

    def check(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Before each aten op."""
        if "c10d" in op.namespace:
            raise CannotReplayError("the step has a collective op, which a replay cannot run")
        for generator in (*args, *kwargs.values()):
            if isinstance(generator, torch.Generator):
                self._generators.setdefault(generator, generator.get_state())

    def restore_generators(self) -> None:
        for generator, state in self._generators.items():
            generator.set_state(state)


class _Fenced(internals.TorchDispatchMode):
    """This mode does nothing but ask the fence."""

    def __init__(self) -> None:
        super().__init__()
        self.fence = Fence()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.fence.check(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def fenced() -> Iterator[None]:
    """For a rerun with no tracer, which has a fence of its own."""
    mode = _Fenced()
    try:
        with mode:
            yield
    finally:
        mode.fence.restore_generators()


@contextlib.contextmanager
def undisturbed(modules: Iterable[nn.Module], accelerators: Sequence[torch.device]) -> Iterator[list[Cell]]:
    """Op by op inside, and afterwards the modules' attributes and the random generators are as they were.

    Yields all that the attributes lead to, which tells what a rerun has changed.
    """
    random_state = RandomState(accelerators)
    attributes = {module: vars(module).copy() for module in modules}
    cells = [cell for _, own in all_cells(attributes) for cell in own]
    try:
        with torch.inference_mode(False), torch.compiler.set_stance("force_eager"):
            yield cells
    finally:
        for module, own in attributes.items():
            vars(module).clear()
            vars(module).update(own)
        for cell in cells:
            cell.undo_change()
        random_state.restore()


def without_graph() -> contextlib.AbstractContextManager[None]:
    """No activation is saved inside, and a derivative raises. `no_grad` would send some modules down other paths."""

    def miss(dropped: None) -> torch.Tensor:
        raise RuntimeError("the graph was not kept")

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, miss)


@contextlib.contextmanager
def stand_ins(modules: Iterable[nn.Module], values: Mapping[int, torch.Tensor]) -> Iterator[dict[int, torch.Tensor]]:
    """Swaps each weight and buffer for a new tensor, and yields these by the ids of the real ones.

    The new weights have no hooks and no gradient, so neither DDP nor the optimizer hears of the replay. `values`
    holds those that have changed since the step began.
    """
    made: dict[int, torch.Tensor] = {}
    saved = [(own, own.copy()) for m in modules for own in (internals.own_parameters(m), internals.own_buffers(m))]
    try:
        for registry, originals in saved:
            for key, tensor in originals.items():
                if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                    if id(tensor) not in made:
                        made[id(tensor)] = stand_in(tensor, values)
                    registry[key] = made[id(tensor)]
        yield made
    finally:
        for registry, originals in saved:
            registry.clear()
            registry.update(originals)


def stand_in(tensor: torch.Tensor, values: Mapping[int, torch.Tensor]) -> torch.Tensor:
    if is_packed(tensor):  # It is frozen, and means nothing without its attributes.
        return tensor
    value = values.get(id(tensor), tensor).detach()
    if not isinstance(tensor, nn.Parameter):
        return value.clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)
    is_state = id(tensor) in values and not tensor.requires_grad  # The pass will write to it.
    return nn.Parameter(value.clone() if is_state else value, tensor.requires_grad)
