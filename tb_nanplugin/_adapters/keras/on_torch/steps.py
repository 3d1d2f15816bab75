"""Runs each step between a copy of the variables and a reading of them, and hands it to the core."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import torch

from tb_nanplugin._adapters.keras.fit import FitHooks
from tb_nanplugin._adapters.keras.internals import Model, Optimizer, Variable
from tb_nanplugin._adapters.keras.logs import logs_without_step
from tb_nanplugin._adapters.keras.names import Inventory
from tb_nanplugin._adapters.keras.on_torch.calls import (
    Part,
    StepCode,
    as_tensors,
    batch_part,
    result_parts,
    returned_parts,
)
from tb_nanplugin._adapters.keras.on_torch.guard import VariableCopies
from tb_nanplugin._adapters.keras.on_torch.observer import LayerObserver, Sightings
from tb_nanplugin._adapters.keras.on_torch.reader import VariableReader
from tb_nanplugin._adapters.keras.on_torch.replayer import ReplayStage, StepReplayer
from tb_nanplugin._adapters.keras.on_torch.updates import Rate
from tb_nanplugin._adapters.keras.on_torch.variables import StepVariables, TrackedTensor, lone_weight
from tb_nanplugin._adapters.keras.setting import describe_keras
from tb_nanplugin._adapters.torch.names import place
from tb_nanplugin._adapters.torch.observe.compiled import UNSEEN_IN_COMPILED
from tb_nanplugin._adapters.torch.ranks import Ranks
from tb_nanplugin._adapters.torch.replay.ambient import Ambient
from tb_nanplugin._adapters.torch.replay.update import UpdateCall
from tb_nanplugin._adapters.torch.screen.reduction import Screen, Screening
from tb_nanplugin._adapters.torch.setting import accelerators_among, device_setting
from tb_nanplugin._adapters.torch.tensors import leaves_behind
from tb_nanplugin._records.model import LEARNING_RATE, PHASE_OF_ROLE, VARIABLE_ROLES, BatchPart, Split, Update
from tb_nanplugin._watch.protocol import Core, NonFiniteError, describe_error

_UNREAD = "a step could not be read"
_RATE = place(LEARNING_RATE, "learning_rate", "update")


@dataclass
class _RunningStep:
    """A step from its preparation to its report."""

    replayer: StepReplayer
    seen: Sightings
    part: BatchPart
    scales: list[Screening | None]
    update: Update = "applied"
    received: bool = False
    left: list[Screening] | None = None


class StepReporter:
    """The reporter runs the steps of all of an adapter's step functions."""

    def __init__(self, core: Core, fit: FitHooks, models: Sequence[Model]) -> None:
        self.has_stopped = False
        self._core, self._fit = core, fit
        self._screen, self._ranks, inventory = Screen(), Ranks(core), Inventory(models)
        self._variables = StepVariables(inventory, models, lambda: fit.optimizers)
        self._reader = VariableReader(core, self._screen, self._variables)
        self._observer = LayerObserver(
            core, inventory, self._screen, lambda: self._variables.trained, self._before_backward, self._before_update
        )
        self._stage = ReplayStage(models, inventory, self._variables, self._observer.layers)
        self._has_started = False
        self._described: set[Split] = set()
        self._running: _RunningStep | None = None

    def run(self, code: StepCode, data: Any) -> Any:
        """Returns the step's result. Raises what the step or `on_nan` raises."""
        if self._running:  # As `train_on_batch` inside a wrapped function.
            return code.run(data)
        self.has_stopped = False
        try:
            with self._core.reading(_UNREAD):
                self._running = self._prepare(code, data)
            if self._running:
                return self._run_watched(code, data, self._running)
            self._fit.next_batch(code.split or "train")
            self._core.steps.take(code.split or "train")
            return code.run(data)
        except BaseException:
            self._fit.fail()
            raise
        finally:
            self._running = None

    def close(self) -> None:
        self._observer.remove()
        self._ranks.leave()

    def _prepare(self, code: StepCode, data: Any) -> _RunningStep:
        self._variables.adopt_survivors()
        self._variables.refresh()
        if not self._has_started:
            self._start()
        self._reader.observe_unseen(*VARIABLE_ROLES, "metric")
        data, seen = as_tensors(data), Sightings()
        parts = code.parts_of(data)
        for reading in self._read(parts):
            seen.ledger.add(reading)
        ambient = Ambient.now(self._stage.accelerators, not self._stage.refusal)
        replayer = StepReplayer(self._stage, code, data, ambient, VariableCopies())
        self._copy(replayer, self._variables.all)
        seen.tensors.update({id(part.tensor): part.tensor for part in parts})
        return _RunningStep(replayer, seen, batch_part(parts), self._reader.read_loss_scales())

    def _start(self) -> None:
        self._has_started = True
        self._ranks.join()
        self._fit.start_counting()
        held = self._variables.with_role("weight", "state")
        self._stage.accelerators = accelerators_among(tracked.get() for tracked in held)
        obstacle = "Keras's step has collective ops, which a replay cannot run" if self._ranks.several else None
        size = sum(tracked.get().nbytes for tracked in held if not tracked.frozen)
        self._stage.refusal = self._core.replays.refusal(size, obstacle)

    def _copy(self, replayer: StepReplayer, variables: Iterable[TrackedTensor]) -> None:
        trains = replayer.code.split != "validation"
        if trains and (self._core.guard.is_on or (self._core.replays.saves_capsules and not self._stage.refusal)):
            replayer.before.cover(variables)
        elif not self._stage.refusal:
            roles = ("weight", "state", "metric") if trains else ("state", "metric")
            replayer.before.cover([each for each in variables if each.role in roles or each.goes_on])

    def _copy_newcomers(self) -> None:
        """In the middle of a step, only the weights and the slots are still as they began."""
        if self._running:
            self._copy(
                self._running.replayer, [each for each in self._variables.all if each.role in ("weight", "slot")]
            )

    def _before_backward(self, roots: list[torch.Tensor]) -> None:
        """A custom step may train what no model holds. Its first call shows that."""
        self._variables.refresh()
        if (step := self._running) and not step.replayer.code.has_trained:
            strangers = self._variables.strangers_among(leaves_behind(roots))
            self._variables.consider(strangers)
            step.replayer.before.cover(map(lone_weight, strangers))
        self._copy_newcomers()

    def _before_update(self, optimizer: Optimizer, variables: Sequence[Variable]) -> None:
        if self._running and isinstance(optimizer, torch.optim.Optimizer):
            replayer = self._running.replayer
            replayer.rate = replayer.rate or Rate.if_bad(optimizer)
            replayer.updates.append(UpdateCall(optimizer))
        elif variables and not optimizer.built and self._core.guard.is_on:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)  # As it is about to, since a slot need not begin at zero.
        self._variables.adopt(optimizer, variables)
        self._reader.observe_unseen("weight", "slot")
        self._copy_newcomers()

    def _run_watched(self, code: StepCode, data: Any, step: _RunningStep) -> Any:
        try:
            with self._observer.listening(code, step.seen):
                result = code.run(data)
        except Exception as error:
            with contextlib.suppress(NonFiniteError):  # The step's own exception says more.
                self._finish(code, step, None, describe_error(error))
            raise
        return self._finish(code, step, result, None)

    def _finish(self, code: StepCode, step: _RunningStep, result: Any, raised: str | None) -> Any:
        is_read, split = False, code.split or "train"
        with self._core.reading(_UNREAD):
            split = self._read_after(code, step, result, raised)
            is_read = True
        if raised and not step.seen.ledger.bad():
            return None
        together = split == "train" and not raised
        if split == "train" and self._must_drop(step, together):
            with self._core.reading("a harmful step could not be undone"):
                result = self._undo(code, step, result, raised)
        code.has_trained |= split == "train"
        code.last_result = result if code.split and not code.predicts else None
        self._describe(code, step, split)
        self._report(step, split, raised, is_read, together)
        if self.has_stopped and not raised:
            self._fit.stop()
        return result

    def _read_after(self, code: StepCode, step: _RunningStep, result: Any, raised: str | None) -> Split:
        seen, replayer = step.seen, step.replayer
        replayer.is_compiled = code.is_compiled or seen.is_compiled
        replayer.has_loss = seen.has_loss or code.split == "train"
        parts = [] if code.predicts else result_parts(result, needs_loss=not replayer.has_loss)
        if not (replayer.has_loss or seen.has_gradient or any(part.role == "loss" for part in parts)):
            seen.results = self._read(returned_parts(result, code))
            parts = [part for part in parts if not part.tensor.ndim]
        results = self._read(parts)
        self._variables.refresh()
        seen.ledger.extend([*seen.results, *(reading for reading in results if reading.place.role == "loss")])
        before_variables = len(seen.ledger.stretches[-1])
        can_learn = code.split != "validation" or code.is_custom
        seen.ledger.extend(self._reader.read(*(VARIABLE_ROLES if can_learn else ("state",)), "metric"))
        seen.ledger.extend(reading for reading in results if reading.place.role != "loss")
        scales = zip(step.scales, self._reader.read_loss_scales(), strict=False)
        self._screen.fetch()
        if rate := self._bad_rate(step):
            seen.ledger.stretches[-1].insert(before_variables, rate)
        # A training step that a bad value has cut short has taken no gradient either.
        is_cut_short = seen.has_graph and (raised or (code.has_trained and seen.ledger.bad()))
        split = code.split or ("train" if seen.has_gradient or is_cut_short else "validation")
        # A scale that has sunk to zero can sink no further, but its steps are still being skipped.
        if split == "train" and any(old and new and new.magnitude <= old.magnitude / 2 for old, new in scales):
            step.update = "scaler_skipped"
        return split

    def _bad_rate(self, step: _RunningStep) -> Screening | None:
        """A bad rate spoils the weights, so Keras's schedules are asked only then."""
        replayer = step.replayer
        rates = [replayer.rate] if replayer.rate else []
        if replayer.code.split != "validation" and any(each.place.role == "weight" for each in step.seen.ledger.bad()):
            rates += [Rate.of(each) for each in self._variables.updating if isinstance(each, keras.Optimizer)]
        for rate in rates:
            reading = self._screen.read(_RATE, rate.compute())
            self._screen.fetch()
            if reading and reading.kinds:
                replayer.rate = rate
                return reading
        return None

    def _must_drop(self, step: _RunningStep, together: bool) -> bool:
        guard, bad = self._core.guard, step.seen.ledger.bad()
        harmed = {r.place.role for r in bad if r.kinds & guard.forbidden(r.place.name, r.place.role)}
        # Another rank's bad gradient shows here only in the weights and the slots.
        has_cause = bool(harmed - {"weight", "slot"}) or any(reading.place.role == "gradient" for reading in bad)
        if not (guard.is_on and together):
            may_have_received = self._ranks.several and bool(harmed) and not (has_cause or step.replayer.is_compiled)
            step.received = may_have_received and not self._reader.are_reduced_gradients_finite()
            return guard.is_on and bool(harmed)
        drops, is_explained = self._ranks.any(bool(harmed), bool(harmed) and has_cause)
        step.received = drops and not has_cause and (is_explained or not harmed)
        return drops

    def _undo(self, code: StepCode, step: _RunningStep, result: Any, raised: str | None) -> Any:
        self._screen.keep(step.seen.ledger.bad())
        if not step.replayer.before.put_back(self._variables.all):
            self._core.narrow(
                "on_nan could not put back the variables that were made during a harmful step. "
                "Build the model before you train it"
            )
        self._variables.refresh()
        if code.split and not raised:
            result = logs_without_step(code.models[0], result, code.last_result)
        left = [*self._reader.read(*VARIABLE_ROLES, "metric"), *self._read(result_parts(result, needs_loss=False))]
        self._screen.fetch()
        step.update, step.left = "dropped", self._reader.with_forgotten(left, step.seen.ledger.bad())
        return result

    def _report(self, step: _RunningStep, split: Split, raised: str | None, is_read: bool, together: bool) -> None:
        number, position = self._core.steps.take(split), self._fit.next_batch(split)
        if not is_read:
            return
        results = step.seen.results if split == "validation" else ()
        whole, data, readings = step.part if results else replace(step.part, positions=None), step.replayer.data, None
        with self._core.reading(_UNREAD, number):
            readings = step.seen.ledger.to_step(
                number,
                left=step.left,
                part=lambda reading: self._fit.locate(whole, split, position, data),
                is_constant=self._reader.is_constant,
                split=split,
                update=step.update,
                received=step.received,
                raised=raised,
                epoch=position[0],
                batch=position[1],
                batch_size=step.part.rows,
                results=results,
            )
        if readings:
            observe = self._ranks.observe if together else self._core.observe
            self.has_stopped = observe(readings, step.replayer)

    def _describe(self, code: StepCode, step: _RunningStep, split: Split) -> None:
        if split in self._described or "train" in self._described:
            return
        self._described.add(split)
        is_compiled = step.replayer.is_compiled
        with self._core.contained("the run's setting is not known"):
            setting = device_setting(list(self._stage.accelerators), self._ranks.count)
            self._core.describe(replace(setting, compiled=is_compiled, rows_per_replica=step.part.rows))
            self._core.describe(describe_keras(self._stage.models, list(self._variables.optimizers.values())))
        if code.is_compiled and split == "train":
            self._core.narrow(
                "gradients cannot be seen in a compiled step. A replay still sees them", UNSEEN_IN_COMPILED
            )
        if is_compiled and code.is_custom and split == "train" and self._core.guard.is_on:
            self._core.narrow(
                "in a compiled step of your own, on_nan protects only the watched models and their Keras optimizers"
            )

    def _read(self, parts: Iterable[Part]) -> list[Screening]:
        readings = (self._screen.read(place(name, role, PHASE_OF_ROLE[role]), tensor) for name, role, tensor in parts)
        return [reading for reading in readings if reading]
