"""Reads the weights, the optimizers' slots and the state."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter, ne, not_

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import RATE, Inventory, Listing, Named, place, places
from tb_nanplugin._adapters.torch.observe.constants import Constants
from tb_nanplugin._adapters.torch.observe.state_copies import StateCopier
from tb_nanplugin._adapters.torch.optimizers import Optimizer, groups_of, is_bad_rate
from tb_nanplugin._adapters.torch.screen.reduction import Place, Screen, Screening
from tb_nanplugin._adapters.torch.tensors import local_part, stored_bytes
from tb_nanplugin._records.kinds import NAN
from tb_nanplugin._records.model import VARIABLE_ROLES, Phase, Role

_IS_TRAINED = attrgetter("requires_grad")


class Variables:
    """The variables of the watched models and optimizers, and what they held when they were last read."""

    def __init__(self, inventory: Inventory, screen: Screen) -> None:
        self.inventory, self.screen = inventory, screen
        self.constants = Constants(inventory)
        self.state_copier = StateCopier(inventory)
        self.written: set[int] = set()
        """The ids of the weights that the loop has written to since the last step, other than to update them."""
        self._trained = Listing((), ())
        self._frozen: list[torch.Tensor] = []
        self._trained_for: object = None
        self._versions: dict[int, int] = {}
        self._accepted: dict[Place, int] = {}
        self._weight_readings: list[Screening] = []

    def trained(self) -> Listing:
        """As of the inventory's last `weights`."""
        listing = self.inventory.listed_weights
        key = (listing, list(map(_IS_TRAINED, listing.tensors)))
        if key != self._trained_for:
            self._trained_for, self._trained = key, listing.where(key[1])
            self._frozen = listing.where(map(not_, key[1])).tensors
        return self._trained

    def are_frozen_unchanged(self) -> bool:
        """Since they were last read. As of the last `trained`."""
        return not self._frozen or internals.versions(self._frozen) == list(
            map(self._versions.get, map(id, self._frozen))
        )

    def read_weights(self, ids: Collection[int]) -> list[Screening]:
        self.inventory.weights()
        weights = self.inventory.listed_weights
        return self.sweep(weights.where(weights.among(ids)), "weight", "update")

    def read_slots(self, optimizers: Iterable[Optimizer]) -> list[Screening]:
        return self.sweep(Listing.of(self._slots(optimizers)), "slot", "update")

    def read_others(self, already_read: set[int], even_unchanged: bool) -> list[Screening]:
        """A frozen weight costs a pass only when something has written to it."""
        self.inventory.weights()
        weights = self.inventory.listed_weights
        if weights.ids <= already_read:
            return []
        others = weights.where(map(not_, weights.among(already_read)))
        ids, versions = list(map(id, others.tensors)), internals.versions(others.tensors)
        are_changed = list(map(ne, map(self._versions.get, ids), versions))
        self._versions.update(zip(ids, versions, strict=True))
        reasons = zip(are_changed, map(_IS_TRAINED, others.tensors), others.among(self.written), strict=True)
        return self.sweep(others if even_unchanged else others.where(map(any, reasons)), "weight", "update")

    def read_state(self) -> list[Screening]:
        return self.sweep(self.inventory.listed_state(), "state", "state")

    def read_all(self) -> list[Screening]:
        """Unlike the other readings, these have been fetched, and each is of one variable."""
        inventory = self.inventory
        tensors = [weight for _, weight in inventory.weights()]
        self._versions = dict(zip(map(id, tensors), internals.versions(tensors), strict=True))
        readings = self._read(inventory.weights(), "weight", "update")
        readings += self._read(self._slots(inventory.optimizers), "slot", "update")
        readings += self._read(inventory.state(), "state", "state")
        self.screen.fetch()
        return readings

    def sweep(self, variables: Listing, role: Role, phase: Phase | None) -> list[Screening]:
        """For a ledger."""
        where = places(variables.names, role, phase)
        if self._accepted and not self._accepted.keys().isdisjoint(where):
            return self.screen.read_variables(zip(where, variables.tensors, strict=True))
        return self.screen.sweep(where, variables.tensors)

    def read_gradients(self, weights: Iterable[torch.Tensor], phase: Phase | None = "update") -> list[Screening]:
        """As an update gets them: accumulated, reduced across the ranks, and clipped."""
        own = set(map(id, weights))
        named = self.inventory.weights()
        gradients = [(name, weight.grad) for name, weight in named if id(weight) in own and weight.grad is not None]
        return self._read(gradients, "gradient", phase)

    def read_rates(self, optimizer: Optimizer) -> list[Screening]:
        """One that is a number is read only if it is bad."""
        rates = (group["lr"] for group in groups_of(optimizer) if "lr" in group)
        readings = (self.screen.read(RATE, torch.as_tensor(r)) for r in rates if torch.is_tensor(r) or is_bad_rate(r))
        return list(filter(None, readings))

    def is_new(self, reading: Screening) -> bool:
        """Whether a variable holds a kind that it did not hold after the last step."""
        return bool(reading.kinds & ~self._accepted.get(reading.place, 0))

    def accept(self, readings: Sequence[Screening]) -> None:
        """They are what a step has left."""
        if self._accepted or [reading for reading in readings if reading.kinds]:
            self._accepted |= {r.place: r.kinds for r in readings if r.place.role in VARIABLE_ROLES}
            self._accepted = {where: kinds for where, kinds in self._accepted.items() if kinds}
        self._weight_readings = [r for r in readings if r.place.role == "weight"] or self._weight_readings

    @property
    def largest_weight(self) -> float:
        """After the last step. Infinite if that is not known, as after a write."""
        magnitudes = [reading.magnitude for reading in self._weight_readings]
        return math.inf if self.written or math.isnan(sum(magnitudes)) else max(magnitudes, default=math.inf)

    @property
    def dead(self) -> bool:
        bad = (where for where, kinds in self._accepted.items() if where.role == "weight" and kinds & NAN)
        return not all(map(self.constants.began_with_nan, bad))

    def weight_bytes(self) -> int:
        parts = (local_part(tensor) for _, tensor in self.inventory.weights() + self.inventory.state())
        return sum(stored_bytes(part) for part in parts if part is not None)

    def _slots(self, optimizers: Iterable[Optimizer]) -> list[Named]:
        return [slot for optimizer in optimizers for slot in self.inventory.slots(optimizer)]

    def _read(self, variables: list[Named], role: Role, phase: Phase | None) -> list[Screening]:
        return self.screen.read_variables([(place(name, role, phase), variable) for name, variable in variables])
