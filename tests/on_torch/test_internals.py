"""Each use of PyTorch's private API still does what the adapter takes it to do."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.names import unwrap
from tests.on_torch.helpers import DEVICE


def test_a_module_s_registries():
    norm = nn.BatchNorm1d(2)
    assert internals.own_parameters(norm)["weight"] is norm.weight
    assert internals.own_buffers(norm)["running_var"] is norm.running_var
    assert internals.own_modules(nn.Sequential(norm)) == {"0": norm}
    assert "_parameters" in internals.MODULE_REGISTRIES and not internals.has_hooks(norm)
    norm.register_forward_pre_hook(print)
    assert internals.has_hooks(norm) and not internals.has_forward_hooks(norm)
    norm.register_forward_hook(print)
    assert internals.has_forward_hooks(norm)
    norm.weight.register_hook(print)
    assert [internals.gradient_hook_count(weight) for weight in norm.parameters()] == [1, 0]


def test_wrappers_are_seen_through():
    inner = nn.Linear(1, 1)
    compiled = torch.compile(inner)
    assert unwrap(checkpoint_wrapper(compiled)) is inner
    assert internals.is_compiled(compiled) and not internals.is_compiled(inner)
    inner.compile()
    assert internals.is_compiled(inner)


def test_a_global_pre_hook_can_find_the_keywords():
    seen = []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: seen.append(internals.call_keywords(sys._getframe(1)))
    ):
        nn.Identity()(input=7)
    assert seen == [{"input": 7}]


def test_hooks_that_come_and_go_cheaply():
    heard, module = [], nn.Identity()
    module.register_forward_pre_hook(lambda *_: heard.append("own"))
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: heard.append("global")) as handle:
        (switch := internals.HookSwitch([handle])).turn_off()
        internals.surround(module, handle.id, lambda *_: heard.append("before"), lambda *_: heard.append("after"))
        with pytest.raises(TypeError):
            module()
        internals.stop_surrounding(module, handle.id)
        switch.turn_on()
        module(0)
    assert heard == ["before", "own", "after", "global", "own"]


def test_what_is_asked_for_each_op():
    seen = []

    class Asking(nn.Module):
        def forward(self, x):
            seen.append(internals.is_recording())
            return x + 1

    Asking()(x := torch.ones(1)), torch.func.vmap(Asking())(x), torch.export.export(Asking(), (x,), strict=False)
    torch.jit.trace(Asking(), x, check_trace=False)
    with torch.autocast(DEVICE):
        assert internals.is_any_autocast_on()
    assert (seen, internals.is_any_autocast_on()) == ([False, True, True, True], False)


def test_tensors():
    tensor = torch.zeros(2)
    assert internals.version(tensor) + 1 == internals.version(tensor.add_(1))
    with torch.inference_mode():
        assert internals.versions([tensor, torch.zeros(2)]) == [1, -1]
    uncoalesced = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True)
    assert internals.stored_values(uncoalesced).tolist() == [1.0, 2.0]
    assert torch.func.vmap(lambda row: row * internals.is_transformed(row))(tensor).all()


def test_the_scaler_s_ops():
    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add((func.__name__, internals.is_scaling_loss(sys._getframe(1))))
            return func(*args, **kwargs or {})

    seen, weight, scaler = set(), nn.Parameter(torch.ones(())), torch.amp.GradScaler(DEVICE)
    with Spy():
        scaler.scale(weight + 1).backward()
        scaler.step(torch.optim.SGD([weight]))
        scaler.update()
    assert seen >= {("mul", True), ("add", False), (internals.UNSCALE_OP, False), (internals.UPDATE_SCALE_OP, False)}


def test_a_mode_returns_to_its_place_in_the_stack():
    with BaseTorchFunctionMode() as lower, BaseTorchFunctionMode() as upper:
        above = internals.lift_mode(lower)
        assert _get_current_function_mode_stack() == above == [upper]
        internals.insert_mode(lower, above)
        assert _get_current_function_mode_stack() == [lower, upper]


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_ops_lead_to_their_forward_ops(reentrant):
    class Spy(internals.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            node = None if internals.is_recomputing(sys._getframe()) else internals.running_node()
            if node is None and op is torch.ops.aten.sin.default:
                forward.append(internals.newest_node_number())
            elif node and op is torch.ops.aten.cos.default:
                backward.append(internals.node_number(node))
            return op(*args, **kwargs or {})

    forward, backward = [], []
    with Spy():
        checkpoint(lambda x: x.sin().square(), torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert len(forward) == 2 and backward == [forward[reentrant]]


def test_the_cast_op_and_flattening():
    class Spy(internals.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    seen, tensors = [], [torch.ones(2, 1), torch.zeros(())]
    with Spy():
        tensors[0].half()
    assert (seen, internals.flatten_together(tensors).tolist()) == ([internals.CAST_OP], [1, 1, 0])


def test_written_arguments():
    aten = torch.ops.aten
    assert internals.written_arguments(aten.add_.Tensor, ("self", "other"), {}) == ["self"]
    assert internals.written_arguments(aten.add.out, ("self", "other"), {"out": "out"}) == ["out"]
    assert internals.training_statistics(aten.native_batch_norm.default, (*"xwbmv", True), {}) == ["m", "v"]
    assert internals.training_statistics(aten.native_batch_norm.default, (*"xwbmv", False), {}) == []


def test_dynamo_leaves_a_marked_hook_alone_and_knows_a_subgraph():
    def hook(x):
        return x + 1

    @torch.compiler.assume_constant_result
    def inside():
        return internals.is_tracing_subgraph()

    internals.never_compile_alone(hook)
    torch.compiler.reset()
    torch.compile(hook, backend=(counter := CompileCounter()))(torch.ones(1))
    assert counter.frame_count == 0

    def both(x):
        return x * inside(), checkpoint(lambda x: x * inside(), x, use_reentrant=False)

    assert torch.compile(both, backend="eager", fullgraph=True)(torch.ones(())) == (0, 1)


def test_a_nested_step_is_told_from_the_outer_one():
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    seen, weights = [], [nn.Parameter(torch.ones(()))]
    torch.optim.SGD(weights)
    (child := Child(weights)).register_step_pre_hook(lambda *_: seen.append(internals.is_nested_step()))
    child.step()
    assert seen == [False, True]


def test_a_transformed_tensor_can_be_read_as_it_was_given():
    def look(row):
        with internals.outside_transforms():
            seen.append((internals.is_transforming(), internals.untransformed(row).sum().item()))
        return row.sum()

    seen = []
    torch.func.vmap(torch.func.grad(look))(torch.ones(3, 2))
    assert (seen, internals.is_transforming()) == ([(True, 6.0)], False)


def test_the_ops_and_frames_of_an_update():
    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add((func.__name__, internals.is_loading_state(sys._getframe(1))))
            return func(*args, **kwargs or {})

    seen, model, copies = set(), nn.Linear(1, 1), [torch.zeros(1)]
    optimizer = torch.optim.SGD(model.parameters(), foreach=True)
    model(torch.ones(1)).backward()
    with Spy():
        optimizer.zero_grad(set_to_none=False)
        model.load_state_dict(model.state_dict())
    assert seen >= {(internals.ZERO_TOGETHER_OP, False), ("copy_", True)}
    assert any(name.startswith(internals.PROFILER_OPS) for name, _ in seen)
    internals.copy_together(copies, [torch.ones(1)])
    assert copies == [1] and not internals.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert internals.has_step_hooks(optimizer)


def test_watching_needs_no_other_framework(tmp_path):
    script = """
import sys
sys.modules.update(tensorflow=None, keras=None, jax=None)
import runpy, tb_nanplugin
runpy.run_path("demo/run_torch.py")["train"](sys.argv[1])
(run,) = tb_nanplugin.report(sys.argv[1]).runs
print(run.status, run.origin.tensor, run.origin.op, run.advice[0].cause)
"""
    root = __file__.rpartition("tests")[0]
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, capture_output=True, text=True)
    assert done.stdout.split() == ["failed", "block.attn", "aten._softmax", "masked_row"], done.stderr


def test_the_running_function_and_the_hooks_of_an_optimizer():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append((internals.running_function()[1:], internals.newest_node_number()))
            return 2 * x

    doubled = Double.apply(x := torch.ones((), requires_grad=True))  # Without it, PyTorch 2.6 frees the node.
    assert seen == [((Double, (x,), {}), internals.node_number(doubled.grad_fn))]
    with torch.no_grad():
        assert internals.running_function() is None
    assert set(internals.OPTIMIZER_HOOKS) <= set(vars(torch.optim.SGD([x])))
    assert internals.runs_compiled(torch.compile(lambda: x)) and not internals.runs_compiled(lambda: x)


def test_the_derivative_of_a_sign_has_no_memory():
    x = torch.ones(2, requires_grad=True)
    (slope,) = torch.autograd.grad(x.sgn().sum(), x)
    assert internals.is_implied_zero(slope) and not internals.is_implied_zero(torch.zeros(2))
