"""Calls with no loss and no update, as the core judges them."""

import pytest

from tb_nanplugin._records.model import Replay
from tests.core.helpers import INF, NAN, Training

MASKED = {"head": -INF}


def made_by(op):
    return lambda spell: op and Replay("reproduced", op=op)


@pytest.mark.parametrize(
    ("healthy_calls", "replay", "status"),
    [
        (0, None, "benign"),
        (3, None, "failed"),
        (3, made_by(None), "benign"),
        (0, made_by("aten.log"), "benign"),
        (3, made_by("aten.log"), "failed"),
        (0, made_by("aten.addmm"), "failed"),
    ],
)
def test_a_minus_inf_result_is_a_mask_if_it_was_written_down_or_is_steady(tmp_path, healthy_calls, replay, status):
    assert Training(tmp_path).infer(healthy_calls).infer(2, MASKED, replay).finish().status == status


def test_a_mask_hides_no_other_kind(tmp_path):
    run = Training(tmp_path).infer(2, MASKED).infer(1, {"head": NAN}).infer(1, MASKED).infer(1, {"head": INF}).finish()
    assert run.verdict == "first NaN at call 3 in head (forward) on CPU:0"
    assert "2 of the 5 calls were harmed" in run.facts


def test_a_value_that_does_not_reach_the_result_is_harmless(tmp_path):
    run = Training(tmp_path).infer(4, {"dense": NAN}).finish()
    assert run.verdict == "nothing harmful over 4 calls: NaN in dense (never reached the result)"


def test_a_note_holds_until_it_is_replaced(tmp_path):
    training = Training(tmp_path)
    for prompt in range(3):
        training.session.note({"prompt": prompt})
        training.infer(2).infer(1, {"head": NAN} if prompt == 1 else None)
    origin = training.finish().origin
    assert (origin.batch, origin.notes) == (6, {"prompt": 1})


def test_only_an_attempt_that_comes_as_far_absolves(tmp_path):
    Training(tmp_path).infer(4).infer(1, {"head": NAN}).close()
    assert Training(tmp_path).infer(4).finish().status == "failed"
    assert Training(tmp_path).infer(5).finish().status == "finite"


def test_between_training_steps_a_call_is_dated_by_the_step(tmp_path):
    run = Training(tmp_path).train(3).infer(2).train(1).infer(1).infer(1, {"head": NAN}).finish()
    assert (run.origin.step, run.origin.batch, run.origin.inference) == (4, 2, False)
