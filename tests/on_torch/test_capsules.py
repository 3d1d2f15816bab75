"""What a PyTorch capsule must hold beyond tests/conformance/test_explain.py."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_nanplugin
from tb_nanplugin import explain, load_capsule
from tests.on_torch.helpers import DEVICE, Net, adam, assert_same, batches, state_of, train, watched

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Graph:
    edges: torch.Tensor
    name: str


class Cache:
    def __init__(self):
        self.keys = [torch.ones(2)]


class Structured(nn.Linear):
    def forward(self, batch, graph, *, cache, scale):
        return super().forward(batch["pair"].left).log() * scale


def test_the_call_comes_back_in_its_own_structure_and_dtypes(tmp_path):
    model, y = Structured(4, 1).bfloat16(), torch.rand(8, 1).bfloat16()
    batch = {"pair": Pair(-99 * model.weight.detach().sign().expand(8, 4), [torch.arange(3), None]), "ok": y > 0.5}
    graph = Graph(torch.eye(3).to_sparse(), "ring")
    with tb_nanplugin.watch(tmp_path, model, capsule=True):
        F.mse_loss(model(batch, graph, cache=Cache(), scale=2.0), y).backward()
    capsule, again = load_capsule(tmp_path), Structured(4, 1).bfloat16()
    capsule.restore(again)
    assert_same((capsule.args[0], capsule.args[1].edges, capsule.targets), (batch, graph.edges, {"target": y}))
    assert (type(capsule.args[0]["pair"]), capsule.args[1].name, capsule.lacks) == (Pair, "ring", None)
    assert_same(capsule.kwargs["cache"].keys, Cache().keys)
    assert_same(state_of(again), state_of(model))
    assert explain(again, *capsule.args, **capsule.kwargs).origin.op == "aten.log"


class Noisy(Net):
    """Its result depends on every generator, on its mode, and on a state that is no buffer."""

    def __init__(self):
        super().__init__(dropout=0.5)
        self.carried = None

    def forward(self, x):
        out = super().forward(x) + random.random() + np.random.rand() + (0 if self.carried is None else self.carried)
        self.carried = out.detach().nan_to_num(0, 0, 0).mean()
        return out


def test_restore_lets_the_failing_pass_run_again_bit_for_bit(tmp_path):
    optimizer, seen = adam(model := Noisy()), []
    model.first.bias.requires_grad_(False)
    with tb_nanplugin.watch(tmp_path, model, optimizer, capsule=True, every=1000):
        for step, (x, y) in enumerate(batches(4)):
            before = state_of(model, optimizer)
            with torch.autocast(DEVICE, torch.bfloat16):
                seen.append(model(x))
            optimizer.zero_grad()
            F.mse_loss(seen[-1].float(), y / (step != 3)).backward()
            optimizer.step()
    capsule, again = load_capsule(tmp_path), Noisy().eval()
    with torch.autocast(DEVICE, enabled=False):  # It undoes what `restore` sets.
        capsule.restore(again, its_optimizer := adam(again))
        assert_same(state_of(again, its_optimizer), before)
        assert_same(again(*capsule.args), seen[-1])
    assert not again.first.bias.requires_grad
    with pytest.raises(ValueError, match="the optimizer is SGD, and Adam in the capsule"):
        capsule.restore(again, torch.optim.SGD(again.parameters()))
    with pytest.raises(ValueError, match=r"slots for first\.weight"):
        capsule.restore(again, adam(again.head))


def test_of_several_passes_it_holds_the_one_that_fails(tmp_path):
    (sound, _), (mined, _) = batches(2, mine_at=1)
    with tb_nanplugin.watch(tmp_path, model := Net(), capsule=True):
        (model(sound) + model(mined) + model(2 * sound)).sum().backward()
    assert_same(load_capsule(tmp_path).args, (mined,))


def test_it_says_when_the_loop_called_a_part_of_the_model(tmp_path):
    model = nn.ModuleDict({"body": nn.Linear(4, 4), "top": Net()})
    with tb_nanplugin.watch(tmp_path, model, capsule=True):
        model.top(0 * model.body(torch.ones(8, 4)) + batches(1, mine_at=0)[0][0]).sum().backward()
    capsule = load_capsule(tmp_path)
    assert capsule.lacks == "its arguments are those of top alone"
    assert explain(model.top, *capsule.args).origin.rows == [2]


@pytest.mark.parametrize("options", [{}, {"every": 1}, {"on_nan": "stop"}])
def test_the_weights_from_before_an_update_that_fails(tmp_path, options):
    def build():
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        return model, adam(model)

    data = batches(4)
    data[3][0][0, 0] = 1e24
    model, optimizer = build()
    watched(tmp_path, model, data, optimizer, F.l1_loss, capsule=True, **options)
    capsule, restored, expected = load_capsule(tmp_path), build(), build()
    assert_same(capsule.args, data[3][:1])
    if options:
        capsule.restore(*restored)
        train(*expected, data[:3], F.l1_loss)
    else:
        assert "every=1" in capsule.lacks
        with pytest.warns(UserWarning, match="weights were not restored"):
            capsule.restore(*restored)
    assert_same(state_of(*restored), state_of(*expected))


def test_a_healthy_step_pays_nothing(tmp_path):
    def ops_of(logdir, **options):
        torch.manual_seed(0)
        with torch.profiler.profile() as profile:
            watched(logdir, Net(), batches(4), every=3, **options)
        return collections.Counter(event.name for event in profile.events() if event.name.startswith("aten::"))

    assert ops_of(tmp_path / "with", capsule=True) == ops_of(tmp_path / "without")
