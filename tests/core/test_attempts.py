"""Restarts and workers are one run."""

import time

import pytest

import tb_nanplugin
from tb_nanplugin._watch.protocol import TrainingSetting
from tests.core.helpers import DEAD, INF, NAN, Training, only_run, passing, record_run, spreading, where


def fail_at(logdir, step, **options):
    training = Training(logdir, **options)
    training.train(step - training.step).train(1, spreading("head")).train(3, DEAD).close()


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
    training.session.describe(TrainingSetting(optimizer="Adam"))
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
    workers = [Training(logdir, ("GPU:0",), rank, count) for rank in range(count)]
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


def test_a_restart_that_has_not_reached_a_passing_incident_absolves_nothing(tmp_path):
    Training(tmp_path).train(34).train(1, passing("x")).train(9).close()
    run = Training(tmp_path, initial_step=10).train(10).finish()
    assert (run.status, where(run), run.incidents[0].abandoned) == ("recovered", (34, "x", "CPU:0"), False)
    run = Training(tmp_path, initial_step=20).train(20).finish()
    assert (run.status, "attempt 1 had its first NaN at step 34 in x" in run.verdict) == ("finite", True)


@pytest.mark.parametrize("score", [0.9, NAN])
def test_a_recorded_score_absolves_nothing(tmp_path, score):
    fail_at(tmp_path, 10)
    with tb_nanplugin.watch(tmp_path) as watcher:
        watcher.record("accuracy", score, step=14)
    run = only_run(tmp_path)
    assert (run.status, where(run), "does not watch what was harmed" in run.verdict) == (
        "failed",
        (10, "head", "CPU:0"),
        True,
    )


def test_an_evaluator_absolves_nothing_and_does_not_speak_for_the_training(tmp_path):
    fail_at(tmp_path / "bad", 10)
    assert Training(tmp_path / "bad", initial_step=14).validate(3).finish().status == "failed"
    Training(tmp_path / "good").train(14).close()
    assert Training(tmp_path / "good", initial_step=14).validate(3).finish().verdict.endswith("over steps 0 to 13")


@pytest.mark.parametrize(
    ("name", "status"), [("dense/kernel", "finite"), ("dense_2/kernel", "finite"), ("score", "failed")]
)
def test_a_logged_tensor_is_absolved_only_by_being_logged_again(tmp_path, name, status):
    record_run(tmp_path, 9, bad_from=4, name="dense/kernel")
    record_run(tmp_path, 9, name=name)
    assert only_run(tmp_path).status == status


@pytest.mark.parametrize("skew", [120, -120])
@pytest.mark.parametrize(("bad_from", "status"), [((None, 4), "failed"), ((4, None), "finite")])
def test_a_skewed_clock_does_not_reorder_attempts(tmp_path, monkeypatch, skew, bad_from, status):
    with monkeypatch.context() as skewed:
        now = time.time
        skewed.setattr(time, "time", lambda: now() + skew)
        record_run(tmp_path, 9, bad_from[0])
    record_run(tmp_path, 9, bad_from[1])
    assert (only_run(tmp_path).status, len(only_run(tmp_path).attempts)) == (status, 2)


@pytest.mark.parametrize(
    ("ranks", "status", "limit"),
    [
        ([0, 1, 2, 3], "finite", None),
        ([0], "finite", "only rank 0 of 4 is watched"),
        ([0, 2], "finite", "only ranks 0 and 2 of 4 are watched"),
        ([0, 1, 3], "unknown", "there are no records of rank 2 of 4"),
        ([0, 1], "unknown", "there are no records of ranks 2 and 3 of 4"),
    ],
)
def test_the_verdict_says_which_ranks_it_covers(tmp_path, monkeypatch, ranks, status, limit):
    for rank in ranks:
        for name, value in {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}.items():
            monkeypatch.setenv(name, str(value))
        record_run(tmp_path, 3)
    run = only_run(tmp_path)
    assert (run.status, run.limits, run.verdict.partition("; ")[2] or None) == (status, [limit] if limit else [], limit)


def test_a_rank_whose_records_end_early_leaves_the_rest_unknown(tmp_path):
    workers = [Training(tmp_path, rank=rank, ranks=2).train(1) for rank in range(2)]
    workers[0].train(9).close()
    assert only_run(tmp_path).limits == ["the records of rank 1 end early, after step 0"]
    assert workers[1].train(9).finish().status == "finite"


def test_harm_that_moves_from_worker_to_worker_is_one_incident(tmp_path):
    train_workers(tmp_path, {(2, 3): passing("head"), (0, 4): passing("x"), (1, 6): passing("dense")})
    assert [(where(incident)[0], incident.last_step) for incident in only_run(tmp_path).incidents] == [(3, 4), (6, 6)]
