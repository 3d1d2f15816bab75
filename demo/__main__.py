"""Trains a few small runs in each framework that is installed and a sweep, and opens TensorBoard on them."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path

from tensorboard import program

import tb_nanplugin

# The framework, its module here, and the directory of its runs.
RUNS = (("tensorflow", "run_keras", "keras"), ("torch", "run_torch", "pytorch"), ("jax", "run_jax", "jax"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python demo", description=__doc__, epilog="Other options go to TensorBoard.")
    parser.add_argument("--logdir", type=Path, help="where to write the runs (default: a new temporary directory)")
    parser.add_argument("--no-tensorboard", action="store_true", help="only train, and print the report")
    options, tensorboard_options = parser.parse_known_args()
    runs = [(module, name) for framework, module, name in RUNS if importlib.util.find_spec(framework)]
    if not runs:
        parser.error('no framework is installed; run pip install ".[tensorflow]" first')
    runs.append(("run_sweep", "sweep"))
    logdir = options.logdir or Path(tempfile.mkdtemp(prefix="nan-demo-"))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for module, name in runs:
        # One process each: the frameworks do not always get along in one.
        code = f"import pathlib, sys, {module}; {module}.train(pathlib.Path(sys.argv[1]))"
        subprocess.run([sys.executable, "-c", code, (logdir / name).resolve()], cwd=Path(__file__).parent, check=True)
    print(f"\n{tb_nanplugin.report(logdir)}\n", flush=True)
    if options.no_tensorboard:
        return 0
    return serve(logdir, tensorboard_options)


def serve(logdir: Path, options: list[str]) -> int:
    board = program.TensorBoard()
    board.configure(["tensorboard", "--logdir", str(logdir), *options])
    url = f"{board.launch()}#nan"
    print(f"TensorBoard is at {url} (Ctrl-C ends it)", flush=True)
    if sys.stdout.isatty():
        webbrowser.open(url)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
    return 0


if __name__ == "__main__":
    sys.exit(main())
