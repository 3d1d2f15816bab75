"""Where the dashboard says that real PyTorch runs part, for pairs whose answer is known.

    python -m benchmarks.parting    # a minute

Run it in the .venv-no-tensorflow that tests/run makes.
"""

from __future__ import annotations

import functools
import itertools
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import tb_nanplugin
from benchmarks.paired import print_row
from tb_nanplugin._records.history.files import FileSource
from tb_nanplugin._surfaces.plugin.library import Library
from tb_nanplugin._surfaces.plugin.parting_view import parting_view
from tb_nanplugin._surfaces.plugin.query import Query

SEEDS, STEPS, HEATS_FROM, BAD_BATCH = range(200, 206), 100, 40, 80
SGD, ADAM = torch.optim.SGD, torch.optim.Adam


def mlp(*widths: int, middle=lambda width: [nn.ReLU()]) -> nn.Module:
    sizes = [8, *widths]
    hidden = [layer for size, width in itertools.pairwise(sizes) for layer in (nn.Linear(size, width), *middle(width))]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], 1))


def transformer() -> nn.Module:
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 4)), block, nn.Flatten(), nn.Linear(8, 1))


MODELS = {
    "linear": (mlp, SGD, 0.05),
    "narrow": (lambda: mlp(3), functools.partial(SGD, momentum=0.9), 0.01),
    "wide": (lambda: mlp(32), SGD, 0.1),
    "deep": (lambda: mlp(16, 16), ADAM, 0.001),
    "normed": (lambda: mlp(16, middle=lambda width: [nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)]), ADAM, 0.01),
    "transformer": (transformer, ADAM, 0.003),
}


def train(logdir: Path, name: str, seed: int, steps: int = STEPS, rate: float = 1, fault: str = "") -> None:
    build, optimizer_type, lr = MODELS[name]
    torch.manual_seed(seed)
    optimizer = optimizer_type((model := build()).parameters(), lr=lr * rate)
    with tb_nanplugin.watch(logdir, model, optimizer):
        for step in range(steps):
            x = torch.randn(16, 8)
            if fault == "batch" and step == BAD_BATCH:
                x[3, 2] = torch.nan
            if fault == "heat" and step >= HEATS_FROM:
                optimizer.param_groups[0]["lr"] *= 1.6
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), x[:, :3].sum(1, keepdim=True) / 2)).backward()
            optimizer.step()
            if not loss.isfinite():
                break


def judge(root: Path, name: str) -> Iterator[tuple[str, bool]]:
    """For each pair, what is expected of it and whether that came."""
    healthy = [f"seed{seed}" for seed in SEEDS]
    for run, seed in zip(healthy, SEEDS, strict=True):
        train(root / "all" / run, name, seed)
    train(root / "all/heat", name, 0, 2 * STEPS, fault="heat")
    train(root / "all/batch", name, 1, fault="batch")
    train(root / "faster", name, SEEDS[0], 10, rate=1.1)
    library = Library()

    def first(run: str, other: str, alone: bool = False) -> dict | None:
        with tempfile.TemporaryDirectory() as pair:
            for each in (run, other) if alone else ():
                Path(pair, each).symlink_to(root / each if each == "faster" else root / "all" / each)
            source = (Library(), FileSource(pair)) if alone else (library, FileSource(str(root / "all")))
            return next(iter(parting_view(Query(*source, {"run": run, "other": other}))["departures"]), None)

    found = first("faster", healthy[0], alone=True)
    is_update = bool(found and found["steps"] == [0, 0] and found["key"].endswith("@weight"))
    yield "one seed, learning rates 10% apart: at step 0, in a weight", is_update
    for alone, where in (False, "among 6 healthy runs"), (True, "alone in the logdir"):
        for pair in itertools.combinations(healthy, 2):
            yield f"two seeds, {where}: nowhere", not first(*pair, alone)
        for run in healthy:
            yield f"two seeds, one of which meets a NaN batch, {where}: nowhere", not first("batch", run, alone)
            is_dated = (found := first("heat", run, alone)) and HEATS_FROM <= found["steps"][1] <= HEATS_FROM + 20
            yield f"two seeds, one of whose rates starts to climb, {where}: within 20 steps of that", bool(is_dated)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    outcomes = defaultdict(list)
    for model_name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            for expected, came in judge(Path(folder), model_name):
                outcomes[expected].append(came)
    print_row("pair: where it should part", "right")
    print_row("---", "---")
    for expected, results in sorted(outcomes.items()):
        print_row(expected, f"{sum(results)} of {len(results)}")
