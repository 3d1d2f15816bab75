"""A release that is older than supported."""

import sys

import pytest

from tests.conformance.differences import FRAMEWORK
from tests.conformance.programs import Data, Program

HEALTHY = Data.healthy()


@pytest.fixture
def trainer(driver, monkeypatch):
    trainer = driver(Program())
    monkeypatch.setattr(sys.modules[FRAMEWORK], "__version__", type(sys.modules[FRAMEWORK].__version__)("0.4.1"))
    return trainer


def test_on_nan_is_refused_before_the_training(trainer, logdir):
    with pytest.raises(RuntimeError, match=r'0\.4\.1 is not supported; upgrade it to .* on_nan="raise"'):
        trainer.train(logdir, HEALTHY, on_nan="raise")
    assert not trainer.hooks()


def test_one_message_stands_for_all_faults(trainer, logdir, warnings, plant_fault):
    plant_fault("tb_nanplugin._watch.attach._make")
    run = trainer.train(logdir, HEALTHY)
    (warning,) = warnings()
    assert "0.4.1 is not supported; upgrade it to" in warning
    assert run.status == "unknown"
