"""Peak memory of a watched and an unwatched JAX run, on the CPU and under Linux: python benchmarks/jax_memory.py"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import multiprocessing
import re
import tempfile
from pathlib import Path

import jax
import jax_models
import paired

import tb_nanplugin

MODEL = "MLP 3×2048, batch 256"
STEPS = 6
MIB = 1 << 20


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def peak_during(action):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    action()
    return resident("VmHWM")


def size_of(tree):
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))


def measure(options):
    """The peaks of healthy steps and of a failing one, above what the process held before it built the model."""
    logging.getLogger("tb_nanplugin").setLevel(logging.ERROR)
    jax.block_until_ready(jax.numpy.ones(1) + 1)
    before = resident("VmRSS")
    step, state, batch = jax_models.build(MODEL)

    def train(steps, scale=1.0):
        nonlocal state
        for _ in range(steps):
            state, _ = jax.block_until_ready(step(state, batch | {"x": batch["x"] * scale}))

    def fail():
        train(1, scale=1e37)
        stack.close()

    with tempfile.TemporaryDirectory() as logdir, contextlib.ExitStack() as stack:
        if options is not None:
            step = stack.enter_context(tb_nanplugin.watch(logdir, **options)).wrap(step, state=(0, 0))
        train(2)
        peaks = [peak_during(lambda: train(STEPS)) - before, peak_during(fail) - before]
        replay = None if options is None else tb_nanplugin.report(logdir).runs[0].origin.replay
    return peaks, replay, size_of(state), size_of(batch)


def main():
    contenders = {"unwatched": None, "watched": {}, "replay=False": {"replay": False}, "skip": {"on_nan": "skip"}}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = dict(zip(contenders, pool.map(measure, contenders.values(), chunksize=1), strict=True))
    _, _, state_bytes, batch_bytes = results["unwatched"]
    print(f"{MODEL}: the state takes {state_bytes / MIB:.0f} MiB, and a batch {batch_bytes / MIB:.0f} MiB")
    paired.print_row("run", "healthy steps, MiB", "failing step, MiB", "replay")
    paired.print_row(*["---"] * 4)
    for name, (peaks, replay, _, _) in results.items():
        paired.print_row(name, *(round(peak / MIB) for peak in peaks), replay or "")


if __name__ == "__main__":
    main()
