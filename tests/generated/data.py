"""The batches and the first weights of a program.

A fault is a function of the batch, as a real one is, so it comes again in a replay and under a compiler. Beside the
features and the label each row holds a knob for each site, which is 1 unless a fault is planted there.
"""

from __future__ import annotations

import numpy as np

from tests.generated.program import ROWS, Program

FEATURES = 4
WIDTH = 5
RATE = 0.05
X_COLUMNS = {"input": 1, "forward": 4, "backward": 5, "state": 6, "id": 7}
Y_COLUMNS = {"target": 0, "loss": 1, "metric": 2}

_VALUES = {"nan": np.nan, "+inf": np.inf, "-inf": -np.inf}
_KNOBS = {"nan": -1.0, "+inf": 200.0, "-inf": 0.0}


def make_batch(program: Program, step: int, split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([program.seed, step, split == "train"])
    x, y = np.ones((ROWS, 8), np.float32), np.ones((ROWS, 3), np.float32)
    x[:, :FEATURES], y[:, 0] = rng.normal(size=(ROWS, FEATURES)), rng.normal(size=ROWS)
    x[:, X_COLUMNS["id"]] = np.arange(ROWS) + (step * ROWS if split == "train" else 0)
    if program.model == "masked_labels":
        y[rng.integers(ROWS), 0] = np.nan
    for fault in program.faults:
        if fault.split == split and step in fault.steps and fault.site != "update":
            array, columns = (x, X_COLUMNS) if fault.site in X_COLUMNS else (y, Y_COLUMNS)
            values = _VALUES if fault.site in ("input", "target") else _KNOBS
            array[list(fault.rows), columns[fault.site]] = 0.0 if fault.site == "backward" else values[fault.kind]
    return x, y


def ids_of(x: np.ndarray) -> list[int]:
    return [int(value) for value in x[:, X_COLUMNS["id"]]]


def first_kernels(program: Program) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(program.seed)
    shapes = {"stem": (FEATURES, WIDTH), "head": (WIDTH, 1)}
    return {name: rng.normal(scale=0.5, size=shape).astype(np.float32) for name, shape in shapes.items()}


def constant_of(program: Program) -> np.ndarray | None:
    """The model's buffer that is non-finite by design."""
    if program.model == "attention":
        return np.triu(np.full((WIDTH, WIDTH), -np.inf, np.float32), 1)
    return np.array([0.1, np.nan, 0.2, np.nan, 0.3], np.float32) if program.model == "nan_buffer" else None
