"""Restarts and workers are one run."""

import pytest

import tb_nanplugin
from tests.core.helpers import DEAD, INF, NAN, Training, only_run, passing, record_run, spreading, where


def fail_at(logdir, step, **options):
    training = Training(logdir, **options)
    training.train(step - training.session.step).train(1, spreading("head")).train(3, DEAD).close()


def test_a_failure_stands_until_a_restart_has_passed_its_step(tmp_path):
    fail_at(tmp_path, 10)
    run = Training(tmp_path, initial_step=5).train(5).finish()
    assert (run.status, where(run), run.origin.attempt) == ("failed", (10, "head", "CPU:0"), 1)
    assert "attempt 2 has not passed" in run.verdict
    assert [(attempt.first_step, attempt.last_step) for attempt in run.attempts] == [(0, 13), (5, 9)]


def test_a_restart_that_passes_the_step_decides_and_the_failure_stays_visible(tmp_path):
    fail_at(tmp_path, 10)
    run = Training(tmp_path, initial_step=5).train(6).finish()
    assert (run.status, run.origin) == ("finite", None)
    assert [(where(incident)[0], incident.abandoned) for incident in run.incidents] == [(10, True)]
    assert any("abandoned attempt 1" in fact for fact in run.facts)


def test_a_restart_that_fails_anew_gives_the_origin(tmp_path):
    fail_at(tmp_path, 10)
    fail_at(tmp_path, 20, initial_step=5)
    run = only_run(tmp_path)
    assert (run.origin.attempt, run.origin.step, len(run.incidents)) == (2, 20, 2)


def test_a_restart_from_the_damaged_weights_is_the_same_failure(tmp_path):
    fail_at(tmp_path, 10)
    run = Training(tmp_path, initial_step=14).start_with(DEAD).train(5, DEAD).finish()
    assert (run.status, where(run), len(run.incidents)) == ("failed", (10, "head", "CPU:0"), 1)
    assert "damaged variables" in run.verdict


def test_a_restart_that_records_no_step_changes_nothing(tmp_path):
    Training(tmp_path).train(5).close()
    training = Training(tmp_path)
    training.session.describe({"optimizer": "Adam"})
    assert training.finish().status == "finite"


def test_restarts_share_one_directory(tmp_path):
    for _ in range(5):
        record_run(tmp_path, 3)
    assert [path.name for path in tmp_path.iterdir()] == ["nan"]
    assert [attempt.attempt for attempt in only_run(tmp_path).attempts] == [1, 2, 3, 4, 5]


def test_a_notebook_cell_run_again_over_an_open_watcher_is_a_new_attempt(tmp_path):
    forgotten = Training(tmp_path).train(3).train(1, spreading("head"))
    Training(tmp_path).train(8).close()
    run = forgotten.finish()
    assert (run.status, [attempt.status for attempt in run.attempts]) == ("finite", ["failed", "finite"])
    assert [path.name for path in tmp_path.iterdir()] == ["nan"]


def test_two_watchers_that_take_turns_are_one_attempt(tmp_path):
    one, other = Training(tmp_path), Training(tmp_path)
    for _ in range(3):
        one.train()
        other.train()
    one.train(1, spreading("head")).close()
    run = other.train(5).finish()
    assert (run.status, len(run.attempts)) == ("failed", 1)


def train_workers(logdir, faults, count=3, steps=8):
    """`faults` maps (rank, step) to what is bad there. Bad weights reach every worker in the same step."""
    workers = [Training(logdir, ("GPU:0",), rank) for rank in range(count)]
    dead = False
    for step in range(steps):
        dying = any("w_head" in faults.get((rank, step), {}) for rank in range(count))
        for rank, worker in reversed(list(enumerate(workers))):
            worker.train(1, DEAD if dead else faults.get((rank, step), spreading("slot") if dying else {}))
        dead |= dying
    for worker in workers:
        worker.close()


def test_the_worker_that_made_the_value_is_named(tmp_path):
    train_workers(tmp_path, {(1, 4): spreading("head", INF)})
    run = only_run(tmp_path)
    assert (where(run), run.origin.rank, len(run.incidents)) == ((4, "head", "worker1/GPU:0"), 1, 1)
    assert [len(attempt.writers) for attempt in run.attempts] == [3]


def test_workers_that_tie_are_listed_by_rank_and_not_by_the_clock(tmp_path):
    train_workers(tmp_path, {(rank, 4): spreading("head") for rank in (2, 10)}, count=11)
    assert only_run(tmp_path).origin.devices == ["worker2/GPU:0", "worker10/GPU:0"]


def test_one_workers_hiccup_does_not_hide_anothers_failure(tmp_path):
    train_workers(tmp_path, {(0, 1): passing("x"), (2, 5): spreading("head")})
    run = only_run(tmp_path)
    assert (where(run), len(run.incidents)) == ((5, "head", "worker2/GPU:0"), 2)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_restart_with_any_number_of_workers_is_one_new_attempt(tmp_path, count):
    train_workers(tmp_path, {(1, 4): spreading("head")})
    train_workers(tmp_path, {}, count)
    run = only_run(tmp_path)
    assert (run.status, [len(attempt.writers) for attempt in run.attempts]) == ("finite", [3, count])


def test_a_restart_on_one_machine_after_several_is_a_new_attempt(tmp_path):
    train_workers(tmp_path, {(1, 4): spreading("head")})
    run = Training(tmp_path).train(8).finish()
    assert (run.status, len(run.attempts)) == ("finite", 2)


def test_keras_train_and_validation_directories_are_one_run(tmp_path):
    record_run(tmp_path / "run" / "train", 9)
    record_run(tmp_path / "run" / "validation", 9, bad_from=4)
    run = only_run(tmp_path)
    assert (run.run, run.origin.step, run.origin.split, len(run.attempts)) == ("run", 4, "validation", 1)


def test_runs_are_listed_earliest_failure_first(tmp_path):
    for name, bad_from in {"a": None, "b/late": 7, "c": 2}.items():
        record_run(tmp_path / name, 9, bad_from)
    with tb_nanplugin.watch(tmp_path / "d") as watcher:
        watcher.record("x", NAN)
        watcher.record("x", 0.0)
    runs = tb_nanplugin.report(tmp_path).runs
    assert [(run.run, run.status) for run in runs] == [
        ("c", "failed"),
        ("b/late", "failed"),
        ("d", "recovered"),
        ("a", "finite"),
    ]
