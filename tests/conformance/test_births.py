"""A value is born in each phase, and every driver names the same birth."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.conformance import programs
from tests.conformance.checks import causes, place, says
from tests.conformance.differences import op_name
from tests.conformance.programs import INF, NAN, ROW, STEP, Data, Memory, Program

HEALTHY = Data.healthy()
ZERO_ROW = HEALTHY.plant("x", (STEP, ROW), 0)
NEGATIVE_ROW = HEALTHY.plant("x", (STEP, ROW), -1)
LARGE_ROW = HEALTHY.plant("x", (STEP, ROW), 100)


@dataclass
class Birth:
    """A fault and its verdict. What is None is not compared."""

    program: Program
    data: Data
    tensor: str
    phase: str
    kind: str | None
    advice: list[str] | None
    rows: list[int] | None = None
    op: str | None = None
    code: str | None = None
    step: int = STEP


BIRTHS = {
    "input": Birth(Program(), HEALTHY.plant("x", (STEP, ROW, 1), NAN), "x", "input", "nan", ["bad_input"], [ROW]),
    "minus_inf_input_that_is_no_mask": Birth(
        Program(), HEALTHY.plant("x", (STEP, ROW, 1), -INF), "x", "input", "-inf", ["bad_input"], [ROW]
    ),
    "target": Birth(Program(), HEALTHY.plant("y", (STEP, ROW), NAN), "y", "input", "nan", ["bad_input"], [ROW]),
    "minus_inf_target": Birth(
        Program(), HEALTHY.plant("y", (STEP, ROW), -INF), "y", "input", "-inf", ["bad_input"], [ROW]
    ),
    "forward": Birth(
        Program(programs.take_log), ZERO_ROW, "middle", "forward", "-inf", ["log_or_division_at_zero"], [ROW],
        op="log", code="return ops.log(h)",
    ),
    "loss": Birth(
        Program(loss=programs.log_target_loss), HEALTHY.plant("y", (STEP, ROW), 0),
        "loss", "loss", "-inf", ["log_or_division_at_zero"], [ROW], op="log", code="ops.log(y)",
    ),
    "backward": Birth(
        Program(programs.take_root), ZERO_ROW.plant("y", (STEP, ROW), -1),
        "middle", "backward", "+inf", ["infinite_derivative"], [ROW],
        op="derivative of sqrt", code="return ops.sqrt(h)",
    ),
    # TensorFlow makes 1/0 first and PyTorch 0/0 at once, so the kind and the op are the derivative's own affair.
    "where_trap": Birth(
        Program(programs.guarded_log), ZERO_ROW, "middle", "backward", None, ["where_trap"], [ROW], code="ops.log(h)"
    ),
    "where_trap_in_two_lines": Birth(
        Program(programs.guarded_log_in_two_lines), ZERO_ROW, "middle", "backward", None, ["where_trap"], [ROW],
        code="logarithm = ops.log(h)",
    ),
    "fractional_power": Birth(
        Program(programs.take_power), NEGATIVE_ROW, "middle", "forward", "nan", ["outside_domain"], [ROW], code="h**1.5"
    ),
    "learning_rate": Birth(
        Program(schedule=programs.root_schedule), HEALTHY, "learning_rate", "update", "nan", ["bad_learning_rate"]
    ),
    "update_of_a_weight": Birth(
        Program(optimizer="Adam", epsilon=0.0), HEALTHY.plant("x", np.s_[0, :, 3], 0),
        "hidden/kernel", "update", "nan", ["zero_gradient"], step=0,
    ),
    "update_of_a_slot": Birth(
        Program(programs.steepen, optimizer="Adam"), LARGE_ROW, "hidden/kernel/velocity", "update", "+inf", []
    ),
    "state": Birth(
        Program(memory=Memory(programs.average_of_exp)), LARGE_ROW,
        "middle/memory", "state", "+inf", ["exp_overflow", "running_statistics"], op="exp", code="ops.exp(h)",
    ),
    "state_of_batch_norm": Birth(
        Program(has_batch_norm=True), HEALTHY.plant("x", (STEP, ROW, 0), 1e20),
        "norm/moving_variance", "state", "+inf", ["running_statistics"],
    ),
    "fully_masked_row_of_an_input": Birth(
        Program(programs.attend, has_mask=True),
        HEALTHY.plant("mask", np.s_[..., 3], -INF).plant("mask", (STEP, ROW), -INF),
        "middle", "forward", "nan", ["masked_row"], [ROW], op="softmax", code="ops.softmax(",
    ),
    "fully_masked_row_inside": Birth(
        Program(programs.attend_to_unmasked, has_mask=True),
        HEALTHY.plant("mask", np.s_[..., 3], 1).plant("mask", (STEP, ROW), 1),
        "middle", "forward", "nan", ["masked_row"], [ROW], op="softmax", code="ops.softmax(",
    ),
    "input_beside_a_mask": Birth(
        Program(programs.attend, has_mask=True),
        HEALTHY.plant("mask", np.s_[..., 3], -INF).plant("x", (STEP, ROW, 1), NAN),
        "x", "input", "nan", ["bad_input"], [ROW],
    ),
}  # fmt: skip


@pytest.mark.parametrize("birth", BIRTHS.values(), ids=BIRTHS)
def test_birth(driver, logdir, birth):
    trainer = driver(birth.program)
    run = trainer.train(logdir, birth.data)
    origin = run.origin
    assert place(run) == (birth.step, trainer.tensor(birth.tensor), birth.phase)
    assert (run.status, len(run.incidents)) == ("failed", 1)
    assert (origin.step_range, origin.split, origin.device) == ([birth.step] * 2, "train", "CPU:0")
    assert says(run, "`where`") == (birth.advice == ["where_trap"])
    if birth.advice is not None:
        assert causes(run) == birth.advice
    if birth.kind:
        assert origin.kind == birth.kind
    if birth.rows:
        assert origin.rows == birth.rows
    if birth.op:
        assert (origin.op, origin.replay) == (op_name(birth.op), "reproduced")
    if birth.code:
        assert origin.source.file == programs.__file__
        assert birth.code in origin.source.code
        lines = [(frame.file, frame.line) for frame in origin.stack]
        assert lines[0][0] == __file__ and (origin.source.file, origin.source.line) in lines
    if birth.phase == "update":
        assert origin.source and origin.replay == "reproduced"
    if birth.advice == ["zero_gradient"]:
        assert origin.op and says(run, "exactly 0")
    if birth.tensor == "x":
        assert origin.columns == [1] and says(run, "one feature of one example")
    assert not trainer.is_finite()
    assert not says(run, "did not reach")


REMEDIES = {
    "fractional_power": Program(programs.take_safe_power),
    "learning_rate": Program(schedule=programs.bounded_root_schedule),
    "update_of_a_weight": Program(optimizer="Adam", epsilon=1e-8),
}


@pytest.mark.parametrize("birth", REMEDIES)
def test_with_its_remedy_the_run_is_healthy(driver, logdir, birth):
    assert driver(REMEDIES[birth]).train(logdir, BIRTHS[birth].data).status == "finite"


def test_a_bad_learning_rate_is_kept_from_the_weights(driver, logdir):
    trainer = driver(BIRTHS["learning_rate"].program)
    run = trainer.train(logdir, HEALTHY, on_nan="stop")
    assert place(run) == (STEP, "learning_rate", "update")
    assert trainer.is_finite()


@pytest.mark.needs("recurrent state")
def test_a_recurrent_state_that_grows_across_batches_is_the_cause(driver, logdir):
    memory = Memory(programs.amplified, held_as="recurrent state")
    run = driver(Program(programs.ignore_memory, memory=memory)).train(logdir, Data.healthy(8))
    assert causes(run) == ["growing_state"]


@pytest.mark.needs("metrics")
def test_birth_in_a_metric_stops_nothing(driver, logdir):
    trainer = driver(Program(metric=programs.weighted_mean))
    run = trainer.train(logdir, HEALTHY.plant("y", np.s_[STEP:], 0), on_nan="raise")
    # Whether the result or the running total comes first depends on the release of Keras.
    assert place(run) in [(STEP, name, "metric") for name in ("weighted_mean", trainer.tensor("weighted_mean"))]
    assert (run.status, run.origin.kind, run.origin.op) == ("failed", "nan", op_name("divide"))
    assert "/ ops.sum(y)" in run.origin.source.code
    assert causes(run) == ["metric_zero_by_zero"]
    assert "expected=" in " ".join(advice.text for advice in run.advice)
    assert says(run, "only a metric")
    assert run.attempts[0].last_step == len(HEALTHY) - 1
    assert trainer.is_finite()


def test_without_a_replay_the_step_and_the_input_are_still_named(driver, logdir):
    run = driver(Program()).train(logdir, BIRTHS["input"].data, replay=False)
    assert place(run) == (STEP, "x", "input")
    assert (run.origin.rows, run.origin.op, run.origin.source) == ([ROW], None, None)
