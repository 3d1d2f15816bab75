"""The first offender survives a real TensorBoard, under each of its loaders and with no flag of ours."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto import event_pb2
from tensorboard.plugins.hparams import summary_v2 as hparams

import tb_nanplugin
from tb_nanplugin._records import codec
from tb_nanplugin._records.kinds import NAN, POSINF
from tests.dashboard.servers import eventually, tensorboard, wait_for_report
from tests.dashboard.simulated import ORIGIN, simulate
from tests.dashboard.sweep import append_events, scalar, write_arrays, write_restarted

KILLED_WATCHER = """
import os, signal, sys, tb_nanplugin
watcher = tb_nanplugin.watch(sys.argv[1])
for step in range(10):
    watcher.record("pressure", [1.0, float("nan") if step == 9 else 2.0], step=step, device="node3")
os.kill(os.getpid(), signal.SIGKILL)
"""


def only_file(directory):
    (path,) = directory.glob("*tfevents*")
    return path


def spoil(path, after):
    """Changes a byte that follows the first `after`."""
    data = bytearray(path.read_bytes())
    data[data.index(after) + len(after) + 2] ^= 0x01
    path.write_bytes(data)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("loaders")
    for command in ([Path(__file__).with_name("log_summaries.py"), root], ["-c", KILLED_WATCHER, root / "killed"]):
        result = subprocess.run([sys.executable, *command], capture_output=True, text=True)
        assert result.returncode == -signal.SIGKILL, result.stderr
    starts = [{"step": step, "session_log": {"status": event_pb2.SessionLog.START}} for step in (0, 0)]
    append_events(only_file(root / "op" / "purged"), *starts)

    simulate(root / "long", 5000, fail_at=3137)
    write_restarted(root / "restarted")
    simulate(root / "rewritten", 10, fail_at=7)
    simulate(root / "rewritten", 2, initial_step=5)
    with tb_nanplugin.watch(root / "writers") as first, tb_nanplugin.watch(root / "writers") as second:
        for step in range(8):
            first.record("pressure", np.nan if step >= 6 else 1.0, step=step, device="node1")
            second.record("pressure", np.inf if step >= 4 else 1.0, step=step, device="node2")

    write_arrays(root / "with hparams é")
    append_events(root / "with hparams é" / "events.out.tfevents.1", {"summary": hparams.hparams_pb({"depth": 12})})

    write_arrays(root / "damaged" / "verdict", bad_step=20)
    spoil(only_file(root / "damaged" / "verdict" / "nan"), b'"Progress"')
    write_arrays(root / "damaged" / "healthy")
    spoil(only_file(root / "damaged" / "healthy" / "nan"), b'"Catalogue"')
    (root / "damaged" / "garbage" / "nan").mkdir(parents=True)
    (root / "damaged" / "garbage" / "nan" / "events.out.tfevents.1").write_bytes(np.random.default_rng(0).bytes(500))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codec, "FORMAT", codec.FORMAT + 1)
        write_arrays(root / "newer", bad_step=3)
    return root


@pytest.fixture(scope="module", params=["true", "false"], ids=["fast loader", "python loader"])
def loaded(request, written):
    with tensorboard("--logdir", written, f"--load_fast={request.param}", live=True) as running:
        wait_for_report(running, written)
        yield running


def origin(server, run):
    found = server.runs()[run]["origin"]
    return found["step"], found["tensor"], found["device"]


def test_the_tab_is_listed_and_enabled(loaded):
    listing = loaded.json("data/plugins_listing")["nan"]
    assert (listing["tab_name"], listing["enabled"]) == ("NaN", True)


def test_sampling_loses_no_bad_step(loaded):
    assert origin(loaded, "long") == (3137, ORIGIN, "GPU:0")
    steps, kinds = loaded.grid("long")
    assert steps[kinds[f"{ORIGIN}@output"].argmax()] == 3137
    assert kinds[f"{ORIGIN}@output"][steps == 3137] == POSINF

    assert origin(loaded, "op/sampled") == (737, "logits", "CPU:0")
    steps, kinds = loaded.grid("op/sampled")
    assert steps[kinds["logits@logged"] == NAN].tolist() == [737]
    assert steps[-1] == 1499


def test_a_restart_that_rewrites_steps_hides_nothing(loaded):
    assert origin(loaded, "rewritten") == (7, ORIGIN, "GPU:0")
    run = loaded.ask("run", run="restarted")
    assert [(incident["origin"]["step"], incident["abandoned"]) for incident in run["incidents"]] == [(150, True)]
    assert loaded.grid("restarted", attempt=1)[1]["loss@loss"].any()
    assert not loaded.grid("restarted", attempt=2)[1]["loss@loss"].any()


def test_a_session_start_purges_nothing_of_ours(loaded):
    assert origin(loaded, "op/purged") == (12, "logits", "CPU:0")
    steps, kinds = loaded.grid("op/purged")
    assert steps[kinds["logits@logged"] > 0].tolist() == list(range(12, 20))


def test_several_writers_are_one_run(loaded):
    assert origin(loaded, "writers") == (4, "pressure", "node2")
    devices = loaded.ask("devices", run="writers", attempt=1, split="train", tensor="pressure@logged")["devices"]
    assert {device["device"]: device["first_bad"] for device in devices} == {
        "node1": [6, 6, NAN],
        "node2": [4, 4, POSINF],
    }


def test_train_and_validation_are_one_run(loaded):
    assert loaded.ask("run", run="op/split")["opening"] == {"attempt": 1, "split": "validation", "device": "CPU:0"}
    assert loaded.grid("op/split", split="validation")[0].tolist() == [0, 5, 9]
    assert loaded.grid("op/split", split="train")[0].tolist() == list(range(10))


@pytest.mark.parametrize(
    ("run", "expected", "index"),
    [("killed", (9, "pressure", "node3"), [1]), ("op/killed", (7, "logits", "CPU:0"), [1, 2])],
)
def test_sigkill_straight_after_the_call(loaded, run, expected, index):
    assert origin(loaded, run) == expected
    measurement = loaded.ask("run", run=run)["incidents"][0]["measurement"]
    assert measurement["first_index"] == index
    assert measurement["mask"]


def test_a_watcher_adds_one_entry_to_the_run_list_however_often_it_restarts(loaded):
    assert [run for run in loaded.json("data/runs") if run.startswith("restarted")] == ["restarted/nan"]


def test_the_users_summaries_beside_the_op_are_undisturbed(loaded):
    points = loaded.json("data/plugin/scalars/scalars", run="op/split/train", tag="learning_rate")
    assert [step for _, step, _ in points] == list(range(10))
    histograms = loaded.json("data/plugin/histograms/histograms", run="op/split/validation", tag="logits")
    assert [sum(count for _, _, count in buckets) for _, _, buckets in histograms] == [12, 12, 11]
    assert loaded.fetch("data/plugin/distributions/distributions", run="op/split/validation", tag="logits")[0] == 200


def test_a_live_watcher_shows_up_and_does_not_freeze_the_users_file(loaded, written, request):
    run = f"live {request.node.callspec.id}"
    users_file = written / run / "events.out.tfevents.1"
    append_events(users_file, scalar(0))
    with tb_nanplugin.watch(written / run) as watcher:
        watcher.record("pressure", 1.0, step=0)
        eventually(lambda: loaded.runs().get(run, {}).get("status") == "finite")
        watcher.record("pressure", np.nan, step=1)
        append_events(users_file, scalar(1))
        eventually(lambda: loaded.runs()[run]["status"] == "failed")
        eventually(lambda: len(loaded.json("data/plugin/scalars/scalars", run=run, tag="accuracy")) == 2)


def test_settings_include_what_was_logged_for_the_hparams_plugin(loaded):
    assert loaded.ask("run", run="with hparams é")["settings"]["depth"] == 12


def test_a_failure_behind_a_damaged_record_is_still_found(loaded):
    assert origin(loaded, "damaged/verdict") == (20, "pressure", "CPU:0")
    assert loaded.runs()["damaged/verdict"]["damaged"]
    steps, kinds = loaded.grid("damaged/verdict")
    assert steps[kinds["pressure@logged"].argmax()] == 20


@pytest.mark.parametrize("run", ["damaged/healthy", "damaged/garbage", "newer"])
def test_damage_is_never_taken_for_finite(loaded, run):
    shown = loaded.ask("run", run=run)
    assert shown["status"] == "unknown"
    assert shown["damage"]
    assert ("upgrade" in " ".join(shown["facts"])) == (run == "newer")
