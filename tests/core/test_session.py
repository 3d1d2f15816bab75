"""`on_nan`, replays, notes, forecasts and what the log says."""

import pickle

import numpy as np
import pytest

import tb_nanplugin
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Replay, Source
from tb_nanplugin._watch.guard import MAX_DROPS_IN_A_ROW
from tests.core.helpers import DEAD, GRADIENTS, INF, NAN, Training, only_run, passing, spreading, warnings, where


def test_raise_carries_the_origin_that_is_already_on_disk(tmp_path):
    Training(tmp_path).train(1).close()
    training = Training(tmp_path, on_nan="raise").train(4)
    with pytest.raises(tb_nanplugin.NonFiniteError, match="at step 4 in head") as raised:
        training.train(1, passing("head"), update="dropped")
    assert raised.value.origin == only_run(tmp_path).origin
    assert pickle.loads(pickle.dumps(raised.value)).origin == raised.value.origin
    run = training.finish()
    assert (run.status, run.origin.attempt, run.attempts[1].ended) == ("failed", 2, "raised")


def test_stop_ends_the_with_block_normally(tmp_path):
    with tb_nanplugin.watch(tmp_path, on_nan="stop") as watcher:
        for step in range(10):
            watcher.record("u", NAN if step == 3 else 1.0)
    run = only_run(tmp_path)
    assert (step, run.status, run.attempts[0].ended) == (3, "failed", "stopped")


@pytest.mark.parametrize("on_nan", ["stop", "raise", "skip"])
def test_a_broken_metric_or_a_scalers_skip_stops_nothing(tmp_path, on_nan):
    training = Training(tmp_path, on_nan=on_nan)
    assert not training.train(3, GRADIENTS, update="scaler_skipped").stopped
    assert not training.train(MAX_DROPS_IN_A_ROW + 1, {"f1": NAN}).stopped
    training.close()


def test_skip_goes_on_and_a_dropped_last_step_has_not_lasted(tmp_path):
    training = Training(tmp_path, on_nan="skip")
    for _ in range(3):
        training.train(2).train(MAX_DROPS_IN_A_ROW - 1, passing("x"), update="dropped")
    run = training.finish()
    assert (run.status, where(run), run.incidents[0].recurrences) == ("recovered", (2, "x", "CPU:0"), 2)


def test_skip_gives_up_after_the_stated_number_in_a_row(tmp_path):
    training = Training(tmp_path, on_nan="skip").train(MAX_DROPS_IN_A_ROW - 1, passing("x"), update="dropped")
    with pytest.raises(tb_nanplugin.NonFiniteError, match="gave up"):
        training.train(1, passing("x"), update="dropped")
    assert training.finish().status == "failed"


def test_the_log_has_one_verdict_and_rare_reminders(tmp_path, caplog):
    Training(tmp_path).train(2).train(1, spreading("head")).train(1100, DEAD).close()
    verdict, *reminders = warnings(caplog)
    assert "first NaN at step 2 in head (forward) on CPU:0" in verdict
    assert ["NaN or Inf in the weights" in reminder for reminder in reminders] == [True, True]
    assert caplog.text.count("watching 13 tensors") == 1


def test_a_replay_runs_once_after_the_spell_is_on_disk_and_corrects_the_place(tmp_path):
    on_disk = []

    def replay(spell):
        on_disk.append(where(only_run(tmp_path)))
        source, seen = Source("model.py", 88, "call", "w = exp(s)"), measure(np.array([INF, 0, INF]))
        return Replay("reproduced", name="head/attn", phase="forward", op="Exp", source=source, measurement=seen)

    run = Training(tmp_path).train(2).train(1, spreading("head"), replay=replay).train(3, DEAD, replay=replay).finish()
    assert on_disk == [(2, "head", "CPU:0")]
    origin = run.origin
    assert (origin.tensor, origin.op, origin.source.line, origin.replay) == ("head/attn", "Exp", 88, "reproduced")
    assert (origin.kind, origin.counts.posinf, run.advice[0].cause) == ("+inf", 2, "exp_overflow")


def test_a_replay_that_raises_costs_only_the_op(tmp_path):
    run = Training(tmp_path).train(1, spreading("head"), replay=lambda spell: 1 / 0).finish()
    assert (where(run), run.origin.replay) == ((0, "head", "CPU:0"), "unavailable")
    assert "ZeroDivisionError" in run.origin.replay_reason


def test_of_a_note_as_long_as_the_batch_the_rows_at_fault_are_picked(tmp_path):
    training = Training(tmp_path).train(2)
    training.session.note({"ids": np.array([70, 71, 72, 73])})
    run = training.train(1, spreading("x")).finish()
    assert run.origin.rows == [2]
    assert "noted: ids=72 (at fault)" in run.facts


def test_a_capsule_loads_without_pickle(tmp_path):
    training = Training(tmp_path, capsule=True)
    run = training.train(1, spreading("x"), replay=lambda spell: Replay("reproduced")).finish()
    with np.load(tmp_path / run.origin.capsule) as capsule:
        assert {name: capsule[name].tolist() for name in capsule if name != "manifest"} == {
            "batch/x": [0, 1, 2],
            "batch/text": [b"a"],
            "weights/dense/kernel": [[1, 0], [0, 1]],
            "slots/dense/kernel/velocity": [1, 1],
        }


def forecasts_for(logdir, sizes, place="variance", **options):
    training = Training(logdir, **options)
    for size in sizes:
        training.train(sizes={place: size})
    return training.finish().forecasts


@pytest.mark.parametrize(("factor", "steps"), [(2.0, 100), (1.01, 6000)])
def test_steady_growth_is_forecast_once_with_the_step_of_the_overflow(tmp_path, caplog, factor, steps):
    (forecast,) = forecasts_for(tmp_path, factor ** np.arange(steps))
    assert (forecast.tensor, forecast.factor) == ("bn/moving_variance", pytest.approx(factor))
    assert forecast.overflow_step == pytest.approx(np.log(np.finfo(np.float32).max) / np.log(factor), abs=1)
    assert len(warnings(caplog)) == 1


STEPS = np.arange(1.0, 1200)
HARMLESS_GROWTH = {
    "a sum": 1e12 * STEPS,
    "a sum of squares": 1e9 * STEPS**2,
    "a jump": np.where(STEPS < 500, 1, 1e20),
    "a moving average that settles": 1e20 * (1 - 0.99**STEPS),
    "noise": np.exp(np.random.default_rng(0).normal(30, 3, STEPS.size)),
    "growth from tiny to ordinary": np.minimum(1e-30 * 1.5**STEPS, 10),
}


@pytest.mark.parametrize("shape", HARMLESS_GROWTH)
def test_growth_that_will_not_overflow_is_not_forecast(tmp_path, shape):
    assert forecasts_for(tmp_path, HARMLESS_GROWTH[shape]) == []


def test_a_loss_scale_that_doubles_is_not_forecast(tmp_path):
    assert forecasts_for(tmp_path, 2.0 ** np.arange(15), "d_head", dtype="float16") == []


def test_nothing_is_forecast_for_a_run_that_has_failed(tmp_path):
    training = Training(tmp_path).train(1, spreading("head"))
    for step in range(100):
        training.train(1, {"w_head": NAN}, sizes={"dense": 2.0**step})
    assert training.finish().forecasts == []


def test_diverging_weights_get_that_advice(tmp_path):
    training = Training(tmp_path)
    for step in range(12):
        training.train(sizes={"w_dense": 10.0**step})
    assert training.train(1, spreading("loss", INF)).finish().advice[0].cause == "diverging_learning_rate"
