"""The right failure leads."""

import pytest

from tests.conformance import programs
from tests.conformance.checks import place, says
from tests.conformance.differences import op_name
from tests.conformance.drivers.base import report
from tests.conformance.programs import NAN, ROW, STEP, STEPS, Data, Memory, Program

HEALTHY = Data.healthy()
BAD_INPUT = HEALTHY.plant("x", (STEP, ROW, 1), NAN)


def test_unbroken_harm_is_one_incident_although_its_place_moves(driver, logdir):
    trainer = driver(Program(programs.take_log))
    data = HEALTHY.plant("x", (1, ROW), 0).plant("y", (2, 0), NAN).plant("x", (3, 1), NAN)
    run = trainer.train(logdir, data, on_nan="skip")
    assert (*place(run), run.origin.op) == (1, trainer.tensor("middle"), "forward", op_name("log"))
    assert [(incident.last_step, incident.lasting) for incident in run.incidents] == [(3, False)]
    assert says(run, "healthy again after step 3")


def test_a_fatal_batch_leads_although_one_in_the_same_input_was_skipped_before(driver, logdir):
    """The loss scaler skips both, but only the second reaches the memory."""
    trainer = driver(Program(memory=Memory(programs.average_of_last_rows), scales_loss=True))
    run = trainer.train(logdir, HEALTHY.plant("x", (1, 0, 1), NAN).plant("x", (3, ROW, 1), NAN))
    assert (*place(run), run.status) == (3, "x", "input", "failed")
    assert (run.origin.rows, run.origin.replay) == ([ROW], "reproduced")
    found = [(incident.origin.step, incident.origin.rows, incident.lasting) for incident in run.incidents]
    assert found == [(1, [0], False), (3, [ROW], True)]
    assert not says(run, "it reached the weights")


@pytest.mark.needs("assertions")
def test_a_nan_that_makes_the_program_raise_is_a_failure(driver, logdir):
    with pytest.raises(driver.assertion_error):
        driver(Program(programs.insist_on_finite)).train(logdir, BAD_INPUT)
    run = report(logdir)
    assert (*place(run), run.status, run.origin.rows) == (STEP, "x", "input", "failed", [ROW])


def test_harm_in_validation_is_at_the_number_of_steps_done(driver, logdir):
    trainer = driver(Program(programs.take_log))
    run = trainer.train(logdir, HEALTHY, validation=HEALTHY[:2].plant("x", (1, ROW), 0))
    assert (*place(run), run.origin.split) == (STEPS, trainer.tensor("middle"), "forward", "validation")
    assert (run.origin.op, run.origin.rows) == (op_name("log"), [ROW])
    assert (run.status, run.attempts[0].last_step) == ("failed", STEPS - 1)
    assert trainer.is_finite()


def test_a_fault_in_counting_costs_only_the_counts(driver, logdir, plant_fault):
    plant_fault("tb_nanplugin._records.measure.mask_of")
    run = driver(Program()).train(logdir, BAD_INPUT)
    assert (*place(run), run.origin.kind, run.status) == (STEP, "x", "input", "nan", "failed")


def test_a_step_that_could_not_be_recorded_is_not_called_finite(driver, logdir, plant_fault, warnings):
    plant_fault("tb_nanplugin._watch.recording.recorder.Recorder.add_step")
    run = driver(Program()).train(logdir, HEALTHY)
    assert (run.status, run.attempts[0].missed) == ("unknown", [[0, STEPS - 1]])
    assert warnings()
