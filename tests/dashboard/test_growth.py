"""Reading grows linearly. The work is counted in lines of Python that run, which no other process disturbs."""

import functools
import logging
import sys

import pytest

import tb_nanplugin
from tests.core.helpers import NAN, Training, spreading
from tests.dashboard.copies import Original, record_collapse
from tests.dashboard.servers import eventually, tensorboard, wait_for_report
from tests.dashboard.simulated import simulate
from tests.dashboard.test_routes import KEY, from_files


@functools.cache
def failing(step=3):
    return Original(lambda logdir: simulate(logdir, step + 2, blocks=2, fail_at=step))


def write_broken_metric_and_failure(logdir):
    Training(logdir).train(1).train(2, {"f1": NAN}).train(2, spreading("dense")).close()


def write_ranks(logdir, count):
    failing().copy_job(logdir, count)


def write_ranks_with_two_incidents(logdir, count):
    Original(write_broken_metric_and_failure).copy_job(logdir, count)


def write_restarts(logdir, count):
    for attempt in range(count):
        failing().copy(logdir, attempt)


def write_restarts_that_fail_ever_earlier(logdir, count):
    for attempt in range(count):
        with tb_nanplugin.watch(logdir) as watcher:
            watcher.record("score", float("nan"), step=count - attempt)


def lines_run(function):
    lines = 0

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        return function(), lines
    finally:
        sys.settrace(earlier)


def work_of_reading(logdir):
    work, ask = {}, from_files(logdir)

    def count(resource, **parameters):
        answer, work[resource] = lines_run(lambda: ask(resource, **parameters))
        return answer

    _, work["report"] = lines_run(lambda: repr(tb_nanplugin.report(logdir)))
    count("runs")
    run = count("run", run=".")
    scope = {"run": ".", **run["opening"]}
    count("devices", **scope, tensor=run["incidents"][run["main"]]["key"])
    count("findings", **scope, tensor=run["incidents"][run["main"]]["key"])
    count("grid", **scope | {"device": ""})
    count("parting", run=".", other=".")
    return work


@pytest.mark.parametrize(
    "write",
    [
        write_ranks,
        write_ranks_with_two_incidents,
        write_restarts,
        write_restarts_that_fail_ever_earlier,
        record_collapse,
    ],
)
def test_ten_times_the_job_is_at_most_ten_times_the_work(tmp_path, write, caplog):
    caplog.set_level(logging.ERROR, "tb_nanplugin")
    write(tmp_path / "small", 20)
    write(tmp_path / "large", 200)
    work_of_reading(tmp_path / "small")  # Imports and caches.
    small, large = (work_of_reading(tmp_path / size) for size in ("small", "large"))
    assert {name: large[name] / small[name] for name in small if large[name] > 11 * small[name]} == {}


def test_many_ranks_are_the_same_from_tensorboard_as_from_the_files(tmp_path):
    """Under `--logdir` the plugin reads so many from the disk. A path that it cannot find there takes the calls."""
    failing().copy_job(tmp_path, ranks=40, attempts=2)
    row = {"run": ".", "attempt": 2, "split": "train", "tensor": KEY}
    expected = from_files(tmp_path)("devices", **row)
    assert len(expected["devices"]) == 40
    elsewhere = "from tb_nanplugin._records.history.files import FileSource; FileSource.path_of = lambda *_: None; "
    for preamble in ("", f"import sys; sys.modules['tensorflow'] = None; {elsewhere}"):
        with tensorboard("--logdir", tmp_path, preamble=preamble) as server:
            wait_for_report(server, tmp_path)
            eventually(lambda server=server: server.ask("runs") and server.ask("devices", **row) == expected)
