"""A dropped step leaves the variables of a run that never had its batch, and the report claims no more than that."""

import contextlib
import functools

import numpy as np
import pytest

import tb_nanplugin
from tests.conformance import programs
from tests.conformance.checks import assert_same_variables, place, says
from tests.conformance.drivers.base import report
from tests.conformance.programs import NAN, ROW, STEP, STEPS, Data, Memory, Program

HEALTHY = Data.healthy()
BAD_INPUT = HEALTHY.plant("x", (STEP, ROW, 1), NAN)
WITH_STATE = Program(memory=Memory(programs.average))
STEEP = Program(programs.steepen, memory=Memory(programs.average), optimizer="Adam")
LARGE_ROW = HEALTHY.plant("x", (STEP, ROW), 100)


@functools.cache
def twin(driver, program, steps):
    """An unwatched run over some of the healthy batches."""
    return driver(program).train_unwatched(HEALTHY[list(steps)])


def before(step):
    return tuple(range(step))


def all_but(step):
    return tuple(other for other in range(STEPS) if other != step)


def test_continue_changes_nothing_in_a_healthy_run(driver, logdir, warnings):
    trainer = driver(WITH_STATE)
    run = trainer.train(logdir, HEALTHY)
    assert (run.status, run.origin, run.harmless, run.limits, warnings()) == ("finite", None, [], [], [])
    (attempt,) = run.attempts
    assert (attempt.first_step, attempt.last_step, attempt.missed) == (0, STEPS - 1, [])
    assert_same_variables(trainer, twin(driver, WITH_STATE, before(STEPS)))


FAULTS = {
    "input": (WITH_STATE, BAD_INPUT, "x"),
    "update": (STEEP, LARGE_ROW, "hidden/kernel/velocity"),
}


@pytest.mark.parametrize(
    ("on_nan", "phase"),
    [("stop", "input"), ("skip", "input"), ("stop", "update"), ("raise", "update"), ("skip", "update")],
)
def test_the_step_is_kept_out(driver, logdir, on_nan, phase):
    program, data, tensor = FAULTS[phase]
    trainer = driver(program)
    with pytest.raises(tb_nanplugin.NonFiniteError) if on_nan == "raise" else contextlib.nullcontext() as raised:
        trainer.train(logdir, data, on_nan=on_nan)
    run = report(logdir)
    assert place(run) == (STEP, trainer.tensor(tensor), phase)
    assert says(run, "did not reach the weights")
    if on_nan == "skip":
        assert (run.status, run.attempts[0].last_step) == ("recovered", STEPS - 1)
        assert says(run, "healthy again")
    else:
        assert (run.status, run.attempts[0].last_step) == ("failed", STEP)
        assert not says(run, "healthy again")
    if on_nan == "raise":
        assert raised.value.origin == run.origin
    assert_same_variables(trainer, twin(driver, program, all_but(STEP) if on_nan == "skip" else before(STEP)))


def test_a_weight_that_the_first_update_spoils_is_put_back(driver, logdir):
    trainer = driver(program := Program(optimizer="Adam", epsilon=0.0))
    run = trainer.train(logdir, HEALTHY.plant("x", np.s_[0, :, 3], 0), on_nan="skip")
    assert (*place(run), run.status) == (0, trainer.tensor("hidden/kernel"), "update", "recovered")
    assert_same_variables(trainer, twin(driver, program, all_but(0)))


@pytest.mark.parametrize(
    "memory",
    [Memory(programs.last_seen, held_as="recurrent state"), Memory(programs.average, held_as="frozen weight")],
    ids=["rnn_state", "codebook"],
)
def test_state_that_the_forward_pass_writes_is_put_back(driver, logdir, memory):
    trainer = driver(program := Program(programs.add_memory, memory=memory))
    run = trainer.train(logdir, BAD_INPUT, on_nan="skip")
    assert (*place(run), run.status, run.incidents[0].last_step) == (STEP, "x", "input", "recovered", STEP)
    assert_same_variables(trainer, twin(driver, program, all_but(STEP)))


def test_a_dropped_last_step_is_not_called_healthy_again(driver, logdir):
    trainer = driver(Program())
    run = trainer.train(logdir, BAD_INPUT[: STEP + 1], on_nan="skip")
    assert place(run) == (STEP, "x", "input")
    assert not says(run, "healthy again")
    assert trainer.is_finite()


def test_skip_gives_up_in_the_end(driver, logdir):
    trainer = driver(Program())
    with pytest.raises(tb_nanplugin.NonFiniteError, match="gave up after 20"):
        trainer.train(logdir, Data.healthy(40).plant("x", np.s_[STEP:, ROW], NAN), on_nan="skip")
    run = report(logdir)
    assert (*place(run), run.status, len(run.incidents)) == (STEP, "x", "input", "failed", 1)
    assert trainer.is_finite()


def test_an_optimizer_that_is_rebuilt_is_followed(driver, logdir):
    trainer = driver(Program())
    with trainer.watch(logdir, on_nan="skip") as watcher:
        trainer.run(trainer.training(watcher.wrap), BAD_INPUT[:1])
        trainer.rebuild_optimizer()
        trainer.run(trainer.training(watcher.wrap), BAD_INPUT[1:])
    run = report(logdir)
    assert (*place(run), run.status, run.attempts[0].last_step) == (STEP, "x", "input", "recovered", STEPS - 1)
    assert trainer.is_finite()


@pytest.mark.needs("update by hand")
def test_an_update_by_hand_is_kept_out_or_said_not_to_be(driver, logdir):
    trainer = driver(Program(updates_by_hand=True))
    run = trainer.train(logdir, BAD_INPUT, on_nan="skip")
    assert (*place(run), run.attempts[0].last_step) == (STEP, "x", "input", STEPS - 1)
    kept_out = trainer.is_finite()
    assert says(run, "did not reach the weights") == kept_out
    assert run.status == ("recovered" if kept_out else "failed")
    assert kept_out or run.limits
