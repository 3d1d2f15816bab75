"""A logdir that is full, read-only, gone or slow: training goes on with one warning, and recording resumes."""

import shutil
import threading
import uuid

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import tb_nanplugin
from tb_nanplugin._records.history.windows import unpack
from tb_nanplugin._records.model import Catalogue, History
from tb_nanplugin._records.series import BULK_PLUGIN, PLUGIN, Entry
from tb_nanplugin._records.write import backlog, event_writer
from tests.core.helpers import DEAD, Training, bulk_records, only_run, run_python, spreading, warnings, where

# The operating system itself refuses these writes, which takes a process of its own.
OUTAGE = """
    import glob, os, resource, sys
    import tb_nanplugin

    logdir, outage, begins = sys.argv[1], sys.argv[2], int(sys.argv[3])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def refuse(refusing):
        if outage == "read-only":
            os.chmod(logdir, 0o555 if refusing else 0o755) if os.getuid() else os.seteuid(65534 * refusing)
            return
        files = glob.glob(logdir + "/nan/*tfevents*")
        size = os.path.getsize(files[0]) + 20 if outage == "nearly full" else 0
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]) if refusing else limits)

    with tb_nanplugin.watch(logdir + "-warm-up") as watcher:  # Imports all that an unprivileged user cannot.
        watcher.record("u", 1.0)
    with tb_nanplugin.watch(logdir) as watcher:
        for step in range(600):
            if step in (begins, 500):
                refuse(step == begins)
            watcher.record("u", float("nan") if step >= 300 else 1.0)
"""


def recorded_steps(logdir):
    grids = map(unpack, bulk_records(logdir, History))
    windows = (window for grid in grids for window in zip(grid.first_steps, grid.last_steps, strict=True))
    return {step for first, last in windows for step in range(first, last + 1)}


@pytest.mark.parametrize(("outage", "begins"), [("full", 0), ("full", 100), ("nearly full", 100), ("read-only", 0)])
def test_after_an_outage_the_log_is_whole(tmp_path, outage, begins):
    (logdir := tmp_path / "logs").mkdir()
    result = run_python(OUTAGE, logdir, outage, begins)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("cannot be written") == 1
    assert result.stderr.count("tb_nanplugin:") == 2
    assert "first NaN at step 300 in u" in result.stderr
    run = only_run(logdir)
    assert (where(run), run.damage, len(run.attempts)) == ((300, "u", "CPU:0"), [], 1)
    assert (run.attempts[0].gaps, recorded_steps(logdir)) == ([], set(range(600)))


def test_a_logdir_that_can_never_be_made_still_gives_the_verdict_and_raises(tmp_path, caplog):
    (tmp_path / "file").touch()
    training = Training(tmp_path / "file" / "logs", on_nan="raise").train(300)
    with pytest.raises(tb_nanplugin.NonFiniteError) as raised:
        training.train(1, spreading("head"))
    training.close()
    assert where(raised.value) == (300, "head", "CPU:0")
    assert ["cannot be written" in message for message in warnings(caplog)] == [True, False]


def test_history_that_had_to_be_given_up_is_reported_as_a_gap(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(backlog, "HISTORY_BYTES", 12_000)
    rng = np.random.default_rng(0)
    (logdir := tmp_path / "logs").touch()
    training = Training(logdir)
    for _ in range(3000):
        training.train(sizes={place: rng.random() for place in DEAD})
    logdir.unlink()
    run = training.finish()
    ((first, last),) = run.attempts[0].gaps
    assert (first, run.status, len(warnings(caplog))) == (0, "finite", 1)
    assert recorded_steps(logdir) == set(range(last + 1, 3000))
    assert f"the history of steps 0 to {last:,} could not be written" in run.facts


@pytest.mark.parametrize("steps_after", [0, 400])
def test_a_vanished_logdir_gets_its_verdict_back_and_a_gap(tmp_path, caplog, steps_after):
    training = Training(logdir := tmp_path / "logs", hparams={"lr": 0.5}).train(20).train(1, spreading("head"))
    shutil.rmtree(logdir)
    run = training.train(steps_after, DEAD).finish()
    assert (where(run), run.hparams, run.damage) == ((20, "head", "CPU:0"), {"lr": 0.5}, [])
    assert (run.attempts[0].gaps, run.attempts[0].last_step) == ([[0, 20]], 20 + steps_after)
    assert len(bulk_records(logdir, Catalogue)) == 1
    assert ["disappeared" in message for message in warnings(caplog) if "first NaN" not in message] == [True]


class GatedStore(MemoryFileSystem):
    """Uploads hang until the gate is opened."""

    protocol = "gated"
    gate = threading.Event()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gated://"))

    def pipe_file(self, path, value, **options):
        assert self.gate.wait(120)
        super().pipe_file(path, value, **options)


@pytest.fixture
def hanging_logdir(monkeypatch):
    fsspec.register_implementation("gated", GatedStore)
    monkeypatch.setattr(event_writer, "PATIENCE_SECONDS", 0.05)
    GatedStore.gate.clear()
    yield f"gated://{uuid.uuid4().hex}/logs"
    GatedStore.gate.set()


def test_training_goes_on_while_a_store_hangs_and_the_records_follow(hanging_logdir, caplog):
    training = Training(hanging_logdir).train(300).train(1, spreading("head")).train(300, DEAD)
    with pytest.raises(FileNotFoundError):
        tb_nanplugin.report(hanging_logdir)
    GatedStore.gate.set()
    assert (where(training.finish()), recorded_steps(hanging_logdir)) == ((300, "head", "CPU:0"), set(range(601)))
    assert sum(hanging_logdir in message for message in warnings(caplog)) == 1
    assert "first NaN at step 300" in caplog.text


def test_close_does_not_wait_for_ever(hanging_logdir, monkeypatch, caplog):
    monkeypatch.setattr(event_writer, "CLOSING_SECONDS", 0.05)
    Training(hanging_logdir).train(3).close()
    assert (GatedStore.gate.is_set(), len(warnings(caplog))) == (False, 1)


def test_a_job_that_may_only_write_to_the_store_is_recorded(hanging_logdir, monkeypatch, caplog):
    def forbid(*arguments, **options):
        raise PermissionError("Access Denied")

    GatedStore.gate.set()
    with monkeypatch.context() as patch:
        patch.setattr(GatedStore, "find", forbid)
        patch.setattr(GatedStore, "info", forbid)
        patch.setattr(event_writer, "PATIENCE_SECONDS", 60)
        Training(hanging_logdir).train(3).train(1, spreading("head")).close()
    assert (where(only_run(hanging_logdir)), len(warnings(caplog))) == ((3, "head", "CPU:0"), 1)


def test_a_backlog_is_bounded_and_keeps_each_series_head_and_last_point():
    waiting, blob = backlog.Backlog(), bytes(1 << 20)
    waiting.add([Entry(PLUGIN, "spell", b"head")])
    for number in range(100):
        steps = (10 * number, 10 * number + 4)
        waiting.add([Entry(PLUGIN, "spell", point=b"%d" % number), Entry(BULK_PLUGIN, str(number), b"", blob, steps)])
        waiting.put_back(waiting.take())
    spell, *history = waiting.take()
    assert (spell.head, spell.point) == (b"head", b"99")
    assert [entry.tag for entry in history] == [str(number) for number in range(92, 100)]
    assert (len(waiting.gaps), waiting.gaps[0], waiting.gaps[-1][1]) == (16, (0, 4), 914)


def test_without_a_thread_the_caller_writes(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    training = Training(tmp_path).train(3).train(1, spreading("head"))
    assert where(only_run(tmp_path)) == (3, "head", "CPU:0")
    assert training.train(2, DEAD).finish().attempts[0].last_step == 5
