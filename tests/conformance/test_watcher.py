"""The `with` block and `wrap`: what counts as a step, and what is left when the block has ended."""

import pytest

import tb_nanplugin
from tests.conformance.checks import place
from tests.conformance.drivers.base import report
from tests.conformance.programs import NAN, ROW, STEP, STEPS, Data, Program

HEALTHY = Data.healthy()
BAD_INPUT = HEALTHY.plant("x", (STEP, ROW, 1), NAN)


def files(logdir):
    return {path: path.read_bytes() for path in logdir.rglob("*") if path.is_file()}


def test_after_the_block_a_wrapped_step_runs_plain(driver, logdir, caplog):
    trainer = driver(Program())
    with trainer.watch(logdir, on_nan="raise") as watcher:
        step = trainer.training(watcher.wrap)
        trainer.run(step, HEALTHY)
    assert trainer.hooks() == []
    written = files(logdir)
    caplog.clear()
    trainer.run(step, BAD_INPUT)
    assert not trainer.is_finite()
    assert (trainer.hooks(), files(logdir)) == ([], written)
    assert [message for logger, _, message in caplog.record_tuples if logger == "tb_nanplugin"] == []
    assert report(logdir).status == "finite"


def test_after_an_error_of_ours_the_model_trains_plain(driver, logdir):
    trainer = driver(Program())
    with pytest.raises(tb_nanplugin.NonFiniteError):
        trainer.train(logdir, BAD_INPUT, on_nan="raise")
    assert (trainer.hooks(), trainer.is_finite()) == ([], True)
    written = files(logdir)
    assert not trainer.train_unwatched(BAD_INPUT).is_finite()
    assert files(logdir) == written


def test_an_evaluation_is_validation_and_counts_no_step(driver, logdir):
    trainer = driver(Program())
    with trainer.watch(logdir) as watcher:
        train, evaluate = trainer.training(watcher.wrap), trainer.evaluation(watcher.wrap)
        trainer.run(train, HEALTHY[:2])
        trainer.run(evaluate, BAD_INPUT)
        trainer.run(train, HEALTHY[2:])
    run = report(logdir)
    assert (*place(run), run.origin.split) == (2, "x", "input", "validation")
    assert run.attempts[0].last_step == STEPS - 1


@pytest.mark.needs("state in variables")
def test_state_is_refused_outside_jax(driver, logdir):
    with driver(Program()).watch(logdir) as watcher, pytest.raises(ValueError, match="state="):
        watcher.wrap(lambda state, batch: (state, 0.0), state=(0, 0))


def test_a_watcher_that_is_entered_again_watches_again(driver, logdir):
    trainer = driver(Program())
    with trainer.watch(logdir, initial_step=0) as watcher:
        step = trainer.training(watcher.wrap)
        trainer.run(step, HEALTHY)
    with watcher:
        trainer.run(step, BAD_INPUT)
    run = report(logdir)
    assert [attempt.status for attempt in run.attempts] == ["finite", "failed"]
    assert (*place(run), run.origin.attempt, run.status) == (STEP, "x", "input", 2, "failed")
    assert trainer.hooks() == []


def test_a_watcher_that_saw_nothing_says_so(driver, logdir, warnings):
    with driver(Program()).watch(logdir):
        pass
    run = report(logdir)
    assert (run.status, len(run.limits), len(warnings())) == ("unknown", 1, 1)
    assert run.limits[0] in warnings()[0]


def test_an_inner_watcher_does_not_swallow_the_outer_ones_stop(driver, logdir, tmp_path):
    trainer, epochs_done = driver(Program()), 0
    epoch = Data.healthy(16).plant("x", (STEP, ROW, 1), NAN)  # Long enough for a host that reads its device late.
    with trainer.watch(logdir, on_nan="stop") as watcher:
        step = trainer.training(watcher.wrap)
        with tb_nanplugin.watch(tmp_path / "inner") as inner:
            inner.record("score", 0.5)
            trainer.run(step, epoch)
        epochs_done += 1
    assert (epochs_done, *place(report(logdir))) == (0, STEP, "x", "input")
    assert trainer.is_finite()
