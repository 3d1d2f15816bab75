"""Which values are harmful, and where a watched step's harm is said to be born."""

import pytest

from tb_nanplugin._diagnosis.live.harm import SCALER_SKIP_LIMIT
from tb_nanplugin._records.kinds import NEGINF
from tests.core.helpers import DEAD, GRADIENTS, INF, NAN, Training, passing, spreading, where

TWO = ("GPU:0", "GPU:1")


def test_a_healthy_run_is_finite(tmp_path):
    run = Training(tmp_path).start_with({}).train(20).validate(2).finish()
    assert (run.status, run.origin, run.incidents, run.harmless) == ("finite", None, [], [])
    assert run.verdict == "no NaN or Inf in 13 tensors over steps 0 to 19"


@pytest.mark.parametrize(
    ("place", "tensor", "phase"),
    [
        ("x", "x", "input"),
        ("dense", "dense", "forward"),
        ("head", "head", "forward"),
        ("loss", "loss", "loss"),
        ("d_head", "head/kernel", "backward"),
        ("slot", "adam/dense_kernel_velocity", "update"),
    ],
)
def test_the_earliest_place_of_the_first_step_is_the_origin(tmp_path, place, tensor, phase):
    run = Training(tmp_path).train(7).train(1, spreading(place, INF)).train(5, DEAD).finish()
    assert (run.status, where(run), run.origin.phase) == ("failed", (7, tensor, "CPU:0"), phase)
    origin = run.origin
    assert (origin.kind, origin.counts.posinf, origin.shape, origin.first_index) == ("+inf", 1, [4, 3], [2, 1])
    assert [(incident.last_step, incident.lasting) for incident in run.incidents] == [(12, True)]


def test_harm_that_passes_is_recovered_and_a_recurrence_adds_to_its_incident(tmp_path):
    run = Training(tmp_path).train(3).train(2, passing("head")).train(4).train(1, passing("head")).train(2).finish()
    assert (run.status, where(run)) == ("recovered", (3, "head", "CPU:0"))
    assert [(incident.last_step, incident.recurrences) for incident in run.incidents] == [(9, 1)]


def test_an_early_hiccup_does_not_hide_the_fatal_incident(tmp_path):
    training = Training(tmp_path).train(2).train(1, passing("x")).train(30)
    run = training.train(1, spreading("head")).train(3, DEAD).finish()
    assert (run.status, where(run)) == ("failed", (33, "head", "CPU:0"))
    assert [where(incident)[:2] for incident in run.incidents] == [(2, "x"), (33, "head")]
    assert any("at step 2 in x" in fact for fact in run.facts)


def test_a_broken_metric_over_healthy_weights_is_said_to_be_just_that(tmp_path):
    run = Training(tmp_path).train(4).train(6, {"f1": NAN}).finish()
    assert (where(run), run.incidents[0].reached) == ((4, "f1", "CPU:0"), ["metric"])
    assert "only a metric" in run.verdict


def test_a_metric_that_heals_does_not_hide_the_fatal_nan(tmp_path):
    training = Training(tmp_path).train(2).train(3, {"f1": NAN}).train(20)
    assert where(training.train(1, spreading("head")).train(2, DEAD).finish()) == (25, "head", "CPU:0")


def test_a_metric_that_stays_broken_does_not_hide_the_fatal_nan(tmp_path):
    training = Training(tmp_path).train(2).train(23, {"f1": NAN})
    run = training.train(1, spreading("head")).train(2, DEAD).finish()
    assert [where(incident)[:2] for incident in run.incidents] == [(2, "f1"), (25, "head")]
    assert where(run) == (25, "head", "CPU:0")


def test_a_running_mean_that_keeps_a_passed_nan_is_no_incident(tmp_path):
    run = Training(tmp_path).train(3).train(1, passing("head") | {"f1": NAN}).train(5, {"f1": NAN}).finish()
    assert (run.status, len(run.incidents)) == ("recovered", 1)


def test_poisoned_state_is_a_failure_though_the_loss_stays_finite(tmp_path):
    run = Training(tmp_path).train(5).train(10, {"variance": INF}).finish()
    assert (run.status, where(run), run.origin.phase) == ("failed", (5, "bn/moving_variance", "CPU:0"), "state")
    assert any("the loss did not show it" in fact for fact in run.facts)


def test_restored_weights_end_the_incident(tmp_path):
    run = Training(tmp_path).train(3).train(1, spreading("head")).train(2, DEAD).train(3).finish()
    assert (run.status, run.incidents[0].last_step) == ("recovered", 5)


@pytest.mark.parametrize(
    ("bad", "reason"), [({"dense": -INF}, "absorbed"), ({"y": NAN}, "absorbed"), ({"x": NAN}, "absorbed")]
)
def test_a_value_that_reaches_nothing_is_benign_and_stays_visible(tmp_path, bad, reason):
    run = Training(tmp_path).train(10, bad).finish()
    assert (run.status, run.origin) == ("benign", None)
    assert [(value.tensor, value.reason) for value in run.harmless] == [(*bad, reason)]


@pytest.mark.parametrize("steps_before", [0, 5])
@pytest.mark.parametrize("harmless", [{"dense": -INF}, {"y": NAN}])
def test_a_harmless_value_is_not_blamed_for_a_later_place(tmp_path, harmless, steps_before):
    run = Training(tmp_path).train(steps_before, harmless).train(1, harmless | spreading("head")).finish()
    assert where(run) == (steps_before, "head", "CPU:0")


def test_a_nan_where_a_mask_used_to_be_is_blamed(tmp_path):
    run = Training(tmp_path).train(5, {"dense": -INF}).train(1, spreading("dense")).finish()
    assert (where(run), run.origin.kind) == ((5, "dense", "CPU:0"), "nan")


def test_an_input_that_was_once_absorbed_is_blamed_when_it_does_spread(tmp_path):
    run = Training(tmp_path).train(2).train(1, {"x": NAN}).train(5).train(1, spreading("x")).finish()
    assert where(run) == (8, "x", "CPU:0")


def test_an_expected_kind_is_never_blamed(tmp_path):
    training = Training(tmp_path, declared={"bn": NEGINF})
    assert where(training.train(1, {"bn": -INF} | spreading("head")).finish()) == (0, "head", "CPU:0")


def test_a_buffer_that_starts_infinite_is_benign(tmp_path):
    run = Training(tmp_path).start_with({"variance": INF}).train(5, {"variance": INF}).finish()
    assert (run.status, run.harmless[0].reason) == ("benign", "initial")


def test_weights_that_start_as_nan_are_inherited_damage(tmp_path):
    run = Training(tmp_path).start_with({"w_head": NAN}).train(1, spreading("head")).train(2, DEAD).finish()
    assert (run.status, where(run), len(run.incidents)) == ("failed", (0, "head/kernel", "CPU:0"), 1)
    assert run.advice[0].cause == "bad_start"


def test_a_loss_scalers_skips_are_benign(tmp_path):
    training = Training(tmp_path)
    for _ in range(3):
        training.train(SCALER_SKIP_LIMIT - 1, GRADIENTS, update="scaler_skipped").train(2)
    run = training.finish()
    assert (run.status, {value.reason for value in run.harmless}) == ("benign", {"loss_scale"})


def test_a_collapsed_loss_scale_fails_from_its_first_skip(tmp_path):
    training = Training(tmp_path).train(2, GRADIENTS, update="scaler_skipped").train(8)
    run = training.train(SCALER_SKIP_LIMIT + 20, GRADIENTS, update="scaler_skipped").finish()
    assert (run.status, where(run), len(run.incidents)) == ("failed", (10, "head/kernel", "CPU:0"), 1)
    assert run.advice[0].cause == "collapsed_loss_scale"


def test_a_loss_scale_that_comes_back_has_recovered(tmp_path):
    training = Training(tmp_path).train(SCALER_SKIP_LIMIT + 1, GRADIENTS, update="scaler_skipped")
    assert training.train(3).finish().status == "recovered"


def test_a_skip_does_not_excuse_a_bad_loss(tmp_path):
    run = Training(tmp_path).train(4).train(1, passing("head", INF), update="scaler_skipped").train(3).finish()
    assert (run.status, where(run)) == ("recovered", (4, "head", "CPU:0"))


def test_the_replica_that_made_the_value_is_named_and_not_those_that_received_it(tmp_path):
    born = {(place, "GPU:1"): value for place, value in passing("head").items()}
    run = Training(tmp_path, TWO).train(3).train(1, born | spreading("slot")).train(2, DEAD).finish()
    assert (where(run), run.origin.devices) == ((3, "head", "GPU:1"), ["GPU:1"])


def test_devices_that_tie_are_listed_together(tmp_path):
    run = Training(tmp_path, TWO).train(3).train(1, spreading("head")).finish()
    assert (run.origin.device, run.origin.devices) == ("GPU:0", list(TWO))


def test_validation_is_at_the_number_of_training_steps_done(tmp_path):
    run = Training(tmp_path).train(6).validate(1).validate(1, passing("x")).validate(1).train(6).finish()
    assert (where(run), run.origin.split, run.status) == ((6, "x", "CPU:0"), "validation", "failed")


def test_a_whole_clean_validation_pass_is_a_recovery(tmp_path):
    assert Training(tmp_path).train(6).validate(1, passing("x")).train(6).validate(3).finish().status == "recovered"


def test_validation_over_dead_weights_is_no_second_incident(tmp_path):
    run = Training(tmp_path).train(2).train(1, spreading("head")).validate(2, DEAD).train(2, DEAD).finish()
    assert [where(incident)[:2] for incident in run.incidents] == [(2, "head")]


def test_bad_validation_data_does_not_hide_a_later_death(tmp_path):
    training = Training(tmp_path).train(4).validate(1, passing("x")).train(4).validate(1, passing("x")).train(2)
    run = training.train(1, spreading("head")).train(1, DEAD).validate(1, DEAD | {"x": NAN}).finish()
    assert (where(run), len(run.incidents)) == ((10, "head", "CPU:0"), 2)


def test_a_step_that_was_not_observed_widens_the_range(tmp_path):
    training = Training(tmp_path).train(1)
    training.session.steps.resume(10)
    run = training.train(1, spreading("head")).finish()
    assert run.origin.step_range == [1, 10]
    assert "between steps 1 and 10" in run.verdict
