"""The `tb-nanplugin` command."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tb_nanplugin._surfaces.cli.output import EXIT_CODES, complain, exit_code, flush_both, show
from tb_nanplugin._surfaces.cli.run import add_run_command
from tb_nanplugin._surfaces.cli.scan import add_scan_command


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = _parser().parse_args(arguments)
    finally:
        flush_both()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return options.run(options)
    except Exception as error:  # Python would exit 1, which here means that something harmful was found.
        complain(str(error) if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: {error}")
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tb-nanplugin", description="Finds where the first harmful NaN or Inf came from.", epilog=EXIT_CODES
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("report", help="give the verdict on each run below a logdir", epilog=EXIT_CODES)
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

    add_scan_command(commands)
    add_run_command(parser, commands)
    return parser


def _report(options: argparse.Namespace) -> int:
    from tb_nanplugin._surfaces.report import report  # Here, so that `scan` starts quickly.

    result = report(options.logdir)
    if options.html:
        from tb_nanplugin._surfaces.saved_page.page import (
            render_page,  # It brings in the plugin, which text can do without.
        )

        page = render_page(result.logdir)
        Path(os.path.expanduser(options.html)).write_text(page, encoding="utf-8", errors="backslashreplace")
    for text in [json.dumps(result.to_json(), indent=2)] if options.json else result.sections():
        show(text)
    if not result.runs:
        return exit_code(harmful=any(run.loss_failed for run in result.unwatched), unreadable=True)
    failing = ("failed",) if options.fail_on == "failed" else ("failed", "recovered")
    return exit_code(
        harmful=any(run.status in failing for run in result.runs),
        unreadable=any(run.damage or run.status == "unknown" for run in result.runs),
    )
