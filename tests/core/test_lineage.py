"""Op-level blame, on steps that NumPy computes."""

import itertools

import numpy as np
import pytest

from tb_nanplugin._diagnosis.live.masks import standing
from tb_nanplugin._records import kinds
from tb_nanplugin._records.kinds import NEGINF
from tb_nanplugin._watch.replay.lineage import Lineage, Site, Value
from tb_nanplugin._watch.replay.source import Frame
from tests.core.helpers import INF, NAN

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Tape:
    """Runs NumPy functions and reports each to a lineage, as an adapter does."""

    def __init__(self, known=0, is_first_step=False):
        self.lineage = Lineage((), lambda name, role, kinds: standing(role, kinds, known, is_first_step))
        self._keys = itertools.count()

    def constant(self, data):
        array = np.asarray(data, np.float32)
        return Value(next(self._keys), "float32", not np.isfinite(array).all(), lambda: array)

    def given(self, name, data, role="input"):
        self.lineage.give(value := self.constant(data), name, role)
        return value

    def __call__(self, name, function, *inputs, kind="pointwise", phase="forward", line=1, **site):
        result = self.constant(function(*(value.fetch() for value in inputs)))
        site = Site(name, phase, function.__name__, [Frame("model.py", line, "call")], kind=kind, **site)
        self.lineage.follow(site, inputs, [result])
        return result

    def blame(self, *values):
        return self.lineage.blame(values)


@pytest.fixture(params=[1 << 18, 1], ids=["whole", "in slabs"])
def tape(request, monkeypatch):
    monkeypatch.setattr("tb_nanplugin._records.slabs.SLAB_ELEMENTS", request.param)
    return Tape()


def test_the_op_that_made_the_value_is_blamed_with_its_operand_and_line(tape):
    grown = tape("attn", np.exp, tape.constant([1, 100, 2]), line=88)
    loss = tape("loss", np.sum, tape("norm", np.divide, grown, grown), kind="other")
    replay = tape.blame(loss)
    assert (replay.name, replay.op, replay.source.line, replay.operands[0].value) == ("attn", "exp", 88, "100.0")
    assert (replay.measurement.counts.posinf, replay.measurement.first_index) == (1, (1,))


def test_nothing_is_blamed_for_a_finite_value(tape):
    assert tape.blame(tape("squash", np.tanh, tape("attn", np.exp, tape.constant([100])))) is None


def test_an_earlier_value_that_was_absorbed_is_passed_over(tape):
    absorbed = tape("squash", np.tanh, tape("gate", np.exp, tape.constant([100, 1])))
    assert tape.blame(tape("head", np.log, tape("shift", np.negative, absorbed))).name == "head"


def test_bad_data_is_blamed_and_not_the_first_op_that_saw_it(tape):
    replay = tape.blame(tape("dense", np.square, tape.given("x", [1, NAN])))
    assert (replay.name, replay.phase, replay.op) == ("x", "input", None)


def test_of_a_target_only_the_kind_that_reached_the_harm_is_blamed(tape):
    labelled = tape("loss", lambda y: y[~np.isnan(y)], tape.given("y", [NAN, 1, INF], "target"), kind="other")
    replay = tape.blame(tape("loss", np.square, labelled))
    assert (replay.name, replay.spared, replay.measurement.counts.total) == ("y", kinds.NAN, 2)


def test_a_mask_is_not_blamed_but_the_op_that_turns_a_masked_row_into_nan(tape):
    def softmax(scores):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    scores = tape("mask", np.add, tape.constant(np.ones((2, 2))), tape.constant([[0, -INF], [-INF, -INF]]))
    replay = tape.blame(tape("attn", softmax, scores, kind="other"))
    assert (replay.op, replay.measurement.first_index, replay.operands[0].masked_row) == ("softmax", (1, 0), True)


def test_of_two_births_in_one_value_the_one_that_gets_through_is_blamed(tape):
    early, late = tape("early", np.sqrt, tape.constant([-1, 1])), tape("late", np.log, tape.constant([1, -1]))
    both = tape("sum", np.add, early, late)
    kept = tape("pick", lambda values: np.where([False, True], values, 0), both, kind="select")
    assert tape.blame(kept).name == "late"


def test_a_where_that_hid_the_forward_value_is_pointed_out(tape):
    root = tape("safe", np.sqrt, tape.constant([-1, 4]), line=7)
    tape("safe", lambda values: np.where([False, True], values, 0), root, kind="select", line=8)
    replay = tape.blame(tape("safe", np.divide, tape.constant([0, 1]), root, phase="backward", line=7))
    assert (replay.op, replay.hidden_by_select) == ("sqrt", True)


@pytest.mark.parametrize(("taken", "is_trap"), [([0, 1], True), ([1, 0], False)])
def test_a_derivative_that_meets_a_selects_zero_is_a_trap(tape, taken, is_trap):
    gradient = tape("safe", np.positive, tape.constant(taken), phase="backward", forward_kind="select")
    scaled = tape("safe", np.negative, gradient, phase="backward")
    assert (
        tape.blame(tape("safe", np.divide, scaled, tape.constant([0, 4]), phase="backward")).hidden_by_select is is_trap
    )


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def project(rows):
    return rows @ np.array([[1, -1], [0, 1]], np.float32)


def silence(values):
    return values * 0


@pytest.mark.parametrize(
    ("history", "role", "data", "op", "kind", "blamed"),
    [
        ({}, "input", [[0, 1], [-INF, -INF]], softmax, "other", "layer"),
        ({}, "input", [[-INF, 1], [2, 3]], project, "other", "given"),
        ({"is_first_step": True}, "input", [[-INF, 1], [2, 3]], project, "other", "given"),
        ({"is_first_step": True}, "input", [[-INF, 1], [2, 3]], silence, "pointwise", "layer"),
        ({}, "input", [[-INF, 1], [2, 3]], silence, "pointwise", "given"),
        ({}, "input", [[-INF, 1], [2, 3]], np.square, "pointwise", "given"),
        ({"known": NEGINF}, "input", [[-INF, 1], [2, 3]], silence, "pointwise", "layer"),
        ({"is_first_step": True}, "target", [[-INF, 1], [2, 3]], silence, "pointwise", "given"),
        ({}, "state", [[INF, 1], [2, 3]], silence, "pointwise", "layer"),
        ({}, "weight", [[INF, 1], [2, 3]], silence, "pointwise", "given"),
    ],
)
def test_an_infinity_that_was_given_is_a_mask_only_if_it_is_used_as_one(history, role, data, op, kind, blamed):
    tape = Tape(**history)
    assert tape.blame(tape("layer", op, tape.given("given", data, role), kind=kind)).name == blamed


def test_a_bad_result_that_no_op_was_seen_to_make_is_not_finite(tape):
    replay = tape.lineage.blame_result([tape.constant([1, -INF])])
    assert (replay.op, replay.measurement.counts.neginf) == (None, 1)
