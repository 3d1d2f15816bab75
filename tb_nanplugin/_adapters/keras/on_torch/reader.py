"""Reads the variables: before any step has touched them, and after each."""

from __future__ import annotations

from collections.abc import Iterable

from tb_nanplugin._adapters.keras.on_torch.variables import StepVariables, TrackedTensor
from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import place
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import Place, Screen, Screening
from tb_nanplugin._records.model import Role
from tb_nanplugin._watch.protocol import Core

_LOSS_SCALE = place("loss scale", "state", "update")
_REDUCED = place("reduced gradient", "gradient", "backward")


class VariableReader:
    """The reader's readings are complete after the screen's next `fetch`."""

    def __init__(self, core: Core, screen: Screen, variables: StepVariables) -> None:
        self._core, self._screen, self._variables = core, screen, variables
        self._seen: set[Place] = set()
        self._began_bad: dict[Place, tuple[TrackedTensor, int]] = {}
        """Each with the count of writes that its tensor had then."""

    def observe_unseen(self, *roles: Role) -> None:
        """Tells the core what variables held before any watched step touched them."""
        unseen = {tracked.place: tracked for tracked in self._mark_seen(self._variables.with_role(*roles))}
        if not unseen:
            return
        ledger = Ledger()
        ledger.extend(self._screen.read_variables((where, tracked.get()) for where, tracked in unseen.items()))
        self._screen.fetch()
        for reading in ledger.bad():
            self._began_bad[reading.place] = (unseen[reading.place], internals.version(unseen[reading.place].get()))
        step = ledger.to_step(self._core.steps.current, is_constant=lambda where: unseen[where].frozen)
        self._core.observe_initial(step)

    def read(self, *roles: Role) -> list[Screening]:
        """Those that a step may change."""
        self._mark_seen(variables := self._variables.with_role(*roles))
        return self._screen.read_variables([(each.place, each.get()) for each in variables if not each.frozen])

    def read_loss_scales(self) -> list[Screening | None]:
        return [self._screen.read(_LOSS_SCALE, scale) for scale in self._variables.loss_scales]

    def are_reduced_gradients_finite(self) -> bool:
        """Those that the ranks have averaged. False if the step has left none to look at."""
        gradients = [weight.grad for _, weight in self._variables.trained if weight.grad is not None]
        readings = [self._screen.read(_REDUCED, gradient, stays=True) for gradient in gradients]
        self._screen.fetch()
        return bool(readings) and not any(reading and reading.kinds for reading in readings)

    def with_forgotten(self, left: list[Screening], bad: Iterable[Screening]) -> list[Screening]:
        """Adds an empty reading for each bad slot that an undo has removed."""
        existing = {reading.place for reading in left}
        gone = (reading for reading in bad if reading.place.role == "slot" and reading.place not in existing)
        return [*left, *(Screening(reading.place, reading.dtype, reading.device) for reading in gone)]

    def is_constant(self, where: Place) -> bool:
        if where not in self._began_bad:
            return False
        tracked, version = self._began_bad[where]
        return tracked.role == "state" and internals.version(tracked.get()) == version

    def _mark_seen(self, variables: list[TrackedTensor]) -> list[TrackedTensor]:
        """Returns those that were not."""
        unseen = [tracked for tracked in variables if tracked.place not in self._seen]
        self._seen.update(tracked.place for tracked in unseen)
        return unseen
