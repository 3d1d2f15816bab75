"""Follows a playback op by op, as far as the first harm."""

from __future__ import annotations

import sys
from collections.abc import Collection
from dataclasses import replace

import torch

from tb_nanplugin._adapters.torch.names import AFTER_MODEL, Inventory
from tb_nanplugin._adapters.torch.observe.round_parts import Crash, Objective
from tb_nanplugin._adapters.torch.replay.owners import Owners
from tb_nanplugin._adapters.torch.replay.playback import UNSEEN, Playback, site_of
from tb_nanplugin._adapters.torch.replay.retracing import retrace
from tb_nanplugin._adapters.torch.replay.tape import TapedCall, ancestors
from tb_nanplugin._adapters.torch.replay.tracer import HarmFoundError, OpTracer
from tb_nanplugin._adapters.torch.tensors import is_inexact
from tb_nanplugin._records.model import Replay, Role
from tb_nanplugin._watch.protocol import Inquiry


class BirthSearch:
    """The search for the op behind one incident."""

    def __init__(
        self, inventory: Inventory, inquiry: Inquiry, playback: Playback, tracer: type[OpTracer] = OpTracer
    ) -> None:
        self.met_unsaved_state = False
        self._inventory, self._inquiry, self._playback = inventory, inquiry, playback
        self._variables: list[tuple[Role, str, torch.Tensor]] = [("weight", *named) for named in inventory.weights()]
        self._variables += [("state", *named) for named in inventory.state()]
        self._tracer = tracer(inquiry, Owners(inventory))

    def find(self, objective: Objective | None, crash: Crash | None, spoiled_state: Collection[str]) -> Replay | None:
        playback, tracer = self._playback, self._tracer
        with playback.staged(tracer), tracer.tracing():
            tracer.base = sys._getframe()
            for role, name, variable in self._variables:
                if not torch.nn.parameter.is_lazy(variable):
                    tracer.give(playback.value_of(variable), name, role)
            try:
                self._run_forward(objective)
            except Exception as error:
                if not (crash and crash.error.startswith(type(error).__name__)):
                    raise
            if objective:
                replay = self._blame(objective)
            elif self._inquiry.traces("state"):
                replay = tracer.blame([tensor for name, tensor in self._inventory.state() if name in spoiled_state])
            elif crash or not playback.calls:
                replay = tracer.blame(tracer.latest_bad)
            else:  # A result that has fed a later call has been let go.
                passes = [call for call in playback.calls if call.is_pass] or playback.calls[-1:]
                results = [tensor for call in passes for tensor in playback.results[call] if is_inexact(tensor)]
                replay = tracer.blame_result(results or tracer.last_output)
            if replay and not replay.op:
                replay = retrace(replay, playback, tracer, self._inquiry.spell.has_loss)
            self.met_unsaved_state = replay is None and playback.has_changed_unsaved_state()
        return None if replay is None or replay.name == UNSEEN else replay

    def _run_forward(self, objective: Objective | None) -> None:
        before_passes = set(ancestors(call for call in self._playback.calls if call.is_pass))
        is_postprocessing = self._inquiry.spell.tensor.name == AFTER_MODEL.name

        def begin(call: TapedCall) -> None:
            site = site_of(call, "forward" if call in before_passes or is_postprocessing else "loss")
            self._tracer.outer = replace(site, name=AFTER_MODEL.name) if is_postprocessing else site

        self._playback.run_forward(objective, begin)

    def _blame(self, objective: Objective) -> Replay | None:
        playback, tracer = self._playback, self._tracer
        if any(reading.kinds for _, reading in objective.losses):
            replay = tracer.blame([playback.value_of(source) for source, _ in objective.losses])
            if replay and replay.name == UNSEEN:
                replay = retrace(replay, playback, tracer)
            if replay and replay.name == UNSEEN:  # The model's outputs may still show where it began.
                passes = [tensor for call in playback.calls if call.is_pass for tensor in playback.results[call]]
                return tracer.blame(passes, spare_masks=True)
            return replay
        try:
            if objective.backward:
                playback.run_backward(objective.backward, lambda _, gradient: tracer.stop_if_bad(gradient))
        except HarmFoundError as found:
            return found.replay
        return None
