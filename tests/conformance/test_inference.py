"""Calls of a model that nobody trains: the result is what can be harmed, and calls are what is counted."""

import re

import pytest

import tb_nanplugin
from tests.conformance import programs
from tests.conformance.checks import causes, says
from tests.conformance.differences import op_name
from tests.conformance.drivers.base import report
from tests.conformance.programs import ROW, STEP, STEPS, Data, Program

HEALTHY = Data.healthy()
LARGE_ROW = HEALTHY.plant("x", (STEP, ROW), 100)
OVERFLOWING = Program(programs.take_exp)


def assert_speaks_of_no_training(run):
    words = " ".join([run.verdict, *run.facts, *(advice.text for advice in run.advice)])
    assert not re.findall(r"\b(?:loss|metric|steps?|validation)\b", words), words


def test_an_infinite_result_is_harm_although_later_calls_are_finite(driver, logdir):
    trainer = driver(OVERFLOWING)
    run = trainer.infer(logdir, LARGE_ROW)
    origin = run.origin
    assert (run.status, origin.batch, origin.inference, origin.rows) == ("failed", STEP + 1, True, [ROW])
    assert (origin.tensor, origin.kind, origin.op) == (trainer.tensor("middle"), "+inf", op_name("exp"))
    assert (origin.source.code, causes(run)) == ("return ops.exp(h)", ["exp_overflow"])
    assert says(run, f"call {STEP + 1}") and says(run, "capsule=True")
    assert_speaks_of_no_training(run)


def test_healthy_calls_are_counted(driver, logdir):
    run = driver(OVERFLOWING).infer(logdir, HEALTHY)
    assert (run.status, run.attempts[0].calls) == ("finite", STEPS)
    assert_speaks_of_no_training(run)


def test_raise_ends_the_harmed_call(driver, logdir):
    with pytest.raises(tb_nanplugin.NonFiniteError) as raised:
        driver(OVERFLOWING).predict(logdir, LARGE_ROW, on_nan="raise")
    run = report(logdir)
    assert (raised.value.origin, run.attempts[0].calls) == (run.origin, STEP + 1)


@pytest.mark.parametrize(
    ("layer", "data", "options", "status"),
    [
        (programs.mask_large, HEALTHY, {}, "benign"),
        (programs.take_log, HEALTHY.plant("x", (STEP, ROW), 0), {}, "failed"),
        (programs.take_exp, LARGE_ROW, {"expected": {"*": "+inf"}}, "benign"),
    ],
    ids=["a mask", "a -Inf that is no mask", "expected"],
)
def test_only_a_value_that_is_meant_is_harmless_in_a_result(driver, logdir, layer, data, options, status):
    run = driver(Program(layer, has_head=False)).infer(logdir, data, **options)
    assert run.status == status
    assert_speaks_of_no_training(run)
