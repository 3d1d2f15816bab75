"""The verdict says only what was read: of a dropped step, of a step that was missed, and of an exception."""

import os
import signal

import numpy as np
import pytest

import tb_nanplugin
from tb_nanplugin._records.model import BatchPart, Replay
from tb_nanplugin._surfaces.cli import main
from tb_nanplugin._watch.protocol import CannotReplayError, Rerun
from tb_nanplugin._watch.replay.lineage import ReplayTimeoutError
from tests.core.helpers import (
    DEAD,
    GRADIENTS,
    INF,
    NAN,
    PLACES,
    VARIABLES,
    Training,
    only_run,
    passing,
    run_python,
    spreading,
    warnings,
    where,
)

UNDONE = (*VARIABLES, "f1")
PASSING = ["x", "dense", "bn", "head", "loss"]


def says(run, phrase):
    return any(phrase in sentence for sentence in (run.verdict, *run.facts))


def test_a_step_that_was_undone_reached_only_the_loss(tmp_path):
    run = Training(tmp_path, on_nan="skip").train(2).train(1, spreading("x"), undone=UNDONE).train(1).finish()
    assert (run.status, run.incidents[0].reached) == ("recovered", ["loss"])
    assert says(run, "did not reach the weights") and says(run, "healthy again after step 2")


def test_an_update_that_was_undone_is_the_origin(tmp_path):
    run = Training(tmp_path, on_nan="skip").train(2).train(1, {"w_head": NAN}, undone=UNDONE).train(1).finish()
    assert (run.status, where(run), run.origin.phase) == ("recovered", (2, "head/kernel", "CPU:0"), "update")
    assert says(run, "did not reach the weights")


def test_a_drop_that_left_a_variable_bad_is_no_assurance(tmp_path):
    run = (
        Training(tmp_path, on_nan="skip")
        .train(2)
        .train(1, spreading("x"), undone=("slot", "w_dense", "w_head"))
        .finish()
    )
    assert (run.status, says(run, "did not reach")) == ("failed", False)
    assert "it reached the layers' state: it could not be prevented" in run.facts


def test_a_dropped_last_step_is_not_called_healthy(tmp_path):
    run = Training(tmp_path, on_nan="skip").train(2).train(1, spreading("x"), undone=UNDONE).finish()
    assert (run.status, says(run, "healthy again"), says(run, "no step has run since")) == ("recovered", False, True)


def test_unbroken_harm_is_one_incident_though_its_place_moves(tmp_path, caplog):
    training = Training(tmp_path).train(3)
    for place in ("head", "bn", "dense", "x"):
        training.train(1, passing(place, INF))
    run = training.train(1, spreading("x")).finish()
    assert ([where(incident)[:2] for incident in run.incidents], len(warnings(caplog))) == ([(3, "head")], 1)
    assert says(run, "from step 7 on") and not says(run, "healthy again")


def test_a_fatal_recurrence_is_an_incident_of_its_own_however_many_passed_before(tmp_path):
    replayed = []

    def replay(spell):
        replayed.append(spell.step)
        return Replay("reproduced")

    training = Training(tmp_path)
    for place in PASSING * 18:
        training.session.note({"ids": [0, 1, 2, 3]})
        training.train(1, passing(place), replay=replay).train(1)
    training.session.note({"ids": [70, 71, 72, 73]})
    run = training.train(1, spreading("x"), replay=replay).train(2, DEAD).finish()
    assert (run.status, where(run), run.origin.rows, run.origin.replay) == (
        "failed",
        (180, "x", "CPU:0"),
        [2],
        "reproduced",
    )
    assert (replayed, "noted: ids=72 (at fault)" in run.facts) == ([0, 2, 4, 6, 8, 180], True)
    assert (where(run.incidents[0])[0], run.incidents[0].reached, run.incidents[0].recurrences) == (0, ["loss"], 17)


@pytest.mark.parametrize(("error", "runs"), [(ReplayTimeoutError(), 2), (CannotReplayError("no"), 5)])
def test_a_replay_that_has_taken_time_counts_against_the_limit(tmp_path, monkeypatch, error, runs):
    monkeypatch.setattr("tb_nanplugin._watch.replay.policy.MAX_REPLAYS", 2)
    calls, training = [], Training(tmp_path)

    def replay(spell):
        calls.append(spell)
        raise error

    for place in PASSING:
        training.train(1, passing(place), replay=replay).train(1)
    assert (training.finish().origin.replay_reason, len(calls)) == (str(error), runs)


@pytest.mark.parametrize(
    ("place", "rerun", "outcome"),
    [
        ("head", Rerun(), "differs"),
        ("head", Rerun(doubt="it draws random numbers"), "unavailable"),
        ("slot", Rerun(), "unavailable"),
        ("slot", Rerun(includes_update=True), "differs"),
        ("head", Rerun(Replay("reproduced", op="Exp"), is_finite_on_cpu=lambda: True), "differs"),
        (
            "head",
            Rerun(Replay("reproduced", op="Exp"), "it draws random numbers", is_finite_on_cpu=lambda: True),
            "reproduced",
        ),
    ],
)
def test_the_device_is_suspected_only_if_the_same_step_was_run(tmp_path, place, rerun, outcome):
    assert Training(tmp_path).train(1, spreading(place), replay=lambda spell: rerun).finish().origin.replay == outcome


def test_a_fault_in_counting_costs_only_the_counts(tmp_path):
    def exhaust(position):
        raise MemoryError

    run = Training(tmp_path).train(4).train(1, spreading("head"), measure=exhaust).finish()
    assert (run.status, where(run), run.origin.kind, run.origin.counts) == ("failed", (4, "head", "CPU:0"), "nan", None)


def test_the_verdict_outlives_a_process_that_is_killed_while_it_counts(tmp_path):
    source = """
        import os, signal, sys
        from tests.core.helpers import Training, spreading
        training = Training(sys.argv[1]).train(4)
        training.train(1, spreading("head"), measure=lambda _: os.kill(os.getpid(), signal.SIGKILL))
    """
    assert run_python(source, tmp_path, cwd=os.path.dirname(tb_nanplugin.__path__[0])).returncode == -signal.SIGKILL
    assert where(only_run(tmp_path)) == (4, "head", "CPU:0")


def miss_a_step(training):
    with training.session.reading("a step could not be read", training.session.steps.take("train")):
        raise MemoryError
    return training


def test_a_missed_step_is_not_called_healthy(tmp_path):
    run = miss_a_step(Training(tmp_path).train(2).train(1, passing("x"))).train(2).finish()
    assert "; healthy again by step 4" in run.verdict


def test_harm_in_validation_may_have_begun_in_a_missed_step(tmp_path):
    run = miss_a_step(Training(tmp_path).train(3)).validate(1, {"dense": NAN, "loss": NAN}).finish()
    assert run.origin.step_range == [3, 4]


def test_a_missed_step_makes_the_run_unknown(tmp_path):
    run = miss_a_step(Training(tmp_path).train(4)).train(3).finish()
    assert (run.status, run.attempts[0].missed, main(["report", str(tmp_path)])) == ("unknown", [[4, 4]], 2)
    assert "step 4 could not be read" in run.verdict


def test_harm_after_a_missed_step_may_have_begun_in_it(tmp_path):
    assert miss_a_step(Training(tmp_path).train(4)).train(1, DEAD).finish().origin.step_range == [4, 5]


@pytest.mark.parametrize(("steps", "status"), [(3, "unknown"), (5, "finite")])
def test_a_missed_step_stands_until_a_restart_has_read_it(tmp_path, steps, status):
    miss_a_step(Training(tmp_path).train(4)).close()
    assert Training(tmp_path).train(steps).finish().status == status


def test_a_trainer_that_counts_in_leaps_has_missed_nothing(tmp_path):
    training = Training(tmp_path)
    for step, bad in ((0, {}), (2, {}), (4, spreading("x"))):
        training.session.steps.follow(step)
        training.train(1, bad)
    assert training.finish().origin.step_range == [4, 4]


def test_a_validation_batch_that_is_not_judged_yet_narrows_the_claim(tmp_path):
    training = Training(tmp_path).train(4)
    training.session.await_validation()
    assert (only_run(tmp_path).status, "is not checked yet" in only_run(tmp_path).verdict) == ("unknown", True)
    training.validate().train()
    assert only_run(tmp_path).status == training.finish().status == "finite"


def test_a_limit_of_the_watching_is_in_the_records(tmp_path):
    training = Training(tmp_path).train(2)
    training.session.narrow("the teacher is not watched")
    run = training.finish()
    assert (run.status, run.limits, run.facts) == ("finite", *[["the teacher is not watched"]] * 2)


@pytest.mark.parametrize(
    ("bad", "error", "status"),
    [
        (dict.fromkeys(["x", "dense", "bn", "head", *GRADIENTS], NAN), "ValueError: invalid values", "failed"),
        ({"x": NAN, "dense": NAN}, "ValueError: found tensor([nan])", "failed"),
        ({"x": NAN, "dense": NAN}, "KeyError: 'labels'", "benign"),
        ({"head": -INF}, "ValueError: found tensor([nan])", "benign"),
        ({"x": -INF}, "InvalidArgumentError: Tensor had -Inf values", "failed"),
    ],
)
def test_an_exception_is_harm_if_a_bad_value_led_up_to_it(tmp_path, bad, error, status):
    run = Training(tmp_path).train(3).train(1, bad, raised=error).finish()
    assert (run.status, run.origin and where(run)[:2]) == (status, (3, "x") if status == "failed" else None)
    assert (says(run, error), says(run, "the loss showed")) == (status == "failed", False)


@pytest.mark.parametrize(("is_constant", "status"), [(True, "benign"), (False, "failed")])
def test_a_buffer_that_starts_with_nan_is_harmless_only_as_a_constant(tmp_path, is_constant, status):
    training = Training(tmp_path).start_with({"variance": NAN})
    run = training.train(6, {"variance": NAN}, is_constant=lambda position: is_constant).finish()
    assert (run.status, [advice.cause for advice in run.advice]) == (status, [] if is_constant else ["bad_start"])


def test_a_frozen_weight_that_breaks_its_layer_at_once_is_a_bad_start(tmp_path):
    training = Training(tmp_path).start_with({"w_head": NAN}, is_constant=lambda position: True)
    run = training.train(1, passing("head")).finish()
    assert (where(run), run.advice[0].cause) == ((0, "head/kernel", "CPU:0"), "bad_start")


def test_the_advice_for_a_broken_metric_names_an_expected_that_works(tmp_path):
    assert 'expected={"f1": "nan"}' in Training(tmp_path / "a").train(3, {"f1": NAN}).finish().advice[0].text
    run = Training(tmp_path / "b", expected={"f?": "nan"}).train(3, {"f1": NAN}).finish()
    assert (run.status, run.harmless[0].reason) == ("benign", "expected")


def test_every_row_with_a_harmless_value_is_counted_and_a_gradient_is_called_one(tmp_path):
    run = Training(tmp_path).train(1, GRADIENTS, update="scaler_skipped").train(2).finish()
    assert [(value.tensor, value.role) for value in run.harmless] == [
        (PLACES[place][0], "gradient") for place in GRADIENTS
    ]
    assert "in the gradient of head/kernel (skipped by the loss scaler), and harmless values in 1 other" in run.verdict


@pytest.mark.parametrize(
    ("part", "fields", "sentence"),
    [
        (BatchPart(4, 8, 16), {"batch_rows": [10]}, "row 10 of the batch (row 2 on CPU:0)"),
        (BatchPart(4, None, 16), {"batch_rows": None}, "row 2 of the part of the batch on CPU:0"),
        (BatchPart(4, 4, 8, 2), {"micro_batch": 2}, "row 2 of micro-batch 2 (row 6 of the whole batch)"),
        (
            BatchPart(4, 0, 4, examples=(9, None, 13, 5), shuffled=True),
            {"examples": [13]},
            "is example 13 of your data",
        ),
        (BatchPart(4, 0, 4, examples=(9, 1, None, 5), shuffled=True), {"examples": None}, "not known which example"),
        (BatchPart(3, 0, 3, leading_axes=("member",)), {"member": 2, "rows": [1]}, "row 1 of member 2 of the vmap"),
        (BatchPart(4, 0, 4, turn=7), {"turn": 7, "rows": [2]}, "row 2 of turn 7 of the scan"),
    ],
)
def test_a_row_leads_to_the_sample(tmp_path, part, fields, sentence):
    run = Training(tmp_path).train(1, spreading("x"), part=lambda position: part).finish()
    assert ({name: getattr(run.origin, name) for name in fields}, says(run, sentence)) == (fields, True)


@pytest.mark.parametrize(
    ("notes", "sentence"),
    [
        ([range(4), range(4, 8), range(8, 12)], "noted: ids=6 (at fault)"),
        ([range(100, 112), None, None], "noted: ids=106 (at fault)"),
        ([range(4), None, None], "noted: ids=[0, 1, 2 and 3]"),
        ([range(4), None, range(8, 12)], None),
    ],
)
def test_a_note_of_another_micro_batch_is_never_at_fault(tmp_path, notes, sentence):
    training = Training(tmp_path)
    for ids in notes:
        training.session.note({} if ids is None else {"ids": np.array(ids)})
        training.session.steps.end_micro_batch()
    run = training.train(1, spreading("x"), part=lambda position: BatchPart(4, 4, 12, 2)).finish()
    assert next((fact for fact in run.facts if fact.startswith("noted")), None) == sentence


@pytest.mark.parametrize(
    ("names", "is_upstream"),
    [(["a/kernel", "a/kernel/grad", "b/kernel"], True), (["u", "v", "w"], True), (["finite", "u", "v", "w"], False)],
)
def test_the_order_of_logging_blames_nothing_among_tensors_that_fall_together(tmp_path, names, is_upstream):
    with tb_nanplugin.watch(tmp_path) as watcher:
        for step in range(5):
            for name in names:
                watcher.record(name, NAN if step >= 3 and name != "finite" else 1.0, step=step)
    run = only_run(tmp_path)
    assert ([advice.cause for advice in run.advice], says(run, "which came first is not known")) == (
        ["upstream"] * is_upstream,
        is_upstream,
    )
