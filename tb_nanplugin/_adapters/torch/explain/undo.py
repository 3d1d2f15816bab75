"""Lets any function run on the user's own objects, and puts back what it has changed.

A replay runs on stand-ins, since it knows its variables. A function may reach any tensor, so here each is saved when
it is first written to.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.optimizers import Optimizer, family, groups_of, states_of, updated_by
from tb_nanplugin._adapters.torch.replay.attributes import all_cells
from tb_nanplugin._adapters.torch.replay.cells import Cell
from tb_nanplugin._adapters.torch.snapshot import overwrite
from tb_nanplugin._adapters.torch.tensors import is_ordinary, is_same_memory


class _Leaf(NamedTuple):
    """A variable, with the memory and the gradient that it had."""

    tensor: torch.Tensor
    data: torch.Tensor
    gradient: torch.Tensor | None
    requires_grad: bool


class CallUndo:
    """The undo holds each thing as it was when it first heard of it."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, None] = {}
        self._tables: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._cells: list[Cell] = []
        self._leaves: dict[int, _Leaf] = {}
        self._overwritten: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}
        self._new_memory = weakref.WeakSet[Any]()

    def hold_module(self, module: nn.Module) -> None:
        new = [inner for inner in module.modules() if inner not in self.modules]
        self.modules |= dict.fromkeys(new)
        self._cells += [cell for _, own in all_cells(new) for cell in own]
        for inner in new:
            self.hold_table(vars(inner))
            for variables in (internals.own_parameters(inner), internals.own_buffers(inner)):
                self.hold_table(variables)
                self.hold_leaves(filter(torch.is_tensor, variables.values()))

    def hold_optimizer(self, optimizer: Optimizer) -> None:
        self.hold_leaves(updated_by(optimizer))
        tables = [table for state in states_of(optimizer) for table in (state, *state.values())]
        tables += [table for member in family(optimizer) for table in (vars(member), *groups_of(member))]
        for table in tables:
            if isinstance(table, dict):
                self.hold_table(table)

    def hold_table(self, table: dict[Any, Any]) -> None:
        if id(table) not in self._tables:
            self._tables[id(table)] = (table, table.copy())

    def hold_leaves(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._leaves and tensor.is_leaf and not torch.nn.parameter.is_lazy(tensor):
                self._leaves[id(tensor)] = _Leaf(tensor, tensor.data, tensor.grad, tensor.requires_grad)

    def before_write(self, tensor: torch.Tensor) -> None:
        key: Hashable = id(tensor)
        if is_ordinary(tensor):
            if tensor.untyped_storage() in self._new_memory:
                return
            key = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in self._overwritten:
            self._overwritten[key] = (tensor.detach() if is_ordinary(tensor) else tensor, tensor.detach().clone())

    def note_results(self, results: Iterable[torch.Tensor], operands: Iterable[torch.Tensor]) -> None:
        """What the call itself has made need not be saved."""
        known = {id(tensor.untyped_storage()) for tensor in operands if is_ordinary(tensor)}
        made = (tensor.untyped_storage() for tensor in results if is_ordinary(tensor))
        self._new_memory.update(memory for memory in made if id(memory) not in known)

    def is_written(self, tensor: torch.Tensor) -> bool:
        """Or made by the call."""
        is_new = is_ordinary(tensor) and tensor.untyped_storage() in self._new_memory
        return is_new or any(is_same_memory(tensor, target) for target, _ in self._overwritten.values())

    def has_new_gradient(self, leaf: torch.Tensor) -> bool:
        return leaf.grad is not None and (
            leaf.grad is not self._leaves[id(leaf)].gradient or self.is_written(leaf.grad)
        )

    @property
    def leaves(self) -> list[torch.Tensor]:
        return [leaf.tensor for leaf in self._leaves.values()]

    def put_back(self) -> None:
        """It may be called again, after a run that it has not heard and that changes the same things."""
        for table, held in self._tables.values():
            table.clear()
            table.update(held)
        for tensor, data, gradient, requires_grad in self._leaves.values():
            if is_ordinary(tensor) and not is_same_memory(tensor, data):
                tensor.data = data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            tensor.grad = gradient
        for target, copy in reversed(self._overwritten.values()):
            with torch.inference_mode(target.is_inference()):
                overwrite(target, copy)
        for cell in self._cells:
            cell.undo_change()
