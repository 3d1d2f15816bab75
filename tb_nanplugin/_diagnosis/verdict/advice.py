"""The usual remedy, where the evidence points to one."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from tb_nanplugin._diagnosis.growth import steady_factor
from tb_nanplugin._diagnosis.results import Advice, Origin
from tb_nanplugin._diagnosis.verdict.episodes import Outbreak
from tb_nanplugin._diagnosis.verdict.facts import diverged, fallen_together, is_collapsed_scale
from tb_nanplugin._records.kinds import kind_names
from tb_nanplugin._records.model import Replay, Scalar, Spell

_LOGS = {"log", "log2", "log10", "log1p", "xlogy"}
_DIVISIONS = {"div", "realdiv", "truediv", "divide", "reciprocal", "inv", "rsqrt"}
_EXPONENTIALS = {"exp", "exp2", "expm1", "cosh", "sinh"}
_ROOTS = {"sqrt", "rsqrt", "pow"}
_INVERSE_TRIGONOMETRY = {"acos", "asin", "acosh", "atanh"}
_STEEP_AT_THE_EDGE = _ROOTS | _INVERSE_TRIGONOMETRY | {"atan2", "norm", "linalgvectornorm", "euclideannorm", "std"}
_SMALLEST_NORMAL_FLOAT16 = 6.1e-5


@dataclass(frozen=True)
class _Evidence:
    """All that a cause may be recognised by."""

    outbreak: Outbreak
    origin: Origin
    spell: Spell
    replay: Replay
    setting: dict[str, Scalar]

    @property
    def op(self) -> str:
        """The function that the user wrote, spelt alike for all frameworks."""
        name = re.sub(r"^aten(\.|::)|(Backward\d*|Grad)$", "", self.replay.forward_op or self.replay.op or "")
        return name.partition(".")[0].replace("_", "").lower()

    @property
    def operands(self) -> list[float]:
        try:
            return [float(operand.value) for operand in self.replay.operands if operand.value]
        except ValueError:
            return []


def advise(outbreak: Outbreak, origin: Origin, setting: dict[str, Scalar]) -> list[Advice]:
    """The first cause that fits, and what to do about state that was poisoned on the way."""
    first = outbreak.first
    evidence = _Evidence(outbreak, origin, first.spell, first.replay or Replay("unavailable"), setting)
    advice = [Advice(cause, text) for cause, fits, text in _CAUSES if fits(evidence)][:1]
    if origin.phase == "metric" and not _accumulator_ran_away(evidence):
        hint = f"If this value is meant, pass expected={_declaration(evidence)} to watch or the callback"
        advice = [
            Advice(advice[0].cause, f"{advice[0].text}. {hint}")
            if advice
            else Advice("broken_metric", _BROKEN_METRIC + hint)
        ]
    poisoned = "state" in outbreak.reached and not first.spell.inherited and outbreak.damage_step is not None
    if poisoned and not _accumulator_ran_away(evidence):
        advice.append(Advice("running_statistics", _RUNNING_STATISTICS))
    return advice


def _declaration(evidence: _Evidence) -> str:
    """For `expected=`: the metric, and whatever else of it went bad, such as its result beside its variable."""
    spell, kinds = evidence.spell, kind_names(evidence.spell.kinds)
    names = [spell.tensor.name, *spell.followers] if spell.tensor.role == "metric" else [evidence.origin.tensor]
    return json.dumps(dict.fromkeys(names, kinds[0] if len(kinds) == 1 else kinds), ensure_ascii=False)


def _weights_diverged(evidence: _Evidence) -> bool:
    trend = evidence.spell.weight_trend
    return trend is not None and diverged(trend) and evidence.origin.phase != "metric"


def _accumulator_ran_away(evidence: _Evidence) -> bool:
    return evidence.origin.phase in ("metric", "state") and steady_factor(evidence.spell.trend) is not None


def _metric_divided_zeros(evidence: _Evidence) -> bool:
    origin = evidence.origin
    return origin.phase == "metric" and origin.kind == "nan" and (not origin.op or evidence.op in _DIVISIONS)


def _at_zero(evidence: _Evidence) -> bool:
    if evidence.op == "log1p":
        return evidence.operands == [-1]
    # A mean over no labels divides inside the loss's own op, where no operand shows it.
    empty_mean = evidence.op.startswith("nllloss") and evidence.origin.kind == "nan"
    return empty_mean or (evidence.op in _LOGS | _DIVISIONS and 0 in evidence.operands)


def _outside_domain(evidence: _Evidence) -> bool:
    if evidence.origin.kind != "nan" or evidence.origin.phase == "backward" or not evidence.operands:
        return False
    return evidence.op in _INVERSE_TRIGONOMETRY or (evidence.op in _LOGS | _ROOTS and evidence.operands[0] < 0)


def _epsilon_lost(evidence: _Evidence) -> bool:
    epsilon, origin = evidence.setting.get("epsilon"), evidence.origin
    lost = isinstance(epsilon, float) and epsilon < _SMALLEST_NORMAL_FLOAT16
    return lost and origin.phase == "update" and origin.dtype == "float16" and evidence.spell.tensor.role == "weight"


def _float16_overflowed(evidence: _Evidence) -> bool:
    origin = evidence.origin
    return origin.dtype == "float16" and origin.kind != "nan" and origin.phase in ("forward", "loss")


_BROKEN_METRIC = "look at how this metric is computed. "
_RUNNING_STATISTICS = (
    "running statistics never recover, and spoil inference even while the training loss looks fine. Restore them "
    "from an earlier checkpoint, and clip or remove the extreme values that enter this layer"
)

_CAUSES: list[tuple[str, Callable[[_Evidence], bool], str]] = [
    (
        "bad_start",
        lambda evidence: evidence.spell.inherited,
        "start from a finite checkpoint (`tb-nanplugin scan` finds the last one), or build the model anew",
    ),
    (
        "upstream",
        lambda evidence: bool(fallen_together(evidence.outbreak)),
        "when so many go bad at once, the cause lies upstream of them, most often in the forward pass or the loss. To "
        "find it, watch the step itself: NanCallback(logdir), or watch(logdir, model, optimizer) and its wrap(step)",
    ),
    (
        "compiler_or_device",
        lambda evidence: evidence.origin.replay == "differs",
        "suspect the compiler, the device or its driver. Run without compilation, or on another device; if that "
        "helps, keep this layer's values away from singular points such as a norm of zero",
    ),
    (
        "bad_input",
        lambda evidence: evidence.origin.phase == "input",
        "the data was bad before the model saw it. Drop or fill these values in the input pipeline",
    ),
    (
        "runaway_accumulator",
        _accumulator_ran_away,
        "this variable is multiplied at every step. If replicas share it, each assigns the whole sum and those are "
        "added up, even by Keras's assign_add. Give each replica its own, as a metric's add_variable does from "
        "Keras 3.10 on. On one device, look for a factor above 1 in its update",
    ),
    (
        "diverging_learning_rate",
        _weights_diverged,
        "the weights diverged. Lower the learning rate, clip the gradients, or scale the inputs to about 1",
    ),
    (
        "float16_epsilon",
        _epsilon_lost,
        "the optimizer's epsilon is lost in float16, so a weight with no gradient is divided by zero. Keep the "
        "weights in float32 (mixed precision), or raise epsilon to 1e-3",
    ),
    (
        "masked_row",
        lambda evidence: any(operand.masked_row for operand in evidence.replay.operands),
        "every position of this row is masked, so its softmax is 0/0. Leave one position unmasked, drop such rows, "
        "or mask with a large finite value instead of -Inf",
    ),
    (
        "where_trap",
        lambda evidence: evidence.replay.hidden_by_select,
        "`where` does not shield the gradient: 0 × Inf is NaN. Make the op's input safe with a second `where` "
        "before it, as in where(ok, f(where(ok, x, 1.0)), 0.0)",
    ),
    (
        "infinite_derivative",
        lambda evidence: evidence.origin.phase == "backward" and evidence.op in _STEEP_AT_THE_EDGE,
        "this function is finite here but its derivative is not. Keep its input off the edge, as in "
        "sqrt(x + 1e-12) or acos(clip(x, -1 + 1e-6, 1 - 1e-6))",
    ),
    (
        "metric_zero_by_zero",
        _metric_divided_zeros,
        "a metric that makes NaN from finite values usually divides 0 by 0, as when a class has not occurred yet. "
        "Use divide_no_nan, or add a small epsilon to the divisor",
    ),
    (
        "log_or_division_at_zero",
        _at_zero,
        "keep the argument or the divisor away from zero, as in maximum(x, 1e-7); for probabilities use log_softmax "
        "on the logits, and for a mean over a mask allow for a batch in which nothing counts",
    ),
    (
        "outside_domain",
        _outside_domain,
        "the argument lies outside this function's domain. Clip it into range, or find out why it left it",
    ),
    (
        "exp_overflow",
        lambda evidence: evidence.op in _EXPONENTIALS and evidence.origin.kind != "nan",
        "exp overflows above 88.7 in float32 and 11.1 in float16. Clip its argument, subtract the maximum first, "
        "or use softplus or logsumexp",
    ),
    (
        "float16_range",
        _float16_overflowed,
        "float16 ends at 65,504. Scale the values down, compute this layer in float32, or use bfloat16",
    ),
    (
        "collapsed_loss_scale",
        lambda evidence: is_collapsed_scale(evidence.outbreak),
        "the gradients are bad at any loss scale, so this is no overflow of the scale. Look for a derivative that "
        "is not finite near this tensor",
    ),
]
