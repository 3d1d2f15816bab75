"""Runs a failing step again, and gives its contents to a capsule."""

from __future__ import annotations

import functools
from dataclasses import replace

import tensorflow as tf

from tb_nanplugin._adapters.keras.names import without_loss_scaler
from tb_nanplugin._adapters.tensorflow import capsules, internals
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.replay.bisection import Bisection
from tb_nanplugin._adapters.tensorflow.replay.harm import HarmTracer
from tb_nanplugin._adapters.tensorflow.replay.rates import BadRate, with_counts
from tb_nanplugin._adapters.tensorflow.replay.sandbox import Scene, StepCall
from tb_nanplugin._adapters.tensorflow.replay.update import LOST_WEIGHTS, UpdateTracer
from tb_nanplugin._adapters.tensorflow.screen.reduction import is_suspicious
from tb_nanplugin._records.model import Spell
from tb_nanplugin._watch.protocol import CannotReplayError, Inquiry, Rerun, StepContents
from tb_nanplugin._watch.replay.lineage import Site


class StepReplayer:
    """The replayer of one step implements `Replayer`. It is valid until the next step runs."""

    def __init__(self, watched: Watched, call: StepCall, tick: int, rate: BadRate | None) -> None:
        self._watched, self._variables = watched, watched.variables
        self._call = call
        self._tick = tick
        self._rate = rate

    def rerun(self, inquiry: Inquiry) -> Rerun:
        if self._rate and inquiry.spell.tensor.role == "learning_rate":
            return self._rate.rerun(inquiry)
        spell, replica = inquiry.spell, self._replica(inquiry.spell)
        scene, call = scene_of(self._watched, replica, self._tick), self._call.on(replica)
        if inquiry.is_in_update:
            return self._rerun_with_update(inquiry, scene, call)
        # A metric's fault shows only after the update. The newer weights serve, if they lead to the same.
        if not (is_intact := self._is_intact(spell, replica, scene)) and spell.tensor.role != "metric":
            raise CannotReplayError(self._variables.replay_refusal or "the weights had been updated")
        birth = (tracer := HarmTracer(self._watched, scene, inquiry)).run(call)
        is_open = birth is None or birth.phase == "update"
        if (
            is_open
            and self._follows_bad_update(spell)
            and (again := self._rerun_with_update(inquiry, scene, call)).birth
        ):
            return again

        def is_finite_on_cpu() -> bool:
            return HarmTracer(self._watched, replace(scene, device="CPU:0"), inquiry).run(call) is None

        return Rerun(
            birth,
            self._doubt(spell, tracer) if is_intact else "the weights had been updated",
            compiled=bool(self._watched.traces),
            is_finite_on_cpu=None if tracer.error or _is_cpu(scene.device) else is_finite_on_cpu,
            locate_compiled=functools.partial(self._bisect, scene, call) if spell.tensor.phase == "backward" else None,
            error=tracer.error,
        )

    def contents(self, spell: Spell) -> StepContents:
        replica = self._replica(spell)
        scene = scene_of(self._watched, replica, self._tick)
        is_intact = self._is_intact(spell, replica, scene)
        return capsules.contents_of(self._watched, self._call.on(replica), replica, scene, spell, is_intact)

    def _rerun_with_update(self, inquiry: Inquiry, scene: Scene, call: StepCall) -> Rerun:
        watched, is_guarded = self._watched, self._watched.undo is not None
        if refusal := self._variables.replay_refusal:
            raise CannotReplayError(refusal)
        scene, gradients = replace(scene, before=with_counts(watched, scene.before)), self._kept_gradients()
        for lost_weight in LOST_WEIGHTS[: 1 if is_guarded else None]:
            tracer = UpdateTracer(watched, scene, inquiry, gradients, lost_weight)
            if birth := tracer.run(call):
                break
        if birth and birth.phase != "update" and inquiry.is_in_update and not is_guarded:
            birth = tracer.found = None  # The weights that were made up have caused it.
        doubt = self._doubt(inquiry.spell, tracer) if is_guarded else "an update had to be reconstructed"
        return Rerun(birth, doubt, bool(watched.traces), includes_update=True, update=tracer.evidence)

    def _follows_bad_update(self, spell: Spell) -> bool:
        """Whether one update of the step may have spoiled what its next pass reads, as a GAN's first may."""
        optimizers = {id(without_loss_scaler(each)) for each in self._watched.optimizers.values()}
        if spell.split != "train" or spell.raised or len(optimizers) < 2:
            return False
        if self._watched.undo:
            return True
        kept = self._kept_gradients()
        weights = (internals.backend_variable(named.variable) for named in self._variables.with_role("weight"))
        return any(id(weight) in kept and is_suspicious(weight) for weight in weights)

    def _kept_gradients(self) -> dict[int, tf.Tensor]:
        """Summed over the replicas, by the `id` of their weight."""
        variables, sums = self._variables, {}
        kept = {replica: variables.snapshots[replica].gradients_at(self._tick) for replica in variables.replicas}
        for weight in (named.variable for named in variables.with_role("weight")):
            parts = [own.get(id(replica.own_copy(weight))) for replica, own in kept.items()]
            if all(part is not None for part in parts):
                sums[id(internals.backend_variable(weight))] = functools.reduce(tf.add, parts)
        return sums

    def _replica(self, spell: Spell) -> Replica:
        if self._variables.is_traced_once:
            raise CannotReplayError(self._variables.replay_refusal)
        return next(replica for replica in self._variables.replicas if replica.label == spell.tensor.device)

    def _is_intact(self, spell: Spell, replica: Replica, scene: Scene) -> bool:
        """Whether the weights can be had as the step found them."""
        weights = [replica.own_copy(weight.variable) for weight in self._variables.with_role("weight")]
        # A step that raises has come as far as its update only if the alarm has saved the weights, or nothing was bad.
        was_updated = weights and spell.split == "train" and spell.update == "applied" and not spell.raised
        return not was_updated or any(id(weight) in scene.before for weight in weights)

    def _doubt(self, spell: Spell, tracer: HarmTracer) -> str | None:
        if not (tracer.repeatable and self._watched.repeatable):
            return "it uses random or other state that cannot be restored"
        if _is_cpu(tracer.scene.device) and not self._watched.traces:
            return "it may depend on Python state"
        if self._variables.strategy and spell.tensor.role in ("weight", "slot", "state", "metric"):
            return "the replicas' values were combined, and a replay cannot run collective ops"
        return None

    def _bisect(self, scene: Scene, call: StepCall) -> Site | None:
        layer = Bisection(self._variables.inventory, scene).run(call, self._watched.compiled)
        return Site(layer, "backward") if layer else None


def scene_of(watched: Watched, replica: Replica, tick: int) -> Scene:
    """With what was kept of the latest step."""
    before = watched.undo.values_before() if watched.undo else watched.variables.snapshots[replica].saved_at(tick)
    return Scene(replica.device, replica.index, before, watched.draws.of_step(replica, tick))


def _is_cpu(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type == "CPU"
