"""Mock file systems that differ from S3: one with real directories, and a bucket that may only be written."""

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

import tb_nanplugin
from tb_nanplugin._records.model import Replay
from tests.core.helpers import Training, only_run, record_run, spreading, warnings, where
from tests.core.test_unwatched import bad, log, save


class WithDirectories(LocalFileSystem):
    """As over SFTP, a file cannot be written to a directory that is not there."""

    protocol = "folders"


class WriteOnlyBucket(MemoryFileSystem):
    """It refuses as gcsfs does for a 403."""

    protocol = "gs"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

    def refuse(self, path, *_, **__):
        raise OSError(f"Forbidden: b/{path}\nthe caller does not have storage.objects.list access")

    find = ls = info = cat_file = split_path = refuse

    def pipe_file(self, path, value):
        MemoryFileSystem().pipe_file(path, value)


@pytest.fixture(autouse=True)
def drivers(monkeypatch):
    """No real driver is ever made, so none looks for credentials."""
    known = {"folders": WithDirectories, "gs": WriteOnlyBucket}
    for scheme, driver in known.items():
        monkeypatch.setitem(_registry, scheme, driver)
    assert fsspec.get_filesystem_class("gs") is WriteOnlyBucket


def test_a_store_with_real_directories_gets_records_and_capsules(tmp_path, caplog):
    logdir = f"folders://{tmp_path}/logs/run"
    training = Training(logdir, capsule=True).train(3)
    run = training.train(1, spreading("x"), replay=lambda spell: Replay("reproduced")).finish()
    assert (where(run), (tmp_path / "logs" / "run" / run.origin.capsule).exists()) == ((3, "x", "CPU:0"), True)
    record_run(logdir, 5)
    assert (len(only_run(logdir).attempts), "cannot be written" in caplog.text) == (2, False)


def test_an_unwatched_run_in_a_store(tmp_path):
    log(tmp_path, {"loss": bad(since=35)})
    save(tmp_path, {"best.pt": 20, "last.pt": 50})
    (run,) = tb_nanplugin.report(f"folders://{tmp_path}").unwatched
    assert (run.verdict, run.checkpoint) == ("loss is NaN from step 35", f"folders://{tmp_path}/best.pt")


def test_a_write_only_bucket_gets_every_record_once(tmp_path, caplog):
    Training(f"gs://{tmp_path.name}/run").train(3).train(1, spreading("head")).train(4).close()
    run = only_run(f"memory://{tmp_path.name}")
    assert (run.status, where(run), run.attempts[0].last_step, run.damage) == ("recovered", (3, "head", "CPU:0"), 7, [])
    assert [message for message in warnings(caplog) if "written" in message] == []
