"""Groups, separating settings and what recurs, from logs that a session wrote."""

import itertools
import random
import socket

import numpy as np
import pytest
from tensorboard.compat.proto import event_pb2
from tensorboard.plugins.hparams import summary_v2 as hp

import tb_nanplugin
from tb_nanplugin._diagnosis.compare.places import match_tensors
from tb_nanplugin._records.framing import frame
from tb_nanplugin._records.hparams import decode_hparams
from tb_nanplugin._records.model import Replay, Tensor
from tb_nanplugin._watch.protocol import TrainingSetting
from tests.core.helpers import DEAD, Training, only_run, record_run, spreading

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)


def train(logdir, fails_at=None, place="head", op=None, steps=12, setting=None, **options):
    training = Training(logdir, **options)
    training.session.describe(TrainingSetting(**setting or {}))
    if fails_at is None:
        training.train(steps)
    else:
        replay = (lambda spell: Replay("reproduced", op=op)) if op else None
        training.train(fails_at - training.step).train(1, spreading(place), replay=replay)
    training.close()


def sweep(logdir, fails):
    for number, (dtype, rate, seed) in enumerate(itertools.product(("float16", "float32"), RATES, range(2))):
        options = {"setting": {"dtype_policy": dtype, "learning_rate": np.float32(rate)}}
        train(logdir / f"run{number}", hparams={"lr": rate, "seed": seed}, **options, **fails(dtype, rate, seed))
    return tb_nanplugin.report(logdir)


def hot_and_narrow(dtype, rate, seed):
    return {"fails_at": 5 + seed, "op": "Exp"} if dtype == "float16" and rate >= 3e-3 else {}


def test_a_sweep_is_grouped_and_its_separating_settings_are_counted(tmp_path):
    report = sweep(tmp_path, hot_and_narrow)
    (group,) = report.groups
    assert (group.text, group.steps, sorted(group.runs)) == (
        "4 runs: Exp in head",
        [5, 6],
        [f"run{n}" for n in range(6, 10)],
    )
    (separation,) = report.separations
    assert separation.text == "4 of 4 runs with lr ≥ 0.003 and dtype_policy = float16 failed; 0 of the other 16"
    assert separation.text in str(report)
    assert group.text in str(report)
    as_json = report.to_json()["separations"][0]
    assert (as_json["failing"], as_json["healthy"]) == (4, 16)
    assert as_json["conditions"][0] == {"key": "lr", "relation": "≥", "value": 0.003}


def test_a_run_that_ended_before_the_others_failed_is_no_control(tmp_path):
    setting = {"dtype_policy": "float16", "learning_rate": 1e-2}
    train(tmp_path / "short", steps=6, hparams={"lr": 1e-2}, setting=setting)
    report = sweep(tmp_path, hot_and_narrow)
    assert (report.too_short, len(report.controls)) == (["short"], 16)
    assert report.separations[0].text.endswith("other 16 (not counted: 1 healthy run that did not reach step 6)")


def test_each_way_of_failing_gets_its_own_settings(tmp_path):
    def fails(dtype, rate, seed):
        if rate == RATES[-1]:
            return {"fails_at": 3, "place": "loss"}
        return {"fails_at": 8, "place": "dense"} if rate == RATES[0] else {}

    report = sweep(tmp_path, fails)
    assert [(s.group, s.text) for s in report.separations] == [
        (0, "4 of 4 runs with lr = 0.01 had NaN in loss; 0 of the other 16"),
        (1, "4 of 4 runs with lr = 0.0001 had NaN in dense; 0 of the other 16"),
    ]


def test_two_runs_show_their_differences_but_no_rule(tmp_path):
    train(tmp_path / "theirs", 3, setting={"device_kind": "A100", "driver": "550", "optimizer": "Adam"})
    train(tmp_path / "mine", setting={"device_kind": "T4", "optimizer": "Adam"})
    report = tb_nanplugin.report(tmp_path)
    assert report.separations == []
    assert [line for line in str(report).splitlines() if "differs" in line] == [
        "  differs: device_kind is A100 in theirs and T4 in mine",
        "  differs: driver is 550 in theirs and unset in mine",
    ]


def test_a_rebuilt_layer_is_matched_by_its_place_and_not_by_its_new_name(tmp_path):
    train(tmp_path / "a", 3, "dense", names={"head": "dense_1"})
    train(tmp_path / "b", 4, "dense", names={"dense": "dense_2", "head": "dense_3"})
    train(tmp_path / "c", 5, "head", names={"dense": "dense_1", "head": "dense_2"})
    groups = tb_nanplugin.report(tmp_path).groups
    assert [(group.runs, group.names) for group in groups] == [(["a", "b"], ["dense", "dense_2"]), (["c"], ["dense_2"])]


def test_another_op_or_another_name_is_another_group(tmp_path):
    train(tmp_path / "a", 1, op="Exp")
    train(tmp_path / "b", 2, op="Log")
    train(tmp_path / "c", 3, op="Exp", names={"head": "decoder"})
    record_run(tmp_path / "d", 9, 4, name="layer_1")
    record_run(tmp_path / "e", 9, 4, name="layer_2")
    assert [group.runs for group in tb_nanplugin.report(tmp_path).groups] == [[name] for name in "abcde"]


def layers(*names, device="CPU:0"):
    return [
        Tensor(name, "output", "forward", device, "float32", order, layer_type="Dense")
        for order, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    ("left", "right", "matches"),
    [
        (layers("dense", "dense_1"), layers("dense_1", "dense_2", device="GPU:0"), {0: 0, 1: 1}),
        (layers("stem", "head"), layers("stem", "extra", "head"), {0: 0, 1: 2}),
        (layers("stem", "head"), layers("stem", "logits"), {0: 0, 1: 1}),
        (layers("block_1", "block_2"), layers("block_2", "block_1"), {0: 1, 1: 0}),
    ],
)
def test_tensors_are_matched_by_name_and_by_place(left, right, matches):
    assert match_tensors(left, right) == matches


def log_hparams(directory, hparams):
    directory.mkdir(parents=True, exist_ok=True)
    event = event_pb2.Event(wall_time=1)
    event.summary.ParseFromString(hp.hparams_pb(hparams).SerializeToString())
    (directory / "events.out.tfevents.1.host").write_bytes(frame(event.SerializeToString()))


@pytest.mark.parametrize("directory", ["trial/run", "trial/run/train", "trial/run/1700000000.5", "trial"])
def test_what_was_logged_for_the_hparams_plugin_is_read(tmp_path, directory):
    log_hparams(tmp_path / directory, {"lr": 0.5, "units": 32, "act": "relu", "bias": True, "depth": 1})
    log_hparams(tmp_path / "other", {"lr": 9.0})
    train(tmp_path / "trial" / "run", hparams={"depth": 2})
    hparams = only_run(tmp_path).hparams
    assert hparams == {"lr": 0.5, "units": 32, "act": "relu", "bias": True, "depth": 2}
    assert type(hparams["units"]) is int


def test_hparams_that_do_not_parse_are_left_out():
    rng = random.Random(0)
    assert all(isinstance(decode_hparams(rng.randbytes(rng.randint(0, 30))), dict) for _ in range(500))
    assert decode_hparams(b"\xff") == {}


def test_the_setting_has_versions_and_nothing_of_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    record_run(tmp_path, 2, hparams={"optimizer": {"lr": np.float32(0.5)}})
    run = only_run(tmp_path)
    assert (run.setting["numpy"], run.hparams) == (np.__version__, {"optimizer.lr": 0.5})
    assert "hunter2" not in str(tb_nanplugin.report(tmp_path).to_json())


@pytest.fixture
def restart(tmp_path, monkeypatch):
    def restart(*attempts):
        for host, step in attempts:
            monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
            train(tmp_path, step, steps=20)
        return [(recurrence.what, recurrence.attempts) for recurrence in tb_nanplugin.report(tmp_path).recurrences]

    return restart


def test_the_same_step_alone_does_not_point_to_the_data(restart, tmp_path):
    assert restart(("a", 7), ("b", 3), ("c", 7)) == [("step", [1, 3])]
    text = str(tb_nanplugin.report(tmp_path))
    assert "attempts 1 and 3 went bad at the same step, 7, so the cause repeats" in text
    assert "points to the data" not in text


def test_the_same_host_points_to_the_hardware(restart):
    assert restart(("a", 3), ("a", 9), ("b", None)) == [("host", [1, 2])]


def test_a_run_that_has_only_one_host_does_not_accuse_it(restart):
    assert restart(("a", 3), ("a", 9)) == []


def test_the_same_batch_of_another_epoch_points_to_the_data(tmp_path):
    for epoch in (1, 2):
        Training(tmp_path).train(10 * epoch).train(1, spreading("x"), epoch=epoch, batch=4).close()
    assert [recurrence.what for recurrence in tb_nanplugin.report(tmp_path).recurrences] == ["batch"]


def test_restarts_from_one_bad_checkpoint_do_not_accuse_the_data(tmp_path):
    for _ in range(2):
        Training(tmp_path, initial_step=5).start_with(DEAD).train(2, DEAD).close()
    assert tb_nanplugin.report(tmp_path).recurrences == []
