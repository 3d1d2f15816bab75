"""Works out, from the calls that a loop makes, which step or validation batch each of them belongs to."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence

import torch
from torch import nn

from tb_nanplugin._adapters.torch.names import Inventory, updated_by
from tb_nanplugin._adapters.torch.observe.round import LOSS, Round, blame_crash_on_nan
from tb_nanplugin._adapters.torch.steps import StepReporter
from tb_nanplugin._records.kinds import NAN

_MAX_PASSES_ASIDE = 8
_MAX_PASSES = 4096


class Loop:
    """`train` is the step under way. `aside` holds passes that take no part in training, or none that is known yet."""

    def __init__(self, inventory: Inventory, judge: StepReporter, infers_steps: bool) -> None:
        self.train = judge.new_round()
        self.aside: Round | None = None
        self._inventory, self._judge, self.infers_steps = inventory, judge, infers_steps
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._accumulated_passes = 0

    def round_of(self, tensors: Sequence[torch.Tensor]) -> Round | None:
        """The round that computed one of these."""
        if self.aside and self.aside.tape.made_any(tensors):
            return self.aside
        return self.train if self.train.tape.made_any(tensors) else None

    def begin_pass(self, module: nn.Module, inputs: Sequence[torch.Tensor], grad_enabled: bool) -> Round:
        self._judge.start(module)
        source = self.round_of(inputs)
        if source is None:
            self._end_step_if_skipped()
        # Some fine-tune in eval mode, so that marks validation only for a module that has been in train mode.
        if grad_enabled and (module.training or module not in self._trained or source is self.train):
            if module.training:
                self._trained.add(module)
            round_ = self._join_training(self.aside is not None and (source is self.aside or self.aside.may_train))
            round_.awaits_backward = True
        else:
            round_ = self._beside_training(module, source)
        if round_.buffers_before is None and (round_ is self.train or module.training):
            self._judge.hold_buffers(round_)
        round_.checked = False
        round_.passes.append(module)
        return round_

    def begin_compiled_pass(self, module: nn.Module, grad_enabled: bool) -> Round:
        """One that has already run, inside a compiled function of the user's."""
        self._judge.enter_compiled_step()
        round_ = self.begin_pass(module, (), grad_enabled)
        round_.tape.flaw = "the model was called from inside a compiled function"
        return round_

    def before_backward(self, roots: Sequence[torch.Tensor]) -> Round:
        if self.aside and self.round_of(roots) is self.aside:
            self._trained -= set(self.aside.passes)
            self._join_training(with_aside=True)
        if self.train.awaits_backward and self._gradients_were_discarded():
            later = self.train.split_off_last_pass()
            if scaled := self.train.scaled_loss:
                later.scaled_loss = scaled
                later.objectives.append(self.train.objectives.pop())
            self.end_step(following=later, together=False)
        return self.train

    def after_backward(self) -> None:
        self.train.awaits_backward, self.train.awaits_update, self.train.checked = False, True, False
        self.train.gradients_handled = False
        self.train.ledger.cut()
        if self._inventory.optimizers:
            weights = updated_by(self._inventory.optimizers[-1])
            self.train.witness = next((weight for weight in weights if weight.grad is not None), None)
        else:
            self._judge.prepare_for_unseen_update(self.train)

    def end_step(self, following: Round | None = None, together: bool = True) -> None:
        """`together`: all ranks come here, which cannot be said of a step that the loop gave up."""
        ended, self.train = self.train, following or self._judge.new_round()
        if ended.updates == 1 and len(ended.objectives) > 1:
            self._accumulated_passes = len(ended.passes)
        self._judge.finish_step(ended, together)

    def end_validation(self) -> None:
        ended, self.aside = self.aside, None
        if ended:
            self._judge.finish_validation(ended)

    def close(self) -> None:
        """A step that the loop left unfinished counts only if it has something to show."""
        self.end_validation()
        if self.train.passes:
            self.train.read_scalars()
            if isinstance(sys.exc_info()[1], Exception):
                self.train.crashed = blame_crash_on_nan(self.train.screen, self.train.ledger)
            self.train.screen.fetch()
            if self.train.ledger.bad() or (self.train.awaits_update and not self._inventory.optimizers):
                self.end_step(together=False)

    def _join_training(self, with_aside: bool) -> Round:
        if with_aside and self.aside and not self.train.passes and not (self.aside.may_train and self.aside.scalars):
            self.train, self.aside = self.aside, None
        self.end_validation()
        if len(self.train.passes) >= _MAX_PASSES:
            self._judge.warn_of_endless_step(_MAX_PASSES)
            self.end_step(together=False)
        return self.train

    def _beside_training(self, module: nn.Module, source: Round | None) -> Round:
        helps = module.training or not self._is_optimized(module)
        if helps and self.train.passes and not self.aside and (self.train.awaits_backward or self.train.updates):
            return self.train
        aside = self.aside
        if aside and source is not aside:
            repeats = module in aside.passes and not (aside.may_train and helps)
            if aside.scalars or repeats or len(aside.passes) >= _MAX_PASSES_ASIDE:
                self.end_validation()
                helps = False  # Validation has begun, whatever mode the model is in.
        if self.aside is None:
            self.aside = self._judge.new_round()
            self.aside.may_train = True
        self.aside.may_train &= helps
        return self.aside

    def _is_optimized(self, module: nn.Module) -> bool:
        optimized = {id(weight) for optimizer in self._inventory.optimizers for weight in updated_by(optimizer)}
        return any(w.requires_grad and (id(w) in optimized or not optimized) for w in module.parameters())

    def _end_step_if_skipped(self) -> None:
        train = self.train
        if self.infers_steps and not self._inventory.optimizers and train.awaits_update:
            self.end_step(together=False)
        elif self.infers_steps and train.doubted and train.awaits_backward and self._gave_up_on_loss():
            train.read_scalars()
            if not train.awaits_update and len(train.passes) >= self._accumulated_passes:  # Else only a micro-batch.
                self.end_step(together=False)
        if self._gradients_were_discarded():
            self.end_step(together=False)

    def _gave_up_on_loss(self) -> bool:
        readings = [self.train.screen.read(LOSS, scalar) for scalar in self.train.scalars.values()]
        self.train.screen.fetch()
        self.train.doubted = False
        bad_output = not readings and any(reading.kinds & NAN for reading in self.train.predictions)
        return bad_output or any(reading.kinds for reading in readings if reading)

    def _gradients_were_discarded(self) -> bool:
        """As by `if not isfinite(norm): zero_grad(); continue`. Adversarial training discards sound ones."""
        train = self.train
        if not (self.infers_steps and train.awaits_update and not train.updates and (train.doubted or train.unscaled)):
            return False
        if train.witness is None or (train.witness.grad is not None and not train.zeroed):
            return False
        train.screen.fetch()
        train.scaler_skipped = train.unscaled
        return self._judge.ranks.several or bool(train.ledger.bad())
