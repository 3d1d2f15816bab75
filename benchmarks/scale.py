"""The dashboard and `report` on large logdirs that the real recorder wrote.

    python -m benchmarks.scale write DIR      # once; about ten minutes
    python -m benchmarks.scale measure DIR

Run it in the .venv-newest that tests/run makes. The steps come from the simulated model of tests/dashboard.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from benchmarks.paired import print_row, ratio, take_turns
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "measure"])
    parser.add_argument("directory", type=Path)
    options, tensorboard_flags = parser.parse_known_args()
    if options.action == "write":
        write(options.directory)
    else:
        measure(options.directory, tensorboard_flags)
