"""Under `torch.compile` the answer is the same, and no graph is broken."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tb_nanplugin
from tests.on_torch.helpers import Net, adam, assert_same, batches, place, run_in, state_of, train, watched

MINE = (3, "forward", "mine", "aten.log")


@pytest.fixture
def backend():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("how", ["watch the compiled", "watch the original", "in place", "compiled earlier"])
def test_a_compiled_model_stays_one_graph(tmp_path, backend, said, how):
    model = Net()
    if how == "in place":
        model.compile(backend=backend, fullgraph=True)
    compiled = model if how == "in place" else torch.compile(model, backend=backend, fullgraph=True)
    optimizer = adam(model)
    if how == "compiled earlier":
        compiled(batches()[0][0])
    with tb_nanplugin.watch(tmp_path, model if how == "watch the original" else compiled, optimizer):
        train(compiled, optimizer, batches(mine_at=3))
    run = run_in(tmp_path)
    assert (place(run.origin), run.setting["compiled"]) == (MINE, True)
    if how == "compiled earlier":
        assert (run.origin.watched_tensor, len(said("cannot be seen"))) == ("Net", 1)
    else:
        assert (run.origin.watched_tensor, backend.frame_count, said("cannot be seen")) == ("mine", 1, [])


def test_after_watching_the_compiled_model_is_plain_again(tmp_path, backend):
    model = Net()
    compiled, plain = torch.compile(model, backend=backend), copy.deepcopy(model)
    watched(tmp_path, compiled, batches(2))
    train(plain, adam(plain), batches(2))
    torch.testing.assert_close(state_of(model), state_of(plain), rtol=0, atol=0.05)
    compiled(batches()[0][0])
    assert "aminmax" in backend.graphs[0].code and "aminmax" not in backend.graphs[-1].code


def test_blocks_that_are_compiled_one_by_one_share_their_code(tmp_path, backend):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(4, 4)

        def forward(self, h):
            return h + self.mix(h)

    model = nn.Sequential(nn.Linear(4, 4), *(Block() for _ in range(10)), nn.Linear(4, 1))
    for block in model[1:-1]:
        block.compile(backend=backend, fullgraph=True)
    model[7].mix.weight.data.fill_(3e38)
    assert watched(tmp_path, model, batches(), replay=False).origin.tensor == "7.mix"
    assert backend.frame_count == 1


def test_a_probe_and_a_checkpoint_break_no_graph(tmp_path, backend, said):
    class Inner(Net):
        def forward(self, x):
            h = checkpoint(self.first, x, use_reentrant=False)
            return self.head(tb_nanplugin.probe("gate", h.exp(), expected=("-inf",)))

    model, data = torch.compile(Inner(), backend=backend, fullgraph=True), batches()
    data[3][0][0] = 1e4
    assert place(watched(tmp_path, model, data).origin) == (3, "forward", "gate", "aten.exp")
    assert (backend.frame_count, len(said("cannot be seen"))) == (1, 1)


def test_a_model_with_a_graph_break_of_its_own_gets_no_more(tmp_path, backend):
    class Broken(nn.Identity):
        def forward(self, x):
            x = x + 1
            torch._dynamo.graph_break()
            return x * 2

    def make():
        model = Net()
        model.drop = Broken()
        return torch.compile(model, backend=backend)

    train(plain := make(), adam(plain), batches())
    graphs, backend.frame_count = backend.frame_count, 0
    torch.compiler.reset()
    assert place(watched(tmp_path, make(), batches(mine_at=3)).origin) == MINE
    assert backend.frame_count == graphs


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_a_whole_step_that_is_compiled(tmp_path, backend, said, on_nan):
    def run(data):
        for x, y in data:
            step(x, y)

    @torch.compile(backend=backend)
    def step(x, y):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    data = batches(mine_at=3)
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := Net()).parameters(), 0.1)
    run(data[:3] + data[4:])
    expected, graphs, backend.frame_count = state_of(model), backend.frame_count, 0
    torch.compiler.reset()
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := Net()).parameters(), 0.1)
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan=on_nan):
        run(data)
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.tensor, origin.replay) == (3, "mine", "unavailable")
    assert len(said("cannot be seen")) == 1
    if on_nan == "skip":
        assert_same(state_of(model), expected)
    else:
        assert backend.frame_count == graphs


def test_a_fault_of_the_compiler_s_differs_and_still_has_its_layer(tmp_path):
    def faulty(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is torch.log:
                node.target = torch.atanh
        graph.recompile()
        return graph

    torch.compiler.reset()
    origin = watched(tmp_path, torch.compile(Net(), backend=faulty), batches()).origin
    assert (origin.step, origin.tensor, origin.replay) == (0, "mine", "differs")


def test_inductor(tmp_path):
    torch.compiler.reset()
    origin = watched(tmp_path, torch.compile(Net(), fullgraph=True), batches(mine_at=3)).origin
    assert (place(origin), origin.watched_tensor) == (MINE, "mine")


def test_a_model_that_is_exported_while_watched_holds_no_reading(tmp_path):
    model = Net().eval()
    with tb_nanplugin.watch(tmp_path, model, adam(model)):
        code = torch.export.export(model, (batches()[0][0],)).graph_module.code
    assert "linear" in code and "aminmax" not in code
