"""Where two runs part, on made-up magnitudes. tests/on_torch/test_parting.py has real training."""

from dataclasses import replace

import numpy as np
import pytest

from tb_nanplugin._diagnosis.compare import parting as rule
from tb_nanplugin._diagnosis.compare.trajectories import Places, Trajectory
from tb_nanplugin._records.history.sheet import Sheet, Windows
from tb_nanplugin._records.history.windows import to_codes
from tb_nanplugin._records.model import PHASE_OF_ROLE, Tensor


def trajectory(sheet, roles=None, **fields):
    roles = roles or ["logged"] * len(sheet.codes)
    tensors = [Tensor(f"t{row}", role, PHASE_OF_ROLE.get(role), "", "float32", row) for row, role in enumerate(roles)]
    return Trajectory(Places(tensors), sheet, **fields)


def find_parting(left, right, before=np.inf, **fields):
    return rule.find_parting(trajectory(left, failure=before, **fields), trajectory(right, **fields))


def sheet(magnitudes, first=None):
    """With `first`, the steps are folded into windows that begin there."""
    first = np.arange(magnitudes.shape[1]) if first is None else np.array(first)
    codes = to_codes(np.maximum.reduceat(magnitudes, first, axis=1))
    return Sheet(Windows(first, np.append(first[1:], magnitudes.shape[1]) - 1), codes, np.zeros(codes.shape, np.uint8))


def noisy(seed, rows=30, steps=200, noise=0.25):
    return np.random.default_rng(seed).lognormal(0, noise, (rows, steps))


def place(parting):
    departure = parting.departures[0]
    return departure.rows[0], departure.first_step, departure.last_step


def test_twins_part_at_the_first_tensor_that_moves_by_a_few_percent():
    left, right = noisy(0), noisy(0)
    left[7:, 120:] *= 1.1
    left[:7, 121:] *= 3

    parting = find_parting(sheet(left), sheet(right))

    assert parting.twins
    assert place(parting) == (7, 120, 120)
    assert parting.departures[0].magnitudes[0] == pytest.approx(left[7, 120], rel=0.02)
    assert parting.departures[0].magnitudes[1] == pytest.approx(right[7, 120], rel=0.02)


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
    assert [(departure.rows[0], departure.first_step) for departure in parting.departures] == [(11, 150)]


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
    assert find_parting(left, right).departures
    parting = find_parting(left, right, tripwires=np.array(windows) >= 8, inner=np.ones(30, bool))
    assert (parting.twins, parting.departures) == (True, [])


STEP = ["input", *["output"] * 3, "loss", *["gradient"] * 3, *["weight"] * 3]


def watched(magnitudes, is_old=False, **fields):
    return trajectory(sheet(magnitudes), STEP, unrounded=None if is_old else magnitudes[:, 0], **fields)


@pytest.mark.parametrize(("is_old", "factor"), [(False, 1.0001), (True, 1.03)])
def test_twins_part_in_the_first_update_however_slightly(is_old, factor):
    left, right = noisy(0, len(STEP)), noisy(0, len(STEP))
    left[9] *= factor
    left[:, 3:] *= 1.2
    parting = rule.find_parting(watched(left, is_old), watched(right, is_old))
    assert (place(parting), parting.first_clear.first_step) == ((9, 0, 0), 3)


def test_a_learning_rate_that_is_an_input_of_the_step_parts_twins_in_the_update():
    left, right = noisy(0, 4), noisy(0, 4)
    left[1], right[1] = 0.1, 0.2
    left[3] *= 1.001
    roles = ["input", "input", "loss", "weight"]
    runs = (trajectory(sheet(each), roles, unrounded=each[:, 0]) for each in (left, right))
    assert [departure.rows for departure in rule.find_parting(*runs).departures] == [(3, 3)]


def test_another_machines_rounding_is_no_parting():
    left = noisy(0, len(STEP))
    parting = rule.find_parting(watched(left), watched(left * noisy(1, len(STEP), noise=1e-4)))
    assert (parting.twins, parting.departures) == (True, [])


def test_wide_models_with_other_seeds_are_no_twins_though_their_magnitudes_begin_within_a_percent():
    left, right = noisy(0, len(STEP), noise=0.005), noisy(1, len(STEP), noise=0.005)
    left[:, 20:] *= 1.3
    assert rule.find_parting(watched(left), watched(right)).departures == []


def test_a_random_bias_is_no_parting_but_a_model_that_starts_far_larger_is():
    left, right = noisy(0, len(STEP)), noisy(1, len(STEP))
    right[10] /= 1000
    left[10] *= 3
    assert rule.find_parting(watched(left), watched(right)).departures == []
    left[2:5] *= 100
    assert place(rule.find_parting(watched(left), watched(right))) == (2, 0, 0)


def test_a_tensor_that_collapses_before_a_failure_parts_but_a_repeat_that_learns_sooner_does_not():
    left, right = noisy(0, len(STEP)), noisy(1, len(STEP))
    left[4, 90:] /= 1000
    assert rule.find_parting(watched(left), watched(right)).departures == []
    assert place(rule.find_parting(watched(left, failure=150), watched(right))) == (4, 90, 90)


def test_a_rise_that_other_healthy_runs_have_too_is_no_parting_unless_only_one_has():
    def rising(seed, factor):
        magnitudes = noisy(seed, len(STEP), noise=0.1)
        magnitudes[2, 100:] *= factor
        return watched(magnitudes)

    def parts(*factors):
        peers = [rising(seed, factor) for seed, factor in enumerate(factors, 2)]
        return bool(rule.find_parting(rising(0, 10), replace(rising(1, 1), peers=lambda: peers)).departures)

    assert (parts(), parts(3, 8, 12), parts(1, 1, 1, 1e6)) == (True, False, True)


def test_an_attempt_that_resumes_in_the_others_wide_windows_is_its_twin():
    whole = noisy(0)
    resumed = sheet(whole[:, 100:])
    resumed = replace(resumed, windows=Windows(resumed.windows.first + 100, resumed.windows.last + 100))
    parting = find_parting(resumed, sheet(whole, range(0, 200, 8)))
    assert (parting.twins, parting.departures, parting.compared) == (True, [], (100, 199))
