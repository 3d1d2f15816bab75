"""Paired timing. Two identical runs, one after the other, can differ by 20%; taking turns brings that to about 1%."""

from __future__ import annotations

import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence

# glibc otherwise returns large blocks to the system, and page faults then drown a difference of a few percent.
_STEADY_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}


def restart_with_steady_malloc() -> None:
    """Call it before importing a framework."""
    if any(os.environ.get(name) != value for name, value in _STEADY_MALLOC.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | _STEADY_MALLOC)


def take_turns(contenders: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 3) -> dict[str, list[float]]:
    """Seconds per call of each contender, in an order that is shuffled anew for every round."""
    shuffler = random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            started = time.perf_counter()
            contenders[name]()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[warm_up:] for name, times in seconds.items()}


def ratio(times: Sequence[float], baseline: Sequence[float]) -> float:
    """The median of the ratios within each round."""
    return statistics.median(mine / theirs for mine, theirs in zip(times, baseline, strict=True))


def print_row(*cells: object) -> None:
    """A row of a Markdown table."""
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
