"""The causes that are recognised, the surest first, each with its one remedy. docs/watching.md lists them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tb_nanplugin._diagnosis import op_names
from tb_nanplugin._diagnosis.verdict.axes import bad_features
from tb_nanplugin._diagnosis.verdict.evidence import Evidence
from tb_nanplugin._diagnosis.verdict.facts import fallen_together, is_collapsed_scale
from tb_nanplugin._diagnosis.verdict.rows import numbered
from tb_nanplugin._records.model import LEARNING_RATE


class Cause(NamedTuple):
    """A kind of fault. Several may share a name, where only the remedy differs."""

    name: str
    fits: Callable[[Evidence], bool]
    remedy: str | Callable[[Evidence], str]


def _adapt_again(evidence: Evidence) -> str:
    features = bad_features(evidence.outbreak.first)
    where = f" in {numbered('feature', features)}" if features else ""
    value = "a NaN" if evidence.origin.kind == "nan" else "an infinite or a huge value"
    return f"the data given to adapt() had {value}{where}. Fill or drop those values, and call adapt() again"


def _stop_multiplying(evidence: Evidence) -> str:
    if evidence.setting.get("framework") == "tensorflow" and evidence.setting.get("replicas") != 1:
        return (
            "this variable is multiplied at every step. If replicas share it, each assigns the whole sum and those are "
            "added up, even by Keras's assign_add. Give each replica its own, as a metric's add_variable does from "
            "Keras 3.10 on"
        )
    return "this variable is multiplied at every step. Look for a factor above 1 in its update"


def _scale_input(evidence: Evidence) -> str:
    trend = evidence.spell.input_trend
    size = f"{trend.name} has a magnitude of {trend.magnitudes[-1]:.3g}" if trend else "the inputs are large"
    return f"the weights diverged, and {size}, which is too much for this learning rate. Scale it to about 1"


def _keep_off_the_edge(evidence: Evidence) -> str:
    if evidence.op in op_names.INVERSE_TRIGONOMETRY:
        example = "acos(clip(x, -1 + 1e-6, 1 - 1e-6))"
    elif evidence.op in op_names.ANGLES:
        example = "atan2(y, x + 1e-12)"
    elif evidence.op in op_names.POWERS:
        example = "(x + 1e-12) ** p"
    else:
        example = "sqrt(x + 1e-12)" if evidence.op in op_names.ROOTS else "sqrt(sum(x * x) + 1e-12)"
    return (
        f"this function is finite here but its derivative is not. Keep its input away from that point, as in {example}"
    )


def _tame_exponential(evidence: Evidence) -> str:
    limit = {"float16": 11.1, "float64": 709.8}.get(evidence.origin.dtype, 88.7)
    return f"exp overflows above {limit} in {evidence.origin.dtype}. Clip its argument to stay well below that"


CAUSES = [
    Cause("adapted_on_bad_data", Evidence.was_adapted, _adapt_again),
    Cause(
        "bad_start",
        lambda evidence: evidence.spell.inherited,
        "the variables were bad from the start. Start from a finite checkpoint; `tb-nanplugin scan` finds the last one",
    ),
    Cause(
        "upstream",
        lambda evidence: bool(fallen_together(evidence.outbreak)),
        "when so many go bad at once, the cause comes before them, most often in the forward pass or the loss. To "
        "find it, watch the step itself: NanCallback(logdir) in Keras, watch(logdir, session) for a TF1 graph, or "
        "watch(logdir, model, optimizer) and its wrap(step)",
    ),
    Cause(
        "compiler_or_device",
        lambda evidence: evidence.origin.replay == "differs",
        "suspect the compiler, the device or its driver. Run without compilation, or on another device; if that "
        "helps, keep this layer's values away from singular points such as a norm of zero",
    ),
    Cause(
        "bad_learning_rate",
        lambda evidence: evidence.origin.tensor == LEARNING_RATE,
        "the schedule gives no finite learning rate for this step. Keep its argument in range before the first step "
        "and after the last, as in min(max(step, 1), total_steps)",
    ),
    Cause(
        "bad_input",
        lambda evidence: evidence.origin.phase == "input",
        "the data was bad before the model saw it. Drop or fill these values in the input pipeline",
    ),
    Cause(
        "label_out_of_range",
        Evidence.looked_up_out_of_range,
        "a label or an index is out of range, for which compiled code gives NaN and no error. Make the labels run "
        "from 0 to one less than the number of the model's outputs",
    ),
    Cause(
        "runaway_accumulator",
        Evidence.accumulator_ran_away,
        _stop_multiplying,
    ),
    Cause(
        "growing_state",
        Evidence.state_grew,
        "a value grew from batch to batch while the weights did not, like a recurrent state that is never "
        "reset. Reset the state at the start of each sequence",
    ),
    Cause("diverging_learning_rate", Evidence.diverged_on_unscaled_input, _scale_input),
    Cause("diverging_learning_rate", Evidence.weights_diverged, "the weights diverged. Lower the learning rate"),
    Cause(
        "float16_epsilon",
        Evidence.epsilon_was_lost,
        "the optimizer's epsilon is lost in float16, so a weight with no gradient is divided by zero. Raise epsilon "
        "to 1e-3",
    ),
    Cause(
        "zero_gradient",
        Evidence.normalised_zero_gradient,
        "the optimizer divides by the size of the gradient, and the gradient is zero. Add an epsilon such as 1e-8 to "
        "that divisor",
    ),
    Cause(
        "masked_row",
        lambda evidence: any(operand.masked_row for operand in evidence.replay.operands),
        "every position of this row is masked, so its softmax is 0/0. Mask with a large finite value instead of -Inf",
    ),
    Cause(
        "equal_eigenvalues",
        lambda evidence: evidence.origin.phase == "backward" and evidence.is_part_of(op_names.SPECTRA),
        "this derivative divides by the differences of the eigenvalues or singular values, and two are equal. Add a "
        "small diagonal whose entries differ to the matrix, as in a + diag(1e-4 * arange(n))",
    ),
    Cause(
        "failed_cholesky",
        lambda evidence: evidence.is_forward_nan and evidence.is_part_of(op_names.CHOLESKY),
        "the matrix is not positive definite, so it has no Cholesky factor. Add jitter to its diagonal, as in "
        "a + 1e-4 * eye(n)",
    ),
    Cause(
        "singular_matrix",
        Evidence.inverted_singular_matrix,
        "the matrix is singular, so it has no inverse and no finite log-determinant. Add a small diagonal, as in "
        "a + 1e-4 * eye(n)",
    ),
    Cause(
        "target_too_long",
        lambda evidence: evidence.origin.kind == "+inf" and evidence.is_part_of(op_names.CTC),
        "this example's target is too long for its input, so CTC finds no alignment. Leave such examples out, as "
        "zero_infinity=True does in PyTorch",
    ),
    Cause(
        "where_trap",
        lambda evidence: evidence.replay.hidden_by_select,
        "`where` does not protect the gradient: 0 × Inf is NaN. Make the op's input safe with a second `where` "
        "before it, as in where(ok, f(where(ok, x, 1.0)), 0.0)",
    ),
    Cause(
        "arithmetic_on_mask",
        Evidence.computed_with_mask,
        "a mask's infinity was used as a number: Inf - Inf and 0 × Inf are NaN. Mask with a large finite value, such "
        "as -1e9 (-1e4 in float16)",
    ),
    Cause(
        "infinite_derivative",
        lambda evidence: evidence.origin.phase == "backward" and evidence.op in op_names.STEEP_AT_THE_EDGE,
        _keep_off_the_edge,
    ),
    Cause(
        "metric_zero_by_zero",
        Evidence.metric_divided_zeros,
        "a metric that makes NaN from finite values usually divides 0 by 0, as when a class has not occurred yet. "
        "Add a small epsilon to the divisor",
    ),
    Cause(
        "too_few_elements",
        Evidence.reduced_too_few,
        "there were too few elements: a mean needs one, and a standard deviation or a variance two. Skip this term "
        "when the batch or the selection is that small",
    ),
    Cause(
        "log_or_division_at_zero",
        Evidence.ignored_every_label,
        "every label of this batch is ignored, so the mean loss is 0/0. Sum the losses, and divide by "
        "max(number of labels that count, 1)",
    ),
    Cause(
        "log_or_division_at_zero",
        Evidence.took_log_of_zero,
        "keep the logarithm's argument away from zero, as in maximum(x, 1e-7)",
    ),
    Cause(
        "log_or_division_at_zero",
        lambda evidence: evidence.divided_zeros() and evidence.origin.phase == "loss" and not evidence.origin.shape,
        "this is 0/0, as in a mean over a batch in which every label is ignored or masked. Keep the divisor away from "
        "zero, as in maximum(count, 1)",
    ),
    Cause(
        "log_or_division_at_zero",
        Evidence.divided_by_zero,
        "this divides by zero. Keep that argument away from zero, as in maximum(x, 1e-7)",
    ),
    Cause(
        "outside_domain",
        Evidence.took_power_of_negative,
        "a fractional power of a negative number is not real. Keep the base positive, as in maximum(x, 1e-7) ** p",
    ),
    Cause("outside_domain", Evidence.left_domain, "the argument is outside this function's domain. Clip it into range"),
    Cause(
        "exp_overflow",
        lambda evidence: evidence.op in op_names.EXPONENTIALS and evidence.origin.kind != "nan",
        _tame_exponential,
    ),
    Cause(
        "float16_range",
        Evidence.float16_overflowed,
        "the largest float16 is 65,504. Compute this in bfloat16 or float32",
    ),
    Cause(
        "collapsed_loss_scale",
        lambda evidence: is_collapsed_scale(evidence.outbreak),
        "the gradients are bad at any loss scale, so the scale is not the cause. Look for a derivative that "
        "is not finite near this tensor",
    ),
]
