"""The `run` command."""

from __future__ import annotations

import argparse
import contextlib
import json
from typing import Any, NoReturn

_REPLAY = {"auto": "auto", "true": True, "false": False}


def add_run_command(parser: argparse.ArgumentParser, commands: Any) -> None:
    for flag in ("--local_rank", "--local-rank"):  # Some launchers put it before all else, for the program.
        parser.add_argument(flag, dest="local_rank", type=f"{flag}={{}}".format, help=argparse.SUPPRESS)
    command = commands.add_parser(
        "run",
        help="watch a program without editing it",
        usage="%(prog)s --logdir DIR [OPTION...] (SCRIPT | -m MODULE) [ARG...]",
        description="Runs a PyTorch, Trainer, Lightning or Keras program, and watches the models that it trains.",
        epilog="Exits as the program does, or with 2 if it cannot be started.",
        allow_abbrev=False,
    )
    command.set_defaults(run=lambda options: _run(command, options))
    add = command.add_argument
    add("--logdir", metavar="DIR", required=True, help="the run's directory, or a URL such as s3://bucket/logs/a")
    add(
        "--on-nan",
        choices=["continue", "stop", "raise", "skip"],
        default="continue",
        help="what a harmful step leads to (default: %(default)s)",
    )
    add("--initial-step", metavar="N", type=int, help="the first step's number in a resumed run")
    add(
        "--hparams",
        metavar="NAME=VALUE",
        type=_hparams,
        action="append",
        default=[],
        help="a setting to compare runs by, or a JSON object of them; may be repeated",
    )
    add("--replay", type=str.lower, choices=_REPLAY, default="auto", help="whether to run a failing step again")
    add("--no-replay", dest="replay", action="store_const", const="false", help="the same as --replay false")
    add("--capsule", action="store_true", help="save the failing batch and the weights from before it")
    add("--every", metavar="N", type=_every, default="auto", help="in PyTorch, read each Nth step in full")
    add(
        "--expected",
        metavar="PATTERN=KINDS",
        type=_expected,
        action="append",
        default=[],
        help="kinds that are harmless in these tensors, as in '*/mask=-inf,nan'; may be repeated",
    )
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file or a command, and its arguments")


def _run(command: argparse.ArgumentParser, options: argparse.Namespace) -> NoReturn:
    from tb_nanplugin._run.launch import launch

    if options.module:
        program = ["-m", *options.module, *options.program]
    elif not (program := options.program[options.program[:1] == ["--"] :]):
        command.error("give the script to run, or -m and a module")
    at = 2 if program[0] == "-m" else 1
    program[at:at] = [] if options.local_rank is None else [options.local_rank]
    given = {name: getattr(options, name) for name in ("logdir", "on_nan", "initial_step", "capsule", "every")}
    given |= {name: _merged(getattr(options, name)) for name in ("hparams", "expected")}
    launch(given | {"replay": _REPLAY[options.replay]}, program)


def _merged(mappings: list[dict[str, Any]]) -> dict[str, Any] | None:
    return {key: value for mapping in mappings for key, value in mapping.items()} or None


def _hparams(text: str) -> dict[str, Any]:
    if text.startswith("{"):
        return _json_object(text)
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"got {text!r}; give a name and a value, as in lr=0.01")
    with contextlib.suppress(ValueError):
        return {name: json.loads(value)}
    return {name: value}


def _expected(text: str) -> dict[str, Any]:
    if text.startswith("{"):
        return _json_object(text)
    pattern, _, kinds = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"got {text!r}; give a pattern and kinds, as in episode_return=nan")
    return {pattern: kinds.split(",")}


def _json_object(text: str) -> dict[str, Any]:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"got {text!r}, which is not a JSON object ({error})") from None


def _every(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"got {text!r}; give auto, or a whole number from 1 up")
    return text if text == "auto" else int(text)
