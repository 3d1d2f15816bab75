"""Values that reach nothing stay visible, are never blamed, and stop nothing."""

from dataclasses import dataclass

import numpy as np
import pytest

import tb_nanplugin
from tests.conformance import programs
from tests.conformance.programs import INF, NAN, ROW, STEP, STEPS, Data, Memory, Program

HEALTHY = Data.healthy()


def attend_with_probe(ops, h, mask):
    return ops.softmax(tb_nanplugin.probe("scores", ops.where(mask > 0, -INF, h), expected="-inf"))


@dataclass
class Harmless:
    """A harmless value, and how the report lists it."""

    program: Program
    data: Data
    tensor: str
    kind: str
    reason: str
    first_step: int = 0


CASES = {
    "mask_as_an_input": Harmless(
        Program(programs.attend, has_mask=True), HEALTHY.plant("mask", np.s_[..., 3], -INF), "mask", "-inf", "absorbed"
    ),
    "mask_inside_that_a_probe_expects": Harmless(
        Program(attend_with_probe, has_mask=True), HEALTHY.plant("mask", np.s_[..., 3], 1), "scores", "-inf", "expected"
    ),
    "labels_that_are_masked_out": Harmless(
        Program(loss=programs.labelled_loss), HEALTHY.plant("y", (STEP, ROW), NAN), "y", "nan", "absorbed", STEP
    ),
    "buffer_that_starts_infinite": Harmless(
        Program(memory=Memory(programs.lowest, start=INF)), HEALTHY, "middle/memory", "+inf", "initial"
    ),
    "constant_buffer_with_nan": Harmless(
        Program(programs.add_known_memory, memory=Memory(None, start=(NAN, 0, 0, 0))), HEALTHY,
        "middle/memory", "nan", "initial",
    ),
    "overflow_that_the_loss_scaler_skips": Harmless(
        Program(programs.steepen, scales_loss=True), HEALTHY.plant("x", (STEP, ROW), 100),
        "hidden/kernel", "+inf", "loss_scale", STEP,
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_harmless(driver, logdir, case):
    trainer = driver(case.program)
    run = trainer.train(logdir, case.data, on_nan="raise")
    assert (run.status, run.origin, run.incidents) == ("benign", None, [])
    assert run.attempts[0].last_step == STEPS - 1
    listed = [(value.tensor, value.kinds, value.reason, value.first_step) for value in run.harmless]
    assert (trainer.tensor(case.tensor), [case.kind], case.reason, case.first_step) in listed
    kernel = trainer.weights()[trainer.tensor("hidden/kernel")]
    assert np.isfinite(kernel).all()
    assert (kernel != programs.KERNELS["hidden"]).any()


@pytest.mark.needs("metrics")
def test_a_metric_that_is_expected_to_be_nan(driver, logdir):
    trainer = driver(Program(metric=programs.weighted_mean))
    run = trainer.train(logdir, HEALTHY.plant("y", STEP, 0), expected={"weighted_*": "nan"})
    assert (run.status, run.incidents) == ("benign", [])
    assert (trainer.tensor("weighted_mean"), "expected") in [(value.tensor, value.reason) for value in run.harmless]


def test_state_that_is_expected_to_be_infinite_drops_no_step(driver, logdir):
    trainer = driver(Program(memory=Memory(programs.average_of_exp)))
    run = trainer.train(logdir, HEALTHY.plant("x", (STEP, ROW), 100), on_nan="raise", expected={"*memory": "+inf"})
    assert (run.status, run.attempts[0].last_step) == ("benign", STEPS - 1)
    assert np.isposinf(trainer.weights()[trainer.tensor("middle/memory")]).any()
