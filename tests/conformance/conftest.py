"""Every test here runs on two drivers: Keras on the framework that `FRAMEWORK` names, and that framework's own loop."""

import gc
import importlib
import logging

import pytest

from tests.conformance.differences import DRIVERS, FRAMEWORK, lacks


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(feature): leaves out the drivers that differences.py says lack it")


def pytest_collection_modifyitems(items):
    def applies(item):
        return not any(lacks(item.callspec.params["driver"], *mark.args) for mark in item.iter_markers("needs"))

    items[:] = filter(applies, items)


@pytest.fixture(params=DRIVERS)
def driver(request):
    """The class that builds a `Program` and trains it."""
    gc.freeze()  # TensorFlow takes longer to free a model's graphs than a test takes to run.
    plain = importlib.import_module(f"tests.conformance.drivers.on_{FRAMEWORK}")
    return plain.PlainLoop if request.param == FRAMEWORK else plain.KerasFit


@pytest.fixture
def logdir(tmp_path):
    return tmp_path / "run"


@pytest.fixture(autouse=True)
def no_contained_fault(caplog, request):
    """The watcher turns its own faults into warnings, which must not pass unseen here."""
    caplog.set_level(logging.DEBUG, "tb_nanplugin")
    yield
    faults = [record for record in caplog.get_records("call") if record.name == "tb_nanplugin" and record.exc_info]
    if "plant_fault" in request.fixturenames:
        faults = [record for record in faults if not isinstance(record.exc_info[1], MemoryError)]
    assert not faults, logging.Formatter().format(faults[0])


@pytest.fixture
def plant_fault(monkeypatch):
    """Makes one of the watcher's own functions run out of memory."""

    def fail(*args, **kwargs):
        raise MemoryError("planted")

    return lambda target: monkeypatch.setattr(target, fail)


@pytest.fixture
def warnings(caplog):
    """What the watcher has warned of so far."""
    return lambda: [
        message
        for logger, level, message in caplog.record_tuples
        if logger == "tb_nanplugin" and level >= logging.WARNING
    ]
