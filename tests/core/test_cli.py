"""The command, its exit codes, and logdirs as people have them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.compat.proto import event_pb2, summary_pb2

import tb_nanplugin
from tb_nanplugin._records.framing import frame
from tb_nanplugin._surfaces.cli import main
from tests.core.helpers import NAN, Training, event_files, only_run, passing, record_run, spreading


def exit_code(*arguments):
    return main(["report", *map(str, arguments)])


def write_scalars(directory):
    directory.mkdir(parents=True, exist_ok=True)
    summary = summary_pb2.Summary(value=[summary_pb2.Summary.Value(tag="loss", simple_value=NAN)])
    path = directory / "events.out.tfevents.1.host"
    path.write_bytes(frame(event_pb2.Event(wall_time=1, summary=summary).SerializeToString()))
    return path


def test_the_json_has_the_documented_shape(tmp_path, capsys):
    Training(tmp_path / "sweep" / "a").train(3).train(1, spreading("head")).close()
    assert exit_code(tmp_path, "--json") == 1
    document = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert document == tb_nanplugin.report(tmp_path).to_json()
    (run,) = document["runs"]
    assert (document["format"], run["run"], run["status"]) == (1, "sweep/a", "failed")
    fixed = {
        "attempt": 1,
        "step": 3,
        "step_range": [3, 3],
        "split": "train",
        "phase": "forward",
        "tensor": "head",
        "device": "CPU:0",
        "devices": ["CPU:0"],
        "kind": "nan",
        "counts": {"nan": 1, "+inf": 0, "-inf": 0},
        "dtype": "float32",
        "shape": [4, 3],
        "first_index": [2, 1],
    } | dict.fromkeys(["op", "source", "replay", "replay_reason"])
    assert fixed.items() <= run["origin"].items()
    assert {"origin": run["origin"], "last_step": 3, "lasting": True}.items() <= run["incidents"][0].items()


def test_exit_codes_put_harm_before_damage(tmp_path):
    record_run(tmp_path / "finite", 3)
    Training(tmp_path / "benign").train(2, {"y": NAN}).close()
    assert exit_code(tmp_path) == 0
    Training(tmp_path / "recovered").train(1, passing("x")).train(1).close()
    assert (exit_code(tmp_path), exit_code(tmp_path, "--fail-on", "failed")) == (1, 0)
    (file,) = event_files(tmp_path / "finite")
    file.write_bytes(file.read_bytes()[:-1])
    assert (exit_code(tmp_path), exit_code(tmp_path, "--fail-on", "failed")) == (1, 2)


@pytest.mark.parametrize(
    ("logdir", "message"),
    [
        ("missing", "does not exist"),
        ("empty", "holds no NaN records"),
        ("scalars/events.out.tfevents.1.host", "is a file"),
        ("", "is empty"),
        ("nosuchscheme://bucket/logs", "does not know"),
        ("s3://", "names no bucket"),
    ],
)
def test_nothing_to_read_is_exit_2_and_never_finite(tmp_path, monkeypatch, capsys, logdir, message):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    write_scalars(Path("scalars"))
    assert exit_code(logdir) == 2
    output = capsys.readouterr()
    assert (output.out, message in output.err) == ("", True)


def test_an_error_never_exits_1(tmp_path, monkeypatch, capsys):
    record_run(tmp_path, 3, 1)
    assert exit_code(tmp_path, "--html", "~nosuchuser/x") == 2
    monkeypatch.setattr("tb_nanplugin._surfaces.report.diagnose_runs", lambda logs: 1 / 0)
    assert exit_code(tmp_path) == 2
    assert [line.split(":")[0] for line in capsys.readouterr().err.splitlines()] == ["tb-nanplugin"] * 2


@pytest.mark.parametrize("arguments", [["scan", "nope"], ["report", "nope"], ["report", "--nope"]])
def test_an_error_exits_2_even_if_nobody_reads_it(arguments):
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as closed:
        assert subprocess.call([sys.executable, "-m", "tb_nanplugin", *arguments], stdout=closed, stderr=closed) == 2


def test_the_users_text_cannot_drive_the_terminal(tmp_path, capsys, caplog):
    evil = "a\x1b[2J\nforged [finite]\u202e"
    record_run(tmp_path / "run\x1b[1m", 3, 1, name=evil, hparams={evil: evil})
    record_run(tmp_path / "other", 3, hparams={evil: 1})
    exit_code(tmp_path)
    for text in (capsys.readouterr().out, caplog.records[0].getMessage()):
        assert r"a\x1b[2J\nforged" in text
        assert not {"\x1b", "\u202e"} & set(text)
    assert tb_nanplugin.report(tmp_path).runs[0].origin.tensor == evil


def test_html_is_written_beside_the_text_and_a_notebook_gets_it_too(tmp_path, capsys):
    record_run(tmp_path / "logs", 3, 1, name="pressure")
    assert exit_code(tmp_path / "logs", "--html", tmp_path / "report.html") == 1
    assert "first NaN at step 1 in pressure" in capsys.readouterr().out
    assert "<script" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<iframe" in tb_nanplugin.report(tmp_path / "logs")._repr_html_()


def test_the_command_copes_with_an_ascii_terminal_and_a_closed_pipe(tmp_path):
    record_run(tmp_path / "größe", 3, 1, name="温度")
    command = [sys.executable, "-m", "tb_nanplugin", "report", tmp_path]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=False)
    assert (result.returncode, result.stderr, rb"\u6e29" in result.stdout) == (1, b"", True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


@pytest.mark.parametrize("name", ["with space", "größe/模型", "[a]*?", "100%", "nan", "nan-2", "caf\udce9"])
def test_odd_run_names_come_back(tmp_path, name):
    record_run(tmp_path / name, 3, 1, name=name)
    run = only_run(tmp_path)
    assert (run.run, run.origin.tensor) == (name, name)


@pytest.mark.parametrize(
    "spelling",
    [
        "~/logs/",
        "logs//",
        "./other/../logs",
        Path("logs"),
        "file://{}/logs",
        "file://localhost{}/logs",
        "file:{}/l%6Fgs",
    ],
)
def test_every_spelling_of_a_logdir_is_the_same_one(tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    spelling = spelling.format(tmp_path) if isinstance(spelling, str) else spelling
    record_run(spelling, 3, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]
    assert (only_run(spelling).run, only_run(spelling).origin.step) == (".", 1)


def test_a_change_of_directory_moves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tb_nanplugin.watch("logs") as watcher:
        (tmp_path / "elsewhere").mkdir()
        os.chdir("elsewhere")
        watcher.record("u", NAN)
    assert only_run(tmp_path).run == "logs"


def test_links_are_followed_once_and_a_run_keeps_its_own_name(tmp_path):
    logs = tmp_path / "logs"
    record_run(logs / "run", 3)
    record_run(tmp_path / "outside", 3)
    for name, target in {"latest": logs / "run", "linked": tmp_path / "outside", "loop": logs, "dead": "none"}.items():
        (logs / name).symlink_to(target)
    (tmp_path / "link").symlink_to(logs)
    assert [run.run for run in tb_nanplugin.report(tmp_path / "link").runs] == ["linked", "run"]


def test_other_plugins_files_are_left_alone_even_if_they_are_damaged(tmp_path):
    theirs = write_scalars(tmp_path / "run")
    write_scalars(tmp_path / "nan-sweep").write_bytes(b"not an event file")
    (tmp_path / "run" / "events.out.tfevents.2.host.profile-empty").touch()
    before = theirs.read_bytes()
    record_run(tmp_path / "run", 3)
    assert (only_run(tmp_path).status, theirs.read_bytes()) == ("finite", before)
    assert {file.parent.name for file in event_files(tmp_path / "run") if ".nan-" in file.name} == {"nan"}
