"""The `tb-nanplugin` command."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tb_nanplugin._diagnosis.wording import printable
from tb_nanplugin._surfaces.cli.scan import add_scan_command

_EXIT_CODES = (
    "Exits 1 if it found something harmful, else 2 if something could not be read or there was nothing to read, else 0."
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return options.run(options)
    except (OSError, ValueError) as error:
        print(f"tb-nanplugin: {printable(str(error))}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tb-nanplugin", description="Finds where the first harmful NaN or Inf came from.", epilog=_EXIT_CODES
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("report", help="give the verdict on each run below a logdir", epilog=_EXIT_CODES)
    command.set_defaults(run=_report)
    command.add_argument("logdir", metavar="LOGDIR", help="a directory, or a URL such as s3://bucket/logs")
    output = command.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON instead of text")
    output.add_argument("--html", metavar="FILE", type=Path, help="also write the dashboard as one self-contained file")
    command.add_argument(
        "--fail-on",
        choices=["harmful", "failed"],
        default="harmful",
        help='with "failed", a run that recovered passes (default: %(default)s)',
    )

    add_scan_command(commands, _EXIT_CODES, _finish)
    return parser


def _finish(output: str, harmful: bool, unreadable: bool) -> int:
    try:
        print(output, flush=True)
    except BrokenPipeError:  # As after `| head`. The exit code still tells, and Python must not flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1 if harmful else 2 if unreadable else 0


def _report(options: argparse.Namespace) -> int:
    from tb_nanplugin._surfaces.report import report  # Here, so that `scan` starts quickly.

    result = report(options.logdir)
    if options.html:
        from tb_nanplugin._surfaces.saved_page.page import (
            render_page,  # It brings in the plugin, which text can do without.
        )

        options.html.expanduser().write_text(render_page(result.logdir), encoding="utf-8", errors="backslashreplace")
    failing = ("failed",) if options.fail_on == "failed" else ("failed", "recovered")
    return _finish(
        json.dumps(result.to_json(), indent=2) if options.json else str(result),
        harmful=any(run.status in failing for run in result.runs),
        unreadable=any(run.damage or run.status == "unknown" for run in result.runs),
    )
