"""The heat map against the steps that were recorded: no bad value is lost, and none is made up."""

import numpy as np
import pytest

from tb_nanplugin._records.history.sheet import ANY_KIND, BLURRED, MAX_COLUMNS, Sheet, Windows, common_columns, overlay
from tb_nanplugin._records.history.windows import HistoryBuffer, to_codes, unpack
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF


def recorded(magnitudes, kinds, lead_ups=(), flushes=()):
    buffer, histories, ids = HistoryBuffer("train"), [], np.arange(len(kinds))
    for step in range(kinds.shape[1]):
        buffer.add(step, len(ids), ids, magnitudes[:, step], kinds[:, step])
        if step in lead_ups or step in flushes:
            histories.append(buffer.take())
        if step in lead_ups:
            histories.append(buffer.lead_up())
    grids = [unpack(history) for history in [*histories, buffer.take()] if history]
    parts = [(g.tensor_ids, Sheet(Windows(g.first_steps, g.last_steps), g.codes, g.kinds)) for g in grids]
    return overlay(len(ids), parts)


def windows(*pairs):
    return Windows(*np.array(pairs).T)


@pytest.mark.parametrize("seed", range(12))
def test_each_cell_holds_the_worst_of_its_steps(seed):
    random = np.random.default_rng(seed)
    steps = int(random.integers(50, 3000))
    magnitudes = random.lognormal(0, 1, (5, steps))
    kinds = np.zeros((5, steps), np.uint8)
    bad_steps = random.choice(steps, 6, replace=False)
    kinds[random.integers(0, 5, 6), bad_steps] = random.choice([NAN, POSINF, NEGINF], 6)

    sheet = recorded(magnitudes, kinds, lead_ups=set(bad_steps[:3]), flushes=set(random.integers(0, steps, 5)))

    first, last = sheet.windows.first, sheet.windows.last
    assert (first[0], last[-1]) == (0, steps - 1)
    np.testing.assert_array_equal(first[1:], last[:-1] + 1)
    truth = np.bitwise_or.reduceat(kinds, first, axis=1)
    np.testing.assert_array_equal(sheet.kinds & ANY_KIND, truth)
    assert set(bad_steps[:3]) <= set(first[first == last])
    single = first == last
    np.testing.assert_array_equal(sheet.codes.max(axis=1), to_codes(magnitudes).max(axis=1))
    assert (sheet.codes[:, single] == to_codes(magnitudes[:, first[single]])).mean() > 0.99


def test_a_failure_is_not_smeared_over_the_wide_window_that_ends_with_it():
    steps, failure = 40_000, 39_930  # Its window began at 39,680, long before its lead-up.
    magnitudes, kinds = np.ones((2, steps)), np.zeros((2, steps), np.uint8)
    kinds[0] = NEGINF
    kinds[1, failure:] = NAN
    magnitudes[1, failure - 5 : failure] = 1e6

    sheet = recorded(magnitudes, kinds, lead_ups={failure})

    before = sheet.windows.last < failure - 5
    assert sheet.windows.first[sheet.kinds[1].argmax()] == failure
    assert (sheet.codes[1, before] == to_codes(np.ones(1))).all()
    assert (sheet.kinds[0] == NEGINF).all()


def test_a_step_that_was_bad_on_one_of_two_visits_stays_bad():
    def part(spans, kinds):
        return np.array([0]), Sheet(windows(*spans), np.ones((1, len(spans)), np.uint16), np.array([kinds], np.uint8))

    assert overlay(1, [part([(3, 3), (3, 3)], [NAN, 0])]).kinds.tolist() == [[NAN]]
    assert overlay(1, [part([(0, 1)], [NAN]), part([(0, 0), (1, 1)], [0, 0])]).kinds.any()


def test_a_wide_window_under_another_writers_fine_ones_is_marked_as_uncertain():
    wide = Sheet(windows((0, 3), (4, 4)), np.ones((1, 2), np.uint16), np.array([[NAN, NAN]], np.uint8))
    merged = Sheet.empty(1, common_columns([wide.windows, windows((0, 1), (2, 3))]))
    merged.absorb(np.array([0]), wide)
    assert merged.kinds.tolist() == [[NAN | BLURRED, NAN | BLURRED, NAN]]


def test_steps_that_nobody_recorded_get_no_column():
    columns = common_columns([windows((0, 0), (10, 10)), windows((10, 12), (30, 30))])
    assert list(zip(columns.first, columns.last, strict=True)) == [(0, 0), (10, 10), (11, 12), (30, 30)]


def test_too_many_columns_are_joined_but_not_those_near_a_failure():
    steps = np.arange(20_000)
    kinds = np.zeros((1, len(steps)), np.uint8)
    kinds[0, [777, 15_000]] = NAN
    part = Sheet(Windows(steps, steps), np.ones(kinds.shape, np.uint16), kinds)

    sheet = overlay(1, [(np.array([0]), part)], focus=[15_000])

    assert len(sheet.windows) == MAX_COLUMNS
    early, late = np.flatnonzero(sheet.kinds[0])
    assert sheet.windows.first[early] <= 777 <= sheet.windows.last[early] < 800
    assert sheet.windows.first[late] == sheet.windows.last[late] == 15_000
