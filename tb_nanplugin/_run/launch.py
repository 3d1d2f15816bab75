"""Turns this process into the program, with the options in its environment."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tb_nanplugin._run import lookout, startup
from tb_nanplugin._watch.options import Options

_ISOLATING_FLAGS = str.maketrans("", "", "EIS")
"""Under these Python would not import `sitecustomize` from PYTHONPATH."""


def launch(options: Mapping[str, Any], program: Sequence[str]) -> NoReturn:
    """`options` are the arguments of `Options`. `program` is what would follow `python`, or a command on the PATH."""
    checked = {**options, "logdir": Options(**options).logdir}
    command = _command(program)
    environment = os.environ | {
        lookout.OPTIONS: json.dumps(checked),
        "TB_NANPLUGIN_RUN_PREFIX": sys.prefix,
        "PYTHONPATH": os.pathsep.join(filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")])),
    }
    environment.pop(lookout.MARKER, None)
    sys.stdout.flush()
    if os.name == "nt":  # There `exec` starts a process and does not wait for it. Ctrl-C reaches the child by itself.
        child = subprocess.Popen(command, env=environment)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(child.wait())
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a command would inherit.
    os.execve(command[0], command, environment)


def _command(program: Sequence[str]) -> list[str]:
    first = program[0]
    if first == "-m" or os.path.exists(first):
        return [sys.executable, *_interpreter_flags(), *program]
    if path := shutil.which(first):
        return [path, *program[1:]]
    raise FileNotFoundError(f"there is no script or command {first}; give a Python file, or -m and a module")


def _interpreter_flags() -> list[str]:
    """Those that this Python was started with, such as torchrun's `-u`."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1][1:].isalpha():
        flags[-1] = flags[-1].rstrip("mc")
    flags = [flag.translate(_ISOLATING_FLAGS) if flag[:1] == "-" and flag[1:].isalpha() else flag for flag in flags]
    return [flag for flag in flags if flag != "-"]
