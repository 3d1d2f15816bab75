import logging
import os

import pytest
import torch

from tb_nanplugin._adapters.torch.observe import device_asserts
from tb_nanplugin._adapters.torch.screen import reduction
from tests.on_torch.helpers import DEVICE, leftovers

os.environ["KERAS_BACKEND"] = "torch"
torch.set_num_threads(1)
if DEVICE == "cuda":  # `set_default_device` is a function mode, under which PyTorch leaves its fast paths.
    torch.set_default_tensor_type(torch.cuda.FloatTensor)


@pytest.fixture(autouse=True)
def clean_watching(caplog):
    """In every test, the watcher has no fault of its own and leaves nothing behind."""
    caplog.set_level(logging.DEBUG, "tb_nanplugin")
    torch.manual_seed(0)
    yield
    assert not leftovers()
    faults = [record.exc_text for record in caplog.get_records("call") if record.exc_info]
    assert not faults, faults[0]


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Takes an accelerator's paths on the CPU."""
    if DEVICE == "cpu":
        monkeypatch.setattr(reduction, "in_host_memory", lambda tensor: False)
        monkeypatch.setattr(device_asserts, "asserts_on_device", lambda tensor: True)


@pytest.fixture
def said(caplog):
    """The warnings so far that hold a phrase."""
    return lambda phrase: [
        message
        for logger, level, message in caplog.record_tuples
        if logger == "tb_nanplugin" and level >= logging.WARNING and phrase in message
    ]
