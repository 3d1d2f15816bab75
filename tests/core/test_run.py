"""`tb-nanplugin run` leaves a program as Python would run it. tests/on_torch/test_run.py has those with a model."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tb_nanplugin._surfaces.cli import main
from tests.manual import CHECKOUT

LOOK_AROUND = """
import json, os, signal, sys
import __main__
seen = [sys.argv, sys.path, __name__, __file__, __main__.__dict__ is globals(), sys.flags.optimize, sys.stdin.read()]
seen += [getattr(__spec__, "name", None), str(signal.getsignal(signal.SIGINT)), str(signal.getsignal(signal.SIGTERM))]
print(json.dumps([*seen, "numpy" in sys.modules, getattr(sys, "site_was_customized", False)]))
sys.exit(7)
"""
ARGUMENTS = ["--lr", "3", "--logdir", "own", "-m", "x", "--", "--help", "--log", ""]


@pytest.fixture
def python(tmp_path):
    def python(source, *arguments):
        (tmp_path / "train.py").write_text(source)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(CHECKOUT), str(tmp_path / "site")])}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, input="typed", capture_output=True, text=True)

    return python


def run(*arguments):
    return ["-m", "tb_nanplugin", "run", "--logdir", "logs", *arguments]


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_the_program_sees_what_it_would_without_it(python, tmp_path, program):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.site_was_customized = True")
    plain, watched = (python(LOOK_AROUND, "-O", *before, *program, *ARGUMENTS) for before in ([], run()))
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    assert (plain.returncode, json.loads(plain.stdout)[-2:]) == (7, [False, True])


def test_a_traceback_is_the_program_s_own_and_nothing_found_is_said(python, tmp_path):
    plain, watched = (python("1 / 0", *before, "train.py") for before in ([], run()))
    assert watched.returncode == 1
    assert watched.stderr.startswith(plain.stderr)
    assert "nothing was watched" in watched.stderr
    assert f"tb_nanplugin.watch({str(tmp_path / 'logs')!r})" in watched.stderr


def test_a_signal_ends_the_process_that_was_started(python):
    done = python("import os, signal; os.kill(os.getpid(), signal.SIGTERM)", *run("train.py"))
    assert done.returncode == -signal.SIGTERM


def test_the_flags_reach_the_program_s_children_through_a_command(python, tmp_path):
    flags = ["--on-nan", "skip", "--initial-step", "5", "--hparams", "lr=0.1", "--hparams", '{"data": "a=b"}']
    flags += ["--replay", "True", "--capsule", "--every", "3", "--expected", "*/mask=-inf,nan"]
    source = "import os, sys; print(os.environ['TB_NANPLUGIN_RUN'], 'tb_nanplugin._run.lookout' in sys.modules)"
    options, is_started = python(source, *run(*flags, "env", sys.executable, "train.py")).stdout.rsplit(maxsplit=1)
    assert is_started == "True"
    assert json.loads(options) == {
        "logdir": str(tmp_path / "logs"),
        "on_nan": "skip",
        "initial_step": 5,
        "hparams": {"lr": 0.1, "data": "a=b"},
        "replay": True,
        "capsule": True,
        "every": 3,
        "expected": {"*/mask": ["-inf", "nan"]},
    }


def test_a_launcher_s_local_rank_goes_to_the_program(python):
    done = python("import sys; print(sys.argv)", *run("train.py", "x")[:2], "--local_rank=1", *run("train.py", "x")[2:])
    assert done.stdout == "['train.py', '--local_rank=1', 'x']\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["no-such-script.py"], "there is no script or command no-such-script.py"),
        (["--every", "0", __file__], "every= got 0"),
        (["--expected", "mask=zero", __file__], "got 'zero'"),
        (["--capsule", "--no-replay", __file__], "capsule=True saves"),
        (["--hparams", "lr", __file__], "as in lr=0.01"),
        (["-m"], "give the script to run"),
        ([], "give the script to run"),
    ],
)
def test_a_usage_error_exits_2_before_the_program_starts(arguments, complaint, capsys, monkeypatch):
    monkeypatch.delattr(os, "execve")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["run", "--logdir", "logs", *arguments]))
    assert complaint in capsys.readouterr().err
