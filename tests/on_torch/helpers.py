"""Small models, loops and checks that the PyTorch tests share."""

import copy
import os
import sys

import torch
from torch import nn
from torch.nn import functional as F

import tb_nanplugin

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
"""`TEST_DEVICE=cuda` runs the suite on a GPU."""
DEVICE_NAME = "CPU:0" if DEVICE == "cpu" else "GPU:0"
NAN, INF = float("nan"), float("inf")
TRIGGER = 77.0
"""A batch whose first cell holds this sets off a `Mine`."""


class Mine(nn.Module):
    """Passes its input on, but takes the log of 0 in each row that the batch has marked."""

    def forward(self, h, marked):
        return h + torch.log(1.0 - marked.to(h.dtype))[:, None]


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.mine, self.norm = nn.Linear(4, 8), Mine(), nn.BatchNorm1d(8)
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(8, 1)

    def forward(self, x):
        h = self.mine(self.first(x.clamp(max=5.0)), x[:, 0] == TRIGGER)
        return self.head(self.drop(F.relu(self.norm(h), inplace=True)))


def batches(steps=6, mine_at=None, rows=8, seed=1):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    xs, ys = torch.randn(steps, rows, 4, generator=generator), torch.randn(steps, rows, 1, generator=generator)
    if mine_at is not None:
        xs[mine_at, 2, 0] = TRIGGER
    return list(zip(xs, ys, strict=True))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def train(model, optimizer, data, loss_of=F.mse_loss):
    losses = []
    for x, y in data:
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


def watched(logdir, model, data, optimizer=None, loss_of=F.mse_loss, **options):
    """The run that the plain loop leaves."""
    optimizer = optimizer or adam(model)
    with tb_nanplugin.watch(logdir, model, optimizer, **options):
        train(model, optimizer, data, loss_of)
    return run_in(logdir)


def run_in(logdir):
    (run,) = tb_nanplugin.report(logdir).runs
    return run


def place(origin):
    return origin.step, origin.phase, origin.tensor, origin.op


def causes(run):
    return [advice.cause for advice in run.advice]


def state_of(model, optimizer=None):
    state = dict(model.state_dict())
    if optimizer:
        for index, slots in optimizer.state_dict()["state"].items():
            state |= {f"{index}.{key}": slot for key, slot in slots.items()}
    return copy.deepcopy(state)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def leftovers(model=None, optimizer=None):
    """Whatever is hooked into PyTorch, the model or the optimizer."""
    registry = vars(torch.nn.modules.module) | vars(sys.modules["torch.optim.optimizer"])
    found = [name for name in registry if name.startswith("_global_") and "hooks" in name and registry[name]]
    found += torch.overrides._get_current_function_mode_stack()
    for owner in [*(model.modules() if model else ()), *([optimizer] if optimizer else ())]:
        found += [name for name, hooks in vars(owner).items() if name.endswith("_hooks") and hooks]
    return found + [name for name, weight in (model.named_parameters() if model else ()) if weight._backward_hooks]
