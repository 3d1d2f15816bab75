"""The `scan` command."""

from __future__ import annotations

import argparse
import json
import os
from typing import Any

from tb_nanplugin._checkpoints.results import Scan
from tb_nanplugin._diagnosis.results import to_json
from tb_nanplugin._surfaces.cli.output import EXIT_CODES, complain, exit_code, show
from tb_nanplugin._surfaces.cli.scan_text import render_scan

_JSON_FORMAT = 1


def add_scan_command(commands: Any) -> None:
    command = commands.add_parser("scan", help="look for NaN and Inf in checkpoints", epilog=EXIT_CODES)
    command.set_defaults(run=_run)
    command.add_argument("paths", metavar="PATH", nargs="+", help="a checkpoint, or a folder to search for them")
    command.add_argument("--json", action="store_true", help="print JSON instead of text")
    command.add_argument(
        "--expected",
        metavar="PATTERN",
        action="append",
        default=[],
        help="tensors that hold NaN or Inf by design, such as '*.padding'; may be repeated",
    )
    command.add_argument(
        "--fail-on",
        choices=["harmful", "failed"],
        default="harmful",
        help='with "failed", a series passes if a finite checkpoint follows its last bad one (default: %(default)s)',
    )


def _run(options: argparse.Namespace) -> int:
    # Once NumPy is imported its BLAS threads spin for a while, on cores that the scan needs and with nothing to do.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from tb_nanplugin._checkpoints.scanner import scan  # The other commands need not wait for it.

    result = scan(options.paths, options.expected)
    faults = [f"{checkpoint.path}: {error}" for checkpoint in result.checkpoints for error in checkpoint.errors]
    output = json.dumps({"format": _JSON_FORMAT, **to_json(result)}, indent=2) if options.json else render_scan(result)
    show(output)
    for fault in faults:
        complain(fault)
    return exit_code(harmful=_fails(result, options.fail_on), unreadable=bool(faults))


def _fails(result: Scan, fail_on: str) -> bool:
    passing = [series for series in result.series if series.recovered and fail_on == "failed"]
    passed = {path for series in passing for path in series.checkpoints}
    failed = (checkpoint.path for checkpoint in result.checkpoints if checkpoint.status == "failed")
    return any(passed.isdisjoint((path, os.path.dirname(path))) for path in failed)
