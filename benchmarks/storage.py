"""What watching costs behind the adapters: time per step, bytes on disk and memory, over a long run.

    python benchmarks/storage.py [--steps 100000] [--tensors 1000]

Each kind of run gets a process of its own, so that its memory is its own. The steps go to a real session, which writes
real files; only the framework is left out. Time is also given as a ratio to the least that any watcher would do, which
is to pass a step's magnitudes to `numpy.isfinite`, timed in turns with it.
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from paired import print_row

from tb_nanplugin._records.kinds import NAN
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Tensor
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.session import Session

RUNS = ("healthy", "benign", "dead", "flapping")
FIRST_BAD_STEP = 500
FLAP_STEPS = 25
BLOCK = 100


def make_layout(size: int) -> Layout:
    layers = (size - 1) // 3
    places = [(f"layer{n}", "output", "forward") for n in range(size - 1 - 2 * layers)]
    places += [("loss", "loss", "loss")]
    places += [(f"layer{n}/kernel", "gradient", "backward") for n in reversed(range(layers))]
    places += [(f"layer{n}/kernel", "weight", "update") for n in range(layers)]
    return Layout([Tensor(*place, "CPU:0", "float32", order) for order, place in enumerate(places)])


def kinds_at(run: str, number: int, roles: np.ndarray) -> np.ndarray | None:
    if run == "benign":
        return np.uint8(NAN) * (np.arange(len(roles)) == 0)
    if run == "healthy" or number < FIRST_BAD_STEP or (run == "flapping" and number % FLAP_STEPS):
        return None
    return np.uint8(NAN) * ((roles != "weight") | (run == "dead"))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def simulate(run: str, steps: int, size: int) -> None:
    logging.getLogger("tb_nanplugin").setLevel(logging.ERROR)
    rng, layout = np.random.default_rng(0), make_layout(size)
    roles = np.array([tensor.role for tensor in layout.tensors])
    scales = np.exp(rng.normal(0, 3, size))
    seen = measure(np.where(rng.random((64, 256)) < 0.5, np.nan, 1.0))  # A mask that does not compress.
    watched = bare = early_peak = 0.0
    with tempfile.TemporaryDirectory() as logdir:
        session = Session(Options(logdir))
        for first in range(0, steps, BLOCK):
            # Magnitudes that jump by a factor of e from step to step compress worse than real ones do.
            noise = scales * np.exp(rng.normal(0, 1, (BLOCK, size)))
            block = [
                Step(first + n, layout, noise[n], kinds_at(run, first + n, roles), lambda position: seen)
                for n in range(BLOCK)
            ]
            started = time.perf_counter()
            for step in block:
                np.isfinite(step.magnitudes).all()
            turned = time.perf_counter()
            for step in block:
                session.observe(step)
                session.steps.take("train")
            bare, watched = bare + turned - started, watched + time.perf_counter() - turned
            early_peak = peak_megabytes() if first <= steps // 10 else early_peak
        session.close()
        written = sum(file.stat().st_size for file in Path(logdir).rglob("*") if file.is_file())
    print_row(run, round(watched / steps * 1e6), round(watched / bare), written / 1e6, early_peak, peak_megabytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    options = parser.parse_args()
    print_row("run", "µs a step", "× isfinite", "MB on disk", "peak MB after a tenth", "peak MB at the end")
    print_row(*["---"] * 6)
    for run in options.runs:
        process = multiprocessing.Process(target=simulate, args=(run, options.steps, options.tensors))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
