"""Programs in plain PyTorch."""

from __future__ import annotations

import contextlib
import copy
import math
from types import SimpleNamespace

import torch
from torch import nn

import tb_nanplugin
from tests.generated.data import FEATURES, RATE, WIDTH, constant_of, first_kernels, ids_of
from tests.generated.drivers.loop import PlainDriver, RolloutError
from tests.generated.formulas import Formulas, unseen
from tests.generated.program import HALF, HALFWAY

OPS = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("log", "exp", "sqrt", "tanh", "where", "isnan", "sum", "mean")},
    softmax=lambda x, axis: torch.softmax(x, axis),
    stop_gradient=torch.detach,
)


class Formula(nn.Module):
    """The layer applies a formula to its inputs and its constant, if it has one."""

    def __init__(self, formula, constant=None):
        super().__init__()
        self.formula = formula
        self.register_buffer("constant", None if constant is None else torch.tensor(constant))

    def forward(self, h, x=None):
        return self.formula(h, x if self.constant is None else self.constant)


class Memory(nn.Module):
    """The layer writes its state in `forward`: an average in place, a recurrent state as a new tensor."""

    def __init__(self, formulas):
        super().__init__()
        self.formulas = formulas
        self.register_buffer("level", torch.zeros(WIDTH))

    def forward(self, h, x):
        h, level = self.formulas.body(h, x, self.level)
        if self.training and self.formulas.program.model == "ema":
            self.level.copy_(level)
        elif self.training:
            self.level = level
        return h


class Net(nn.Module):
    """The model of every program."""

    def __init__(self, formulas):
        super().__init__()
        self.formulas, program = formulas, formulas.program
        self.stem = nn.Linear(FEATURES, WIDTH)
        if program.model == "batch_norm":
            self.body = nn.BatchNorm1d(WIDTH)
        elif program.model == "attention":
            self.affinity = Formula(formulas.affinity, constant_of(program))
        elif program.model == "nan_buffer":
            self.body = Formula(formulas.fill, constant_of(program))
        elif program.model in ("ema", "recurrent"):
            self.body = Memory(formulas)
        self.gate = Formula(formulas.gate)
        self.head = nn.Linear(WIDTH, 1)
        for name, kernel in first_kernels(program).items():
            getattr(self, name).load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.zeros(len(kernel.T))})

    def forward(self, x):
        return self.formulas.predict(self, x)


class Wrapper(torch.optim.Optimizer):
    """The optimizer shares the groups of the one that it wraps, as the usual SAM and Lookahead do."""

    def __init__(self, base):
        super().__init__(base.param_groups, {})
        self.base, self.param_groups = base, base.param_groups
        self.weights = base.param_groups[0]["params"]


class Sam(Wrapper):
    """Sharpness-aware minimisation takes the gradient a little uphill. It never calls its own `step`."""

    @torch.no_grad()
    def first_step(self):
        norm = torch.stack([weight.grad.norm() for weight in self.weights if weight.grad is not None]).norm()
        for weight in self.weights:
            self.state[weight]["before"] = weight.clone()
            if weight.grad is not None:
                weight.add_(weight.grad * 0.05 / (norm + 1e-12))

    @torch.no_grad()
    def second_step(self):
        for weight in self.weights:
            weight.copy_(self.state[weight].pop("before"))
        self.base.step()


class Lookahead(Wrapper):
    """Lookahead moves the weights half of the way that its base has gone."""

    @torch.no_grad()
    def step(self):
        for weight in self.weights:
            self.state[weight].setdefault("slow", weight.clone())
        self.base.step()
        for weight in self.weights:
            weight.copy_(self.state[weight]["slow"].lerp_(weight, 0.5))


class TorchTrainer:
    """The trainer has a method for each loop that is not the plain one."""

    def __init__(self, program, diary):
        self.program, self.diary, self.watcher = program, diary, None
        see = (lambda name, value: diary.see(name, value.detach().numpy())) if diary else unseen
        self.formulas = Formulas(program, OPS, see)
        self.model = Net(self.formulas)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0) if program.loop == "scaled" else None
        self.rate = RATE
        self.optimizers = self._make_optimizers()

    def _make_optimizers(self):
        weights, loop = list(self.model.parameters()), self.program.loop
        if loop == "by_hand":
            return [self._make_optimizer(weights)] * self.program.has_idle_optimizer
        if loop in ("two_optimizers", "two_reversed", "alternating"):
            return [self._make_optimizer(weights[:-2]), self._make_optimizer(weights[-2:])]
        base = self._make_optimizer(weights)
        return [{"sam": Sam, "lookahead": Lookahead}[loop](base), base] if loop in ("sam", "lookahead") else [base]

    def _make_optimizer(self, weights):
        if self.program.optimizer == "lbfgs":
            return torch.optim.LBFGS(weights, lr=RATE, max_iter=2)
        if self.program.optimizer == "adam":
            return torch.optim.Adam(weights, lr=RATE)
        return torch.optim.SGD(weights, lr=RATE, momentum=0.9 * (self.program.optimizer == "momentum"))

    @contextlib.contextmanager
    def watch(self, logdir, **options):
        listed = self.optimizers[::-1] if self.program.loop == "two_reversed" else self.optimizers
        listed = listed[:1] if self.program.loop in ("sam", "lookahead") else listed
        with tb_nanplugin.watch(logdir, self.model, listed or None, **options) as self.watcher:
            yield

    def train(self, step, x, y):
        if self.program.loop == "rebuilt" and step == HALFWAY - 1:
            self.optimizers = self._make_optimizers()
        fault = self.program.update_fault
        self.rate = math.inf if fault and step in fault.steps else RATE
        for optimizer in self.optimizers[-1:]:
            optimizer.param_groups[0]["lr"] = self.rate
        self.model.train()
        self.model.zero_grad()
        if not self.program.has_micro_batches:
            self._note(x)
        getattr(self, f"_{self.program.loop}", self._plain)(torch.tensor(x), torch.tensor(y))

    def validate(self, x, y):
        self.model.eval()
        with torch.no_grad():
            self._loss(torch.tensor(x), torch.tensor(y))

    def _note(self, x):
        if self.watcher:
            self.watcher.note(ids=ids_of(x))

    def _loss(self, x, y):
        return self.formulas.loss(y, self.model(x)).mean()

    def _backward(self, loss):
        loss.backward()
        for name, weight in self.model.named_parameters() if self.diary else ():
            self.formulas.see(f"gradient {name}", weight.grad)
        return loss

    def _plain(self, x, y):
        self._backward(self._loss(x, y))
        for optimizer in self.optimizers:
            optimizer.step()

    def _accumulation(self, x, y):
        for rows in (slice(HALF), slice(HALF, None)):
            self._note(x[rows].numpy())
            self._backward(self._loss(x[rows], y[rows]) / 2)
        self.optimizers[0].step()

    def _alternating(self, x, y):
        for optimizer in self.optimizers:
            self.model.zero_grad()
            self._backward(self._loss(x, y))
            optimizer.step()

    def _by_hand(self, x, y):
        self._backward(self._loss(x, y))
        with torch.no_grad():
            for weight in self.model.parameters():
                weight -= self.rate * weight.grad

    def _skipping(self, x, y):
        loss = self._loss(x, y)
        if loss.isfinite():
            self._backward(loss)
            self.optimizers[0].step()

    def _scaled(self, x, y):
        self._backward(self.scaler.scale(self._loss(x, y)))
        self.scaler.step(self.optimizers[0])
        self.scaler.update()

    def _clipped(self, x, y):
        self._backward(self._loss(x, y))
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizers[0].step()

    def _sam(self, x, y):
        self._backward(self._loss(x, y))
        self.optimizers[0].first_step()
        self.model.zero_grad()
        self._backward(self._loss(x, y))
        self.optimizers[0].second_step()

    def _lookahead(self, x, y):
        self._backward(self._loss(x, y))
        self.optimizers[0].step()

    def _closure(self, x, y):
        def closure():
            self.model.zero_grad()
            return self._backward(self._loss(x, y))

        self.optimizers[0].step(closure)

    _lbfgs = _closure

    def _rollout(self, x, y):
        with torch.no_grad():
            action = self.model(x)
            try:
                torch.distributions.Normal(action, 1.0, validate_args=True)
            except ValueError as error:
                raise RolloutError(str(error)) from None
        self._plain(x, y)

    def variables(self):
        found = {("weight", name): weight for name, weight in self.model.named_parameters()}
        for name, buffer in self.model.named_buffers():
            found["constant" if name.endswith("constant") else "state", name] = buffer
        for name, weight in self.model.named_parameters():
            for optimizer in self.optimizers:
                for key, slot in optimizer.state.get(weight, {}).items():
                    found["slot", f"{name}.{key}"] = slot
        return {key: value.detach().numpy().copy() for key, value in found.items() if torch.is_tensor(value)}

    def save(self):
        slots = [{weight: copy.deepcopy(own) for weight, own in each.state.items()} for each in self.optimizers]
        return copy.deepcopy(self.model.state_dict()), dict(zip(self.optimizers, slots, strict=True))

    def restore(self, saved):
        self.model.load_state_dict(saved[0])
        for optimizer in self.optimizers:
            optimizer.state.clear()
            optimizer.state.update(saved[1].get(optimizer, {}))


DRIVER = PlainDriver(TorchTrainer)
