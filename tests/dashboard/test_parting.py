import numpy as np
import pytest

from tb_nanplugin._diagnosis.compare.parting import find_parting
from tb_nanplugin._records.history.sheet import Sheet, Windows
from tb_nanplugin._records.history.windows import to_codes


def sheet(magnitudes, first=None):
    """With `first`, the steps are folded into windows that begin there."""
    first = np.arange(magnitudes.shape[1]) if first is None else np.array(first)
    codes = to_codes(np.maximum.reduceat(magnitudes, first, axis=1))
    return Sheet(Windows(first, np.append(first[1:], magnitudes.shape[1]) - 1), codes, np.zeros(codes.shape, np.uint8))


def noisy(seed, rows=30, steps=200, noise=0.25):
    return np.random.default_rng(seed).lognormal(0, noise, (rows, steps))


def place(parting):
    departure = parting.departures[0]
    return departure.row, departure.first_step, departure.last_step


def test_twins_part_at_the_first_tensor_that_moves_by_a_few_percent():
    left, right = noisy(0), noisy(0)
    left[7:, 120:] *= 1.1
    left[:7, 121:] *= 3

    parting = find_parting(sheet(left), sheet(right))

    assert parting.twins
    assert place(parting) == (7, 120, 120)
    assert parting.departures[0].left == pytest.approx(left[7, 120], rel=0.02)
    assert parting.departures[0].right == pytest.approx(right[7, 120], rel=0.02)


@pytest.mark.parametrize("noise", [0.01, 0.25, 1.0])
@pytest.mark.parametrize("seed", range(5))
def test_runs_that_differ_only_by_chance_do_not_part(seed, noise):
    parting = find_parting(sheet(noisy(seed, 300, noise=noise)), sheet(noisy(seed + 100, 300, noise=noise)))
    assert parting.departures == []
    assert parting.compared == (0, 199)


def test_runs_with_other_seeds_part_at_a_lasting_drift_and_not_at_a_spike():
    left, right = noisy(1, noise=0.1), noisy(2, noise=0.1)
    left[3, 50] *= 100
    left[11, 150:] *= 8

    parting = find_parting(sheet(left), sheet(right))

    assert not parting.twins
    assert [(departure.row, departure.first_step) for departure in parting.departures] == [(11, 150)]


def test_what_follows_the_failure_is_not_a_parting():
    left, right = noisy(0), noisy(0)
    left[:, 100:] *= 1e6
    assert find_parting(sheet(left), sheet(right), before=100).departures == []
    wide = range(0, 200, 8)
    assert find_parting(sheet(left, wide), sheet(right, wide), before=100).departures == []


def test_a_lead_up_is_held_to_the_other_runs_windows_without_false_alarm():
    left, right = noisy(0), noisy(0)
    wide, with_lead_up = range(0, 200, 8), [*range(0, 96, 8), *range(96, 200)]
    assert find_parting(sheet(left, with_lead_up), sheet(right, wide)).departures == []

    left[4, 155:] *= 10
    assert place(find_parting(sheet(left, with_lead_up), sheet(right, wide), before=176)) == (4, 155, 155)


def test_in_wide_windows_it_claims_only_the_window():
    left, right = noisy(0), noisy(0)
    left[2, 83:] *= 10
    assert place(find_parting(sheet(left, range(0, 200, 8)), sheet(right, range(0, 200, 8)))) == (2, 80, 87)


def test_runs_without_a_common_step_are_not_compared():
    later = sheet(noisy(0))
    later = Sheet(Windows(later.windows.first + 500, later.windows.last + 500), later.codes, later.kinds)
    assert find_parting(sheet(noisy(0)), later).compared is None


def sparse(magnitudes, every, first=None):
    """Read only in each `every`th step."""
    whole = sheet(np.where(np.arange(magnitudes.shape[1]) % every, 0, magnitudes), first)
    return Sheet(whole.windows, whole.codes * (whole.codes > 1), whole.kinds)


def test_rows_that_are_seldom_read_part_neither_by_their_noise_nor_at_a_spike():
    left, right = noisy(1, steps=2000, noise=1.0), noisy(2, steps=2000, noise=1.0)
    left[3, 500] *= 1e9
    assert find_parting(sparse(left, 10), sparse(right, 10)).departures == []


def test_a_row_that_is_seldom_read_parts_somewhere_since_its_last_reading():
    left, right = noisy(0), noisy(0)
    left[2, 83:] *= 10
    assert place(find_parting(sparse(left, 10), sparse(right, 10))) == (2, 81, 90)


def test_windows_that_twins_read_in_different_steps_are_not_held_to_a_few_percent():
    windows = [*range(8), *range(8, 200, 8)]
    left, right = sparse(noisy(0, noise=0.1), 2, windows), sparse(noisy(0, noise=0.1), 3, windows)
    partial = np.tile(np.array(windows) >= 8, (30, 1))
    assert find_parting(left, right).departures
    parting = find_parting(left, right, partial=(partial, partial))
    assert (parting.twins, parting.departures) == (True, [])
