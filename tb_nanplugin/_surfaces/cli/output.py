"""The commands' output and exit codes. A reader that has gone, as after `| head`, changes no exit code."""

from __future__ import annotations

import os
import sys
from typing import TextIO

from tb_nanplugin._diagnosis.wording import printable

EXIT_CODES = (
    "Exits 1 if it found something harmful, else 2 if something could not be read or there was nothing to read, else 0."
)


def exit_code(harmful: bool, unreadable: bool) -> int:
    return 1 if harmful else 2 if unreadable else 0


def show(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise


def complain(message: str) -> None:
    try:
        if sys.stderr:
            print(f"tb-nanplugin: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def flush_both() -> None:
    """For what argparse has printed."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            _discard(stream)


def _discard(stream: TextIO) -> None:
    """Or else Python fails to flush it at exit, and exits 120."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
