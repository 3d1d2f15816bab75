"""Keeps a step from the variables by undoing it, which works alike for compiled and custom steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from tb_nanplugin._adapters.keras.on_torch.variables import TrackedTensor


class VariableCopies:
    """These are copies of variables from before a step changed them."""

    def __init__(self) -> None:
        self.values: dict[TrackedTensor, torch.Tensor] = {}

    def cover(self, variables: Iterable[TrackedTensor]) -> None:
        """Copies those that have no copy yet."""
        for tracked in variables:
            if not tracked.frozen and tracked not in self.values:
                self.values[tracked] = tracked.get().detach().clone()

    def put_back(self, variables: Iterable[TrackedTensor]) -> bool:
        """Returns whether all could be. `variables` are all that there are now, with those that the step has made."""
        for tracked, value in self.values.items():
            if not tracked.goes_on:
                tensor = tracked.get()
                if tensor.shape == value.shape:
                    tensor.data.copy_(value)
                else:
                    tensor.data = value.clone()
        made = [each for each in variables if not (each.goes_on or each.frozen or each in self.values)]
        for tracked in made:
            if tracked.forget:
                tracked.forget()
        return all(tracked.forget for tracked in made)

    @contextlib.contextmanager
    def standing_in(self, variables: Iterable[TrackedTensor], for_update: bool) -> Iterator[None]:
        """In the block each variable has other memory, with its value from before the step if that is kept.

        Unless the block is `for_update`, the slots are left alone and the weights' copies are not copied again.
        """
        changing = dict.fromkeys([*self.values, *(tracked for tracked in variables if not tracked.frozen)])
        changing = {tracked: None for tracked in changing if for_update or tracked.role != "slot"}
        real = [(tracked, tensor := tracked.get(), tensor.data, tensor.grad) for tracked in changing]
        try:
            for tracked, tensor, data, _ in real:
                value = self.values.get(tracked, data)
                is_shared = not for_update and tracked.role == "weight" and tracked in self.values
                tensor.data, tensor.grad = value if is_shared else value.clone(), None
            yield
        finally:
            for tracked, tensor, data, gradient in real:
                tracked.get().data = data  # The step may have assigned another tensor.
                tensor.data, tensor.grad = data, gradient
