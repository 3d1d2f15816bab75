"""Runs each Keras step between a copy of the variables and a reading of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tb_nanplugin._adapters.keras.fit import FitHooks, describe_keras
from tb_nanplugin._adapters.keras.names import Inventory
from tb_nanplugin._adapters.keras.on_torch.batch import LossWatch, as_tensors, named_parts
from tb_nanplugin._adapters.keras.on_torch.layers import LOSS_PROBE, LayerReader
from tb_nanplugin._adapters.keras.on_torch.replayer import StepReplayer
from tb_nanplugin._adapters.keras.on_torch.variables import Variables, byte_count
from tb_nanplugin._adapters.torch.names import place
from tb_nanplugin._adapters.torch.observe.compiled import UNSEEN_IN_COMPILED
from tb_nanplugin._adapters.torch.observe.gradients import GradientHooks
from tb_nanplugin._adapters.torch.observe.hooks import Hooks
from tb_nanplugin._adapters.torch.observe.round import blame_crash_on_nan
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.replay.ambient import Ambient
from tb_nanplugin._adapters.torch.screen.ledger import Ledger
from tb_nanplugin._adapters.torch.screen.reduction import Place, Screen, Screening
from tb_nanplugin._adapters.torch.setting import accelerators_among, describe_devices
from tb_nanplugin._adapters.torch.tensors import named_tensors, to_numpy
from tb_nanplugin._records.model import Replay, Spell, Split, Update
from tb_nanplugin._watch.replay.capsule import with_capsule
from tb_nanplugin._watch.session import Session

_SCALE = place("loss scale", "state", "update")


class KerasTorchAdapter:
    """An update is kept out by undoing it, which works alike for compiled and custom steps."""

    def __init__(self, session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> None:
        self._session, self._models = session, models
        self._inventory, self._screen, self._ranks = Inventory(models), Screen(), Ranks(session)
        self._reader = LayerReader(self._inventory, self._screen)
        self._variables: Variables | None = None
        self._accelerators: list[torch.device] = []
        self._accepted: dict[Place, int] = {}
        self._armed = False
        self._tap = Hooks(session, self._reader, None)
        self._tap.deaf = True
        self._gradients = GradientHooks(self._take_gradient)
        self._scales: list[Screening | None] = []
        self._stopped = False
        self.fit_hooks = FitHooks(session, models, optimizers, self._build)

    def wrap(self, step: Callable[..., Any], state: tuple[int, int] | None) -> Callable[..., Any]:
        """A step function of the user's own, whose arguments are the batch."""
        model = self._models[0]
        losses = LossWatch(model, self._take_loss, custom=True)

        def watched(*args: Any, **kwargs: Any) -> Any:
            return self._step(model, "train", lambda data: step(*data, **kwargs), args, losses, False)

        return watched

    def close(self, error: BaseException | None = None) -> None:
        self.fit_hooks.remove()
        self._gradients.remove()
        self._tap.remove()
        self._ranks.leave()

    def _build(self, model: Any, split: Split, make_plain: Callable[[], Any]) -> Callable[..., Any]:
        plain, compiled = make_plain(), bool(model.jit_compile and not model.run_eagerly)
        custom = not compiled and not type(model).train_step.__module__.startswith("keras.")
        losses = LossWatch(model, self._take_loss, custom=custom)

        def watched(batches: Any) -> Any:
            logs: Any = {}
            for data in batches:
                logs = self._step(model, split, lambda data: plain([data]), data, losses, compiled)
                if self._stopped:
                    break
            return logs

        return watched

    def _step(
        self, model: Any, split: Split, run: Callable[[Any], Any], data: Any, losses: LossWatch, compiled: bool
    ) -> Any:
        self._stopped = False
        try:
            rerun = self._tap.safely(self._prepare, model, split, run, data, compiled)
            self._tap.deaf = rerun is None
            try:
                with losses.active() if rerun else contextlib.nullcontext():
                    logs = run(data)
                self._tap.drain()
            except Exception:
                self._tap.deaf = True
                if rerun and self._tap.safely(blame_crash_on_nan, self._screen, self._reader.ledger):
                    rerun.crashed = True
                    self._tap.safely(self._judge, rerun, split, None)
                raise
            finally:
                self._tap.deaf = True
            return (self._tap.safely(self._judge, rerun, split, logs) if rerun else None) or logs
        except BaseException:
            self.fit_hooks.fail()
            raise

    def _prepare(self, model: Any, split: Split, run: Callable[[Any], Any], data: Any, compiled: bool) -> StepReplayer:
        data = as_tensors(data)
        parts = named_parts(data)
        variables = self._current_variables(parts, compiled)
        ledger = self._reader.ledger = Ledger()
        for name, tensor in parts:
            ledger.add(self._screen.read(place(name, "input" if name[0] == "x" else "target", "input"), tensor))
        guarded = self._session.options.guards and split == "train"
        before = variables.copy_for_replay(weights=split == "train") if self._armed or guarded else {}
        before |= variables.copy_optimizers() if guarded else {}
        if not compiled:
            self._gradients.cover(variables.trained)
        self._scales = [self._screen.read(_SCALE, scale) for scale in variables.scalers]
        return StepReplayer(model, run, data, Ambient.now(self._accelerators, self._armed), before, compiled)

    def _current_variables(self, parts: Sequence[tuple[str, torch.Tensor]] = (), compiled: bool = False) -> Variables:
        first = self._variables is None
        if self._variables is None or self._variables.outdated:
            self._variables = Variables(self._inventory, self._models, self.fit_hooks.optimizers)
        if first:
            self._start(self._variables, parts, compiled)
        return self._variables

    def _start(self, variables: Variables, parts: Sequence[tuple[str, torch.Tensor]], compiled: bool) -> None:
        session = self._session
        self.fit_hooks.start_counting()
        self._ranks.join()
        self._accelerators = accelerators_among(named.variable.value for named in variables.of_layers)
        setting = describe_devices(self._accelerators, self._ranks.count)
        setting |= {"framework": "torch", "compiled": compiled, "batch_size": _rows(parts)}
        session.describe(setting | describe_keras(self._models, self.fit_hooks.optimizers))
        if self._ranks.several and session.options.replay is not False:
            session.warn_once("there will be no replay: Keras's step holds collectives, and a replay joins none")
        else:
            self._armed = session.arms_replay(byte_count(variables.of_layers))
        if compiled:
            session.warn_once("gradients cannot be seen in a compiled step. A replay still does", UNSEEN_IN_COMPILED)
        ledger = Ledger()
        variables.read(self._screen, ledger, ("weight", "slot", "state", "metric"), frozen=True)
        self._screen.fetch()
        self._accepted = {reading.place: reading.kinds for reading in ledger.bad()}
        session.observe_initial(ledger.to_step(session.step))

    def _judge(self, rerun: StepReplayer, split: Split, logs: Any) -> Any:
        """Returns other logs if the step was dropped."""
        ledger, variables, session = self._reader.ledger, self._current_variables(), self._session
        variables.read(self._screen, ledger, ("weight", "slot", "state", "metric")[0 if split == "train" else 2 :])
        for name, result in named_tensors(logs) if isinstance(logs, dict) else ():
            ledger.add(self._screen.read(place(name[1:], "metric", "metric"), result))
        scales = zip(self._scales, [self._screen.read(_SCALE, scale) for scale in variables.scalers], strict=False)
        self._screen.fetch()
        # A scale that has sunk to zero can sink no further, but its steps are still being skipped.
        skipped = split == "train" and any(old and new and new.magnitude <= old.magnitude / 2 for old, new in scales)
        update: Update = "scaler_skipped" if skipped else "applied"
        received = False
        if split == "train" and (session.options.guards or self._ranks.several):
            update, received = self._guard(rerun, variables, update)
        self._accepted = {reading.place: reading.kinds for reading in ledger.bad()}
        epoch, batch = self.fit_hooks.next_batch(split)
        where = {"epoch": epoch, "batch": batch, "batch_size": _rows(named_parts(rerun.data))}
        step = ledger.to_step(session.step, split=split, update=update, received=received, **where)
        try:
            observe = self._ranks.observe if split == "train" else session.observe
            self._stopped = observe(step, lambda spell: self._replay(rerun, spell, variables))
        finally:
            session.step += split == "train"
        if self._stopped:
            self.fit_hooks.stop()
        if update == "dropped" and isinstance(logs, dict) and hasattr(rerun.model, "get_metrics_result"):
            results = rerun.model.get_metrics_result()
            return {name: results.get(name, value) for name, value in logs.items()}
        return None

    def _guard(self, rerun: StepReplayer, variables: Variables, update: Update) -> tuple[Update, bool]:
        """The update's fate, and whether the harm is another rank's."""
        new = [
            r for r in self._reader.ledger.bad() if r.place.role == "loss" or r.kinds & ~self._accepted.get(r.place, 0)
        ]
        roles: set[str] = {
            reading.place.role for reading in self._reader.ledger.bad() if reading.place.role == "gradient"
        }
        roles |= {reading.place.role for reading in new}
        spoiled = not roles.isdisjoint(("weight", "slot"))
        harmed = not roles.isdisjoint(("loss", "state")) or (spoiled and ("gradient" in roles or rerun.compiled))
        if not self._session.options.guards:
            return update, spoiled and not harmed
        if not self._ranks.any(harmed)[0]:
            return update, False
        variables.restore(rerun.before)
        shown = not harmed or not roles.isdisjoint(("loss", "gradient"))
        for reading in new:
            if reading.place.role == "metric" or (shown and reading.place.role in ("weight", "slot", "state")):
                reading.kinds = 0
            elif reading.place.role in ("weight", "slot"):  # All that is known of a compiled step's gradients.
                reading.place, reading.tensor = place(reading.place.name, "gradient", "update"), None
        return "dropped", not harmed

    def _replay(self, rerun: StepReplayer, spell: Spell, variables: Variables) -> Replay:
        if not self._armed:
            return Replay("unavailable", "it was ruled out at the start, by the size of the weights or by the ranks")
        replay = rerun.find(spell, self._inventory, variables, self._reader.layers, self._accelerators)
        if not self._session.options.capsule:
            return replay
        values = ((named.name, named.variable.value) for named in variables.of_layers)
        weights = {name: to_numpy(rerun.before.get(id(value), (value,))[-1]) for name, value in values}
        batch = {name: to_numpy(tensor) for name, tensor in named_parts(rerun.data)}
        return with_capsule(replay, self._session, spell, batch, weights)

    def _take_loss(self, loss: torch.Tensor) -> None:
        self._tap.probe(LOSS_PROBE, loss, 0)

    def _take_gradient(self, where: Place, gradient: torch.Tensor) -> None:
        if not self._tap.deaf:
            self._tap.safely(self._reader.take_gradient, where, gradient)


def _rows(parts: Sequence[tuple[str, torch.Tensor]]) -> int | None:
    return next((len(tensor) for _, tensor in parts if tensor.ndim), None)
