"""A logdir with only stock summaries, in a real TensorBoard."""

import math
import subprocess

import pytest
import tensorboard_data_server

import tb_nanplugin
from tests.dashboard.servers import eventually, tensorboard
from tests.dashboard.sweep import append_events


@pytest.fixture(scope="module")
def old_logs(tmp_path_factory):
    """Far more steps than TensorBoard keeps."""
    logdir = tmp_path_factory.mktemp("old")

    def values(step):
        extreme = math.nan if step >= 15_138 else 1.0
        histogram = {"min": extreme, "max": extreme, "num": 1, "bucket_limit": [1, 2], "bucket": [0, 1]}
        yield {"tag": "loss", "simple_value": math.nan if step >= 15_137 else 1.0}
        yield {"tag": "f1", "simple_value": math.nan if step == 3137 else 1.0}
        yield from [{"tag": "weights", "histo": histogram}] * (step % 100 == 0)

    events = [{"step": step, "summary": {"value": list(values(step))}} for step in range(20_000)]
    append_events(logdir / "run" / "events.out.tfevents.1", *events)
    return logdir


def loaded_run(server):
    def only_run():
        answer = server.ask("unwatched")
        assert answer["settled"] and [run["last_step"] for run in answer["runs"]] == [19_999]
        return answer["runs"][0]

    return eventually(only_run)


def test_the_tab_is_active_and_the_steps_are_exact(old_logs):
    with tensorboard("--logdir", old_logs) as server:
        eventually(lambda: server.json("data/plugins_listing")["nan"]["enabled"])
        run, watched = loaded_run(server), server.runs()
    assert [(series["tag"], series["step"]) for series in run["series"]] == [
        ("f1", 3137),
        ("loss", 15_137),
        ("weights", 15_200),
    ]
    assert (run, watched) == (tb_nanplugin.report(old_logs).to_json()["unwatched"][0] | {"series_count": 3}, {})


def test_where_the_files_are_out_of_reach_the_step_is_a_range(old_logs, tmp_path):
    port = tmp_path / "port"
    flags = [f"--logdir={old_logs}", "--host=127.0.0.1", "--port=0", f"--port-file={port}", "--die-after-stdin"]
    with subprocess.Popen([tensorboard_data_server.server_binary(), *flags], stdin=subprocess.PIPE):
        eventually(lambda: port.exists() and port.read_text().endswith("\n"))
        with tensorboard(f"--grpc_data_provider=127.0.0.1:{int(port.read_text())}") as server:
            run = loaded_run(server)
    series = {each["tag"]: each for each in run["series"]}
    earliest, latest = series["loss"]["step_range"]
    assert (run["sampled"], run["loss_failed"], series["weights"]["lasting"]) == (True, True, True)
    assert earliest <= 15_137 <= latest and f"between steps {earliest:,} and {latest:,}" in run["verdict"]
