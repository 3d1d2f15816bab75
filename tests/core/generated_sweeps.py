"""Sweeps of 40 to 50 runs whose cause of failure is known, put to the comparison that `report` makes."""

import functools
import itertools
import random
import tempfile
from dataclasses import replace

from tb_nanplugin._diagnosis.compare.sweep import compare_runs
from tests.core.helpers import only_run, record_run

PLACES = ("attn", "head", "loss")


def grid(rng):
    """Returns each run's hparams, the key of the cause, and whether each run has the cause."""
    rates, widths = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0), (16, 64)
    cells = itertools.product(rates, widths, ("relu", "gelu"), (0, 1))
    runs = [dict(zip(("lr", "width", "act", "seed"), cell, strict=True)) for cell in cells]
    runs = rng.sample(runs, rng.randint(40, 48))
    return runs, "lr", [run["lr"] >= 0.3 for run in runs]


def random_search(rng):
    return [
        {
            "lr": 10 ** rng.uniform(-4, 0),
            "decay": 10 ** rng.uniform(-6, -2),
            "dropout": rng.uniform(0, 0.5),
            "width": rng.choice((64, 128, 256, 512)),
            "act": rng.choice(("relu", "gelu", "tanh")),
            "seed": seed,
        }
        for seed in range(rng.randint(40, 50))
    ]


def one_choice(rng):
    runs = [run | {"dtype": ("float16", "bfloat16", "float32")[run["seed"] % 3]} for run in random_search(rng)]
    return runs, "dtype", [run["dtype"] == "float16" for run in runs]


def one_bound(rng):
    runs = random_search(rng)
    bound = sorted(run["lr"] for run in runs)[-round(len(runs) / 3)]
    return runs, "lr", [run["lr"] >= bound for run in runs]


DESIGNS = {
    "a grid of 3; the cause is a bound": grid,
    "a random search over 6; the cause is a choice": one_choice,
    "a random search over 5; the cause is a bound on a continuous one": one_bound,
}


@functools.cache
def recorded(place):
    with tempfile.TemporaryDirectory() as logdir:
        record_run(logdir, 6, place and 3, name=place or "loss")
        return only_run(logdir)


def compared(hparams, places):
    """Each run fails in its place, or is healthy if that is None."""
    pairs = enumerate(zip(hparams, places, strict=True))
    return compare_runs([replace(recorded(place), run=f"run{n}", hparams=own) for n, (own, place) in pairs])


def _separations(rng, runs, rates):
    return compared(runs, [rng.choice(PLACES) if rng.random() < rate else None for rate in rates]).separations


def share_named_alone(design, sweeps):
    """The cause makes 80% of its runs fail, against 5% of the others."""
    rng, named = random.Random(0), 0
    for _ in range(sweeps):
        runs, key, has_cause = design(rng)
        separations = _separations(rng, runs, [0.8 if has else 0.05 for has in has_cause])
        named += [[condition.key for condition in each.conditions] for each in separations] == [[key]]
    return named / sweeps


def share_with_a_rule(design, sweeps):
    """All runs of a sweep are as likely to fail, from 5% to 50%."""
    rng, found = random.Random(1), 0
    for _ in range(sweeps):
        runs, _, _ = design(rng)
        found += bool(_separations(rng, runs, [rng.uniform(0.05, 0.5)] * len(runs)))
    return found / sweeps
