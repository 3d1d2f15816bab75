"""Works out, from the calls that a loop makes, which round or validation batch each of them belongs to."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from tb_nanplugin._adapters.torch.names import AFTER_MODEL, IN_LOSS, LOSS, place, unwrap
from tb_nanplugin._adapters.torch.observe.cadence import Outlook
from tb_nanplugin._adapters.torch.observe.crash import note_crash
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Crash, Depth, Fate, Stage
from tb_nanplugin._adapters.torch.observe.skips import SkipFinder
from tb_nanplugin._adapters.torch.observe.tripwire import Tripwire
from tb_nanplugin._adapters.torch.observe.turns import Turns
from tb_nanplugin._adapters.torch.observe.variables import Variables
from tb_nanplugin._adapters.torch.replay.keeper import ReplayKeeper
from tb_nanplugin._adapters.torch.steps import StepReporter
from tb_nanplugin._watch.protocol import Core, NonFiniteError, describe_error

_MAX_PASSES_ASIDE = 8
_FED_BACK = place("fed back", "output", "forward")


class Recalled(NamedTuple):
    """What was taken or counted at the time for a pass that has run already, with no hook inside."""

    state: Mapping[str, torch.Tensor] | None
    call_number: int | None


class _Batch(NamedTuple):
    """What is remembered of a validation batch, since the next will be like it."""

    last_pass: weakref.ref[nn.Module]
    had_loss: bool


class Loop:
    """The loop has a round under way, `train`, and may have one `aside`.

    That holds the passes which take no part in training, or none that is known yet.
    """

    def __init__(
        self,
        core: Core,
        variables: Variables,
        turns: Turns,
        skips: SkipFinder,
        keeper: ReplayKeeper,
        reporter: StepReporter,
        tripwire: Tripwire,
    ) -> None:
        self.aside: Round | None = None
        self._core, self._variables, self._inventory = core, variables, variables.inventory
        self._turns, self._skips, self._keeper, self._reporter = turns, skips, keeper, reporter
        self._tripwire, self.trail = tripwire, keeper.trail
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._announced: Round | None = None
        self._has_differentiated = self._has_ended_micro_batch = self._was_training = False
        self._last_batch: _Batch | None = None

    @property
    def train(self) -> Round:
        return self._turns.current

    @property
    def only_infers(self) -> bool:
        """As far as is known: there is no optimizer, and there has been no backward pass."""
        return not (self._inventory.optimizers or self._has_differentiated)

    @property
    def is_between_steps(self) -> bool:
        train, turns = self.train, self._turns
        is_new = train.stage is Stage.EMPTY and train.depth is Depth.UNDECIDED and not train.tape.calls
        return is_new and not (turns.waiting or turns.is_stepping or train.scaling.overflows or self._variables.written)

    def has_only_called(self, module: nn.Module, training: bool, grad_enabled: bool) -> bool:
        """Whether all that is under way is a validation batch of one such pass."""
        aside = self.aside
        if not (aside and aside.is_validation and aside.passes == [module] and self.is_between_steps):
            return False
        calls = aside.micro_batches[0].calls
        return training == self._was_training and [call.ambient.grad_enabled for call in calls] == [grad_enabled]

    def judges_at_once(self, module: nn.Module) -> bool:
        """Whether what this pass returns is the result, so that harm in it is reported before the loop has it."""
        last = self._last_batch
        if not (self.only_infers and self.train.stage is Stage.EMPTY) or (last and last.had_loss):
            return False
        if last and last.last_pass() is module:
            return True
        models = self._inventory.models
        return unwrap(module) in map(unwrap, models) and (len(models) == 1 or not last)

    def round_of(self, tensors: Sequence[torch.Tensor]) -> Round | None:
        """The round that computed one of these."""
        if self.aside and self.aside.tape.made_any(tensors):
            return self.aside
        return self.train if self.train.tape.made_any(tensors) else None

    def begin_pass(
        self, module: nn.Module, inputs: Sequence[torch.Tensor], grad_enabled: bool, recalled: Recalled | None = None
    ) -> Round:
        self._reporter.start(module)
        self._skips.end_abandoned(is_fresh=self.round_of(inputs) is None)
        source = self.round_of(inputs)
        # Some fine-tune in eval mode, so that marks validation only for a module that has been in train mode.
        may_fine_tune = module not in self._trained and not self.only_infers
        if trains := grad_enabled and (module.training or may_fine_tune or source is self.train):
            if module.training:
                self._trained.add(module)
            round_ = self._join_training(self.aside is not None and (source is self.aside or self.aside.may_train))
        else:
            is_sampling = (
                source is not None and source is self.aside and self._is_sound_sampling(source, module, inputs)
            )
            if is_sampling:
                self.end_validation()
            round_ = self._beside_training(module, source, recalled.call_number if recalled else None)
            if is_sampling:
                round_.rule_out_training()
        if recalled:
            self._tripwire.recall(round_)
            if recalled.state is not None:
                round_.keep_state(recalled.state)
        self._tripwire.set_for(
            round_, "validation" if round_.is_validation or (self.only_infers and round_ is self.aside) else "train"
        )
        if source is None and round_.begins_again_with(module):
            self._keeper.let_go_of_sound_micro_batches(round_)
        if round_.kept.state is None and (round_ is self.train or module.training):
            self._keeper.keep_state(round_)
        round_.begin_pass(module, trains)
        self._was_training = module.training
        return round_

    def end_pass(self, round_: Round) -> None:
        if round_ is self.aside and round_.screen.may_hold_bad and self.judges_at_once(round_.passes[-1]):
            round_.screen.fetch()
            if self._tripwire.has_bad_result(round_):
                self.end_validation()

    def begin_compiled_pass(self, module: nn.Module, grad_enabled: bool) -> Round:
        """One that has already run, inside a compiled function of the user's."""
        self._keeper.enter_compiled_step()
        round_ = self.begin_pass(module, (), grad_enabled)
        round_.tape.spoil("the model was called from inside a compiled function")
        return round_

    def begin_op_on_weights(self) -> Round:
        """A penalty, say. Where the weights belong to no module, such ops are all there is of a pass."""
        if self._inventory.models:
            self._turns.end_writes()
        else:
            self._reporter.start()
            self._skips.end_abandoned(is_fresh=True)
            self.train.begin_forward()
        return self.train

    def before_backward(self, roots: Sequence[torch.Tensor]) -> Round:
        self._reporter.start()
        self._has_differentiated = True
        if self.aside and self.round_of(roots) is self.aside:
            self._trained -= set(self.aside.passes)
            self._join_training(with_aside=True)
        self._skips.end_discarded_before_backward()
        self._tripwire.set_for(self.train, "train")
        return self.train

    def after_backward(self, witness: torch.Tensor | None) -> None:
        if self.train.stage is not Stage.TESTED:
            self._end_micro_batch()
        self.train.end_backward(witness)

    def end_micro_batch_ahead(self) -> None:
        """For one that the loop has not told us of, and may yet."""
        self._core.steps.end_micro_batch()
        self._has_ended_micro_batch = True

    def forget_micro_batch(self) -> None:
        self._has_ended_micro_batch = False

    def after_look(self) -> None:
        self._skips.after_backward()

    def note_test(self, scalar: torch.Tensor | None) -> None:
        """The loop may give the batch up now, and note the next one before we hear of that."""
        if self.train.stage is Stage.FORWARD:
            self._end_micro_batch()
        self.train.note_test(scalar)

    def note_result(self, round_: Round, scalar: torch.Tensor | None = None) -> None:
        """A validation batch is judged when its loss is known. The job may be killed before that."""
        if round_ is not self.aside or round_ is self._announced or (round_.may_train and not round_.scalars):
            return
        if scalar is not None and not round_.screen.may_hold_bad:
            round_.screen.read(LOSS, scalar)
        if round_.screen.may_hold_bad:
            self._announced = round_
            self._end_step_before_validation()
            round_.screen.fetch_if_awaited()
            self._core.await_validation()

    def note_bad_number(self, scalar: torch.Tensor) -> None:
        """The loop has waited for it, so a look at its validation batch costs no further wait."""
        if self.aside and not scalar.requires_grad and self.aside.tape.result_of(scalar) in self.aside.scalars:
            self.end_validation()

    def end_step(self) -> None:
        """For a trainer."""
        self._reporter.start()
        if self.train.scaling.overflows:
            self.train.meet(Fate.SCALER_SKIPPED)
        self._turns.end_step(is_late=False)

    def end_validation(self) -> bool:
        """Returns whether there was a batch, and all in it was finite."""
        ended, self.aside, self._announced = self.aside, None, None
        if ended:
            if passes := ended.passes:
                self._last_batch = _Batch(weakref.ref(passes[-1]), bool(ended.scalars))
            self._end_step_before_validation()
            self._reporter.report_validation(ended)
        return ended is not None and not ended.ledger.bad()

    def close(self, error: BaseException | None) -> None:
        """A round that the loop left unfinished counts only if it has something to show."""
        if isinstance(error, Exception) and not isinstance(error, NonFiniteError):
            with self._core.contained("the value that made the program raise could not be looked for"):
                round_ = self.aside or self.train
                round_.end_in(Crash(describe_error(error), None))
                round_.screen.fetch()
                self._tripwire.follow_up([round_] if self.aside else self._turns.rounds)
                is_call = self.only_infers and round_ is self.aside and not round_.scalars
                note_crash(round_, error, self._inventory, AFTER_MODEL if is_call else IN_LOSS)
        self.end_validation()
        self._end_untrained_passes()
        self._skips.end_last()
        train = self.train
        train.read_scalars()
        train.screen.fetch()
        if train.ledger.bad():
            self._turns.end_step(is_late=False, together=False)
        self._turns.end_waiting()
        train.screen.fetch_if_awaited()
        # Nothing else would see a write after the last step.
        has_shown = self.only_infers and self._core.schedule.is_harm_open_in("validation")
        if self._variables.written and self._reporter.has_started and not has_shown:
            readings = self._variables.read_all()
            if any(reading.place.role != "slot" and self._variables.is_new(reading) for reading in readings):
                self._turns.end_step(is_late=False, together=False)

    def _end_micro_batch(self) -> None:
        if not self._has_ended_micro_batch:
            self._core.steps.end_micro_batch()
        self._has_ended_micro_batch = False

    def _end_untrained_passes(self) -> None:
        """A model that is called in train mode and with gradients may still only be asked for its results."""
        train = self.train
        if self.only_infers and train.returns and not (train.scalars or train.objectives or train.crash):
            self._turns.go_on_with(Round(self._variables.screen, self._keeper.new_tape()))
            train.screen.fetch()
            train.keep_first_bad_pass()
            self._reporter.report_validation(train)

    def _end_step_before_validation(self) -> None:
        if self._turns.infers_steps and self._turns.outlook is not Outlook.LIKELY:
            self._turns.end_waiting()

    def _join_training(self, with_aside: bool) -> Round:
        aside = self.aside
        if with_aside and aside and not self.train.passes and not (aside.may_train and aside.scalars):
            self._turns.go_on_with(aside)
            self.aside = None
        self.end_validation()
        self._skips.end_endless()
        return self.train

    def _beside_training(self, module: nn.Module, source: Round | None, number: int | None) -> Round:
        helps = module.training or not self._is_optimized(module)
        is_within_step = self.train.awaits_backward or self._turns.outlook is Outlook.LIKELY
        if helps and is_within_step and not self.aside:
            return self.train
        aside = self.aside
        if aside and source is not aside:
            repeats = module in aside.passes and (self.only_infers or not (aside.may_train and helps))
            if aside.scalars or repeats or len(aside.passes) >= _MAX_PASSES_ASIDE:
                self.end_validation()
                helps = False  # Validation has begun, whatever mode the model is in.
        if self.aside is None:
            self.aside = Round(self._variables.screen, self._keeper.new_tape(), may_train=True)
            self.aside.count_as_call(number or self._core.steps.count_call())
        if not helps or (self.only_infers and self._last_batch):
            self.aside.rule_out_training()
        return self.aside

    def _is_optimized(self, module: nn.Module) -> bool:
        claimed = self._inventory.claimed_weights()
        return any(weight.requires_grad and (id(weight) in claimed or not claimed) for weight in module.parameters())

    def _is_sound_sampling(self, round_: Round, module: nn.Module, inputs: Sequence[torch.Tensor]) -> bool:
        """A loop that feeds a module its own results is cut into batches of one pass, for as long as all is finite."""
        passes = round_.passes
        if module not in passes or any(tensor.requires_grad for tensor in inputs):
            return False
        if round_.may_train and not self.only_infers and len(passes) < _MAX_PASSES_ASIDE:
            return False
        if len(passes) > 2 * _MAX_PASSES_ASIDE:  # It has been found bad, or it would have been cut.
            return False
        readings = [round_.screen.read(_FED_BACK, tensor) for tensor in inputs]
        round_.screen.fetch()
        return not (round_.ledger.bad() or any(reading.kinds for reading in readings if reading))
