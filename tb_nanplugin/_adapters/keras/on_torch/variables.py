"""The variables that a Keras step may change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from keras.src.backend.common.global_state import get_global_attribute  # Unseeded `keras.random` keeps its state here.

from tb_nanplugin._adapters.keras.names import (
    PHASE_OF_VARIABLE,
    Inventory,
    NamedVariable,
    is_float,
    slots_of,
    variables_of_metric,
)
from tb_nanplugin._adapters.torch.names import Named, place
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import Screen

Copies = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""By id, a variable's tensor and a copy of it."""


class Variables:
    def __init__(self, inventory: Inventory, models: Sequence[Any], optimizers: Sequence[Any]) -> None:
        self._models, self._optimizers = models, optimizers
        self.of_layers = inventory.variables()
        self._slots = [slot for optimizer in optimizers for slot in slots_of(optimizer, self.of_layers)]
        self._metrics = [named for metric in _metrics_in(models) for named in variables_of_metric(metric)]
        self._census = self._count()

    @property
    def outdated(self) -> bool:
        """Optimizers, metrics and some layers are built in the first step."""
        return self._census != self._count()

    @property
    def trained(self) -> list[Named]:
        return [(named.name, named.variable.value) for named in self.of_layers if named.variable.trainable]

    @property
    def scalers(self) -> list[torch.Tensor]:
        return [o.dynamic_scale.value for o in self._optimizers if getattr(o, "dynamic_scale", None) is not None]

    def read(self, screen: Screen, ledger: Ledger, roles: Iterable[str], frozen: bool = False) -> None:
        everything = [*self.of_layers, *self._slots, *self._metrics]
        for role in roles:
            for named in everything:
                if named.role == role and (frozen or not named.frozen):
                    where = place(named.name, named.role, PHASE_OF_VARIABLE[named.role])
                    ledger.add(screen.read(where, named.variable.value, stays=True))

    def copy_for_replay(self, weights: bool) -> Copies:
        seeds = get_global_attribute("global_seed_generator")
        changing = [
            named.variable
            for named in [*self.of_layers, *self._metrics]
            if not named.frozen and (weights or named.role != "weight")
        ]
        return _copies([*(v.value for v in [*changing, *([seeds.state] if seeds else ())]), *self.scalers])

    def copy_optimizers(self) -> Copies:
        return _copies(variable.value for optimizer in self._optimizers for variable in optimizer.variables)

    def restore(self, copies: Copies) -> None:
        """All that learns. The seeds go on, and so does the loss scale, or the same overflow would come again."""
        learning = [named.variable for named in [*self.of_layers, *self._metrics] if is_float(named.variable)]
        learning += [v for o in self._optimizers for v in getattr(o, "inner_optimizer", o).variables]
        for variable in learning:
            if held := copies.get(id(variable.value)):
                held[0].data.copy_(held[1])
            elif not any(variable is named.variable for named in self.of_layers):
                variable.value.data.zero_()  # A slot or a metric that was built in this very step.

    def _count(self) -> list[int]:
        owners = [*self._optimizers, *(metric for model in self._models for metric in model.metrics)]
        return [len(owner.variables) for owner in owners] + [model.built for model in self._models]


def byte_count(variables: Iterable[NamedVariable]) -> int:
    return sum(named.variable.value.nbytes for named in variables if not named.frozen)


def _metrics_in(owners: Iterable[Any]) -> list[Any]:
    """What `compile` was given lies inside one metric that stands for them all."""
    held = [metric for owner in owners for metric in getattr(owner, "metrics", ())]
    return list({id(metric): metric for metric in [*held, *(_metrics_in(held) if held else ())]}.values())


def _copies(tensors: Iterable[torch.Tensor]) -> Copies:
    return {id(tensor): (tensor, tensor.detach().clone()) for tensor in tensors}
