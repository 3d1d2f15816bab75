"""What the records of an incident show about its cause."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from tb_nanplugin._diagnosis import op_names
from tb_nanplugin._diagnosis.growth import steady_factor
from tb_nanplugin._diagnosis.results import Origin
from tb_nanplugin._diagnosis.verdict.episodes import Outbreak
from tb_nanplugin._diagnosis.verdict.facts import diverged
from tb_nanplugin._records.model import Replay, Scalar, Spell

_SMALLEST_NORMAL_FLOAT16 = 6.1e-5
_UNSCALED_INPUT = 10.0
_RECURRENT_LAYER = re.compile("RNN|LSTM|GRU")
_NAMES_RANGE = re.compile(r"out(side| of) (the )?(valid )?(range|bounds)|is not in \[")


@dataclass(frozen=True)
class Evidence:
    """All that a cause may be recognised by."""

    outbreak: Outbreak
    origin: Origin
    spell: Spell
    replay: Replay
    setting: dict[str, Scalar]

    @property
    def op(self) -> str:
        """The function that the user wrote, spelt alike for all frameworks."""
        return op_names.plain_op(self.replay.forward_op or self.replay.op)

    @property
    def operands(self) -> list[float]:
        try:
            return [float(operand.value) for operand in self.replay.operands if operand.value]
        except ValueError:
            return []

    @property
    def is_forward_nan(self) -> bool:
        return self.origin.kind == "nan" and self.origin.phase != "backward"

    def is_part_of(self, functions: set[str]) -> bool:
        return self.op in functions or op_names.plain_op(self.replay.composite) in functions

    def was_adapted(self) -> bool:
        return self.spell.inherited and self.spell.tensor.layer_type == "Normalization"

    def weights_diverged(self) -> bool:
        trend = self.spell.weight_trend
        return trend is not None and diverged(trend) and self.origin.phase != "metric"

    def diverged_on_unscaled_input(self) -> bool:
        trend = self.spell.input_trend
        return self.weights_diverged() and trend is not None and min(trend.magnitudes, default=0) > _UNSCALED_INPUT

    def accumulator_ran_away(self) -> bool:
        is_variable = self.origin.phase in ("metric", "state")
        return is_variable and steady_factor(self.spell.trend) is not None and not self._is_in_recurrent_layer

    def state_grew(self) -> bool:
        if self.weights_diverged() or self.origin.phase == "metric":
            return False
        trends = [self.spell.input_trend, self.spell.trend if self._is_in_recurrent_layer else None]
        return any(trend and diverged(trend) and _has_only_risen(trend.magnitudes) for trend in trends)

    def epsilon_was_lost(self) -> bool:
        epsilon, origin = self.setting.get("epsilon"), self.origin
        lost = isinstance(epsilon, float) and epsilon < _SMALLEST_NORMAL_FLOAT16
        return lost and origin.phase == "update" and origin.dtype == "float16" and self.spell.tensor.role == "weight"

    def normalised_zero_gradient(self) -> bool:
        gradient = self.replay.gradient
        is_zero = gradient is not None and (gradient.largest == 0 or gradient.value in ("0.0", "-0.0"))
        return is_zero and self.op in op_names.DIVISIONS | op_names.POWERS

    def metric_divided_zeros(self) -> bool:
        origin = self.origin
        return origin.phase == "metric" and origin.kind == "nan" and (not origin.op or self.op in op_names.DIVISIONS)

    def reduced_too_few(self) -> bool:
        """A mean needs one element, and an unbiased deviation two."""
        if self.is_forward_nan and any(0 in (operand.shape or ()) for operand in self.replay.operands):
            return True
        if not self.is_forward_nan or not self.is_part_of(op_names.MEANS | op_names.DEVIATIONS):
            return False
        if self.op not in op_names.MEANS | op_names.DEVIATIONS:  # It is spelt out, and has divided by the count.
            return self.op not in op_names.DIVISIONS or self.operands[-1:] == [0]
        given = self.replay.operands[0].shape if self.replay.operands else None
        return given is not None and math.prod(given) <= math.prod(self.origin.shape or ())

    def ignored_every_label(self) -> bool:
        """The loss divides inside its own op, where no operand shows it."""
        is_loss = self.op.startswith("nllloss") or "crossentropy" in op_names.plain_op(self.replay.composite)
        return self.is_forward_nan and is_loss and (self.op.startswith("nllloss") or self.divided_zeros())

    def looked_up_out_of_range(self) -> bool:
        """Compiled code fills with NaN where it cannot raise."""
        if self.replay.error:
            return bool(_NAMES_RANGE.search(self.replay.error))
        has_finite_inputs = not any(operand.masked_row for operand in self.replay.operands)
        return self.is_forward_nan and self.is_part_of(op_names.LOOKUPS) and has_finite_inputs

    def inverted_singular_matrix(self) -> bool:
        """A log-determinant that is NaN is that of a negative number instead."""
        return self.is_part_of(op_names.INVERSES) and not (self.is_forward_nan and self.is_part_of({"logdet"}))

    def divided_zeros(self) -> bool:
        return self.op in op_names.DIVISIONS and self.operands == [0, 0]

    def divided_by_zero(self) -> bool:
        if self.op in op_names.POWERS:
            return len(self.operands) == 2 and self.operands[0] == 0 and self.operands[1] < 0
        return self.op in op_names.DIVISIONS and 0 in self.operands

    def computed_with_mask(self) -> bool:
        """An op is blamed for what it made of an infinity only if that was meant."""
        return self.origin.kind == "nan" and any(map(math.isinf, self.operands))

    def took_log_of_zero(self) -> bool:
        return self.operands == [-1] if self.op == "log1p" else self.op in op_names.LOGS and 0 in self.operands

    def took_power_of_negative(self) -> bool:
        return self.op in op_names.POWERS and self.left_domain()

    def left_domain(self) -> bool:
        if self.origin.phase == "backward" or not self.operands:
            return False
        is_negative = self.is_forward_nan and self.op in op_names.LOGS | op_names.ROOTS and self.operands[0] < 0
        return is_negative or self.op in op_names.INVERSE_TRIGONOMETRY

    def float16_overflowed(self) -> bool:
        origin = self.origin
        return origin.dtype == "float16" and origin.kind != "nan" and origin.phase in ("forward", "loss")

    @property
    def _is_in_recurrent_layer(self) -> bool:
        """Where there are no layers to tell by, a state with a row for each sequence is one."""
        shape = self.origin.shape or ()
        has_rows = self.origin.phase == "state" and len(shape) > 1 and shape[0] == self.setting.get("batch_size")
        return has_rows or bool(_RECURRENT_LAYER.search(self.spell.tensor.layer_type or ""))


def _has_only_risen(magnitudes: tuple[float, ...]) -> bool:
    """Over the last steps, give or take the noise of the batches."""
    last = magnitudes[-8:]
    return len(last) > 2 and all(later > earlier for earlier, later in zip(last, last[2:], strict=False))
