"""The shortcuts of the screen give what a look at every element would."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tb_nanplugin._adapters.torch.names import place
from tb_nanplugin._adapters.torch.observe import passes
from tb_nanplugin._adapters.torch.screen import reduction
from tb_nanplugin._adapters.torch.screen.sweep import Joiner
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tests.on_torch import helpers

rows = st.lists(st.floats(width=16), min_size=1, max_size=5)
dtypes = st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])


def truth(tensor):
    """A NaN hides the infinities beside it from the screen."""
    kinds = NAN if tensor.isnan().any() else POSINF * tensor.isposinf().any() | NEGINF * tensor.isneginf().any()
    return int(kinds), None if kinds else tensor.abs().max().item()


def seen(reading):
    return reading.kinds, None if reading.kinds else reading.magnitude


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(rows, dtypes), min_size=1, max_size=6))
def test_variables_that_are_read_together(variables):
    tensors = [nn.Parameter(torch.tensor(row, dtype=dtype)) for row, dtype in variables]
    placed = [(place(str(index), "weight", "update"), tensor) for index, tensor in enumerate(tensors)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reduction, "in_host_memory", lambda tensor: False)
        reader = reduction.Screen()
        for _ in range(2):  # The bad ones take another way the second time.
            readings = reader.read_variables(placed)
            reader.fetch()
            assert list(map(seen, readings)) == list(map(truth, tensors))


@pytest.mark.parametrize("module", [nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.Hardtanh(-2, 3), nn.Flatten(0)], ids=repr)
@pytest.mark.parametrize("row", [[-9, 4], [-9, -1], [1, helpers.INF], [-helpers.INF, 1], [helpers.NAN, 1]], ids=repr)
def test_the_output_of_a_clamp_is_inferred_from_its_input(tmp_path, monkeypatch, module, row):
    inferred, infer = [], passes.PassReader._infer
    monkeypatch.setattr(passes.PassReader, "_infer", lambda *given: inferred.append(infer(*given)) or inferred[-1])
    model = nn.Sequential(nn.Identity(), module, nn.PReLU())
    helpers.watched(tmp_path, model, [(torch.tensor([row]).float(), None)], loss_of=lambda out, _: out.sum())
    assert seen(inferred[0]) == truth(module(torch.tensor([row]).float()))


@pytest.mark.parametrize(("count", "expected"), [(1, [1.0]), (3, [2.0, 2, 1, 3, 3, 3, 3])])
def test_tensors_that_are_cloned_together_share_nothing_with_the_originals(count, expected):
    tensors = [torch.full((2,) * rank, float(rank + 1)) for rank in range(count)]
    copies, expected = Joiner(tensors, [0, 1, 2][:count]).join(tensors), torch.tensor(expected)
    for tensor in tensors:
        tensor.zero_()
    helpers.assert_same(copies, expected)
