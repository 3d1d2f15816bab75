"""The dashboard and `report` on large logdirs that the real recorder wrote.

    python -m benchmarks.scale write DIR      # once; about ten minutes
    python -m benchmarks.scale measure DIR
    python -m benchmarks.scale grow CASE      # one case at a tenth of its size and at all of it; under a minute

Run it in the .venv-newest that tests/run makes. The steps come from the simulated model of tests/dashboard.
"""

from __future__ import annotations

import argparse
import functools
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import tb_nanplugin
from benchmarks.paired import print_row, ratio, take_turns
from tests.dashboard.copies import Original, record_collapse
from tests.dashboard.servers import TensorBoard, chromium, eventually, tensorboard
from tests.dashboard.simulated import SimulatedRun, simulate

BLOCKS = 25  # 504 tensors
STEPS = 10_000
ROUNDS = 5
LOGDIRS = {
    "20 runs": ("sweep/0", 20),
    "200 runs": ("sweep", 200),
    "1,000,000 steps": ("long", 2),
    "64 workers": ("workers", 2),
}

# Times are taken in the page, up to the frame that follows the change, so that Playwright's own delays stay out.
_WATCH_FIRST_PAINT = """
new MutationObserver((_, observer) => {
  if (!document.querySelector(".verdict h1") || !document.querySelector("tr.run")) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => { window.paintedAfter = performance.now(); }));
}).observe(document, { childList: true, subtree: true });
"""
_CHANGE_RUN = """async (index) => {
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const row = document.querySelectorAll("tr.run")[index], name = row.querySelector("button").textContent;
  const started = performance.now(), since = async (ready) => {
    while (!ready()) await new Promise((done) => setTimeout(done, 2));
    await frame();
    return performance.now() - started;
  };
  row.click();
  const verdict = await since(() => document.querySelector(".run-name bdi")?.textContent === name);
  const map = await since(() => document.querySelector(".heat-map.ready"));
  return [verdict, map, await since(() => document.querySelector(".devices button"))];
}"""
_LARGEST_RESPONSE = "Math.max(...performance.getEntriesByType('resource').map((entry) => entry.decodedBodySize))"


def write(root: Path) -> None:
    logging.disable(logging.WARNING)
    for index in range(200):
        half = index % 4 == 0
        simulate(
            root / "sweep" / str(index // 20) / f"run{index}",
            STEPS,
            blocks=BLOCKS,
            seed=index,
            fail_at=5000 + 23 * index if half else None,
            hparams={"lr": 10 ** -(2 + index % 3), "seed": index},
            setting={"dtype_policy": "mixed_float16" if half else "float32"},
        )
    workers = [
        SimulatedRun(root / "workers" / "job", blocks=BLOCKS, seed=rank, rank=rank, fail_at=9000 + (rank != 37))
        for rank in range(64)
    ]
    for worker in workers:
        worker.train(STEPS).close()
    simulate(root / "long" / "job", 1_000_000, blocks=BLOCKS, fail_at=990_000)
    for name in ("workers", "long"):  # Something to change from.
        simulate(root / name / "first", 20, fail_at=10)


def measure(root: Path, flags: list[str]) -> None:
    columns = "first paint", "run: verdict", "run: heat map", "run: devices", "largest response", "server memory"
    print_row("logdir", *columns)
    print_row(*["---"] * (len(columns) + 1))
    with chromium() as browser:
        for name, (folder, runs) in LOGDIRS.items():
            with tensorboard("--logdir", root / folder, "--reload_interval=0", *flags) as server:
                _wait_until_loaded(server, root / folder)
                print_row(name, *_measure_page(browser, server, runs))

    command = [sys.executable, "-m", "tb_nanplugin", "report"]
    seconds = take_turns(
        {
            name: lambda name=name: subprocess.run([*command, root / LOGDIRS[name][0]], capture_output=True)
            for name in ("20 runs", "200 runs")
        },
        rounds=3,
        warm_up=1,
    )
    times = ", ".join(f"{statistics.median(each):.2f} s for {name}" for name, each in seconds.items())
    print(f"\nreport: {times}; {ratio(seconds['200 runs'], seconds['20 runs']):.1f}× for ten times the runs")


def _wait_until_loaded(server: TensorBoard, logdir: Path) -> None:
    """Without a request to the plugin, whose caches must start cold."""
    writers = len({file.parent for file in logdir.rglob("*tfevents*")})
    eventually(lambda: len(server.json("data/runs")) >= writers)
    front = psutil.Process(server.pid)
    eventually(lambda: sum(process.cpu_percent(0.3) for process in [front, *front.children()]) < 5)


def _measure_page(browser: Any, server: TensorBoard, runs: int) -> list[str]:
    front = psutil.Process(server.pid)
    memory_before = front.memory_info().rss
    paints = []
    for _ in range(ROUNDS):
        for context in browser.contexts:
            context.close()
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.add_init_script(_WATCH_FIRST_PAINT)
        page.goto(f"{server.url}#nan")
        frame = page.wait_for_selector("iframe").content_frame()
        paints.append(frame.wait_for_function("window.paintedAfter").json_value())
        frame.wait_for_selector(".devices button")
    frame.evaluate("performance.setResourceTimingBufferSize(10000)")
    # Each run is opened once, so that no change is answered from a cache.
    changes = [frame.evaluate(_CHANGE_RUN, index) for index in range(1, runs, max(1, runs // 50))]
    return [
        *(_milliseconds(times) for times in [paints, *zip(*changes, strict=True)]),
        f"{frame.evaluate(_LARGEST_RESPONSE) / 1e6:.2f} MB",
        f"+{(front.memory_info().rss - memory_before) / 1e6:.0f} MB",
    ]


def _milliseconds(times: Any) -> str:
    return f"{statistics.median(times):,.0f} ms" + f" (most {max(times):,.0f})" * (len(times) > 1)


def _write_runs(logdir: Path, runs: int) -> None:
    original = Original(lambda folder: record_collapse(folder, 100))
    for index in range(runs):
        original.copy(logdir / f"run{index}")


def _write_restarts(logdir: Path, restarts: int) -> None:
    original = _original(fail_at=30)
    for attempt in range(restarts):
        original.copy(logdir, attempt)


@functools.cache
def _original(steps: int = 40, blocks: int = 2, fail_at: int | None = None) -> Original:
    return Original(lambda folder: simulate(folder, steps, blocks=blocks, fail_at=fail_at))


CASES: dict[str, tuple[str, int, Callable[[Path, int], None]]] = {
    "runs": ("{:,} runs of 100 recorded tensors, 90 of which go bad in one step", 200, _write_runs),
    "tensors": ("{:,} recorded tensors, nine tenths of which go bad in one step", 2000, record_collapse),
    "ranks": ("{:,} ranks that all fail", 1024, lambda logdir, n: _original(fail_at=30).copy_job(logdir, n)),
    "attempts": ("1,024 ranks, attempts: {:,}", 10, lambda logdir, n: _original().copy_job(logdir, 1024, n)),
    "restarts": ("{:,} attempts of one rank that all fail", 1000, _write_restarts),
    "workers": (
        "{:,} workers of 504 tensors and 10,000 steps",
        64,
        lambda logdir, n: _original(STEPS, BLOCKS, 9000).copy_job(logdir, n),
    ),
}


def grow(case: str, flags: list[str]) -> None:
    """Each route's first answer from a real TensorBoard, in the order in which the page asks."""
    logging.disable(logging.WARNING)
    title, full_size, write_case = CASES[case]
    columns = "report", "runs", "run", "grid", "devices"
    print_row("logdir", *columns)
    print_row(*["---"] * (len(columns) + 1))
    for size in (full_size // 10, full_size):
        with tempfile.TemporaryDirectory() as folder:
            write_case(logdir := Path(folder), size)
            seconds = [statistics.median(_timed(tb_nanplugin.report, logdir)[1] for _ in range(3))]
            with tensorboard("--logdir", logdir, "--reload_interval=0", *flags) as server:
                _wait_until_loaded(server, logdir)
                seconds += _time_routes(server)
        print_row(title.format(size), *(f"{each:.2f} s" for each in seconds))


def _time_routes(server: TensorBoard) -> list[float]:
    listed, runs_seconds = _timed(server.ask, "runs")
    run, run_seconds = _timed(server.ask, "run", run=listed["runs"][0]["run"])
    scope = {"run": run["run"], **run["opening"]}
    grid, grid_seconds = _timed(server.ask, "grid", **scope)
    key = (run["incidents"] or grid["rows"])[0]["key"]
    return [runs_seconds, run_seconds, grid_seconds, _timed(server.ask, "devices", **scope, tensor=key)[1]]


def _timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    for action in ("write", "measure"):
        actions.add_parser(action).add_argument("directory", type=Path)
    actions.add_parser("grow").add_argument("case", choices=CASES)
    options, tensorboard_flags = parser.parse_known_args()
    if options.action == "write":
        write(options.directory)
    elif options.action == "measure":
        measure(options.directory, tensorboard_flags)
    else:
        grow(options.case, tensorboard_flags)
