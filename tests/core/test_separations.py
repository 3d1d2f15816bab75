"""Which settings set the failures apart, where those are a matter of probability."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from tb_nanplugin._diagnosis.compare.chance import Deal
from tb_nanplugin._diagnosis.compare.rules import CHANCE_LIMIT, find_rules
from tb_nanplugin._diagnosis.compare.sweep import compare_runs
from tests.core.generated_sweeps import DESIGNS, PLACES, compared, recorded, share_named_alone, share_with_a_rule

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
GRID = [
    {"lr": lr, "width": width, "act": act, "seed": seed}
    for lr, width, act, seed in itertools.product((0.01, 0.1, 0.3, 1.0, 3.0), (16, 32), ("relu", "gelu"), (0, 1))
]


def texts(failing, runs=GRID):
    """The failures are spread over three places."""
    places = [PLACES[number % 3] if number in failing else None for number in range(len(runs))]
    comparison = compared(runs, places)
    return [separation.text for separation in comparison.separations] or comparison.no_separation


@pytest.mark.parametrize("design", DESIGNS.values())
def test_a_cause_is_named_alone_nine_times_in_ten_and_random_failures_get_a_rule_at_most_once_in_twenty(design):
    assert share_named_alone(design, 40) >= 0.9
    assert share_with_a_rule(design, 40) <= 0.05


def test_one_learning_rate_is_one_finding_with_its_rates_though_it_overflows_in_three_places():
    (separation,) = compared(GRID, [PLACES[n % 3] if n > 24 else None for n in range(40)]).separations
    assert separation.text == "15 of 16 runs with lr ≥ 1 failed; 0 of the other 24"
    assert (separation.group, separation.failing, separation.healthy) == (None, 15, 25)
    assert (separation.failed_with, separation.runs_with, separation.rate_with) == (15, 16, 15 / 16)
    assert (separation.failed_without, separation.runs_without, separation.rate_without) == (0, 24, 0)


def test_half_of_a_few_runs_against_none_of_many_stands_out():
    assert texts({32, 35, 37, 38}) == ["4 of 8 runs with lr = 3 failed; 0 of the other 32"]


def test_a_second_condition_is_added_where_it_explains_the_survivors():
    assert texts({32, 33, 34, 35}) == ["4 of 4 runs with lr = 3 and width = 16 failed; 0 of the other 36"]
    narrow = {number for number, run in enumerate(GRID) if run["lr"] >= 0.3 and run["width"] == 16}
    assert texts(narrow - {16} | {4}) == ["11 of 12 runs with lr ≥ 0.3 and width = 16 failed; 1 of the other 28"]


def test_a_second_cause_comes_after_the_stronger():
    runs = [run | {"gpu": "old" if number % 8 == 1 else "new"} for number, run in enumerate(GRID)]
    assert texts({1, 9, 17, *range(24, 40)}, runs) == [
        "16 of 16 runs with lr ≥ 1 failed; 3 of the other 24",
        "5 of 5 runs with gpu = old failed; 14 of the other 35",
    ]


def test_a_rate_that_rises_with_one_setting_is_one_finding():
    runs = [{"lr": lr} for lr in [0.01] * 60 + [0.1] * 20 + [1.0] * 20]
    assert texts(range(74, 100), runs) == ["26 of 40 runs with lr ≥ 0.1 failed; 0 of the other 60"]


def test_it_is_said_when_nothing_stands_out():
    assert texts({1, 12, 18, 31, 36}) == (
        "no setting stands out: 5 of 40 runs failed, and chance could explain which ones (3 settings tried)"
    )
    assert "record more with hparams=" in texts({0}, [{"seed": seed} for seed in range(4)])
    assert "no healthy run" in texts(range(40))
    assert texts(()) is None


def test_one_late_failure_does_not_leave_the_sweep_without_controls():
    runs = [replace(recorded("loss" if own["lr"] >= 1 else None), run=str(own), hparams=own) for own in GRID]
    runs[-1] = replace(runs[-1], origin=replace(runs[-1].origin, step=9000))
    assert [separation.text for separation in compare_runs(runs).separations] == [
        "15 of 15 runs with lr ≥ 1 failed; 0 of the other 24 (not counted: 1 run that failed after step 3)"
    ]


def test_the_chance_of_a_series_of_bounds_is_that_of_counting_every_deal():
    deal, sizes = Deal(12, 4), [2, 3, 5, 8]
    tail = deal.tail[3, 2]
    deals = [np.isin(range(12), failed).cumsum() for failed in itertools.combinations(range(12), 4)]
    crossed = [any(deal.tail[size, held[size - 1]] <= tail for size in sizes) for held in deals]
    assert deal.any_of_chains([sizes], tail) == pytest.approx(np.mean(crossed))
    assert np.exp(tail) == pytest.approx(np.mean([held[2] >= 2 for held in deals]))


def rules(failing, healthy):
    return [" and ".join(map(str, rule.conditions)) for rule in find_rules(failing, healthy)]


def test_failures_dealt_out_at_random_seldom_give_a_rule():
    rng, found, trials = random.Random(0), 0, 400
    for _ in range(trials):
        runs = [
            {"lr": rng.random(), "decay": rng.random(), "width": rng.choice([64, 128, 256]), "act": rng.choice("ab")}
            for _ in range(rng.randint(3, 16))
        ]
        failures = rng.randint(1, min(4, len(runs) - 1))
        found += bool(find_rules(runs[:failures], runs[failures:]))
    assert found / trials <= CHANCE_LIMIT


def test_the_chance_is_that_of_counting_every_way_to_deal_the_failures():
    runs = [{"lr": rate, "dtype": dtype} for dtype in "ab" for rate in RATES]
    (rule,) = find_rules(runs[2:5], runs[:2] + runs[5:])
    assert rule.chance == pytest.approx(4 / 120)  # The three lowest or highest rates, of either dtype.


@pytest.mark.parametrize("key", ["seed", "data_seed", "run_id", "trial", "run_name"])
def test_what_only_tells_runs_apart_separates_nothing(key):
    assert rules([{key: n} for n in range(10)], [{key: n} for n in range(10, 20)]) == []


def test_a_seed_that_all_failures_share_is_named():
    runs = [{"seed": seed, "lr": rate} for seed in (3, 1, 2) for rate in RATES]
    assert rules(runs[:5], runs[5:]) == ["seed = 3"]


def test_a_setting_that_only_the_failures_record_separates_nothing():
    assert rules([{"lr": 1.0}] * 8, [{}] * 7 + [{"lr": 0.1}]) == []


def test_a_healthy_run_that_does_not_record_the_setting_is_not_counted():
    assert texts(range(5), [{"lr": 1.0}] * 5 + [{"lr": 0.1}] * 6 + [{}]) == [
        "5 of 5 runs with lr = 1 failed; 0 of the other 6 (not counted: 1 run with no record of this)"
    ]


def test_none_is_a_value_like_any_other():
    assert rules([{"clip": None}] * 5, [{"clip": 1.0}, {"clip": 5.0}] * 3) == ["clip = None"]


def test_a_band_between_two_bounds_is_found():
    runs = [{"lr": rate / 100} for rate in range(20)]
    assert rules(runs[8:13], runs[:8] + runs[13:]) == ["lr ≥ 0.08 and lr ≤ 0.12"]


def test_a_single_failure_among_many_is_no_band():
    runs = [{"lr": rate / 100} for rate in range(50)]
    assert rules(runs[20:21], runs[:20] + runs[21:]) == []


def test_a_setting_that_is_unique_to_each_run_is_taken_for_its_name():
    assert rules([{"output": "out/0"}], [{"output": f"out/{n}"} for n in range(1, 50)]) == []


def test_settings_that_go_together_are_all_named():
    assert rules([{"gpu": "A", "driver": "1"}] * 5, [{"gpu": "B", "driver": "2"}] * 5) == ["gpu = A", "driver = 1"]


def test_a_small_experiment_counts_only_if_nothing_else_differs():
    failing, healthy = (
        [{"dtype": "float16", "seed": n} for n in (0, 1)],
        [{"dtype": "float32", "seed": n} for n in (0, 1)],
    )
    assert rules(failing, healthy) == ["dtype = float16"]
    assert rules(*([run | {"lr": run["seed"]} for run in runs] for runs in (failing, healthy))) == []


def test_all_choices_but_one_are_named_by_that_one():
    assert rules([{"norm": "none"}, {"norm": "rms"}] * 5, [{"norm": "layer"}] * 5) == ["norm ≠ layer"]
