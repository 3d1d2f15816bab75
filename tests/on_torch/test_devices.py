"""A device whose reductions pass over a NaN, as Apple's may, is played by the CPU."""

import math

import pytest
import torch

from tb_nanplugin._adapters.torch import tensors
from tb_nanplugin._adapters.torch.screen import reduction
from tests.on_torch.helpers import DEVICE, Net, batches, place, watched


@pytest.fixture
def careless_device(monkeypatch):
    aminmax, norms = torch.aminmax, torch._foreach_norm

    def without_nan(values):
        return values.nan_to_num(0.0, math.inf, -math.inf)

    monkeypatch.setattr(torch, "aminmax", lambda values, **options: aminmax(without_nan(values), **options))
    monkeypatch.setattr(torch, "_foreach_norm", lambda many, order: norms(list(map(without_nan, many)), order))
    monkeypatch.setattr(reduction, "in_host_memory", lambda tensor: False)
    for module in (tensors, reduction):
        monkeypatch.setattr(module, "DROPPING_NAN", {DEVICE})


@pytest.mark.parametrize("every", [1, 10**6])
def test_a_nan_is_found_where_reductions_drop_it(tmp_path, careless_device, every):
    data = batches()
    data[3][0][2, 1] = math.nan
    run = watched(tmp_path, Net(), data, every=every)
    assert (run.status, place(run.origin)[:2], run.origin.kind) == ("failed", (3, "input"), "nan")


def test_the_peaks_of_many_tensors_keep_each_kind(careless_device):
    values = [torch.tensor([-3.0, 2.0]), torch.tensor([1.0, -math.inf]), torch.tensor([1.0, math.nan])]
    torch.testing.assert_close(tensors.peaks_of(values), torch.tensor([3.0, math.inf, math.nan]), equal_nan=True)
