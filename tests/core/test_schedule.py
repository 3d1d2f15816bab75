"""Which steps are read in full, and what the verdict says of the others."""

import time

import pytest

from tb_nanplugin._watch.protocol import Rerun
from tb_nanplugin._watch.schedule import DENSE_STEPS
from tests.core.helpers import NAN, Training, passing, spreading, where


def follow(training, steps, sizes=lambda step: {}, bad=None, after=lambda in_full: None):
    """Trains as the schedule says, and returns the steps that were read in full."""
    full = []
    for _ in range(steps):
        step = training.step
        after(in_full := training.session.schedule.is_due("train", step))
        training.train(1, bad, sizes=sizes(step), in_full=in_full)
        full += [step] * in_full
    return full


def test_every_nth_step_and_the_first_are_read_and_the_verdict_names_them(tmp_path):
    training = Training(tmp_path, every=10, initial_step=7)
    assert follow(training, 60) == [7, 10, 20, 30, 40, 50, 60]
    run = training.finish()
    assert (run.status, run.attempts[0].steps_in_full, run.attempts[0].read_in_full) == (
        "finite",
        7,
        [[7, 10, 3], [20, 60, 10]],
    )
    assert "read in full: 7 steps (7, 10 and 20 to 60 in steps of 10)" in run.verdict


@pytest.mark.parametrize("options", [{"every": 1}, {"every": 50, "replay": False}])
def test_a_run_that_is_read_in_full_says_nothing_of_it(tmp_path, options):
    training = Training(tmp_path, **options)
    assert follow(training, 5) == list(range(5))
    assert training.finish().verdict.endswith("over steps 0 to 4")


@pytest.mark.parametrize("every", [0, -1, 2.5, True, "often", None])
def test_a_wrong_every_is_refused(tmp_path, every):
    with pytest.raises(ValueError, match="every= got"):
        Training(tmp_path, every=every)


@pytest.mark.parametrize(("cost", "stride"), [(1.001, 2), (1.1, 16), (2.0, 128)])
def test_auto_spends_a_hundredth_of_the_time_on_a_grid_of_powers_of_two(tmp_path, monkeypatch, cost, stride):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    training = Training(tmp_path)
    full = follow(training, 800, after=lambda in_full: clock.insert(0, clock[0] + (cost if in_full else 1)))
    training.close()
    assert full[:DENSE_STEPS] == list(range(DENSE_STEPS))
    assert [step for step in full if step > 256] == [step for step in range(257, 800) if step % stride == 0]


def test_auto_is_not_misled_by_a_machine_that_slows_down(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    training = Training(tmp_path)

    def tick(in_full):
        clock[0] += (1 + training.step // 100) * (1.2 if in_full else 1)

    assert all(step % 32 == 0 for step in follow(training, 600, after=tick)[DENSE_STEPS:])
    training.close()


def test_auto_reads_densely_while_a_magnitude_moves_so_that_an_inner_output_is_forecast(tmp_path):
    training = Training(tmp_path)
    full = follow(
        training,
        160,
        lambda step: dict.fromkeys(["loss"], 1.5 ** max(0, step - 100)) | {"dense": 3.0 ** max(0, step - 100)},
    )
    assert set(range(116, 160)) <= set(full)
    assert [forecast.tensor for forecast in training.finish().forecasts] == ["dense"]


def test_slow_growth_is_forecast_from_the_full_reads_alone(tmp_path):
    training = Training(tmp_path, every=64)
    follow(training, 4000, lambda step: {"dense": 1.01**step})
    assert [forecast.tensor for forecast in training.finish().forecasts] == ["dense"]


def test_a_harmless_nan_that_was_seen_in_the_only_full_read_is_not_blamed(tmp_path):
    training = Training(tmp_path, every=1000)
    follow(training, 9, bad={"dense": NAN})
    assert where(training.train(1, {"dense": NAN} | spreading("head")).finish())[:2] == (9, "head")


@pytest.mark.parametrize("in_full", [False, True])
def test_after_a_fault_that_did_not_come_again_every_step_is_read(tmp_path, in_full):
    training = Training(tmp_path, every=1000)
    follow(training, 5)
    training.train(1, passing("loss"), in_full=in_full, replay=lambda spell: Rerun())
    assert follow(training, 3) == [6, 7, 8]
    run = training.finish()
    assert (where(run)[0], any("were not read in this step" in fact for fact in run.facts)) == (5, not in_full)
