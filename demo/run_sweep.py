"""A sweep of 24 small regressions in plain NumPy. A high learning rate makes most of its runs diverge, but not all."""

from __future__ import annotations

import itertools
import logging
import sys
from pathlib import Path

import numpy as np

import tb_nanplugin

RATES, WIDTHS, SEEDS = (0.01, 0.03, 0.4, 0.5), (16, 32), (0, 1, 2)
FEATURES, BATCH, STEPS, WARM_UP = 8, 8, 120, 100


def fit(logdir: Path, lr: float, width: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    truth = random.normal(0, 0.4, (FEATURES, 1))
    inner = random.normal(0, FEATURES**-0.5, (FEATURES, width)).astype("float32")
    outer = random.normal(0, width**-0.5, (width, 1)).astype("float32")
    with tb_nanplugin.watch(logdir, hparams={"lr": lr, "width": width, "seed": seed}) as watcher:
        for step in range(STEPS):
            x = random.standard_t(5, (BATCH, FEATURES)).astype("float32")  # Now and then, an outlier.
            hidden = np.maximum(x @ inner, 0)
            error = (hidden @ outer - x @ truth).astype("float32")
            loss = np.mean(error**2)
            rate = lr * min(1, (step + 1) / WARM_UP) ** 2
            inner -= rate * x.T @ (error @ outer.T * (hidden > 0)) / BATCH
            outer -= rate * hidden.T @ error / BATCH
            for name, array in {"x": x, "hidden": hidden, "loss": loss, "inner": inner, "outer": outer}.items():
                watcher.record(name, array, step=step)
            if not np.isfinite(loss):
                break


def train(logdir: Path) -> None:
    logging.getLogger("tb_nanplugin").setLevel(logging.ERROR)  # The report sums these runs up.
    with np.errstate(over="ignore", invalid="ignore"):
        for lr, width, seed in itertools.product(RATES, WIDTHS, SEEDS):
            fit(logdir / f"mlp_regression_warmup_lr={lr}_width={width}_seed={seed}", lr, width, seed)


if __name__ == "__main__":
    train(Path(sys.argv[1] if len(sys.argv) > 1 else "logs/sweep"))
