"""Copies of the buffers from before a pass, for a replay and for an undo."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import Inventory
from tb_nanplugin._adapters.torch.screen.sweep import Joiner
from tb_nanplugin._adapters.torch.snapshot import overwrite
from tb_nanplugin._adapters.torch.tensors import form_of, is_ordinary, is_packed

ALWAYS_COPIED_ELEMENTS = 1 << 16
"""Batch norm writes to its statistics without counting the write. A larger buffer's count is trusted."""


class _Group(NamedTuple):
    """A group is the small buffers of one dtype and device."""

    shapes: dict[str, torch.Size]
    joiner: Joiner


class StateCopy(Mapping[str, torch.Tensor]):
    """A copy keeps the small buffers joined until one is asked for, which in a healthy step is never."""

    def __init__(self, joined: list[tuple[_Group, torch.Tensor]], others: dict[str, torch.Tensor]) -> None:
        self._joined, self._others = joined, others

    @functools.cached_property
    def _by_name(self) -> dict[str, torch.Tensor]:
        copies = dict(self._others)
        for (shapes, _), flat in self._joined:
            pieces = flat.split([shape.numel() for shape in shapes.values()])
            copies |= {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
        return copies

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._others) + sum(len(group.shapes) for group, _ in self._joined)


class StateCopier:
    """The copier of one inventory's state."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._form: object = None
        self._groups: list[_Group] = []
        self._others: list[int] = []
        self._large: dict[str, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def copy(self) -> StateCopy:
        state = self._inventory.listed_state()
        names, tensors = state.names, state.tensors
        if not names:
            return StateCopy([], {})
        if (form := (names, form_of(tensors))) != self._form or form[1] is None:
            self._form = form
            self._sort(names, tensors)
        with torch.no_grad():
            joined = [(group, group.joiner.join(tensors)) for group in self._groups]
        return StateCopy(joined, {names[i]: self._copy_large(names[i], tensors[i]) for i in self._others})

    def restore(self, copies: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self._inventory.state():
            if name in copies:
                overwrite(tensor, copies[name])
        self._large.clear()  # These writes are not counted.

    def _sort(self, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> None:
        small: dict[tuple[torch.dtype, torch.device], list[int]] = defaultdict(list)
        self._others = []
        for index, tensor in enumerate(tensors):
            if is_ordinary(tensor) and 0 < tensor.numel() <= ALWAYS_COPIED_ELEMENTS and not tensor.is_quantized:
                small[tensor.dtype, tensor.device].append(index)
            elif not torch.nn.parameter.is_lazy(tensor) and not is_packed(tensor):
                self._others.append(index)
        joiners = (Joiner(tensors, indices) for indices in small.values())
        self._groups = [_Group({names[i]: tensors[i].shape for i in each.indices}, each) for each in joiners]

    def _copy_large(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() <= ALWAYS_COPIED_ELEMENTS or name in self._inventory.written_by_forward:
            return tensor.detach().clone()
        held, version = self._large.get(name), internals.version(tensor)
        if held is None or held[0] is not tensor or held[1] != version:
            held = self._large[name] = (tensor, version, tensor.detach().clone())
        return held[2]
