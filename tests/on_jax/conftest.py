import logging
import os

from tests.quick_xla import quick_xla_flags

os.environ["KERAS_BACKEND"] = "jax"
os.environ["JAX_PLATFORMS"] = "cuda,cpu" if os.environ.get("TEST_DEVICE") == "cuda" else "cpu"
os.environ.setdefault("XLA_FLAGS", quick_xla_flags())

import jax
import pytest

import tb_nanplugin

jax.config.update("jax_num_cpu_devices", 4)
collect_ignore = [] if jax.default_backend() == "cpu" else ["test_devices.py", "test_processes.py"]


@pytest.fixture
def logdir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(logdir):
    """Runs `state, _ = step(state, batch)` under a watcher, and returns the run's report and the last state."""

    def run(step, first, batches, *, state=None, **options):
        with tb_nanplugin.watch(logdir, **options) as watcher:
            watched = watcher.wrap(step, state=state)
            for batch in batches:
                first, _ = watched(first, batch)
        return tb_nanplugin.report(logdir).runs[0], first

    return run


@pytest.fixture(autouse=True)
def no_contained_fault(caplog, request):
    """The watcher turns its own faults into warnings, which must not pass unseen here."""
    caplog.set_level(logging.DEBUG, "tb_nanplugin")
    yield
    messages = [record.getMessage() for record in caplog.get_records("call") if record.name == "tb_nanplugin"]
    faults = [message for message in messages if "fault in full" in message or "only the arguments and" in message]
    assert not faults or "expects_fault" in request.fixturenames


@pytest.fixture
def expects_fault():
    pass
