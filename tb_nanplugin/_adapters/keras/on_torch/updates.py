"""Finds a birth in a Keras optimizer: in its learning rate, or in the update of one weight."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import torch

from tb_nanplugin._adapters.keras import internals
from tb_nanplugin._adapters.keras.internals import Optimizer, Variable
from tb_nanplugin._adapters.keras.names import without_loss_scaler
from tb_nanplugin._adapters.keras.on_torch.variables import StepVariables
from tb_nanplugin._adapters.keras.rates import schedule_frames
from tb_nanplugin._adapters.torch.replay import schedules
from tb_nanplugin._adapters.torch.replay.tracer import OpTracer
from tb_nanplugin._records.model import LEARNING_RATE, Replay, Tensor
from tb_nanplugin._watch.patching import patched
from tb_nanplugin._watch.protocol import UpdateEvidence
from tb_nanplugin._watch.replay.lineage import Site
from tb_nanplugin._watch.replay.source import Frame


@dataclass(frozen=True)
class Rate:
    """The learning rate of an optimizer's last update."""

    optimizer: Optimizer
    count: int = 0
    """Of the updates before that one."""
    value: torch.Tensor | None = None
    """That of an optimizer of PyTorch's, whose scheduler moves on right after the update."""

    @classmethod
    def if_bad(cls, optimizer: torch.optim.Optimizer) -> Rate | None:
        """Before its update."""
        rates = (group.get("lr") for group in optimizer.param_groups)
        bad = next((rate for rate in rates if isinstance(rate, float) and not math.isfinite(rate)), None)
        return None if bad is None else cls(optimizer, value=torch.tensor(bad, dtype=torch.float64))

    @classmethod
    def of(cls, optimizer: Optimizer) -> Rate:
        """After the update of one of Keras's."""
        inner = without_loss_scaler(optimizer)
        return cls(inner, max(0, int(internals.batch_counter(inner).numpy()) - 1))

    def compute(self) -> torch.Tensor:
        if self.value is not None:
            return self.value
        with keras.StatelessScope([(internals.batch_counter(self.optimizer), keras.ops.array(self.count, "int32"))]):
            return keras.ops.convert_to_tensor(self.optimizer.learning_rate).detach()

    def birth(self, tracer: OpTracer) -> Replay | None:
        tracer.outer = Site(LEARNING_RATE, "update")
        with tracer.tracing():
            tracer.base = sys._getframe()
            rate = self.compute()
            birth = tracer.blame([rate], spare_masks=True)
            if birth is None and (value := tracer.value_of(rate)):  # Plain Python has made it.
                with tracer.looking():
                    tracer.lineage.give(value, LEARNING_RATE, "learning_rate", frames=self._frames())
                birth = tracer.blame([rate])
        return birth

    def _frames(self) -> list[Frame]:
        if self.value is not None:
            return schedules.schedule_frames(self.optimizer)
        return schedule_frames(internals.learning_rate_as_given(self.optimizer))


class UpdateTrace:
    """The trace of the update that made `harmed` bad. Use it while the variables have stand-ins."""

    def __init__(self, tracer: OpTracer, variables: StepVariables, harmed: Tensor, has_slots: bool) -> None:
        """Without `has_slots` they stand as the update has left them, and their earlier values are guessed."""
        self._tracer, self._has_slots = tracer, has_slots
        self._harmed, self._weight, self._slots = variables.weight_and_slots(harmed.name)
        self._gradient: torch.Tensor | None = None
        self._rewound: set[int] = set()

    @contextlib.contextmanager
    def around(self, optimizer: Optimizer) -> Iterator[None]:
        """The weight is updated by itself, since each of Keras's ops would otherwise take all the weights."""
        inner, tracer, weight = without_loss_scaler(optimizer), self._tracer, self._weight.get()
        update = getattr(inner, internals.UPDATE_METHOD)

        def update_one(gradients: Sequence[Any], trained: Sequence[Variable], rate: Any) -> None:
            own = next((at for at, variable in enumerate(trained) if variable.value is weight), None)
            if own is None:
                update(gradients, trained, rate)
                return
            with tracer.looking():
                self._gradient = gradients[own].detach().clone()
            update([gradients[own]], [trained[own]], rate)

        if not (self._has_slots or id(inner) in self._rewound):
            self._rewound.add(id(inner))
            with tracer.looking():
                internals.batch_counter(inner).value.data.sub_(1).clamp_(min=0)
                for slot in self._slots:
                    slot.get().data.nan_to_num_(0.0, 0.0, 0.0)
        outer = tracer.outer
        tracer.outer = replace(outer, name=self._harmed.place.name, phase="update")
        try:
            with patched(inner, internals.UPDATE_METHOD, update_one):
                yield
        finally:
            tracer.outer = outer
        tracer.stop_if_bad(self._harmed.get())

    @property
    def has_run(self) -> bool:
        return self._gradient is not None

    def evidence(self, birth: Replay | None) -> UpdateEvidence:
        tracer, slots = self._tracer, self._slots if birth and self._harmed is self._weight else ()
        first = next((slot.name for slot in slots if tracer.blame([slot.get()]) == birth), None)
        gradient = None if self._gradient is None else tracer.value_of(self._gradient)
        return UpdateEvidence(gradient, first, reconstructed=not self._has_slots)
