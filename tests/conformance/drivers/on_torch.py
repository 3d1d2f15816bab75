"""A PyTorch loop inside `with watch`; and Keras on PyTorch."""

import functools
import os
import sys
from types import SimpleNamespace

os.environ["KERAS_BACKEND"] = "torch"
os.environ["KERAS_TORCH_DEVICE"] = "cpu"

import torch
from torch import nn

import tb_nanplugin
from tests.conformance.drivers import on_keras
from tests.conformance.drivers.base import Driver
from tests.conformance.programs import KERNELS, LEARNING_RATE, LOSS_SCALE, WIDTH

torch.set_num_threads(1)

OPS = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("log", "exp", "sqrt", "where", "isnan", "minimum", "sum", "mean")},
    softmax=functools.partial(torch.softmax, dim=-1),
    stop_gradient=torch.detach,
    require_finite=lambda h: torch.distributions.Normal(h, 1.0, validate_args=True).mean,
)
_HOMES_OF_GLOBAL_HOOKS = [sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]]


class Dense(nn.Module):
    """A linear layer whose kernel lies as Keras's does."""

    def __init__(self, name):
        super().__init__()
        self.kernel = nn.Parameter(torch.tensor(KERNELS[name]))

    def forward(self, h):
        return h @ self.kernel


class Middle(nn.Module):
    """The module that runs the scenario's function."""

    def __init__(self, program):
        super().__init__()
        self.function, self.design = program.layer, program.memory
        if self.design and self.design.held_as == "frozen weight":
            self.memory = nn.Parameter(torch.tensor(self.design.initial()), requires_grad=False)
        elif self.design:
            self.register_buffer("memory", torch.tensor(self.design.initial()))

    def forward(self, h, *mask):
        if self.design is None:
            return self.function(OPS, h, *mask)
        result = self.function(OPS, h, *mask, self.memory)
        if self.design.update and self.training:
            updated = self.design.update(OPS, self.memory, h.detach())
            if self.design.held_as == "recurrent state":
                self.memory = updated
            else:
                self.memory.data.copy_(updated)
        return result


class Model(nn.Module):
    """The whole program but its loss."""

    def __init__(self, program):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, momentum=0.5, affine=False) if program.has_batch_norm else None
        self.hidden, self.middle, self.head = Dense("hidden"), Middle(program), Dense("head")
        self.has_head = program.has_head

    def forward(self, x, mask=None):
        h = self.hidden(self.norm(x) if self.norm else x)
        h = self.middle(h) if mask is None else self.middle(h, mask)
        return self.head(h) if self.has_head else h


class PlainLoop(Driver):
    """This driver's loop is an ordinary one. `wrap` is not needed here, and must do no harm."""

    name = "torch"
    assertion_error = ValueError

    def __init__(self, program):
        super().__init__(program)
        self.model = Model(program)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=LOSS_SCALE, enabled=program.scales_loss)
        self.rebuild_optimizer()

    def rebuild_optimizer(self):
        options = {"momentum": 0.5} if self.program.optimizer == "SGD" else {"eps": self.program.epsilon}
        weights = [self.model.hidden.kernel, self.model.head.kernel]
        self.optimizer = getattr(torch.optim, self.program.optimizer)(weights, LEARNING_RATE, **options)
        self.scheduler = self.program.schedule and torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: self.program.schedule(OPS, torch.tensor(float(step))).item() / LEARNING_RATE
        )

    def watch(self, logdir, **options):
        return tb_nanplugin.watch(logdir, self.model, self.optimizer, **options)

    def training(self, wrap):
        def step(batch):
            self.model.train()
            self.model.zero_grad()
            parts = (torch.tensor(array).chunk(2 if self.program.halves else 1) for array in self.arguments(batch))
            for part in zip(*parts, strict=True):
                self.scaler.scale(self._loss(*part)).backward()
            if self.program.updates_by_hand:
                with torch.no_grad():
                    for weight in self.model.parameters():
                        weight -= LEARNING_RATE * weight.grad
            else:
                self.scaler.step(self.optimizer)
                self.scaler.update()
            if self.scheduler:
                self.scheduler.step()

        return wrap(step)

    def evaluation(self, wrap):
        def step(batch):
            self.model.eval()
            with torch.no_grad():
                self._loss(*map(torch.tensor, self.arguments(batch)))

        return wrap(step)

    def predict(self, logdir, data, **options):
        with tb_nanplugin.watch(logdir, self.model.eval(), **options), torch.no_grad():
            for batch in data:
                self.model(torch.tensor(batch.x))

    def explain(self, batch, with_loss=False):
        x, y = torch.tensor(batch.x), torch.tensor(batch.y)
        return tb_nanplugin.explain(self._loss, x, y) if with_loss else tb_nanplugin.explain(self.model, x)

    def weights(self):
        return {name: value.numpy().copy() for name, value in self.model.state_dict().items()}

    def slots(self):
        return [value.numpy().copy() for state in self.optimizer.state.values() for value in state.values()]

    def hookable(self):
        return [*self.model.modules(), *self.model.parameters(), self.optimizer, self.scaler, *_HOMES_OF_GLOBAL_HOOKS]

    def _loss(self, x, y, *mask):
        return self.program.loss(OPS, y, self.model(x, *mask))


class KerasFit(on_keras.Fit):
    """Keras on PyTorch."""

    name = "keras-torch"
    assertion_error = PlainLoop.assertion_error
    require_finite = staticmethod(OPS.require_finite)

    def evaluation(self, wrap):
        return torch.no_grad()(super().evaluation(wrap))

    def hookable(self):
        return [*super().hookable(), *_HOMES_OF_GLOBAL_HOOKS]
