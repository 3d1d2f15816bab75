"""Births in a `backward` of the user's, and in a derivative of a derivative."""

import pytest
import torch
from torch import nn

import tb_nanplugin
from tests.on_torch.helpers import adam, batches, causes, place, run_in, watched


class Length(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, power):
        length = (x * x).sum(1, keepdim=True) ** power
        ctx.save_for_backward(x, length)
        return length

    @staticmethod
    def backward(ctx, upstream):
        x, length = ctx.saved_tensors
        unit = x / length  # born
        return upstream * unit, None


class Measured(nn.Linear):
    def forward(self, x):
        return Length.apply(super().forward(x), 0.5)


def deeply(function, depth):
    return deeply(function, depth - 1) if depth else function()


@pytest.mark.parametrize("every", [1, 1000])
@pytest.mark.parametrize("where", ["Measured", "loss"])
def test_the_line_in_a_custom_backward(tmp_path, where, every):
    def loss_of(prediction, y):
        return prediction.mean() if where == "Measured" else deeply(lambda: Length.apply(prediction, 0.5), 6).mean()

    data = batches(4)
    data[2][0][5] = 0
    model = (Measured if where == "Measured" else nn.Linear)(4, 3, bias=False)
    origin = watched(tmp_path, model, data, loss_of=loss_of, every=every).origin
    assert (place(origin), origin.rows) == ((2, "backward", where, "LengthBackward"), [5])
    assert origin.source.code.endswith("# born")
    lines = [frame.code for frame in origin.stack]
    assert lines[0].startswith("origin = watched(") and "loss = loss_of(model(x), y)" in lines


@pytest.mark.parametrize("order", [1, 2])
def test_a_derivative_of_a_derivative_is_laid_on_the_forward_op(tmp_path, order):
    optimizer = adam(model := nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)))
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for step in range(3):
            x = torch.linspace(0.1 * (step < 2), 1, 8)[:, None].requires_grad_()
            u = model(x) * x**1.5  # born
            (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
            residual = torch.autograd.grad(slope.sum(), x, create_graph=True)[0] if order == 2 else slope
            optimizer.zero_grad()
            residual.square().mean().backward()
            optimizer.step()
    run = run_in(tmp_path)
    if order == 1:  # Only the gradient of `x` is infinite.
        assert run.origin is None
    else:
        assert place(run.origin)[:2] == (2, "backward") and run.origin.source.code.endswith("# born")
        assert "in the derivative of aten.pow" in run.facts[0] and causes(run) == ["infinite_derivative"]


def test_a_second_derivative_that_is_zero_by_construction():
    def penalty(x):
        (slope,) = torch.autograd.grad(x.abs().pow(2).sum(), x, create_graph=True)
        return slope.square().sum(1).sqrt().mean()

    assert tb_nanplugin.explain(penalty, torch.zeros(2, 3, requires_grad=True)).origin.op == "SqrtBackward0"
