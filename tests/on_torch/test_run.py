"""`tb-nanplugin run` on the programs of unedited.py."""

import os
import re
import subprocess
import sys

import pytest

from tests.manual import CHECKOUT, examples
from tests.on_torch.helpers import Net, batches, place, run_in, watched

MINE = (3, "forward", "mine", "aten.log")
ORIGINS = {
    "plain": MINE,
    "first_step_by_name": (0, *MINE[1:]),
    "called_before_the_optimizer": MINE,
    "by_hand": (0, *MINE[1:]),
    "in_a_thread": MINE,
    "two_models": (3, "forward", "Other.mine", "aten.log"),
    "no_module": (3, "loss", "loss", "aten.log"),
    "crashing": MINE,
    "spawning": MINE,
    "watching_by_itself": MINE,
    "watching_without_with": MINE,
    "hugging_face": (0, "forward", "net.mine", "aten.log"),
    "hugging_face_by_itself": (0, "forward", "net.mine", "aten.log"),
    "lightning": (3, "forward", "net.mine", "aten.log"),
    "keras_fit": (3, "forward", "log", "aten.log"),
    "keras_batches": (3, "forward", "log", "aten.log"),
}
OTHERS = ["compiled_step", "folds", "probes_in_between", "inference"]


def run(directory, *arguments):
    command = [sys.executable, "-m", "tb_nanplugin", "run", "--logdir", "logs", *arguments]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=450)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unedited")
    done = run(directory, "-m", "tests.on_torch.unedited", *OTHERS, *ORIGINS)
    assert (done.returncode, "nothing was watched" in done.stderr) == (0, False), done.stderr
    return directory


def said_by(directory, name):
    return re.findall("tb_nanplugin: (.*)", (directory / f"{name}.log").read_text())


@pytest.mark.parametrize("name", ORIGINS)
def test_one_attempt_has_the_origin(directory, name):
    log = (directory / f"{name}.log").read_text()
    assert (directory / f"{name}.code").read_text() == str(int(name in ("crashing", "watching_without_with"))), log
    run = run_in(directory / name)
    assert (place(run.origin), len(run.attempts)) == (ORIGINS[name], 1), log
    assert "training goes on (" not in log


def test_the_verdict_is_that_of_watch(directory, tmp_path):
    assert run_in(directory / "plain").verdict == watched(tmp_path, Net(), batches(mine_at=3)).verdict


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("plain", "found the model Net with the optimizer SGD"),
        ("two_models", "found the models Net and Other with the optimizers Adam and Adam"),
        ("no_module", "found tensors outside any model with the optimizer SGD"),
        ("hugging_face", "found the model Regressor, in Trainer.train"),
        ("lightning", "found the model Module, in Lightning's fit"),
        ("keras_fit", "found the model Sequential with the optimizer SGD, in Keras's fit"),
        ("watching_by_itself", "the program watches by itself"),
        ("hugging_face_by_itself", "the program watches by itself"),
    ],
)
def test_it_says_what_it_found(directory, name, opening):
    assert sum(line.startswith(opening) for line in said_by(directory, name)) == 1
    assert sum(line.startswith("watching ") for line in said_by(directory, name)) == 1


def test_a_step_that_is_compiled_as_a_whole(directory):
    assert place(run_in(directory / "compiled_step").origin)[:3] == MINE[:3]


def test_each_new_model_is_an_attempt(directory):
    origin = run_in(directory / "folds").origin
    assert (origin.attempt, place(origin)) == (2, MINE)


def test_a_side_model_takes_the_watch_only_once(directory):
    run = run_in(directory / "probes_in_between")
    assert (place(run.origin), [attempt.first_step for attempt in run.attempts]) == (MINE, [0, 0, 2])
    assert any(line.startswith("step 1 was not watched") for line in said_by(directory, "probes_in_between"))


def test_a_model_that_is_only_called(directory):
    origin = run_in(directory / "inference").origin
    assert (origin.tensor, origin.rows) == ("x", [1])


def test_stop_ends_the_example_of_the_manual_normally(tmp_path):
    (source,) = examples("run.md")
    (tmp_path / "train.py").write_text(source)
    done = run(tmp_path, "--on-nan", "stop", "train.py", "--lr", "3")
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (0, "", False), done.stderr
    assert run_in(tmp_path / "logs").status == "failed"
