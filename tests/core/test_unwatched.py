"""Runs with only stock summaries. tests/summary and tests/on_torch have the real writers."""

import io
import json
import math
import os
import random

import numpy as np
import pytest
from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.plugins.hparams import summary_v2 as hparams

import tb_nanplugin
from tb_nanplugin._records.framing import frame
from tb_nanplugin._records.stock import sources, thinning
from tb_nanplugin._records.stock.files import StockFile
from tb_nanplugin._surfaces.cli import main
from tests.core.helpers import event_files, only_run, record_run

NAN, INF = math.nan, math.inf
START = 1_700_000_000


def scalar(tag, step, value, start=START, as_tensor=False):
    """Step N is logged N seconds after the start."""
    tensor = {"dtype": types_pb2.DT_FLOAT, "tensor_shape": {}, "tensor_content": np.float32(value).tobytes()}
    modern = {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "scalars"}}}
    summary = {"value": [{"tag": tag, **(modern if as_tensor else {"simple_value": value})}]}
    return frame(event_pb2.Event(wall_time=start + step, step=step, summary=summary).SerializeToString())


def image(size):
    summary = {"value": [{"tag": "samples", "image": {"encoded_image_string": bytes(size)}}]}
    return frame(event_pb2.Event(wall_time=START, summary=summary).SerializeToString())


def log(directory, series, steps=range(50), start=START, writer=""):
    """`series` maps each tag to its value at a step."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"events.out.tfevents.{start}.host{writer}"
    with path.open("ab") as file:
        file.writelines(scalar(tag, step, value(step), start) for step in steps for tag, value in series.items())
    return path


def bad(*steps, since=INF, value=NAN):
    return lambda step: value if step in steps or step >= since else 1.0


def unwatched(logdir):
    (run,) = tb_nanplugin.report(logdir).unwatched
    return run


def save(directory, times):
    """Empty files, each written so many seconds after the start."""
    for name, time in times.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (START + time, START + time))


def test_each_series_has_its_first_bad_step_and_a_loss_that_lasts_speaks_for_the_run(tmp_path):
    series = {"f1": bad(3, 4, 9), "lr": bad(), "norm": bad(since=34, value=INF), "train/loss": bad(20, since=35)}
    log(tmp_path / "old", series)
    report = tb_nanplugin.report(tmp_path)
    (run,) = report.unwatched
    assert [(s.tag, s.kind, s.step, s.last_step, s.lasting_from) for s in run.series] == [
        ("f1", "nan", 3, 9, None),
        ("train/loss", "nan", 20, 49, 35),
        ("norm", "+inf", 34, 49, 34),
    ]
    assert (report.runs, run.loss_failed, run.scalars, run.last_step) == ([], True, 4, 49)
    assert str(report).splitlines()[:3] == [
        "old [unwatched]: train/loss is NaN from step 35; also NaN at step 20",
        "  note: f1 was NaN at steps 3 to 4, and last at step 9; it did not last (logged up to step 49)",
        "  note: norm is +Inf from step 34",
    ]
    assert run.next_time == f'tb_nanplugin.watch("{tmp_path}/old", model, optimizer)'
    assert run.next_time in str(report)
    assert "train/loss is NaN from step 35" in report._repr_html_()


def test_steps_that_were_not_logged_widen_the_range(tmp_path):
    log(tmp_path, {"loss": bad(since=35)}, range(0, 50, 10))
    (series,) = unwatched(tmp_path).series
    assert (series.step, series.step_range, "at step 30" in series.text) == (40, [31, 40], True)


def test_a_run_without_a_bad_value_is_never_called_finite(tmp_path, capsys):
    log(tmp_path, {"loss": bad()})
    assert (main(["report", str(tmp_path)]), main(["report", str(tmp_path), "--json"])) == (2, 2)
    assert "finite" not in capsys.readouterr().out.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("tag", "value", "code"),
    [
        *((tag, bad(since=9), 1) for tag in ("loss", "Loss/train", "valLoss", "losses/td", "weight_decay_loss", "nll")),
        ("loss", bad(since=9, value=-INF), 1),
        ("loss", bad(9), 2),
        *((tag, bad(since=9), 2) for tag in ("accuracy", "amp/loss_scale", "best_val_loss", "lossless")),
    ],
)
def test_only_a_loss_that_ends_bad_exits_1(tmp_path, tag, value, code):
    log(tmp_path, {tag: value})
    assert main(["report", str(tmp_path)]) == code


def test_watched_runs_alone_decide_the_exit_code_and_are_not_listed_twice(tmp_path, capsys):
    record_run(tmp_path / "new", 3)
    log(tmp_path / "new" / "train", {"loss": bad()})
    log(tmp_path / "old", {"loss": bad(since=35)})
    assert main(["report", str(tmp_path), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert [[run["run"] for run in document[key]] for key in ("runs", "unwatched")] == [["new"], ["old"]]


def test_a_logdir_with_neither_still_raises(tmp_path):
    (tmp_path / "events.out.tfevents.1").write_bytes(image(10))
    with pytest.raises(FileNotFoundError, match="no scalars or histograms"):
        tb_nanplugin.report(tmp_path)


@pytest.mark.parametrize(
    ("steps", "value", "ending"),
    [
        (range(30, 60), bad(), "was NaN at steps 35 to 49; it did not last (logged up to step 59)"),
        (range(30, 33), bad(), "was NaN at steps 35 to 49; a restart has reached step 32"),
        (range(50, 60), bad(since=0), "is NaN from step 35"),
        (range(30, 60), bad(since=55), "is NaN from step 55; also NaN at steps 35 to 49"),
    ],
)
def test_a_restart_hides_nothing(tmp_path, steps, value, ending):
    log(tmp_path, {"loss": bad(since=35)})
    log(tmp_path, {"loss": value}, steps, start=START + 100)
    assert unwatched(tmp_path).verdict == f"loss {ending}"


def test_a_healthy_writer_does_not_speak_for_one_beside_it(tmp_path):
    log(tmp_path, {"loss": bad(since=35)})
    log(tmp_path, {"loss": bad()}, start=START + 1)
    assert unwatched(tmp_path).loss_failed


def test_a_series_that_flaps_keeps_its_first_and_its_lasting_step(tmp_path):
    log(tmp_path, {"loss": bad(*range(3, 40, 2), since=45)})
    (series,) = unwatched(tmp_path).series
    assert (series.step, series.lasting_from) == (3, 45)


@pytest.mark.parametrize(
    ("files", "last"),
    [
        ({f"ckpt-{n}.index": 999 - n for n in (10, 30, 35, 40)}, "ckpt-30"),  # Copied, so the times say nothing.
        ({f"ckpt-{n}.index": 10 * n for n in range(1, 5)}, "ckpt-3"),  # These count the saves.
        ({f"ckpt-{n}.index": 10 * n for n in (4, 5)}, None),
        ({f"model_{n}.PT": 999 for n in range(1, 51)}, "model_35.PT"),  # One after each step, counted from 1.
        ({f"checkpoints/epoch={n}-step={n * 16}.ckpt": 999 for n in (1, 2, 3)}, "checkpoints/epoch=2-step=32.ckpt"),
        ({f"checkpoint-{n}/model.safetensors": 999 for n in (20, 30, 40)}, "checkpoint-30"),
        ({f"orbax/{n}/default/_METADATA": 999 for n in (20, 30, 40)}, "orbax/30"),
        ({"best.pt": 20, "last.pt": 50, "optimizer.pt": 21, "predictions.npy": 22}, "best.pt"),
        ({"step_40/__0_0.distcp": 1}, None),
    ],
)
def test_the_last_checkpoint_before_it(tmp_path, files, last):
    log(tmp_path, {"loss": bad(5, since=35)})
    save(tmp_path, files)
    run = unwatched(tmp_path)
    assert run.checkpoint == (last and str(tmp_path / last))
    assert "tb-nanplugin scan" in run.advice[-1].text


def test_the_trainers_checkpoints_lie_two_folders_above_its_only_run(tmp_path):
    log(tmp_path / "runs" / "Dec25_host", {"train/loss": bad(since=35)})
    save(tmp_path, {"checkpoint-30/model.safetensors": 30, "model.safetensors": 31})
    assert unwatched(tmp_path).checkpoint == str(tmp_path / "checkpoint-30")
    log(tmp_path / "runs" / "Dec26_host", {"train/loss": bad()})
    assert [run.checkpoint for run in tb_nanplugin.report(tmp_path).unwatched] == [None, None]


def test_a_harmed_run_points_to_scan_for_its_own_checkpoints(tmp_path):
    for name, bad_from in {".": 1, "my run": 1, "healthy": None}.items():
        record_run(tmp_path / name, 3, bad_from)
    save(tmp_path, {"my run/saved/a.safetensors": 0, "healthy/a.safetensors": 0, "nan-capsules/model.npz": 0})
    advice = {run.run: [each.text for each in run.advice] for run in tb_nanplugin.report(tmp_path).runs}
    assert f"`tb-nanplugin scan '{tmp_path}/my run/saved'`" in advice.pop("my run")[-1]
    assert "scan" not in str(advice)


def test_thinning_keeps_every_turn(tmp_path, monkeypatch):
    chance = random.Random(0)
    tags = ["a", "b", "loss/left", "loss/rite", "x" * 120]
    values = [1.0] * 3000 + [0.0, NAN, INF, -INF]
    path = tmp_path / "events.out.tfevents.1"
    with path.open("wb") as file:
        for step in range(0, 20_000, 10):
            file.write(image(9) * (step % 700 == 0))
            for tag in tags:
                value = NAN if tag == "b" and step > 17_000 else chance.choice(values)
                file.write(scalar(tag, step, value, as_tensor=len(tag) > 1))

    def tracks():
        (file := StockFile(str(path))).read_on()
        return file.tracks, file.faults

    monkeypatch.setattr(thinning, "_BLOCK_BYTES", 1 << 17)
    content = path.read_bytes()
    assert sum(map(len, thinning.thinned_events(io.BytesIO(content), pytest.fail))) < 1000
    spoiled = bytearray(content)
    spoiled[content.index(b"loss/left", 200_000)] ^= 1
    for data, faults in ((content, 0), (spoiled, 1), (content[:-3], 1)):
        path.write_bytes(data)
        thinned = tracks()
        with monkeypatch.context() as patch:
            patch.setattr(thinning, "_LEAST_FRAMES", INF)
            assert (thinned, len(thinned[1])) == (tracks(), faults)
    assert sum(len(track.stretches) > 1 for track in thinned[0].values()) > 2


def test_a_server_follows_a_file_that_grows_and_one_that_is_replaced(tmp_path):
    follower = sources.StockFollower([(str(tmp_path), "group")])

    def seen():
        (found,), settled = follower.logs(watched=())
        return found.name, found.tracks["loss"][0].last.step, len(found.damage), settled

    path = log(tmp_path, {"loss": bad()}, range(5))
    event = scalar("loss", 5, NAN)
    for part, last_step, faults in ((event[:9], 4, 1), (event[9:], 5, 0)):
        with path.open("ab") as file:
            file.write(part)
        assert seen() == ("group", last_step, faults, True)
    log(tmp_path / "copy", {"loss": bad()}, range(2)).replace(path)
    assert seen() == ("group", 1, 0, True)


def test_large_stock_files_are_read_only_when_asked_for(tmp_path):
    record_run(tmp_path / "new", 3)
    path = log(tmp_path / "old", {"loss": bad()})
    with path.open("ab") as file:
        file.write(image(2 << 20))
    report = tb_nanplugin.report(tmp_path)
    log(tmp_path / "old", {"loss": bad(50)}, [50])
    assert report.unwatched[0].loss_failed


@pytest.mark.parametrize("images", [0, 3])
def test_our_records_and_the_hparams_are_found_deep_in_a_users_file(tmp_path, images):
    record_run(tmp_path / "source", 3, 1)
    (ours,) = event_files(tmp_path / "source")
    filler = (scalar("has_nan/loss", 1, 1.0) * 20_000 + image(100_000) * images) * 2
    settings = frame(event_pb2.Event(wall_time=1, summary=hparams.hparams_pb({"depth": 12})).SerializeToString())
    (tmp_path / "logs" / "run").mkdir(parents=True)
    (tmp_path / "logs" / "events.out.tfevents.1").write_bytes(filler + settings + filler[:-1])
    (tmp_path / "logs" / "run" / "events.out.tfevents.1").write_bytes(filler + ours.read_bytes() + filler)
    run = only_run(tmp_path / "logs")
    assert (run.origin.step, run.hparams, run.damage) == (1, {"depth": 12}, [])
