"""Each usual fault is traced to its op and line, and the advised remedy makes the run healthy."""

import pytest

from tests.on_tensorflow import faults
from tests.on_tensorflow.support import watched_fit

# The fault; its step, phase, tensor, kind and op; and the advice.
EXPECTED = [
    (faults.nan_in_the_data, (5, "input", "x", "nan", None), "bad_input"),
    (faults.log_of_zero, (3, "forward", "log", "-inf", "Log"), "log_or_division_at_zero"),
    (faults.mean_over_no_labels, (4, "loss", "loss", "nan", "RealDiv"), "log_or_division_at_zero"),
    (faults.root_of_a_negative, (2, "forward", "root", "nan", "Sqrt"), "outside_domain"),
    (faults.distance_of_zero, (4, "backward", "distance", "-inf", "SqrtGrad"), "infinite_derivative"),
    (faults.where_trap, (6, "backward", "safe_log", "+inf", "Reciprocal"), "where_trap"),
    (faults.exp_overflow, (6, "forward", "variance", "+inf", "Exp"), "exp_overflow"),
    (faults.float16_range, (6, "forward", "encoder/proj", "+inf", "Cast"), "float16_range"),
    (faults.fully_masked_row, (5, "forward", "attend", "nan", "Softmax"), "masked_row"),
    (faults.diverging_learning_rate, (8, "loss", "loss", "+inf", "Square"), "diverging_learning_rate"),
    (faults.epsilon_lost_in_float16, (0, "update", "line/kernel", "nan", "RealDiv"), "float16_epsilon"),
    (faults.poisoned_statistics, (4, "state", "norm/moving_variance", "+inf", "Square"), "running_statistics"),
    (faults.metric_zero_by_zero, (0, "metric", "recall", "nan", "RealDiv"), "metric_zero_by_zero"),
    (faults.runaway_accumulator, (63, "metric", "error_sum/total", "+inf", None), "runaway_accumulator"),
    (faults.fails_only_under_xla, (3, "backward", "unit", "nan", None), "compiler_or_device"),
]
NAMES = [fault.__name__ for fault, _, _ in EXPECTED]


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    runs = {}

    def run_of(fault):
        if fault not in runs:
            runs[fault] = watched_fit(tmp_path_factory.mktemp("run"), *fault(fixed=False))
        return runs[fault]

    return run_of


@pytest.mark.parametrize(("fault", "birth", "cause"), EXPECTED, ids=NAMES)
def test_the_birth_and_the_advice(failed, fault, birth, cause):
    run = failed(fault)
    origin = run.origin
    assert (origin.step, origin.phase, origin.tensor, origin.kind, origin.op) == birth
    assert run.status == "failed"
    assert [advice.cause for advice in run.advice] == [cause]
    assert len(run.incidents) == 1


@pytest.mark.parametrize("fault", [fault for fault, _, _ in EXPECTED], ids=NAMES)
def test_the_remedy_works(tmp_path, fault):
    model, x, y = fault(fixed=True)
    model.run_eagerly = fault is not faults.runaway_accumulator  # A few steps take less time than their trace.
    run = watched_fit(tmp_path, model, x, y)
    assert run.status in ("finite", "benign")
    assert run.forecasts == []


def test_the_users_line_the_operand_and_the_row_are_named(failed):
    origin = failed(faults.exp_overflow).origin
    assert origin.source.file == faults.__file__
    assert "tf.exp(" in origin.source.code
    assert (origin.operands, origin.rows, origin.replay) == (["200.0"], [4], "reproduced")
    assert (origin.epoch, origin.batch, origin.counts.posinf, origin.first_index) == (1, 7, 4, [4, 0])


def test_a_backward_birth_points_at_the_forward_line(failed):
    assert failed(faults.distance_of_zero).origin.source.code.startswith("return tf.sqrt(")


def test_the_librarys_line_stands_in_where_the_user_has_none(failed):
    source = failed(faults.diverging_learning_rate).origin.source
    assert source.function == "mean_squared_error"


def test_a_loss_that_never_shows_the_fault_is_pointed_out(failed):
    assert "the loss did not show it: it was still finite at step 7" in failed(faults.nan_in_the_data).facts


def test_a_fault_of_the_compiler_is_called_that(failed):
    assert failed(faults.fails_only_under_xla).origin.replay == "differs"


def test_a_broken_metric_is_called_only_that(failed):
    assert "only a metric is broken" in failed(faults.metric_zero_by_zero).verdict


def test_an_overflow_is_seen_coming(failed):
    (forecast,) = failed(faults.runaway_accumulator).forecasts
    assert forecast.step <= 33
    assert abs(forecast.overflow_step - 63) <= 2
    assert "4× a step, which is the number of replicas" in forecast.message
